// Number formats and seeded noise, bit for bit the same on the host and on a GPU.
#pragma once

#include <math.h>
#include <string.h>

#include "kernels/tensor.h"

enum { NVFP4_BLOCK = 16 }; // values that share one E4M3 scale
#define E2M1_MAX 6.0f
#define E4M3_MAX 448.0f
#define E4M3_MIN 0.001953125f // 2^-9

HOST_DEVICE float float_from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

HOST_DEVICE uint32_t float_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

HOST_DEVICE float bf16_decode(uint16_t half) {
    return float_from_bits((uint32_t)half << 16);
}

// Nearest, ties to even.
HOST_DEVICE uint16_t bf16_encode(float value) {
    uint32_t bits = float_bits(value);
    if ((bits & 0x7FFFFFFF) > 0x7F800000) return 0x7FC0;
    return (uint16_t)((bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
}

// Rounds a finite value up or down by 16 random bits, without bias. A running average that rounded to nearest
// would ignore every change under half a step.
HOST_DEVICE uint16_t bf16_dither(float value, uint64_t noise) {
    return (uint16_t)((float_bits(value) + (noise & 0xFFFF)) >> 16);
}

HOST_DEVICE float e2m1_decode(unsigned code) {
    float magnitude = 0.5f * (float)(0xC8643210u >> 4 * (code & 7) & 15); // twice each value, a nibble each
    return code & 8 ? -magnitude : magnitude;
}

// Nearest, ties to the even code, saturating at 6.
HOST_DEVICE unsigned e2m1_encode(float value) {
    float m = fabsf(value);
    int code = (m > 0.25f) + (m >= 0.75f) + (m > 1.25f) + (m >= 1.75f) + (m > 2.5f) + (m >= 3.5f) + (m > 5);
    return (unsigned)code | (value < 0 ? 8 : 0);
}

// A block scale: a byte from 0 to 0x7E. The loader refuses the others, which are negative or NaN.
HOST_DEVICE float e4m3_decode(uint8_t byte) {
    return byte < 8 ? (float)byte * E4M3_MIN : float_from_bits(((uint32_t)byte << 20) + (120u << 23));
}

// Nearest, ties to even, for values from 0 to 448.
HOST_DEVICE uint8_t e4m3_encode(float value) {
    if (value < 8 * E4M3_MIN) return (uint8_t)rintf(value / E4M3_MIN);
    uint32_t bits = float_bits(value) - (120u << 23);
    return (uint8_t)((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20);
}

// The tensor scale that maps a matrix's largest magnitude to the largest code and block scale.
HOST_DEVICE float nvfp4_tensor_scale(float largest) {
    return largest > 0 ? largest / (E2M1_MAX * E4M3_MAX) : 1;
}

// The scale that maps a block's largest magnitude to the largest code, or as near as E4M3 allows.
HOST_DEVICE uint8_t nvfp4_block_scale(float largest, float tensor_scale) {
    float wanted = largest > 0 ? largest / (E2M1_MAX * tensor_scale) : 1;
    return e4m3_encode(fminf(fmaxf(wanted, E4M3_MIN), E4M3_MAX));
}

// Quantizes 16 values as ModelOpt does: writes 8 bytes of codes, low nibble first, and returns their scale.
HOST_DEVICE uint8_t nvfp4_encode_block(uint8_t *codes, const float *values, float tensor_scale) {
    float largest = 0;
    for (int i = 0; i < NVFP4_BLOCK; i++) largest = fabsf(values[i]) > largest ? fabsf(values[i]) : largest;
    uint8_t scale = nvfp4_block_scale(largest, tensor_scale);
    float step = e4m3_decode(scale) * tensor_scale;
    for (int i = 0; i < NVFP4_BLOCK; i += 2)
        codes[i / 2] = (uint8_t)(e2m1_encode(values[i] / step) | e2m1_encode(values[i + 1] / step) << 4);
    return scale;
}

HOST_DEVICE void nvfp4_decode_block(float *values, const uint8_t *codes, uint8_t scale, float tensor_scale) {
    for (int i = 0; i < NVFP4_BLOCK; i++)
        values[i] = e2m1_decode(codes[i / 2] >> i % 2 * 4 & 15) * e4m3_decode(scale) * tensor_scale;
}

// What quantizing and decoding make of 16 values. `out` may be `values`.
HOST_DEVICE void nvfp4_round_block(float *out, const float *values, float tensor_scale) {
    uint8_t codes[NVFP4_BLOCK / 2];
    uint8_t scale = nvfp4_encode_block(codes, values, tensor_scale);
    nvfp4_decode_block(out, codes, scale, tensor_scale);
}

// Blackwell's tensor cores read block scales in tiles of 128 rows and 64 columns, padded with zeros.
HOST_DEVICE size_t swizzled_scale_bytes(int rows, int cols) {
    return (size_t)((rows + 127) / 128) * ((cols + 63) / 64) * 512;
}

HOST_DEVICE size_t swizzled_scale_offset(int row, int col, int cols) {
    size_t tile = (size_t)(row / 128) * ((cols + 63) / 64) + col / 64;
    return tile * 512 + (row % 32 * 16 + row % 128 / 32 * 4 + col % 64 / NVFP4_BLOCK);
}

// Draw number `index` of the stream `seed`: SplitMix64's mixer, once over each.
HOST_DEVICE uint64_t noise_bits(uint64_t seed, uint64_t index) {
    for (int round = 0; round < 2; round++) {
        seed += 0x9E3779B97F4A7C15u * (round ? index : 1);
        seed = (seed ^ seed >> 30) * 0xBF58476D1CE4E5B9u;
        seed = (seed ^ seed >> 27) * 0x94D049BB133111EBu;
        seed ^= seed >> 31;
    }
    return seed;
}

#define NOISE_BELL_MAX 3.4641016f // sqrt(12)

// Mean 0 and variance 1, nearly normal: a sum of four uniforms, which needs no library function.
HOST_DEVICE float noise_bell(uint64_t seed, uint64_t index) {
    uint64_t bits = noise_bits(seed, index);
    int sum = (int)((bits & 0xFFFF) + (bits >> 16 & 0xFFFF) + (bits >> 32 & 0xFFFF) + (bits >> 48));
    return (float)(sum - 2 * 0xFFFF) * (NOISE_BELL_MAX / (2 * 0xFFFF));
}
