// W4A4 on a GPU. It is emulated by rounding the input and multiplying as usual, or runs on Blackwell's FP4
// tensor cores.
#pragma once

#include "kernels/cuda/context.cuh"

// inputs.cu
void round_inputs(CudaBackend &gpu, Tensor out, const Matmul &matmul, const float *input_scales);
void pack_inputs(Backend *backend, PackedRows out, Tensor in, const float *input_scale);

// native.cu. False if cuBLASLt has no kernel for the shape, and then `out` holds nothing of use.
bool native_matmul(CudaBackend &gpu, const Matmul &matmul, const float *input_scales);

// cublas.cu: out = in W^T over `cols` columns, without either's tensor scales.
bool cublas_fp4_matmul(CudaBackend &gpu, Tensor out, PackedRows in, PackedRows weight, int cols);
