// How the GPU stores an NVFP4 matrix W, so that one copy feeds the tensor cores as W and as its transpose.
//
// The matrix is padded with zeros to tiles of 64 x 64, in row-major order. A tile holds the codes of its
// 4 x 4 blocks of 16 x 16, and then their scales.
//
// A block's codes are 8 x 8 units of 16 bits. Unit (r, c) holds the corners W[r + 8 h, c + 8 j]. One ldmatrix
// therefore gives each lane exactly its share of the block as the tensor cores' operand, and one
// ldmatrix.trans its share of the transposed block.
//
// A block has one scale for each row, in four words. Word p holds rows 2p, 2p + 8, 2p + 1 and 2p + 9.
#pragma once

#include "kernels/cuda/vector.cuh"
#include "kernels/numbers.h"

namespace nvfp4 {

constexpr int TILE = 64;
constexpr int CODE_BYTES = TILE * TILE / 2;
constexpr int TILE_BYTES = CODE_BYTES + TILE * TILE / NVFP4_BLOCK;

// Byte offsets within a tile
__host__ __device__ constexpr int unit_row_offset(int block_row, int block_col, int r) {
    return (block_row * 4 + block_col) * 128 + r * 16;
}
__host__ __device__ constexpr int scale_word_offset(int block_row, int block_col, int p) {
    return CODE_BYTES + block_row * 64 + p * 16 + block_col * 4;
}

// To convert a matrix, a thread block takes a tile, and a thread takes rows r and r + 8 of a 16 x 16 block.
struct RowPair {
    static constexpr int IN_TILE = 16 * 8;
    int r, block_row, block_col;
    int first_row, col; // in the matrix

    __device__ explicit RowPair(int cols)
        : r(threadIdx.x / 4 % 8), block_row(threadIdx.x / 32), block_col(threadIdx.x % 4),
          first_row(blockIdx.x / ceil_div(cols, TILE) * TILE + block_row * 16 + r),
          col(blockIdx.x % ceil_div(cols, TILE) * TILE + block_col * 16) {}

    __device__ int units_offset() const {
        return unit_row_offset(block_row, block_col, r);
    }
    __device__ int scale_offset(int h) const {
        return scale_word_offset(block_row, block_col, r / 2) + r % 2 * 2 + h;
    }
};

// A code with its sign at bit 15 and its magnitude at bits 8 to 6 is a bf16 of 2^-126 times its value. A
// scale decodes to 2^119 times its value, the most that fits. Their product is exact, but 2^7 too small.
constexpr float SHORTFALL = 128;

// Corners 0 to 2 of a unit are a shift away from those bits. Corner 3 takes the four bits that are left.
__device__ inline uint32_t encode_corner(int corner, uint32_t code) {
    uint32_t sign = code >> 3, magnitude = code & 7;
    if (corner < 3) return (sign << 15 | magnitude << 6) >> 3 * corner;
    return sign << 11 | (magnitude & 3) << 13 | (magnitude >> 2) << 10;
}

// Corner 2 j + h of two units.
__device__ inline __nv_bfloat162 decode_corner(int corner, uint32_t units) {
    constexpr uint32_t SIGN_AND_MAGNITUDE = 0x81C081C0;
    if (corner < 3) return bit_cast<__nv_bfloat162>(units << 3 * corner & SIGN_AND_MAGNITUDE);
    // Three shifted copies, which don't overlap, put the four bits in place.
    uint32_t copies = (units >> 7 & 0x00D800D8) * (1 + (1 << 5) + (1 << 11));
    return bit_cast<__nv_bfloat162>(copies & SIGN_AND_MAGNITUDE);
}

// The inverse of encode_corner.
__device__ inline uint32_t corner_code(int corner, uint32_t unit) {
    uint32_t bits = bit_cast<uint32_t>(decode_corner(corner, unit));
    return (bits >> 12 & 8) | (bits >> 6 & 7);
}

// Scales are stored with five exponent bits and no subnormals, so that they decode without arithmetic. There
// is no zero: the codes of such a block are cleared instead.
__device__ inline uint32_t encode_scale(uint8_t e4m3) {
    return __float_as_uint(e4m3_decode(e4m3) * 0x1p119f) >> 20 & 0xFF;
}

// The inverse of encode_scale.
__device__ inline uint8_t scale_e4m3(uint32_t stored) {
    return e4m3_encode(__uint_as_float((0x700 | stored) << 20) * 0x1p-119f);
}

// Two bytes of a word of scales.
__device__ inline __nv_bfloat162 decode_scales(uint32_t word, int low_byte, int high_byte) {
    return bit_cast<__nv_bfloat162>(__byte_perm(word, 0x07, 0x4040 | high_byte << 8 | low_byte) << 4);
}

} // namespace nvfp4
