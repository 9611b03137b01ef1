// Sixteen lines of a head's state, or of its gradient, which a warp holds in fp32 and multiplies in bf16.
//
// In memory each value is split into that bf16 and a remainder of 16 bits, in two planes. A decoding step
// that doesn't finish a chunk reads only the first, and writes neither.
#pragma once

#include "kernels/cuda/delta_net/chunk.cuh"

namespace delta {

// One plane of a warp's lines. In memory it is [count, WARP], for the first `count` blocks, and a lane reads
// only what it wrote.
struct Plane {
    Matrix blocks[COL_BLOCKS];

    // Null gives zeros.
    __device__ Plane(const uint4 *from, int count) {
#pragma unroll
        for (int j = 0; j < COL_BLOCKS; j++)
            blocks[j] = bit_cast<Matrix>(from && j < count ? from[j * WARP + lane()] : uint4{});
    }

    __device__ Matrix rounded(int j) const {
        return blocks[j];
    }
};

struct StateLines {
    Sums blocks[COL_BLOCKS];

    // Ties round away from zero, so that the remainder fits.
    __device__ Matrix rounded(int j) const {
        constexpr uint32_t HALF = 0x8000;
        Matrix m;
#pragma unroll
        for (int n = 0; n < 4; n++)
            m.pairs[n] = __byte_perm(bits(j, 2 * n) + HALF, bits(j, 2 * n + 1) + HALF, 0x7632);
        return m;
    }

    __device__ uint32_t bits(int j, int i) const {
        return __float_as_uint(blocks[j].values[i]);
    }

    __device__ void scale(float factor) {
#pragma unroll
        for (int i = 0; i < 8 * COL_BLOCKS; i++)
            blocks[i / 8].values[i % 8] = __fmul_rn(blocks[i / 8].values[i % 8], factor);
    }

    __device__ void store_rounded(uint4 *plane, int count) const {
#pragma unroll
        for (int j = 0; j < COL_BLOCKS; j++)
            if (j < count) plane[j * WARP + lane()] = bit_cast<uint4>(rounded(j));
    }

    __device__ void store(uint4 *planes, int count) const {
        store_rounded(planes, count);
#pragma unroll
        for (int j = 0; j < COL_BLOCKS; j++) {
            auto low = [&](int n) { return __byte_perm(bits(j, 2 * n), bits(j, 2 * n + 1), 0x5410); };
            if (j < count) planes[(count + j) * WARP + lane()] = {low(0), low(1), low(2), low(3)};
        }
    }

    __device__ static StateLines load(const uint4 *planes, int count) {
        Plane high(planes, count), low(planes ? planes + count * WARP : nullptr, count);
        StateLines lines;
#pragma unroll
        for (int j = 0; j < COL_BLOCKS; j++) {
            Matrix h = high.blocks[j], l = low.blocks[j];
            lines.blocks[j] = Sums::of([&](int, int, int i) {
                uint32_t a = h.pairs[i / 2], b = l.pairs[i / 2];
                return __uint_as_float(i % 2 ? (a & 0xFFFF0000) + (int(b) >> 16) : (a << 16) + int16_t(b));
            });
        }
        return lines;
    }

    __device__ void add(const StateLines &other) {
#pragma unroll
        for (int i = 0; i < 8 * COL_BLOCKS; i++)
            blocks[i / 8].values[i % 8] += other.blocks[i / 8].values[i % 8];
    }
};

} // namespace delta
