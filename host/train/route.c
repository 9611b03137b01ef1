#include "host/train/route.h"

#include <string.h>

typedef uint16_t Eight __attribute__((vector_size(16)));

// Whether eight experts are distinct and at most `last`. The largest models pick eight, and a step has
// millions of routes, so these are compared all at once.
static bool are_sound(const uint16_t *picks, uint16_t last) {
    Eight a;
    memcpy(&a, picks, sizeof a);
    Eight by_two = {a[2], a[3], a[4], a[5], a[6], a[7], a[0], a[1]},
          by_four = {a[4], a[5], a[6], a[7], a[0], a[1], a[2], a[3]},
          swapped = {a[1], a[0], a[3], a[2], a[5], a[4], a[7], a[6]};
    Eight faults = (Eight)((a > last) | (a == by_two) | (a == by_four) | (swapped == a) |
                           (swapped == by_two) | (swapped == by_four));
    uint64_t halves[2];
    memcpy(halves, &faults, sizeof halves);
    return !(halves[0] | halves[1]);
}

bool route_check(const uint16_t *route, const ModelConfig *config, Error *error) {
    for (int layer = 0; layer < config->layers; layer++, route += config->moe.top_k) {
        if (config->moe.top_k == 8 && are_sound(route, (uint16_t)(config->moe.experts - 1))) continue;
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
