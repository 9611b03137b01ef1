// Reading stored matrices. An NVFP4 one keeps the checkpoint's layout: all its codes, then all its scales.
#pragma once

#include "kernels/cpu/simd.h"

typedef struct {
    const void *data;
    DType type;
    int64_t row_stride;          // in elements
    const uint8_t *block_scales; // NVFP4 only
    float tensor_scale;          // left for the caller to apply
    const int32_t *rows;         // if given, row i is stored row rows[i]
} Matrix;

Matrix weight_matrix(Weight weight, int index);

INLINE Matrix float_matrix(const float *data, int64_t row_stride) {
    return (Matrix){data, DTYPE_F32, row_stride, .tensor_scale = 1};
}

// In elements.
INLINE int64_t matrix_offset(const Matrix *matrix, int row) {
    return (matrix->rows ? matrix->rows[row] : row) * matrix->row_stride;
}

INLINE int64_t bytes_of(DType type, int64_t elements) {
    return type == DTYPE_NVFP4 ? elements / 2 : elements * (int64_t)dtype_size(type);
}

INLINE const char *matrix_row(const Matrix *matrix, int row) {
    return (const char *)matrix->data + bytes_of(matrix->type, matrix_offset(matrix, row));
}
