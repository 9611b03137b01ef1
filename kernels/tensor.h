// Views of device memory. Only a back end dereferences their pointers.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __CUDACC__
#define HOST_DEVICE static inline __host__ __device__
#else
#define HOST_DEVICE static inline
#endif

typedef enum { DTYPE_F32, DTYPE_BF16, DTYPE_NVFP4 } DType;

// [rows, heads, cols] with contiguous columns. A plain matrix has one head. An optional tensor is absent
// when it has no columns.
typedef struct {
    void *data;
    DType type; // F32 or BF16
    int rows, heads, cols;
    int64_t row_stride, head_stride; // in elements; a row stride of 0 repeats one row
} Tensor;

// `count` matrices [rows, cols], one after another: a single one, one per expert or one per head.
typedef struct {
    void *data; // row-major, except NVFP4, whose layout is the back end's own
    DType type;
    int count, rows, cols;
    float *tensor_scales; // NVFP4 only: [count]
} Weight;

HOST_DEVICE size_t dtype_size(DType type) {
    return type == DTYPE_F32 ? 4 : 2;
}

HOST_DEVICE bool tensor_present(Tensor t) {
    return t.cols > 0;
}

HOST_DEVICE void *tensor_at(Tensor t, int64_t row, int head, int col) {
    int64_t offset = row * t.row_stride + head * t.head_stride + col;
    return (char *)t.data + offset * (int64_t)dtype_size(t.type);
}

HOST_DEVICE Tensor tensor_matrix(void *data, DType type, int rows, int cols) {
    Tensor t = {data, type, rows, 1, cols, cols, cols};
    return t;
}

HOST_DEVICE Tensor tensor_rows(Tensor t, int first, int count) {
    t.data = tensor_at(t, first, 0, 0);
    t.rows = count;
    return t;
}

// The same columns of every head.
HOST_DEVICE Tensor tensor_cols(Tensor t, int first, int count) {
    t.data = tensor_at(t, 0, 0, first);
    t.cols = count;
    return t;
}

// [rows, 1, heads * cols] seen as [rows, heads, cols].
HOST_DEVICE Tensor tensor_split(Tensor t, int heads) {
    t.heads = heads;
    t.cols /= heads;
    t.head_stride = t.cols;
    return t;
}

// The inverse of tensor_split. The heads must be adjacent.
HOST_DEVICE Tensor tensor_join(Tensor t) {
    t.cols *= t.heads;
    t.heads = 1;
    t.head_stride = t.cols;
    return t;
}
