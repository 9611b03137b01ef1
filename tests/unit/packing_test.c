// Random batches over three token ids, so that prefixes are often shared and sequences often equal.
#include "host/train/packing.h"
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
            if (s->choices[i].token < 0) continue;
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
    Choice choices[MOST_SEQUENCES][MOST_TOKENS];
    Sequence by_index[MOST_SEQUENCES], sorted[MOST_SEQUENCES];
    int count = draw(1, MOST_SEQUENCES), limit = draw(1, 40), seen = 0;
    for (int s = 0; s < count; s++) {
        sorted[s] = by_index[s] = (Sequence){s, draw(1, MOST_TOKENS), tokens[s], choices[s]};
        for (int i = 0; i < MOST_TOKENS; i++) {
            tokens[s][i] = draw(0, i < 3 ? 1 : 2);
            choices[s][i] = (Choice){.token = draw(0, 2) ? tokens[s][i] : -1};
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

int main(void) {
    for (int i = 0; i < 2000; i++) test_batch();
    return check_status();
}
