#include "host/train/packing.h"

static int common_inputs(const Sequence *a, const Sequence *b) {
    int count = 0;
    while (count < a->inputs && count < b->inputs && a->tokens[count] == b->tokens[count]) count++;
    return count;
}

static int compare_inputs(const void *left, const void *right) {
    const Sequence *a = left, *b = right;
    int common = common_inputs(a, b);
    if (common < a->inputs && common < b->inputs) return a->tokens[common] - b->tokens[common];
    return a->inputs != b->inputs ? a->inputs - b->inputs : a->index - b->index;
}

void packing_sort(Sequence *sequences, int count) {
    for (Sequence *s = sequences; s < sequences + count; s++) {
        s->targets = s->inputs = s->shared = 0;
        for (int i = 1; i < s->length; i++) {
            if (s->choices[i].token < 0) continue;
            s->targets++;
            s->inputs = i;
        }
    }
    if (count) qsort(sequences, count, sizeof *sequences, compare_inputs);
    for (int i = 1; i < count; i++) sequences[i].shared = common_inputs(&sequences[i - 1], &sequences[i]);
}

int packing_count_within(const Sequence *sequences, int count, int limit) {
    int taken = 1;
    for (int rows = sequences[0].inputs, targets = sequences[0].targets; taken < count; taken++) {
        rows += sequences[taken].inputs - sequences[taken].shared;
        targets += sequences[taken].targets;
        if (rows > limit || targets > limit) break;
    }
    return taken;
}

typedef struct {
    const Sequence *sequence;
    int first_page; // where Rows.pages lists its rows
} Member;

static int compare_members(const void *a, const void *b) {
    return ((const Member *)a)->sequence->index - ((const Member *)b)->sequence->index;
}

static void add_rows(Packing *p, Member *members, const Sequence *sequences, int count) {
    ARRAY(int32_t) path = {0}; // the rows of the latest sequence
    for (int i = 0; i <= count; i++) {
        int32_t next_row = (int32_t)p->rows.tokens.count;
        size_t shared = i > 0 && i < count ? sequences[i].shared : 0;
        while (path.count > shared) p->viewers_end.items[path.items[--path.count]] = next_row;
        if (i == count) break;
        const Sequence *s = &sequences[i];
        int added = s->inputs - (int)shared;
        for (int row = next_row; row < next_row + added; row++) {
            ARRAY_PUSH(path, row);
            ARRAY_PUSH(p->viewers_end, 0);
        }
        members[i] = (Member){s, added || !i ? (int)p->rows.pages.count : members[i - 1].first_page};
        if (added) rows_add_segment(&p->rows, s->tokens + shared, added, (int)shared, path.items);
    }
    free(path.items);
}

static void add_targets(Packing *p, Member member) {
    const Sequence *s = member.sequence;
    ARRAY_PUSH(p->members, s->index);
    for (int i = 1; i <= s->inputs; i++) {
        if (s->choices[i].token < 0) continue;
        ARRAY_PUSH(p->target_rows, p->rows.pages.items[member.first_page + i - 1]);
        ARRAY_PUSH(p->choices, s->choices[i]);
        ARRAY_PUSH(p->targets_by_row, 0);
    }
}

// A counting sort, which fills each row's range from its end.
static void index_targets_by_row(Packing *p) {
    for (size_t row = 0; row <= p->rows.tokens.count; row++) ARRAY_PUSH(p->row_starts, 0);
    int32_t *starts = p->row_starts.items;
    for (size_t target = 0; target < p->target_rows.count; target++) starts[p->target_rows.items[target]]++;
    for (size_t row = 1; row < p->row_starts.count; row++) starts[row] += starts[row - 1];
    for (size_t target = p->target_rows.count; target-- > 0;)
        p->targets_by_row.items[--starts[p->target_rows.items[target]]] = (int32_t)target;
}

void packing_build(Packing *packing, const Sequence *sequences, int count) {
    packing_free(packing);
    Member *members = NEW(Member, count);
    add_rows(packing, members, sequences, count);
    qsort(members, count, sizeof *members, compare_members);
    for (int i = 0; i < count; i++) add_targets(packing, members[i]);
    index_targets_by_row(packing);
    free(members);
}

void packing_free(Packing *packing) {
    rows_free(&packing->rows);
    free(packing->viewers_end.items);
    free(packing->members.items);
    free(packing->target_rows.items);
    free(packing->choices.items);
    free(packing->targets_by_row.items);
    free(packing->row_starts.items);
    *packing = (Packing){0};
}
