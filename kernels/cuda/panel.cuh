// 64 x 64 matrices, the unit of attention and of weight gradients: bf16 panels in shared memory, and their
// counterparts in the registers of a warpgroup. A wider matrix is an array of them, padded with zeros.
#pragma once

#include "kernels/cuda/ptx.cuh"
#include "kernels/cuda/vector.cuh"

constexpr int PANEL = 64;

// Rows of eight 16-byte chunks, in wgmma's 128-byte swizzle.
struct alignas(1024) Panel {
    uint4 chunks[PANEL][8];

    __device__ uint4 *at(int row, int chunk) {
        return &chunks[row][chunk ^ (row & 7)];
    }

    __device__ uint32_t address(int row = 0, int chunk = 0) const {
        return shared_address(this) + swizzled(row, chunk);
    }
};

// A thread holds 16 pairs of adjacent columns. Pair n is in the thread's row n % 2, at pair_col(n).
constexpr int PAIRS = 16;
using Sums = float[2 * PAIRS];

// The same in bf16, as the left side of a matmul.
template <int COLS>
struct OperandOf {
    uint32_t steps[COLS / 16][4];

    __device__ uint32_t &operator[](int pair) {
        return steps[pair / 4][pair % 4];
    }
};
using Operand = OperandOf<PANEL>;

template <int COLS>
__device__ inline void round_to(OperandOf<COLS> &operand, const float (&sums)[COLS / 2]) {
#pragma unroll
    for (int n = 0; n < COLS / 4; n++) operand[n] = pack_bf16(sums[2 * n], sums[2 * n + 1]);
}

__device__ inline int warpgroup_index() {
    return warp_uniform(threadIdx.x / WARPGROUP);
}

__device__ inline int thread_row(int which) {
    return threadIdx.x % WARPGROUP / 32 * 16 + threadIdx.x % 32 / 4 + 8 * which;
}

__device__ inline int pair_col(int pair) {
    return pair / 2 * 8 + threadIdx.x % 4 * 2;
}

// Over the four threads that share a row.
template <typename Combine>
__device__ inline float row_reduce(float value, Combine combine) {
    return warp_reduce<4>(value, combine);
}

// Between global and shared memory. Each thread of a warpgroup moves one chunk of four rows, all among the
// 16 rows whose sums its warp holds.

constexpr int COPIED_ROWS = 4;

__device__ inline int copied_row(int i) {
    return threadIdx.x % WARPGROUP / 32 * 16 + threadIdx.x % 32 / 8 + 4 * i;
}

// A thread's chunk of each of those rows, in the first panel of a matrix in global memory. Columns past a
// row's end read as zeros, and are never written.
struct RowPointers {
    bf16 *chunks[COPIED_ROWS];
    int cols_left[COPIED_ROWS];

    static __device__ int col() {
        return threadIdx.x % 8 * 8;
    }

    // An absent row has no columns.
    __device__ void set(int i, bf16 *row, int cols) {
        chunks[i] = row + col();
        cols_left[i] = cols - col();
    }
};

// Starts copying the matrix's panel number `p`.
__device__ inline void start_load(Panel &panel, const RowPointers &source, int p = 0) {
#pragma unroll
    for (int i = 0; i < COPIED_ROWS; i++)
        copy_async(panel.address(copied_row(i), threadIdx.x % 8), source.chunks[i] + p * PANEL,
                   p * PANEL < source.cols_left[i]);
}

template <int COUNT>
__device__ inline void start_load(Panel (&panels)[COUNT], const RowPointers &source) {
#pragma unroll
    for (int p = 0; p < COUNT; p++) start_load(panels[p], source, p);
}

// Only the thread's row i.
template <int COUNT>
__device__ inline void start_row_load(Panel (&panels)[COUNT], const RowPointers &source, int i) {
#pragma unroll
    for (int p = 0; p < COUNT; p++)
        copy_async(panels[p].address(copied_row(i), threadIdx.x % 8), source.chunks[i] + p * PANEL,
                   p * PANEL < source.cols_left[i]);
}

// Between shared memory and registers. A warp touches only its own 16 rows, unless it transposes.

__device__ inline void read_operand(Operand &operand, Panel &panel) {
    int row = threadIdx.x % WARPGROUP / 32 * 16 + threadIdx.x % 16, half = threadIdx.x % 32 / 16;
#pragma unroll
    for (int step = 0; step < 4; step++)
        load_matrices(operand.steps[step], panel.address(row, 2 * step + half));
}

__device__ inline void read_transposed(Operand &operand, Panel &panel) {
    int lane = threadIdx.x % 32, row = lane / 16 * 8 + lane % 8;
    int chunk = threadIdx.x % WARPGROUP / 32 * 2 + lane / 8 % 2;
#pragma unroll
    for (int step = 0; step < 4; step++)
        load_matrices<true>(operand.steps[step], panel.address(16 * step + row, chunk));
}

// Stores each pair at the float2 that place(pair) points to, unless that is null.
template <typename Place>
__device__ inline void store_pairs(Place place, const Sums &sums) {
#pragma unroll
    for (int n = 0; n < PAIRS; n++)
        if (float2 *to = place(n)) *to = {sums[2 * n], sums[2 * n + 1]};
}
