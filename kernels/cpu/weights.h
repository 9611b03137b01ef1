// Reading stored weights. An NVFP4 matrix keeps the checkpoint's layout: all its codes, then all its scales.
#pragma once

#include "kernels/tensor.h"

typedef struct {
    const void *data;
    DType type;
    int64_t row_stride;          // in elements
    const uint8_t *block_scales; // NVFP4 only
    float tensor_scale;          // left for the caller to apply
} Matrix;

Matrix weight_matrix(Weight weight, int index);

// Decodes `count` values of a row. For NVFP4, `first` and `count` are whole blocks.
void matrix_decode(float *out, const Matrix *matrix, int64_t row, int first, int count);
