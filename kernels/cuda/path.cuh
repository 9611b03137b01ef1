// The kernels that use tensor cores come in two paths: Hopper's, and a portable one for every GPU from
// sm_80. hopper/ and portable/ hold what is their own, and both/ is compiled once for each.
#pragma once

#include "kernels/cuda/context.cuh"

struct Tiling;
struct BackwardPass;
struct KeySums;
struct KeyTerms;

using TileMatmul = void(CudaBackend &, const Matmul &);
// Two matmuls with one output and one grouping, of which the second accumulates, as one launch.
using TileSum = void(CudaBackend &, const Matmul &, const Matmul &);
// Runs a chain over few rows as one launch, or else returns false.
using FusedChain = bool(CudaBackend &, const MatmulChain &);
using WeightGradient = void(CudaBackend &, float *gradient, int count, Tensor d_out, Tensor in,
                            const int32_t *in_rows, RowStarts);
using SelectKeys = void(CudaBackend &, Selection, Tensor queries, Tensor weights, Tensor keys, const Layout &,
                        Scratch);
using Attend = void(CudaBackend &, const Attention &, const Tiling &);
using QueryGradient = void(CudaBackend &, const BackwardPass &);
// Writes d_keys and d_values for the keys that no later row sees, and keeps the others in `totals`.
using KeyGradient = void(CudaBackend &, const BackwardPass &, const KeySums &);
// With a selection: d_queries, and each tile's terms of d_keys.
using SelectedGradients = void(CudaBackend &, const BackwardPass &, const KeyTerms &);
// A whole backward pass that saves no scores. False, with nothing done, for heads that it doesn't suit.
using GqaBackward = bool(CudaBackend &, const BackwardPass &);

struct Path {
    TileMatmul *tile_matmul;
    TileSum *tile_sum; // may be null
    FusedChain *fused_chain;
    WeightGradient *weight_gradient;
    SelectKeys *select_keys;
    Attend *attention;
    QueryGradient *query_gradient;
    KeyGradient *key_gradient;
    SelectedGradients *selected_gradients;
    GqaBackward *gqa_backward; // may be null
};

namespace hopper {
const Path *path();
}
namespace portable {
const Path *path();
}

// Sets gpu.path and gpu.kernels for the current GPU, or fails.
bool choose_path(CudaBackend &gpu, const cudaDeviceProp &properties);
