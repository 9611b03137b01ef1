// Hopper's kernels for ordinary heads: grouped-query attention with keys and values of up to 128 columns.
#pragma once

#include "kernels/cuda/attention/backward.cuh"

namespace hopper {

constexpr int TASK_LINES = 2 * PANEL;

// It depends only on the model, so that sampling and training take the same kernels.
inline bool has_ordinary_heads(const Attention &a) {
    return !values_view_keys(a) && max(a.keys.cols, a.values.cols) <= 2 * PANEL &&
           a.queries.heads <= TASK_LINES * a.keys.heads;
}

void gqa_forward(CudaBackend &, const Attention &);
bool decode_attention(CudaBackend &, const Attention &);
bool spread_attention(CudaBackend &, const Attention &, const Tiling &);

// What the queries' gradient leaves for the keys': two floats for each line, [key_heads, stride], where the
// lines of a key head run over its heads and then over the query rows.
struct LineTerms {
    float *log_sums; // in base 2
    float *means;    // d_out . out
    int stride;
};

void gqa_query_gradient(CudaBackend &, const BackwardPass &, LineTerms);

} // namespace hopper
