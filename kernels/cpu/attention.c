// Causal attention over paged keys, as matmuls. A block is a few consecutive rows of one sequence, with all
// the heads that read one key head. It is scored against all the keys of its last row, and then masked. A row
// with a selection of keys, or with a window that has moved off position 0, is a block by itself.
#include "kernels/cpu/keys.h"
#include "kernels/cpu/multiply.h"

enum { BLOCK_QUERIES = 96 };

// One thread's scratch space. Its matrices are contiguous, except the two with a stride.
typedef struct {
    Panel *panel;
    int32_t *key_rows;
    float *queries, *outs;     // a row for each of the block's queries; or their gradients
    float *weights, *d_scores; // [queries, keys], with `stride`
    float *d_keys, *d_values;  // [keys, cols]: the block's part of the gradient
    int64_t stride;
} Buffers;

typedef struct {
    const Attention *a;
    int group;           // the heads that read one key head
    int tasks;           // a block for each key head
    int32_t *first_rows; // of each block, and the end of the last
    float *scratch;
    size_t thread_floats;
    bool backward;
} Plan;

typedef struct {
    const Attention *a;
    Buffers buffers;
    int first_row, key_head, group;
    int queries, keys;
} Block;

static KeyList keys_in_window(const Attention *a, int row) {
    KeyList keys = keys_of(&a->layout, a->selection, row);
    if (a->window) keys.skipped = keys.count - smaller(keys.count, a->window);
    keys.count -= keys.skipped;
    return keys;
}

static float *take(float *memory, size_t *used, size_t count) {
    *used += count = (count + 15) / 16 * 16;
    return memory ? memory + *used - count : NULL;
}

// Without `memory`, it only counts the floats into `used`.
static Buffers lay_out_buffers(const Plan *plan, float *memory, size_t *used) {
    const Attention *a = plan->a;
    size_t queries = plan->group > BLOCK_QUERIES ? plan->group : BLOCK_QUERIES;
    int bound = a->selection.count ? a->selection.count : a->window;
    size_t keys = bound ? smaller(bound, a->layout.max_keys) : a->layout.max_keys;
    // An odd number of cache lines, so that a column uses every cache set.
    Buffers buffers = {.stride = (int64_t)((keys + 15) / 16 | 1) * 16};
    buffers.panel = (Panel *)take(memory, used, sizeof(Panel) / sizeof(float));
    buffers.key_rows = (int32_t *)take(memory, used, keys);
    buffers.queries = take(memory, used, queries * a->keys.cols);
    buffers.outs = take(memory, used, queries * a->values.cols);
    buffers.weights = take(memory, used, queries * buffers.stride);
    if (!plan->backward) return buffers;
    buffers.d_scores = take(memory, used, queries * buffers.stride);
    buffers.d_keys = take(memory, used, keys * a->keys.cols);
    buffers.d_values = take(memory, used, keys * a->values.cols);
    return buffers;
}

// If memory runs out, the plan has no tasks and the back end has a failure.
static Plan make_plan(Backend *backend, const Attention *a, bool backward) {
    Plan plan = {a, a->queries.heads / a->keys.heads, .backward = backward};
    lay_out_buffers(&plan, NULL, &plan.thread_floats);
    size_t all_floats = omp_get_max_threads() * plan.thread_floats;
    plan.scratch = cpu_scratch(backend, all_floats + a->queries.rows + 1);
    if (!plan.scratch) return plan;
    plan.first_rows = (int32_t *)(plan.scratch + all_floats);
    int blocks = 0;
    for (int row = a->layout.first_query, first = row; row < a->queries.rows; row++) {
        KeyList keys = keys_in_window(a, row);
        bool joins = blocks > 0 && a->layout.segment_of_row[row] == a->layout.segment_of_row[first] &&
                     (row - first + 1) * plan.group <= BLOCK_QUERIES && !keys.selected && !keys.skipped;
        if (!joins) plan.first_rows[blocks++] = first = row;
    }
    plan.first_rows[blocks] = a->queries.rows;
    plan.tasks = blocks * a->keys.heads;
    return plan;
}

// Where a block's query is in a tensor [rows, heads, cols].
static float *query_in(const Block *b, Tensor t, int query) {
    return floats_at(t, b->first_row + query / b->group, b->key_head * b->group + query % b->group);
}

