#pragma once

#include "kernels/cuda/context.cuh"

// For bf16 weights without groups.
void cublas_matmul(CudaBackend &gpu, const Matmul &matmul);
