// Matmuls of panels on mma.sync: what both/ needs of hopper/panel_matmuls.cuh, which describes each.
// Every warp multiplies its own 16 rows, and has finished when a call returns.
#pragma once

#include "kernels/cuda/panel.cuh"
#include "kernels/cuda/portable/mma.cuh"

namespace portable {

constexpr size_t SHARED_BYTES = 99 << 10; // of a thread block on sm_86, sm_89 and sm_120, which have least
constexpr bool BACKGROUND_PRODUCTS = false;

template <int PENDING = 0>
__device__ inline void finish_loads() {
    copy_async_wait<PENDING>();
}

template <typename Place>
__device__ inline void add_pairs(Place place, Sums &sums) {
#pragma unroll
    for (int n = 0; n < PAIRS; n++) {
        float2 old = place(n) ? *place(n) : float2{};
        sums[2 * n] += old.x, sums[2 * n + 1] += old.y;
    }
    store_pairs(place, sums);
}

template <typename... Registers>
__device__ inline void begin_matmuls(Registers &...) {}
__device__ inline void commit_matmuls() {}
template <typename... Registers>
__device__ inline void await_matmuls(Registers &...) {}
template <typename... Registers>
__device__ inline void finish_matmuls(Registers &...) {}

__device__ inline void clear(Sums &sums) {
#pragma unroll
    for (float &sum : sums) sum = 0;
}

// sums += a times rows [16 step, 16 step + 16) of the panel at `b`, or of its transpose.
template <bool transposed>
__device__ inline void add_step(Sums &sums, const Block &a, uint32_t b, int step) {
#pragma unroll
    for (int i = 0; i < 4; i++) {
        Block right;
        read_right<transposed>(right, transposed ? swizzled_block(b, i, step) : swizzled_block(b, step, i));
        mma(sums + 8 * i, a, right);
    }
}

template <int COUNT>
__device__ inline void multiply_transposed(Sums &sums, const Panel *a, const Panel *b) {
    clear(sums);
#pragma unroll
    for (int step = 0; step < 4 * COUNT; step++) {
        Block left;
        read_left(left, swizzled_block(a[step / 4].address(), threadIdx.x % WARPGROUP / WARP, step % 4));
        add_step<true>(sums, left, b[step / 4].address(), step % 4);
    }
}

template <int COUNT>
__device__ inline void multiply(Sums *sums, const Operand &a, const Panel *b, bool accumulate = true) {
#pragma unroll
    for (int p = 0; p < COUNT; p++) {
        if (!accumulate) clear(sums[p]);
#pragma unroll
        for (int step = 0; step < 4; step++) add_step<false>(sums[p], a.steps[step], b[p].address(), step);
    }
}

template <int ROWS>
__device__ inline void multiply_columns(Sums &sums, uint32_t a, uint32_t b) {
#pragma unroll
    for (int step = 0; step < ROWS / 16; step++) {
        Block left;
        read_left<true>(left, swizzled_block(a, step, threadIdx.x % WARPGROUP / WARP));
        add_step<false>(sums, left, b, step);
    }
}

} // namespace portable
