// 64 x 64 matrices, the unit of every product in attention: bf16 panels in shared memory, and their
// counterparts in the registers of a warpgroup. A wider matrix is an array of them, padded with zeros.
#pragma once

#include "kernels/cuda/vector.cuh"
#include "kernels/cuda/wgmma.cuh"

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

// The same in bf16, as the left side of a product.
struct Operand {
    uint32_t steps[4][4];

    __device__ uint32_t &operator[](int pair) {
        return steps[pair / 4][pair % 4];
    }
};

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

    // An absent row has no columns.
    __device__ void set(int i, bf16 *row, int cols) {
        int col = threadIdx.x % 8 * 8;
        chunks[i] = row + col;
        cols_left[i] = cols - col;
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

// Waits for all but the thread's last PENDING groups of copies. A barrier then shows them to the tensor
// cores.
template <int PENDING = 0>
__device__ inline void finish_loads() {
    copy_async_wait<PENDING>();
    fence_async_proxy();
}

__device__ inline void store(const RowPointers &target, int p, Panel &panel) {
    uint4 chunks[COPIED_ROWS];
#pragma unroll
    for (int i = 0; i < COPIED_ROWS; i++) chunks[i] = *panel.at(copied_row(i), threadIdx.x % 8);
#pragma unroll
    for (int i = 0; i < COPIED_ROWS; i++)
        if (p * PANEL < target.cols_left[i])
            __stwb(reinterpret_cast<uint4 *>(target.chunks[i] + p * PANEL), chunks[i]);
}

// Between shared memory and registers. A warp touches only its own 16 rows, unless it transposes.

__device__ inline void write_operand(Panel &panel, const Operand &operand) {
    int row = threadIdx.x % WARPGROUP / 32 * 16 + threadIdx.x % 16, half = threadIdx.x % 32 / 16;
#pragma unroll
    for (int step = 0; step < 4; step++)
        store_matrices(panel.address(row, 2 * step + half), operand.steps[step]);
}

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

// Stores sums * factors[row] as COUNT panels from number `first`, by way of the same panels of `staging`.
template <int COUNT>
__device__ inline void store_sums(const RowPointers &target, int first, const Sums *sums,
                                  const float (&factors)[2], Panel *staging) {
#pragma unroll
    for (int p = 0; p < COUNT; p++) {
        Operand rounded;
#pragma unroll
        for (int n = 0; n < PAIRS; n++)
            rounded[n] = pack_bf16(sums[p][2 * n] * factors[n % 2], sums[p][2 * n + 1] * factors[n % 2]);
        write_operand(staging[first + p], rounded);
    }
    __syncwarp();
#pragma unroll
    for (int p = 0; p < COUNT; p++) store(target, first + p, staging[first + p]);
}

// Products. They run in the background, from begin_products until finish_products. To do other work
// meanwhile, call wgmma_commit before it and await_products after it.

// Keeps the compiler from moving a use of these registers across this point.
__device__ inline void pin(Sums &sums) {
    wgmma_pin(sums);
}

__device__ inline void pin(Operand &operand) {
#pragma unroll
    for (auto &step : operand.steps) wgmma_pin(step);
}

template <int COUNT>
__device__ inline void pin(Sums (&sums)[COUNT]) {
#pragma unroll
    for (Sums &panel : sums) pin(panel);
}

template <typename... Registers>
__device__ inline void begin_products(Registers &...registers) {
    (pin(registers), ...);
    wgmma_fence();
}

template <typename... Registers>
__device__ inline void await_products(Registers &...registers) {
    wgmma_wait<0>();
    (pin(registers), ...);
}

template <typename... Registers>
__device__ inline void finish_products(Registers &...registers) {
    wgmma_commit();
    await_products(registers...);
}

// sums = a b^T, or with `accumulate`, sums += a b^T, for COUNT panels of each. Descriptors count chunks.
template <int COUNT>
__device__ inline void multiply_transposed(Sums &sums, const Panel *a, const Panel *b,
                                           bool accumulate = false) {
    uint64_t left = wgmma_descriptor(a->address()), right = wgmma_descriptor(b->address());
#pragma unroll
    for (int step = 0; step < 4 * COUNT; step++) {
        int offset = step / 4 * (sizeof(Panel) / 16) + step % 4 * 2;
        Wgmma<PANEL>::multiply(sums, left + offset, right + offset, accumulate || step > 0);
    }
}

// sums = a b, or with `accumulate`, sums += a b, for COUNT panels of each.
template <int COUNT>
__device__ inline void multiply(Sums *sums, const Operand &a, const Panel *b, bool accumulate = true) {
    if constexpr (COUNT > 4) {
        multiply<COUNT / 2>(sums, a, b, accumulate);
        multiply<COUNT - COUNT / 2>(sums + COUNT / 2, a, b + COUNT / 2, accumulate);
    } else if constexpr (COUNT > 0) {
        uint64_t right = wgmma_descriptor(b->address(), sizeof(Panel));
#pragma unroll
        for (int step = 0; step < 4; step++)
            Wgmma<COUNT * PANEL>::template multiply<Major::MN>(*sums, a.steps[step], right + 128 * step,
                                                               accumulate || step > 0);
    }
}
