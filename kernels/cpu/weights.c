#include "kernels/cpu/weights.h"

#include "kernels/cpu/context.h"

static size_t nvfp4_bytes(int rows, int cols) {
    return (size_t)rows * (cols / 2 + cols / NVFP4_BLOCK);
}

Matrix weight_matrix(Weight weight, int index) {
    size_t size = (size_t)weight.rows * weight.cols;
    const uint8_t *stack = weight.data;
    if (weight.type != DTYPE_NVFP4)
        return (Matrix){stack + index * size * dtype_size(weight.type), weight.type, weight.cols, NULL, 1};
    const uint8_t *codes = stack + index * nvfp4_bytes(weight.rows, weight.cols);
    return (Matrix){codes, DTYPE_NVFP4, weight.cols, codes + size / 2, weight.tensor_scales[index]};
}

static void nvfp4_store(Backend *backend, Weight weight, int index, const uint8_t *codes,
                        const uint8_t *scales) {
    (void)backend;
    size_t size = (size_t)weight.rows * weight.cols;
    uint8_t *matrix = (uint8_t *)weight.data + index * nvfp4_bytes(weight.rows, weight.cols);
    memcpy(matrix, codes, size / 2);
    memcpy(matrix + size / 2, scales, size / NVFP4_BLOCK);
}

static void nvfp4_quantize(Backend *backend, uint8_t *codes, uint8_t *scales, Tensor in, float tensor_scale) {
    (void)backend;
    PARALLEL_FOR(4 * elements(in))
    for (int row = 0; row < in.rows; row++) {
        for (int col = 0; col < in.cols; col += NVFP4_BLOCK) {
            float values[NVFP4_BLOCK];
            size_t at = (size_t)row * in.cols + col;
            cpu_widen(values, tensor_at(in, row, 0, col), in.type, NVFP4_BLOCK);
            scales[at / NVFP4_BLOCK] = nvfp4_encode_block(codes + at / 2, values, tensor_scale);
        }
    }
}

static void fill_noise(Backend *backend, Tensor out, uint64_t seed, float deviation) {
    (void)backend;
    PARALLEL_FOR(4 * elements(out))
    for (int row = 0; row < out.rows; row++) {
        void *values = tensor_at(out, row, 0, 0);
        for (int col = 0; col < out.cols; col++) {
            float value = deviation * noise_bell(seed, (uint64_t)row * out.cols + col);
            if (out.type == DTYPE_F32)
                ((float *)values)[col] = value;
            else
                ((uint16_t *)values)[col] = bf16_encode(value);
        }
    }
}

void cpu_add_weight_ops(BackendOps *ops) {
    ops->fill_noise = fill_noise;
    ops->nvfp4_quantize = nvfp4_quantize;
    ops->nvfp4_bytes = nvfp4_bytes;
    ops->nvfp4_store = nvfp4_store;
}
