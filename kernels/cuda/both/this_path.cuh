// The path that a file is being compiled for: its namespace, its matmuls of panels and its shared memory.
#pragma once

#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/path.cuh"

#ifdef QHOST_FOR_HOPPER
#include "kernels/cuda/hopper/panel_matmuls.cuh"
#define THIS_PATH hopper
#else
#include "kernels/cuda/portable/panel_matmuls.cuh"
#define THIS_PATH portable
#endif

namespace THIS_PATH {

TileMatmul tile_matmul;
FusedChain fused_chain;
WeightGradient weight_gradient;
SelectKeys select_keys;
Attend attention;
QueryGradient query_gradient;
KeyGradient key_gradient;
SelectedGradients selected_gradients;
#ifdef QHOST_FOR_HOPPER
TileSum tile_sum;
GqaBackward gqa_backward;
#else
constexpr TileSum *tile_sum = nullptr;
constexpr GqaBackward *gqa_backward = nullptr;
#endif

template <typename Shared>
__device__ inline Shared &shared_memory() {
    static_assert(sizeof(Shared) <= SHARED_BYTES, "some GPU of this path has too little shared memory");
    extern __shared__ __align__(1024) char shared_bytes[];
    return *reinterpret_cast<Shared *>(shared_bytes);
}

} // namespace THIS_PATH
