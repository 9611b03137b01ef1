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

// Eight values as e2m1_encode has them, a nibble each. A comparison gives -1 where it holds.
INLINE uint32_t e2m1_word(Floats v) {
    Floats m = larger(v, -v);
    Ints codes =
        -((m > 0.25f) + (m >= 0.75f) + (m > 1.25f) + (m >= 1.75f) + (m > 2.5f) + (m >= 3.5f) + (m > 5.0f));
    codes |= (v < 0.0f) & 8;
    uint32_t word = 0;
    for (int i = 0; i < LANES; i++) word |= (uint32_t)codes[i] << 4 * i;
    return word;
}

// nvfp4_encode_block in vectors, for finite values.
INLINE uint8_t encode_block(uint8_t *codes, Floats low, Floats high, float tensor_scale) {
    float most = largest(larger(larger(low, -low), larger(high, -high)));
    uint8_t scale = nvfp4_block_scale(most, tensor_scale);
    float step = e4m3_decode(scale) * tensor_scale;
    memcpy(codes, (uint32_t[]){e2m1_word(low / step), e2m1_word(high / step)}, NVFP4_BLOCK / 2);
    return scale;
}

static void nvfp4_quantize(Backend *backend, uint8_t *codes, uint8_t *scales, Tensor in, float tensor_scale) {
    (void)backend;
    PARALLEL_FOR(4 * elements(in))
    for (int row = 0; row < in.rows; row++) {
        for (int col = 0; col < in.cols; col += NVFP4_BLOCK) {
            Floats halves[2];
            for (int i = 0; i < 2; i++) {
                const void *values = tensor_at(in, row, 0, col + i * LANES);
                halves[i] = in.type == DTYPE_BF16 ? widen(values) : load(values, LANES);
            }
            size_t at = (size_t)row * in.cols + col;
            scales[at / NVFP4_BLOCK] = encode_block(codes + at / 2, halves[0], halves[1], tensor_scale);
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
