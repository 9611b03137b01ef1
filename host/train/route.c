#include "host/train/route.h"

#include <string.h>

#include "host/base/memory.h"

typedef uint16_t Eight __attribute__((vector_size(16)));
typedef uint8_t EightBytes __attribute__((vector_size(8)));
typedef uint16_t Sixteen __attribute__((vector_size(32)));

// True only if each layer's eight experts are distinct and in range. The largest models pick eight, and a
// step has millions of routes, so two layers are compared at once. It skips only the dense layers that come
// first.
static bool are_valid_eights(const uint16_t *picks, const ModelConfig *config) {
    uint16_t last = (uint16_t)(config->moe.experts - 1);
    int first = 0, last_pair = config->layers - 2;
    while (first <= last_pair && !config->moe.runs_in[first]) first++;
    if (first > last_pair) return false;
    Sixteen faults = {0}, a;
    for (int layer = first; layer <= last_pair + 1; layer += 2) {
        memcpy(&a, picks + (size_t)8 * MIN(layer, last_pair), sizeof a);
        Sixteen by_two = {a[2],  a[3],  a[4],  a[5],  a[6],  a[7],  a[0], a[1],
                          a[10], a[11], a[12], a[13], a[14], a[15], a[8], a[9]},
                by_four = {a[4],  a[5],  a[6],  a[7],  a[0], a[1], a[2],  a[3],
                           a[12], a[13], a[14], a[15], a[8], a[9], a[10], a[11]},
                swapped = {a[1], a[0], a[3],  a[2],  a[5],  a[4],  a[7],  a[6],
                           a[9], a[8], a[11], a[10], a[13], a[12], a[15], a[14]};
        faults |= (Sixteen)((a > last) | (a == by_two) | (a == by_four) | (swapped == a) |
                            (swapped == by_two) | (swapped == by_four));
    }
    uint64_t quarters[4];
    memcpy(quarters, &faults, sizeof quarters);
    return !(quarters[0] | quarters[1] | quarters[2] | quarters[3]);
}

bool route_check(const uint16_t *route, const ModelConfig *config, Error *error) {
    if (config->moe.top_k == 8 && are_valid_eights(route, config)) return true;
    for (int layer = 0; layer < config->layers; layer++, route += config->moe.top_k) {
        for (int k = 0; config->moe.runs_in[layer] && k < config->moe.top_k; k++) {
            if (route[k] >= config->moe.experts)
                return FAIL(error, "layer %d has experts 0 to %d, not %d", layer, config->moe.experts - 1,
                            route[k]);
            for (int earlier = 0; earlier < k; earlier++)
                if (route[earlier] == route[k])
                    return FAIL(error, "layer %d has expert %d twice", layer, route[k]);
        }
    }
    return true;
}

static int bytes_of_pick(const ModelConfig *config) {
    return config->moe.experts > 256 ? 2 : 1;
}

size_t routes_packed_size(int rows, const ModelConfig *config) {
    return rows * (1 + (size_t)bytes_of_pick(config) * config->layers * config->moe.top_k);
}

// One byte of each of some rows' picks in a layer.
static inline void pack_rows(uint8_t *restrict bytes, const uint16_t *const *routes, int rows, int layer,
                             int top_k, int shift) {
    for (int row = 0; row < rows; row++, bytes += top_k) {
        if (!routes[row]) continue;
        const uint16_t *restrict picks = routes[row] + (size_t)layer * top_k;
        if (top_k == 8) {
            Eight eight;
            memcpy(&eight, picks, sizeof eight);
            EightBytes narrow = __builtin_convertvector(eight >> shift, EightBytes);
            memcpy(bytes, &narrow, sizeof narrow);
        } else {
            for (int k = 0; k < top_k; k++) bytes[k] = (uint8_t)(picks[k] >> shift);
        }
    }
}

void routes_pack(uint8_t *packed, const uint16_t *const *routes, int rows, const ModelConfig *config) {
    enum { BLOCK = 64 }; // rows whose routes stay in the CPU's cache through all the layers
    enum { LINE = 32 };  // picks in a cache line
    int layers = config->layers, top_k = config->moe.top_k;
    for (int row = 0; row < rows; row++) packed[row] = routes[row] != NULL;
    for (int first = 0; first < rows; first += BLOCK) {
        int size = MIN(BLOCK, rows - first), ahead = MIN(BLOCK, rows - first - size);
        for (int layer = 0; layer < layers; layer++) {
            for (int row = first + size; layer * top_k % LINE < top_k && row < first + size + ahead; row++)
                if (routes[row]) __builtin_prefetch(routes[row] + (size_t)layer * top_k);
            uint8_t *low = packed + rows + ((size_t)layer * rows + first) * top_k;
            pack_rows(low, routes + first, size, layer, top_k, 0);
            if (bytes_of_pick(config) > 1)
                pack_rows(low + (size_t)layers * rows * top_k, routes + first, size, layer, top_k, 8);
        }
    }
}

void routes_unpack(int32_t *restrict picks, const uint8_t *restrict packed, int rows, int layer,
                   const ModelConfig *config) {
    size_t top_k = config->moe.top_k, count = rows * top_k;
    const uint8_t *low = packed + rows + layer * count, *high = low + config->layers * count;
    enum { PAGE = 4096, LINE = 64, SPAN = 4 * LINE }; // the processor's own prefetching stops at each page
    for (size_t first = 0; first < count; first += SPAN) {
        for (size_t at = first + PAGE; at < MIN(first + PAGE + SPAN, count); at += LINE)
            __builtin_prefetch(low + at);
        for (size_t i = first; i < MIN(first + SPAN, count); i++) picks[i] = low[i];
    }
    if (bytes_of_pick(config) > 1)
        for (size_t i = 0; i < count; i++) picks[i] |= high[i] << 8;
    for (const uint8_t *flag = packed; (flag = memchr(flag, 0, packed + rows - flag)); flag++)
        memset(picks + (flag - packed) * top_k, -1, top_k * sizeof *picks);
}
