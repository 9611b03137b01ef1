// Finds the best few of many floats without sorting them: a radix search by one thread block.
#pragma once

#include "kernels/cuda/vector.cuh"

constexpr int SEARCH_THREADS = 1024;

// Unsigned, and in the floats' order. Both zeros have one rank.
__device__ inline uint32_t rank_of(float value) {
    uint32_t bits = __float_as_uint(__fadd_rn(value, 0));
    return bits >> 31 ? ~bits : bits | 1u << 31;
}

// Over this lane and the lower ones.
template <typename T>
__device__ T warp_running_sum(T value) {
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
        T lower = __shfl_up_sync(ALL_LANES, value, distance);
        if (threadIdx.x % 32 >= distance) value += lower;
    }
    return value;
}

// Over the block's earlier warps, which are 32 at most. Every lane passes its warp's value.
__device__ inline uint32_t sum_of_earlier_warps(uint32_t value) {
    __shared__ uint32_t values[32];
    int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    __syncthreads();
    if (lane == 0) values[warp] = value;
    __syncthreads();
    return __reduce_add_sync(ALL_LANES, lane < warp ? values[lane] : 0);
}

struct Threshold {
    uint32_t rank;
    uint32_t missing; // the weight that the higher ranks leave for this one to supply
};

// The highest rank at and above which the items weigh at least `wanted` (above 0), or rank 0 if all weigh
// less. `for_each(visit)` calls visit(rank, weight) on the thread's share of the items. The weights are
// integers, so their sums don't depend on the order; their total must fit.
template <typename ForEach>
__device__ Threshold find_threshold(uint32_t wanted, ForEach for_each) {
    constexpr int DIGIT_BITS = 11, BINS = 1 << DIGIT_BITS;
    static_assert(BINS == 2 * SEARCH_THREADS);
    __shared__ uint32_t bins[BINS];
    __shared__ Threshold narrowed;
    Threshold found = {0, wanted};
    uint32_t known = 0; // the bits of found.rank that are settled
    int high_bin = BINS - 1 - 2 * threadIdx.x;

    for (int shift = 32 - DIGIT_BITS; known != ~0u; shift = max(shift - DIGIT_BITS, 0)) {
        bins[high_bin] = bins[high_bin - 1] = 0;
        __syncthreads();
        for_each([&](uint32_t rank, uint32_t weight) {
            if ((rank & known) == found.rank && weight) atomicAdd(&bins[rank >> shift & (BINS - 1)], weight);
        });
        __syncthreads();
        if (threadIdx.x == 0) narrowed = found;

        uint32_t high = bins[high_bin], both = high + bins[high_bin - 1], running = warp_running_sum(both);
        uint32_t above = sum_of_earlier_warps(__shfl_sync(ALL_LANES, running, 31)) + running - both;
        if (above < found.missing && found.missing <= above + both) {
            bool in_high = found.missing <= above + high;
            narrowed = {found.rank | (uint32_t)(high_bin - !in_high) << shift,
                        found.missing - above - (in_high ? 0 : high)};
        }
        __syncthreads();
        found = narrowed;
        known = ~0u << shift;
    }
    return found;
}
