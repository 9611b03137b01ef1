// Causal attention over paged keys, and the indexer's choice of keys.
#include <stdlib.h>

#include "kernels/cpu/context.h"

// The keys that one query row reads.
typedef struct {
    const Layout *layout;
    const int32_t *selected; // NULL for all
    int first_page, count;
} KeyList;

static KeyList keys_of(const Layout *layout, Selection selection, int row) {
    KeyList keys = {layout, NULL, layout->segments[layout->segment_of_row[row]].first_page,
                    layout->positions[row] + 1};
    if (selection.count && selection.count < keys.count) {
        keys.selected = selection.positions + (size_t)row * selection.count;
        keys.count = selection.count;
    }
    return keys;
}

INLINE int key_row(KeyList keys, int index) {
    return layout_key_row(keys.layout, keys.first_page, keys.selected ? keys.selected[index] : index);
}

static int compare_positions(const void *a, const void *b) {
    return *(const int32_t *)a - *(const int32_t *)b;
}

static bool reads_position(KeyList keys, int32_t position) {
    return !keys.selected ||
           bsearch(&position, keys.selected, keys.count, sizeof position, compare_positions);
}

// Room for each thread's scores against one row's keys.
static size_t score_room(const Layout *layout) {
    return (size_t)layout->max_keys + 16;
}

static void select_row(int32_t *selected, int wanted, const float *scores, int count) {
    float threshold = cpu_threshold(scores, NULL, count, (float)wanted);
    int ties = wanted;
    for (int position = 0; position < count; position++) ties -= scores[position] > threshold;
    for (int position = 0; position < count; position++)
        if (scores[position] > threshold || (scores[position] == threshold && ties-- > 0))
            *selected++ = position;
}

static void select_keys(Backend *backend, Selection selection, Tensor queries, Tensor weights, Tensor keys,
                        const Layout *layout) {
    float *scratch = cpu_scratch(backend, omp_get_max_threads() * score_room(layout));
    if (!scratch) return;
    PARALLEL_TASKS(elements(queries) * layout->max_keys / 8)
    for (int row = 0; row < queries.rows; row++) {
        float *scores = scratch + omp_get_thread_num() * score_room(layout);
        int32_t *selected = selection.positions + (size_t)row * selection.count;
        KeyList all = keys_of(layout, (Selection){0}, row);
        if (all.count <= selection.count) {
            for (int position = 0; position < all.count; position++) selected[position] = position;
            continue;
        }
        for (int position = 0; position < all.count; position++) {
            const float *key = floats_at(keys, key_row(all, position), 0);
            float score = 0;
            for (int head = 0; head < queries.heads; head++) {
                float match = dot(floats_at(queries, row, head), key, keys.cols);
                score += match > 0 ? floats_at(weights, row, 0)[head] * match : 0;
            }
            scores[position] = isnan(score) ? -INFINITY : score;
        }
        select_row(selected, selection.count, scores, all.count);
    }
}

static void attend(const Attention *a, KeyList keys, int row, int head, float *scores) {
    int key_head = head / (a->queries.heads / a->keys.heads);
    const float *query = floats_at(a->queries, row, head);
    float largest = -INFINITY, sum = 0;
    for (int i = 0; i < keys.count; i++) {
        scores[i] = a->scale * dot(query, floats_at(a->keys, key_row(keys, i), key_head), a->keys.cols);
        largest = scores[i] > largest ? scores[i] : largest;
    }
    for (int i = 0; i < keys.count; i += LANES)
        store(scores + i, LANES, exponential(load(scores + i, LANES) - largest));
    for (int i = 0; i < keys.count; i++) sum += scores[i];
    float *out = memset(floats_at(a->out, row, head), 0, a->out.cols * sizeof *out), share = 1 / sum;
    for (int i = 0; i < keys.count; i++)
        add_scaled(out, scores[i] * share, floats_at(a->values, key_row(keys, i), key_head), a->out.cols);
    if (a->log_sum) a->log_sum[(size_t)row * a->queries.heads + head] = largest + logf(sum);
}