static float *log_sum_of(const Block *b, int query) {
    int heads = b->a->queries.heads;
    return query_in(b, tensor_split(tensor_matrix(b->a->log_sum, DTYPE_F32, 0, heads), heads), query);
}

static int keys_seen_by(const Block *b, int query) {
    return b->keys - (b->queries - 1 - query) / b->group;
}

static void gather_queries(const Block *b, float *to, Tensor t) {
    for (int64_t q = 0; q < b->queries; q++)
        memcpy(to + q * t.cols, query_in(b, t, (int)q), t.cols * sizeof *to);
}

static void scatter_queries(const Block *b, Tensor t, const float *from) {
    for (int64_t q = 0; q < b->queries; q++)
        memcpy(query_in(b, t, (int)q), from + q * t.cols, t.cols * sizeof *from);
}

static Block open_block(const Plan *plan, int task) {
    const Attention *a = plan->a;
    const int32_t *rows = plan->first_rows + task / a->keys.heads;
    KeyList keys = keys_in_window(a, rows[1] - 1);
    size_t used = omp_get_thread_num() * plan->thread_floats;
    Block b = {
        a,           lay_out_buffers(plan, plan->scratch, &used),  rows[0],           task % a->keys.heads,
        plan->group, .queries = (rows[1] - rows[0]) * plan->group, .keys = keys.count};
    for (int i = 0; i < keys.count; i++) b.buffers.key_rows[i] = key_row(keys, i);
    gather_queries(&b, b.buffers.queries, a->queries);
    return b;
}

// The three matmuls of a block. `by_key` is its keys or its values, and `pairs` is [queries, keys].

static Matrix picked(const Block *b, Tensor by_key) {
    Matrix matrix = float_matrix(floats_at(by_key, 0, b->key_head), by_key.row_stride);
    matrix.rows = b->buffers.key_rows;
    return matrix;
}

// pairs = scale * by_query by_key^T
static void score_pairs(const Block *b, float *pairs, const float *by_query, Tensor by_key, float scale) {
    multiply(&(Multiply){pairs, by_query, b->buffers.stride, by_key.cols, 1, picked(b, by_key),
                         .right_by_column = true, .rows = b->queries, .cols = b->keys, .depth = by_key.cols,
                         .scale = scale},
             b->buffers.panel);
}

// by_query = pairs by_key
static void sum_over_keys(const Block *b, float *by_query, const float *pairs, Tensor by_key) {
    multiply(&(Multiply){by_query, pairs, by_key.cols, b->buffers.stride, 1, picked(b, by_key),
                         .rows = b->queries, .cols = by_key.cols, .depth = b->keys, .scale = 1},
             b->buffers.panel);
}

// out [keys, cols] = pairs^T by_query
static void sum_over_queries(const Block *b, float *out, const float *pairs, const float *by_query,
                             int cols) {
    multiply(&(Multiply){out, pairs, cols, 1, b->buffers.stride, float_matrix(by_query, cols),
                         .rows = b->keys, .cols = cols, .depth = b->queries, .scale = 1},
             b->buffers.panel);
}

// `v` in the lanes below `count`, and `otherwise` in the rest.
INLINE Floats first_lanes(Floats v, int count, float otherwise) {
    return where((Ints){0, 1, 2, 3, 4, 5, 6, 7} < count, v, splat(otherwise));
}

// Turns the first `seen` scores into weights and the rest into zeros. Returns the log-sum-exp of those and
// the sink.
static float softmax(float *scores, int seen, int count, float sink) {
    Floats tops = splat(sink), sums = {0};
    for (int i = 0; i < seen; i += LANES)
        tops = larger(first_lanes(load(scores + i, LANES), seen - i, -INFINITY), tops);
    float top = largest(tops);
    for (int i = 0; i < count; i += LANES) {
        Floats mass = first_lanes(exponential(load(scores + i, LANES) - top), seen - i, 0);
        store(scores + i, LANES, mass);
        sums += mass;
    }
    float sum = total(sums) + expf(sink - top), share = 1 / sum;
    for (int i = 0; i < seen; i += LANES) store(scores + i, LANES, load(scores + i, LANES) * share);
    return top + logf(sum);
}

