// A warp's matmuls of 16 x 16 blocks of bf16, on mma.sync.
//
// Lane l has row r = l / 4 and column c = 2 (l % 4). For sums += A B, it holds
//   sums[4 j + 2 h + i] = D[r + 8 h, 8 j + c + i],
//   a[2 j + h]          = A[r + 8 h, 8 j + c] in its low half, and the next column in its high half, and
//   b[2 j + h]          = B[8 h + c, 8 j + r] in its low half, and the next row in its high half.
#pragma once

#include "kernels/cuda/ptx.cuh"
#include "kernels/cuda/vector.cuh"

namespace portable {

using Block = uint32_t[4];

// For eight columns of B.
__device__ inline void mma_eight(float *sums, const Block &a, uint32_t b_upper, uint32_t b_lower) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32"
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_upper), "r"(b_lower));
}

__device__ inline void mma(float *sums, const Block &a, const Block &b) {
    mma_eight(sums, a, b[0], b[1]);
    mma_eight(sums + 4, a, b[2], b[3]);
}

// Reading blocks from shared memory, where each is stored as it is or `transposed`.
// address(row, chunk) says where eight columns of the stored block lie, for a chunk of 0 or 1.

template <bool transposed, typename Address>
__device__ inline void read_block(Block &block, Address address, bool rows_first) {
    int lane = threadIdx.x % WARP;
    load_matrices<transposed>(block, rows_first ? address(lane % 16, lane / 16)
                                                : address(lane / 16 * 8 + lane % 8, lane / 8 % 2));
}

template <bool transposed = false, typename Address>
__device__ inline void read_left(Block &a, Address address) {
    read_block<transposed>(a, address, !transposed);
}

template <bool transposed = false, typename Address>
__device__ inline void read_right(Block &b, Address address) {
    read_block<!transposed>(b, address, !transposed);
}

// The address function of block (down, across) of a matrix that is laid out by `swizzled`.
__device__ inline auto swizzled_block(uint32_t matrix, int down, int across) {
    return [=](int row, int chunk) {
        return matrix + down * swizzled(16, 0) + swizzled(row, 2 * across + chunk);
    };
}

// In global memory, a lane moves eight adjacent values of a block: those at chunk_row() and chunk_col().

__device__ inline int chunk_row() {
    return threadIdx.x % WARP / 4 + threadIdx.x % 2 * 8;
}

__device__ inline int chunk_col() {
    return threadIdx.x % 4 / 2 * 8;
}

// The four lanes of a row trade their words as a 4 x 4 matrix is transposed.
__device__ inline void trade_words(Block &words) {
#pragma unroll
    for (int step = 0; step < 4; step++) {
        int bit = 1 + step / 2, low = step % 2 * (3 - bit);
        bool upper = threadIdx.x & bit;
        uint32_t got = __shfl_xor_sync(ALL_LANES, upper ? words[low] : words[low + bit], bit);
        words[low] = upper ? got : words[low];
        words[low + bit] = upper ? words[low + bit] : got;
    }
}

// Zeros unless `valid`.
__device__ inline uint4 load_chunk(const bf16 *from, bool valid) {
    return valid ? *reinterpret_cast<const uint4 *>(from) : uint4{};
}

__device__ inline void chunk_to_left(Block &a, uint4 chunk) {
    a[0] = chunk.x, a[1] = chunk.y, a[2] = chunk.z, a[3] = chunk.w;
    trade_words(a);
}

// Rounds a block of sums, and stores this lane's chunk of it if `valid`.
__device__ inline void store_chunk(bf16 *to, bool valid, const float *sums) {
    Block pairs;
#pragma unroll
    for (int n = 0; n < 4; n++) pairs[n] = pack_bf16(sums[2 * n], sums[2 * n + 1]);
    trade_words(pairs);
    // The compiler would split an assignment into four stores.
    if (valid) __stwb(reinterpret_cast<uint4 *>(to), {pairs[0], pairs[1], pairs[2], pairs[3]});
}

} // namespace portable
