// Random batches over three token ids, so that prefixes are often shared and sequences often equal.
#include "host/train/packing.h"
#include "host/train/route.h"
#include "tests/unit/check.h"

enum { MOST_SEQUENCES = 12, MOST_TOKENS = 9 };

static const int32_t *path_to(const Packing *p, int row) {
    return p->rows.pages.items + p->rows.segments.items[p->rows.segment_of_row.items[row]].first_page;
}

static void check_targets(const Packing *p, const Sequence *by_index) {
    size_t target = 0;
    for (size_t member = 0; member < p->members.count; member++) {
        CHECK(member == 0 || p->members.items[member - 1] < p->members.items[member]);
        const Sequence *s = &by_index[p->members.items[member]];
        for (int i = 1; i < s->length; i++) {
            if (s->roles[i] == NOT_TARGET) continue;
            int row = p->target_rows.items[target];
            CHECK(p->choices.items[target++].token == s->tokens[i] && p->rows.positions.items[row] == i - 1);
            for (int j = 0; j < i; j++) CHECK(p->rows.tokens.items[path_to(p, row)[j]] == s->tokens[j]);
        }
    }
    CHECK(target == p->choices.count && p->row_starts[p->rows.tokens.count] == (int)target);
}

static void check_rows(const Packing *p) {
    const int32_t *positions = p->rows.positions.items;
    for (int query = 0; query < (int)p->rows.tokens.count; query++) {
        for (int key = 0; key < (int)p->rows.tokens.count; key++) {
            bool on_path = positions[key] <= positions[query] && path_to(p, query)[positions[key]] == key;
            CHECK(on_path == (key <= query && query < p->viewers_end[key]));
            bool same_prefix = positions[key] == positions[query];
            for (int j = 0; same_prefix && j <= positions[key]; j++)
                same_prefix =
                    p->rows.tokens.items[path_to(p, key)[j]] == p->rows.tokens.items[path_to(p, query)[j]];
            CHECK(same_prefix == (key == query));
        }
        for (int j = p->row_starts[query]; j < p->row_starts[query + 1]; j++)
            CHECK(p->target_rows.items[p->targets_by_row[j]] == query);
    }
}

static void test_batch(void) {
    int32_t tokens[MOST_SEQUENCES][MOST_TOKENS];
    uint8_t roles[MOST_SEQUENCES][MOST_TOKENS];
    Sequence by_index[MOST_SEQUENCES], sorted[MOST_SEQUENCES];
    int count = draw(1, MOST_SEQUENCES), limit = draw(1, 40), seen = 0;
    for (int s = 0; s < count; s++) {
        sorted[s] = by_index[s] = (Sequence){s, draw(1, MOST_TOKENS), tokens[s], roles[s]};
        for (int i = 0; i < MOST_TOKENS; i++) {
            tokens[s][i] = draw(0, i < 3 ? 1 : 2);
            roles[s][i] = draw(NOT_TARGET, RESTRICTED_TARGET);
        }
    }
    packing_sort(sorted, count);
    for (int done = 0, taken; done < count; done += taken) {
        Portion portion = packing_portion(sorted + done, count - done, limit);
        taken = portion.sequences;
        Packing packing = packing_build(sorted + done, taken, portion.rows);
        CHECK(packing.rows.tokens.count == (size_t)portion.rows &&
              packing.choices.count == (size_t)portion.targets);
        CHECK(taken == 1 || MAX(packing.rows.tokens.count, packing.choices.count) <= (size_t)limit);
        check_targets(&packing, by_index);
        check_rows(&packing);
        for (size_t i = 0; i < packing.members.count; i++) seen += 1 << packing.members.items[i];
        packing_free(&packing);
    }
    CHECK(seen == (1 << count) - 1);
}

// Few experts take a byte each, and many take two.
static void test_routes_survive_packing(void) {
    enum { ROWS = 20, LAYERS = 3, MOST_PICKS = 9 };
    ModelConfig config = {.layers = LAYERS, .moe = {.experts = draw(255, 258), .top_k = draw(7, MOST_PICKS)}};
    if (draw(0, 3) == 0) config.moe.experts = 1024;
    int rows = draw(0, ROWS), top_k = config.moe.top_k;
    uint16_t experts[ROWS][LAYERS * MOST_PICKS];
    const uint16_t *routes[ROWS];
    for (int row = 0; row < rows; row++) {
        for (int i = 0; i < LAYERS * top_k; i++) experts[row][i] = draw(0, config.moe.experts - 1);
        routes[row] = draw(0, 3) ? experts[row] : NULL;
    }
    uint8_t *packed = NEW(uint8_t, routes_packed_size(rows, &config));
    routes_pack(packed, routes, rows, &config);
    for (int layer = 0; layer < LAYERS; layer++) {
        int32_t picks[ROWS * MOST_PICKS];
        routes_unpack(picks, packed, rows, layer, &config);
        for (int row = 0; row < rows; row++)
            for (int k = 0; k < top_k; k++)
                CHECK(picks[row * top_k + k] == (routes[row] ? routes[row][layer * top_k + k] : -1));
    }
    free(packed);
}

int main(void) {
    for (int i = 0; i < 200; i++) test_routes_survive_packing();
    for (int i = 0; i < 2000; i++) test_batch();
    return check_status();
}