static void attention(Backend *backend, const Attention *given) {
    const Attention whole = attention_by_batch_row(*given), *a = &whole;
    Plan plan = make_plan(backend, a, false);
    PARALLEL_TASKS(elements(a->queries) * a->layout.max_keys / 8)
    for (int task = 0; task < plan.tasks; task++) {
        Block b = open_block(&plan, task);
        score_pairs(&b, b.buffers.weights, b.buffers.queries, a->keys, a->scale);
        for (int q = 0; q < b.queries; q++) {
            float sink = a->sinks ? a->sinks[b.key_head * b.group + q % b.group] : -INFINITY;
            float log_sum =
                softmax(b.buffers.weights + q * b.buffers.stride, keys_seen_by(&b, q), b.keys, sink);
            if (a->log_sum) *log_sum_of(&b, q) = log_sum;
        }
        sum_over_keys(&b, b.buffers.outs, b.buffers.weights, a->values);
        scatter_queries(&b, a->out, b.buffers.outs);
    }
}

// Turns a query's scores into weights, and the gradient of its weights into that of its unscaled scores.
static void softmax_backward(const Block *b, int query, Tensor d_out) {
    float *weights = b->buffers.weights + query * b->buffers.stride,
          *d_scores = b->buffers.d_scores + query * b->buffers.stride;
    float pull = dot(query_in(b, d_out, query), query_in(b, b->a->out, query), d_out.cols);
    float log_sum = *log_sum_of(b, query), scale = b->a->scale;
    for (int i = 0, seen = keys_seen_by(b, query); i < b->keys; i += LANES) {
        Floats weight = exponential(load(weights + i, LANES) - log_sum);
        store(weights + i, LANES, first_lanes(weight, seen - i, 0));
        store(d_scores + i, LANES,
              first_lanes(scale * weight * (load(d_scores + i, LANES) - pull), seen - i, 0));
    }
}

// Leaves the gradients of the keys and values in the block's buffers.
static void block_backward(const Block *b, Tensor d_queries, Tensor d_out) {
    const Attention *a = b->a;
    const Buffers *buffers = &b->buffers;
    gather_queries(b, buffers->outs, d_out);
    score_pairs(b, buffers->weights, buffers->queries, a->keys, a->scale);
    score_pairs(b, buffers->d_scores, buffers->outs, a->values, 1);
    for (int q = 0; q < b->queries; q++) softmax_backward(b, q, d_out);
    sum_over_queries(b, buffers->d_values, buffers->weights, buffers->outs, a->values.cols);
    sum_over_queries(b, buffers->d_keys, buffers->d_scores, buffers->queries, a->keys.cols);
    sum_over_keys(b, buffers->queries, buffers->d_scores, a->keys);
    scatter_queries(b, d_queries, buffers->queries);
}

static void add_to_keys(const Block *b, Tensor t, const float *from, int cols) {
    for (int64_t i = 0; i < b->keys; i++)
        add_scaled(floats_at(t, b->buffers.key_rows[i], b->key_head), 1, from + i * cols, cols);
}

static void clear(Tensor t) {
    for (int row = 0; row < t.rows; row++)
        for (int head = 0; head < t.heads; head++) memset(floats_at(t, row, head), 0, t.cols * sizeof(float));
}

// Blocks share keys, so they add to those gradients in turn, in the same order on any number of threads.
static void attention_backward(Backend *backend, Tensor d_queries, Tensor d_keys, Tensor d_values,
                               Tensor d_out, const Attention *given) {
    const Attention whole = attention_by_batch_row(*given), *a = &whole;
    d_queries = by_batch_row(d_queries, &a->layout);
    d_out = by_batch_row(d_out, &a->layout);
    Plan plan = make_plan(backend, a, true);
    clear(d_keys);
    clear(d_values);
    PARALLEL_ORDERED_TASKS(elements(a->queries) * a->layout.max_keys / 4)
    for (int task = 0; task < plan.tasks; task++) {
        Block b = open_block(&plan, task);
        block_backward(&b, d_queries, d_out);
        PRAGMA(omp ordered) {
            add_to_keys(&b, d_keys, b.buffers.d_keys, a->keys.cols);
            add_to_keys(&b, tensor_present(d_values) ? d_values : d_keys, b.buffers.d_values, a->values.cols);
        }
    }
}

void cpu_add_attention_ops(BackendOps *ops) {
    ops->attention = attention;
    ops->attention_backward = attention_backward;
}
