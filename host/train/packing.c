#include "host/train/packing.h"

#include <string.h>

static const uint16_t *route_at(const Sequence *s, int position) {
    return s->routes ? s->routes[position] : NULL;
}

static int compare_rows(const Sequence *a, const Sequence *b, int position) {
    if (a->tokens[position] != b->tokens[position]) return a->tokens[position] - b->tokens[position];
    const uint16_t *left = route_at(a, position), *right = route_at(b, position);
    if (!left || !right || left == right) return !right - !left;
    return memcmp(left, right, a->route_size * sizeof *left);
}

static int common_inputs(const Sequence *a, const Sequence *b) {
    int count = 0;
    while (count < a->inputs && count < b->inputs && !compare_rows(a, b, count)) count++;
    return count;
}

static int compare_inputs(const void *left, const void *right) {
    const Sequence *a = left, *b = right;
    int common = common_inputs(a, b);
    if (common < a->inputs && common < b->inputs) return compare_rows(a, b, common);
    return a->inputs != b->inputs ? a->inputs - b->inputs : a->index - b->index;
}

void packing_sort(Sequence *sequences, int count) {
    if (count == 0) return;
    for (Sequence *s = sequences; s < sequences + count; s++) {
        s->targets = s->inputs = s->shared = 0;
        for (int i = 1; i < s->length; i++) {
            if (s->roles[i] == NOT_TARGET) continue;
            s->targets++;
            s->inputs = i;
        }
    }
    qsort(sequences, count, sizeof *sequences, compare_inputs);
    for (int i = 1; i < count; i++) sequences[i].shared = common_inputs(&sequences[i - 1], &sequences[i]);
}

Portion packing_portion(const Sequence *sequences, int count, int64_t limit) {
    if (!count) return (Portion){0};
    Portion taken = {1, sequences[0].inputs, sequences[0].targets};
    for (const Sequence *s = sequences + 1; s < sequences + count; s++) {
        Portion more = {taken.sequences + 1, taken.rows + s->inputs - s->shared, taken.targets + s->targets};
        if (more.rows > limit || more.targets > limit) break;
        taken = more;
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

// Ends the latest sequence's branch of the trie: no later row attends to its rows from `shared` on.
static void end_branch(Packing *p, const int32_t *path, int shared, int length) {
    for (int position = shared; position < length; position++)
        p->viewers_end[path[position]] = (int32_t)p->rows.tokens.count;
}

static void add_rows(Packing *p, Member *members, const Sequence *sequences, int count, int rows) {
    p->viewers_end = NEW(int32_t, rows);
    int32_t *path = NEW(int32_t, rows); // the rows of the latest sequence
    int length = 0, first_page = 0;
    for (int i = 0; i < count; i++) {
        const Sequence *s = &sequences[i];
        int shared = i ? s->shared : 0;
        end_branch(p, path, shared, length);
        length = s->inputs;
        for (int position = shared; position < length; position++)
            path[position] = (int32_t)p->rows.tokens.count + position - shared;
        if (length > shared) {
            first_page = (int)p->rows.pages.count;
            rows_add_segment(&p->rows, s->tokens + shared, length - shared, shared, path);
        }
        members[i] = (Member){s, first_page};
    }
    end_branch(p, path, 0, length);
    for (int32_t token = 0, row = (int32_t)p->rows.tokens.count; row < rows; row++) {
        rows_add_segment(&p->rows, &token, 1, 0, &row);
        end_branch(p, &row, 0, 1);
    }
    free(path);
}

static void add_targets(Packing *p, Member member) {
    const Sequence *s = member.sequence;
    ARRAY_PUSH(p->members, s->index);
    if (!p->rows.pages.items) return; // no sequence has a target
    for (int i = 1; i <= s->inputs; i++) {
        if (s->roles[i] == NOT_TARGET) continue;
        ARRAY_PUSH(p->target_rows, p->rows.pages.items[member.first_page + i - 1]);
        ARRAY_PUSH(p->choices, (Choice){.token = s->tokens[i],
                                        .allowed_set = s->roles[i] == RESTRICTED_TARGET ? s->allowed_set : -1,
                                        .temperature = s->temperature});
    }
}

// A counting sort, which fills each row's range from its end.
static void index_targets_by_row(Packing *p) {
    size_t rows = p->rows.tokens.count, targets = p->target_rows.count;
    p->row_starts = NEW(int32_t, rows + 1);
    p->targets_by_row = NEW(int32_t, targets);
    for (size_t target = 0; target < targets; target++) p->row_starts[p->target_rows.items[target]]++;
    for (size_t row = 1; row <= rows; row++) p->row_starts[row] += p->row_starts[row - 1];
    for (size_t target = targets; target-- > 0;)
        p->targets_by_row[--p->row_starts[p->target_rows.items[target]]] = (int32_t)target;
}

Packing packing_build(const Sequence *sequences, int count, int rows) {
    Packing packing = {0};
    Member *members = NEW(Member, count);
    add_rows(&packing, members, sequences, count, rows);
    qsort(members, count, sizeof *members, compare_members);
    for (int i = 0; i < count; i++) add_targets(&packing, members[i]);
    index_targets_by_row(&packing);
    free(members);
    return packing;
}

void packing_list_routes(const uint16_t **routes, const Sequence *sequences, int count, int rows) {
    int row = 0;
    for (const Sequence *s = sequences; s < sequences + count; s++)
        for (int position = s == sequences ? 0 : s->shared; position < s->inputs; position++)
            routes[row++] = route_at(s, position);
    while (row < rows) routes[row++] = NULL;
}

void packing_free(Packing *packing) {
    rows_free(&packing->rows);
    free(packing->viewers_end);
    free(packing->members.items);
    free(packing->target_rows.items);
    free(packing->choices.items);
    free(packing->targets_by_row);
    free(packing->row_starts);
    *packing = (Packing){0};
}
