#pragma once

#include "kernels/cuda/hopper/tile_plan.cuh"

// For a matmul that isn't transposed. Returns false, having done nothing, unless it is a small bf16 one.
bool thin_product(CudaBackend &gpu, const tiled::Plan &plan);
