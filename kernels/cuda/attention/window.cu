// Attention within a sliding window, and sinks.
//
// A window is short, so these do without tensor cores. A team of up to a warp takes one line, with eight
// columns for each thread, and visits its keys, or a key's queries, in order. So no sum depends on the batch.
#include "kernels/attention.h"
#include "kernels/cuda/lines.cuh"
#include "kernels/cuda/swiglu.cuh"

namespace {

constexpr int MAX_COLS = 8 * WARP;

// This thread's columns of a line, or zeros past its end.
__device__ Float8 own_columns(const Tensor &t, int row, int head, Line team) {
    return 8 * team.member < t.cols ? load8(element(t, row, head, 8 * team.member)) : Float8{};
}

__device__ void store_columns(const Tensor &t, Line line, Float8 x, float factor) {
    for (int i = 0; i < 8; i++) x[i] = __fmul_rn(x[i], factor);
    if (8 * line.member < t.cols) store8(line.at(t, 8 * line.member), x);
}

__device__ float dot(const Float8 &a, const Float8 &b, Line team) {
    float sum = 0;
    for (int i = 0; i < 8; i++) sum = fmaf(a[i], b[i], sum);
    return team.sum(sum);
}

__device__ void add_scaled(Float8 &sum, float weight, const Float8 &term) {
    for (int i = 0; i < 8; i++) sum[i] = fmaf(weight, term[i], sum[i]);
}

__device__ int64_t index_of(const Attention &a, int row, int head) {
    return (int64_t)row * a.queries.heads + head;
}

// Calls `meet(key, value)` for each position in a query line's window.
template <typename Meet>
__device__ void for_keys(const Attention &a, int window, Line line, Meet meet) {
    const Layout &layout = a.layout;
    int first_page = layout.segments[layout.segment_of_row[line.row]].first_page;
    int end = layout.positions[line.row] + 1, key_head = line.head / (a.queries.heads / a.keys.heads);
#pragma unroll 2
    for (int position = max(end - window, 0); position < end; position++) {
        int row = layout_key_row(&layout, first_page, position);
        meet(own_columns(a.keys, row, key_head, line), own_columns(a.values, row, key_head, line));
    }
}

// Calls `meet(row, head)` for each query line that has the key line in its window.
template <typename Meet>
__device__ void for_viewers(const Attention &a, int window, Line line, Meet meet) {
    const Layout &layout = a.layout;
    int group = a.queries.heads / a.keys.heads, end = min(layout.viewers_end[line.row], a.queries.rows);
    for (int row = max(line.row, layout.first_query); row < end;) {
        if (layout.positions[row] - layout.positions[line.row] >= window) { // but a later branch may see it
            Segment segment = layout.segments[layout.segment_of_row[row]];
            row = segment.first_row + segment.rows;
            continue;
        }
        for (int head = line.head * group; head < (line.head + 1) * group; head++) meet(row, head);
        row++;
    }
}

bool check_shape(CudaBackend &gpu, const Attention &a) {
    bool suits = a.keys.cols <= MAX_COLS && a.values.cols == a.keys.cols;
    if (!suits)
        gpu.fail("window_attention: keys of %d columns and values of %d must be equally wide (at most %d)",
                 a.keys.cols, a.values.cols, MAX_COLS);
    return suits;
}

void window_attention(Backend *backend, const Attention *given, int window) {
    if (!check_shape(cuda(backend), *given)) return;
    Attention a = attention_by_batch_row(*given);
    for_lines<8>(backend, "window_attention", given->queries, [=] __device__(Line line) {
        line.row += a.layout.first_query;
        Float8 query = own_columns(a.queries, line.row, line.head, line), out = {};
        float peak = -INFINITY, sum = 0;
        for_keys(a, window, line, [&](const Float8 &key, const Float8 &value) {
            float score = __fmul_rn(a.scale, dot(query, key, line)), best = fmaxf(peak, score);
            float fading = __expf(peak - best), weight = __expf(score - best);
            peak = best;
            sum = fmaf(sum, fading, weight);
            for (int i = 0; i < 8; i++) out[i] = fmaf(weight, value[i], __fmul_rn(out[i], fading));
        });
        store_columns(a.out, line, out, 1 / sum);
        if (a.log_sum && line.member == 0) a.log_sum[index_of(a, line.row, line.head)] = peak + logf(sum);
    });
}

// With p the probabilities, d_scores = p * (d_out . value - d_out . out). The queries' kernel leaves each
// line's d_out . out in the scratch space for the keys'.
void window_attention_backward(Backend *backend, Tensor d_queries, Tensor d_keys, Tensor d_values,
                               Tensor d_out, const Attention *given, int window) {
    CudaBackend &gpu = cuda(backend);
    if (!check_shape(gpu, *given)) return;
    if (!given->layout.viewers_end || given->scratch.bytes < window_backward_scratch_bytes(given))
        return gpu.fail("window_attention_backward needs the batch's own rows as keys, and scratch space");
    Attention a = attention_by_batch_row(*given);
    d_queries = by_batch_row(d_queries, &a.layout);
    d_out = by_batch_row(d_out, &a.layout);
    float *means = static_cast<float *>(a.scratch.memory) - (int64_t)a.layout.first_query * a.queries.heads;

    for_lines<8>(backend, "window_attention's query gradient", given->queries, [=] __device__(Line line) {
        line.row += a.layout.first_query;
        Float8 query = own_columns(a.queries, line.row, line.head, line),
               d = own_columns(d_out, line.row, line.head, line), d_query = {};
        int64_t index = index_of(a, line.row, line.head);
        float mean = dot(d, own_columns(a.out, line.row, line.head, line), line), log_sum = a.log_sum[index];
        if (line.member == 0) means[index] = mean;
        for_keys(a, window, line, [&](const Float8 &key, const Float8 &value) {
            float probability = __expf(a.scale * dot(query, key, line) - log_sum);
            add_scaled(d_query, probability * (dot(d, value, line) - mean), key);
        });
        store_columns(d_queries, line, d_query, a.scale);
    });
    for_lines<8>(backend, "window_attention's key gradient", d_keys, [=] __device__(Line line) {
        Float8 key = own_columns(a.keys, line.row, line.head, line),
               value = own_columns(a.values, line.row, line.head, line), d_key = {}, d_value = {};
        for_viewers(a, window, line, [&](int row, int head) {
            Float8 query = own_columns(a.queries, row, head, line), d = own_columns(d_out, row, head, line);
            int64_t index = index_of(a, row, head);
            float probability = __expf(a.scale * dot(query, key, line) - a.log_sum[index]);
            add_scaled(d_value, probability, d);
            add_scaled(d_key, probability * (dot(d, value, line) - means[index]), query);
        });
        store_columns(d_keys, line, d_key, a.scale);
        store_columns(d_values, line, d_value, 1);
    });
}

void attention_sinks(Backend *backend, Tensor out, float *log_sum, const float *sinks) {
    for_lines(backend, "attention_sinks", out, [=] __device__(Line line) {
        float *own = log_sum + (int64_t)line.row * out.heads + line.head, sink = sinks[line.head];
        // Only the thread that will overwrite it reads it, and shares it with the others.
        float keys = line.sum(line.member == 0 ? *own : 0), share = sigmoid(keys - sink);
        for (int col : line.columns(out.cols)) {
            Float8 x = load8(line.at(out, col));
            for (int i = 0; i < 8; i++) x[i] *= share;
            store8(line.at(out, col), x);
        }
        if (line.member == 0) *own = fmaxf(keys, sink) + log1pf(expf(-fabsf(keys - sink)));
    });
}

} // namespace

void cuda_add_window_ops(BackendOps &ops) {
    ops.window_attention = window_attention;
    ops.window_attention_backward = window_attention_backward;
    ops.attention_sinks = attention_sinks;
}
