// The CUDA back end's expert matmuls as plain functions, which matmuls.py loads and calls on PyTorch's
// memory. Activations are contiguous bf16 matrices.
#include "kernels/backend.h"

static Backend *gpu;

// NULL, or why there is no GPU.
const char *bench_open(void) {
    static char why[256];
    gpu = cuda_backend_open(0, why, sizeof why);
    return gpu ? NULL : why;
}

const char *bench_wait(void) {
    return gpu->ops->wait(gpu);
}

size_t bench_nvfp4_bytes(int rows, int cols) {
    return gpu->ops->nvfp4_bytes(rows, cols);
}

// Quantizes `matrix` to `codes` and `scales`, and stores them as matrix `index` of the weight.
void bench_quantize(const Weight *weight, int index, uint8_t *codes, uint8_t *scales, void *matrix,
                    float tensor_scale) {
    gpu->ops->nvfp4_quantize(gpu, codes, scales,
                             tensor_matrix(matrix, DTYPE_BF16, weight->rows, weight->cols), tensor_scale);
    gpu->ops->nvfp4_store(gpu, *weight, index, codes, scales);
}

static Tensor input_of(const Weight *weight, void *data, int rows, bool transposed) {
    return tensor_matrix(data, DTYPE_BF16, rows, transposed ? weight->rows : weight->cols);
}

// `low` may be NULL.
void bench_product(void *out, void *in, const Weight *weight, void *low, const Weight *low_weight,
                   RowStarts starts, int rows, bool transposed) {
    Matmul p = {.out = input_of(weight, out, rows, !transposed),
                .in = input_of(weight, in, rows, transposed),
                .weight = *weight,
                .row_starts = starts,
                .scale = 1,
                .transposed = transposed};
    if (low) {
        p.low = input_of(low_weight, low, rows, transposed);
        p.low_weight = *low_weight;
    }
    gpu->ops->matmul(gpu, &p);
}

void bench_gradient(float *gradient, const Weight *weight, void *d_out, void *in, RowStarts starts,
                    int rows) {
    gpu->ops->weight_gradient(gpu, gradient, weight->count, input_of(weight, d_out, rows, true),
                              input_of(weight, in, rows, false), NULL, starts);
}