static void attention(Backend *backend, const Attention *a) {
    float *scratch = cpu_scratch(backend, omp_get_max_threads() * score_room(&a->layout));
    if (!scratch) return;
    PARALLEL_TASKS(elements(a->queries) * a->layout.max_keys / 4)
    for (int row = 0; row < a->queries.rows; row++) {
        float *scores = scratch + omp_get_thread_num() * score_room(&a->layout);
        KeyList keys = keys_of(&a->layout, a->selection, row);
        for (int head = 0; head < a->queries.heads; head++) attend(a, keys, row, head, scores);
    }
}

typedef struct {
    const Attention *forward;
    Tensor d_out;
    float *pulls; // [rows, heads]: d_out . out, which softmax's gradient subtracts
} Backward;

typedef struct {
    float probability, d_score;
} Pair;

INLINE Pair pair_of(const Backward *b, int row, int head, int key, int key_head) {
    const Attention *a = b->forward;
    size_t at = (size_t)row * a->queries.heads + head;
    float score =
        a->scale * dot(floats_at(a->queries, row, head), floats_at(a->keys, key, key_head), a->keys.cols);
    float d_probability =
        dot(floats_at(b->d_out, row, head), floats_at(a->values, key, key_head), a->values.cols);
    float probability = expf(score - a->log_sum[at]);
    return (Pair){probability, a->scale * probability * (d_probability - b->pulls[at])};
}

static void query_backward(const Backward *b, Tensor d_queries, int row) {
    const Attention *a = b->forward;
    KeyList keys = keys_of(&a->layout, a->selection, row);
    for (int head = 0; head < d_queries.heads; head++) {
        int key_head = head / (d_queries.heads / a->keys.heads);
        b->pulls[(size_t)row * d_queries.heads + head] =
            dot(floats_at(b->d_out, row, head), floats_at(a->out, row, head), a->out.cols);
        float *d_query = memset(floats_at(d_queries, row, head), 0, d_queries.cols * sizeof *d_query);
        for (int i = 0; i < keys.count; i++) {
            int key = key_row(keys, i);
            add_scaled(d_query, pair_of(b, row, head, key, key_head).d_score,
                       floats_at(a->keys, key, key_head), d_queries.cols);
        }
    }
}

static void key_backward(const Backward *b, Tensor d_keys, Tensor d_values, int key, int key_head) {
    const Attention *a = b->forward;
    float *d_key = memset(floats_at(d_keys, key, key_head), 0, d_keys.cols * sizeof *d_key), *d_value = d_key;
    if (tensor_present(d_values))
        d_value = memset(floats_at(d_values, key, key_head), 0, d_values.cols * sizeof *d_value);
    int group = a->queries.heads / a->keys.heads;
    for (int row = key; row < a->layout.viewers_end[key]; row++) {
        if (!reads_position(keys_of(&a->layout, a->selection, row), a->layout.positions[key])) continue;
        for (int head = key_head * group; head < (key_head + 1) * group; head++) {
            Pair pair = pair_of(b, row, head, key, key_head);
            add_scaled(d_key, pair.d_score, floats_at(a->queries, row, head), d_keys.cols);
            add_scaled(d_value, pair.probability, floats_at(b->d_out, row, head), a->values.cols);
        }
    }
}

// Two sweeps, by query and by key, so that no two threads add to one gradient.
static void attention_backward(Backend *backend, Tensor d_queries, Tensor d_keys, Tensor d_values,
                               Tensor d_out, const Attention *a) {
    Backward b = {a, d_out, cpu_scratch(backend, (size_t)d_out.rows * d_out.heads)};
    if (!b.pulls) return;
    int64_t work = elements(a->queries) * a->layout.max_keys / 2;
    PARALLEL_TASKS(work)
    for (int row = 0; row < d_queries.rows; row++) query_backward(&b, d_queries, row);
    PARALLEL_TASKS(work)
    for (int key = 0; key < d_keys.rows; key++)
        for (int key_head = 0; key_head < d_keys.heads; key_head++)
            key_backward(&b, d_keys, d_values, key, key_head);
}

void cpu_add_attention_ops(BackendOps *ops) {
    ops->select_keys = select_keys;
    ops->attention = attention;
    ops->attention_backward = attention_backward;
}
