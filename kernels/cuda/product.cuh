// The ways to carry out a product. product.cu chooses among them.
#pragma once

#include "kernels/cuda/context.cuh"

// cublas.cu: bf16 weights without groups.
void cublas_product(CudaBackend &gpu, const Product &product);

// tile_product.cu: any product.
void tile_product(CudaBackend &gpu, const Product &product);

// weight_gradient.cu
void cuda_weight_gradient(Backend *backend, float *gradient, int count, Tensor d_out, Tensor in,
                          RowStarts row_starts);
