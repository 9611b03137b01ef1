// The indexer's choice of keys.
#include "kernels/cpu/keys.h"

static void select_row(int32_t *selected, int wanted, const float *scores, int count) {
    float threshold = cpu_threshold(scores, NULL, count, (float)wanted);
    int ties = wanted;
    for (int position = 0; position < count; position++) ties -= scores[position] > threshold;
    for (int position = 0; position < count; position++)
        if (scores[position] > threshold || (scores[position] == threshold && ties-- > 0))
            *selected++ = position;
}

static void select_keys(Backend *backend, Selection selection, Tensor queries, Tensor weights, Tensor keys,
                        const Layout *layout, Scratch unused) {
    (void)unused;
    size_t room = (size_t)layout->max_keys + 16; // a cache line between threads
    float *scratch = cpu_scratch(backend, omp_get_max_threads() * room);
    if (!scratch) return;
    PARALLEL_TASKS(elements(queries) * layout->max_keys / 8)
    for (int row = 0; row < queries.rows; row++) {
        float *scores = scratch + omp_get_thread_num() * room;
        int32_t *selected = selection.positions + (size_t)row * selection.count;
        KeyList all = keys_of(layout, (Selection){0}, layout->first_query + row);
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

void cpu_add_indexer_ops(BackendOps *ops) {
    ops->select_keys = select_keys;
}
