// Matmuls of panels on wgmma.
#pragma once

#include "kernels/cuda/hopper/wgmma.cuh"
#include "kernels/cuda/panel.cuh"

namespace hopper {

constexpr size_t SHARED_BYTES = 227 << 10; // of a thread block
constexpr bool BACKGROUND_PRODUCTS = true;

// Waits for all but the thread's last PENDING groups of copies. After a barrier, wgmma can read them.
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

__device__ inline void write_operand(Panel &panel, const Operand &operand) {
    int row = threadIdx.x % WARPGROUP / 32 * 16 + threadIdx.x % 16, half = threadIdx.x % 32 / 16;
#pragma unroll
    for (int step = 0; step < 4; step++)
        store_matrices(panel.address(row, 2 * step + half), operand.steps[step]);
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

// As store_pairs, but adds. The thread is the only writer: an atomic just doesn't wait for the old value.
template <typename Place>
__device__ inline void add_pairs(Place place, const Sums &sums) {
#pragma unroll
    for (int n = 0; n < PAIRS; n++)
        if (float2 *to = place(n)) atomicAdd(to, {sums[2 * n], sums[2 * n + 1]});
}

// Matmuls. They run in the background, from begin_matmuls until finish_matmuls. To do other work
// meanwhile, call commit_matmuls before it and await_matmuls after it.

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

template <int COUNT>
__device__ inline void pin(Operand (&operands)[COUNT]) {
#pragma unroll
    for (Operand &panel : operands) pin(panel);
}

template <typename... Registers>
__device__ inline void begin_matmuls(Registers &...registers) {
    (pin(registers), ...);
    wgmma_fence();
}

__device__ inline void commit_matmuls() {
    wgmma_commit();
}

// All but the last PENDING commits.
template <int PENDING = 0, typename... Registers>
__device__ inline void await_matmuls(Registers &...registers) {
    wgmma_wait<PENDING>();
    (pin(registers), ...);
}

template <typename... Registers>
__device__ inline void finish_matmuls(Registers &...registers) {
    commit_matmuls();
    await_matmuls(registers...);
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

template <int COUNT>
__device__ inline void multiply_transposed(Sums &sums, const Operand *a, const Panel *b) {
    uint64_t right = wgmma_descriptor(b->address());
#pragma unroll
    for (int step = 0; step < 4 * COUNT; step++)
        Wgmma<PANEL>::multiply(sums, a[step / 4].steps[step % 4],
                               right + step / 4 * (sizeof(Panel) / 16) + step % 4 * 2, step > 0);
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

// sums += a^T b, over the first ROWS rows of the panels at these addresses.
template <int ROWS>
__device__ inline void multiply_columns(Sums &sums, uint32_t a, uint32_t b) {
    uint64_t left = wgmma_descriptor(a), right = wgmma_descriptor(b);
#pragma unroll
    for (int r = 0; r < ROWS; r += 16)
        Wgmma<PANEL>::multiply<Major::MN, Major::MN>(sums, left + r * 128 / 16, right + r * 128 / 16);
}

} // namespace hopper
