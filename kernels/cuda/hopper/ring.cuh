// A ring of stages in shared memory. One warpgroup, the loader, fills them in turn with cp.async, since keys
// are scattered over pages. The others read them in the same order.
#pragma once

#include "kernels/cuda/attention/softmax.cuh"
#include "kernels/cuda/both/this_path.cuh"
#include "kernels/cuda/portable/mma.cuh"

namespace hopper {

// One lane frees a stage for its warp, which racecheck can't follow. So where threads read a stage with
// ordinary loads, which it watches, they all do.
template <typename Stage, int STAGES, bool ALL_FREE = false>
struct Ring {
    Stage stages[STAGES];
    uint64_t filled[STAGES], freed[STAGES];

    // Follow it with __syncthreads.
    __device__ void init(int reading_warpgroups) {
        if (threadIdx.x >= STAGES) return;
        mbarrier_init(shared_address(&filled[threadIdx.x]), WARPGROUP);
        mbarrier_init(shared_address(&freed[threadIdx.x]),
                      reading_warpgroups * WARPGROUP / (ALL_FREE ? 1 : WARP));
    }

    // A warpgroup's place in the ring.
    struct Cursor {
        Ring &ring;
        int index = 0;
        uint32_t lap = 0; // its parity

        __device__ Stage &advance() {
            Stage &stage = ring.stages[index];
            if (++index == STAGES) index = 0, lap ^= 1;
            return stage;
        }

        // `start_copies(stage)` runs once the next stage is free.
        template <typename StartCopies>
        __device__ void fill(StartCopies start_copies) {
            uint32_t barrier = shared_address(&ring.filled[index]);
            mbarrier_wait(shared_address(&ring.freed[index]), lap ^ 1);
            start_copies(advance());
            mbarrier_arrive_after_copies(barrier);
        }

        // A loader must outlive its copies.
        __device__ void finish_filling() const {
            copy_async_commit();
            copy_async_wait<0>();
        }

        // Waits for the next stage, which the warp must free in turn.
        __device__ int take() {
            int taken = warp_uniform(index); // so that wgmma's descriptors stay in uniform registers
            mbarrier_wait(shared_address(&ring.filled[index]), lap);
            advance();
            return taken;
        }

        __device__ void free(int taken) const {
            __syncwarp();
            if (ALL_FREE || elect_one()) mbarrier_arrive(shared_address(&ring.freed[taken]));
        }

        __device__ Stage &operator[](int taken) const {
            return ring.stages[taken];
        }
    };
};

// Of a kernel with two reading warpgroups and a loader.
constexpr int READERS = 2, RING_THREADS = (READERS + 1) * WARPGROUP;
constexpr int READER_REGISTERS = 232, LOADER_REGISTERS = 40;

// The assembler would move a wait for matmuls up, past the work that should run meanwhile. It moves nothing
// past this branch, which is never taken. Give it the work's last result.
__device__ inline void finish_first(float never_negative) {
    if (__any_sync(ALL_LANES, never_negative < 0)) __trap();
}

template <int COUNT>
__device__ inline void rescale(Sums (&sums)[COUNT], const float (&factors)[2]) {
#pragma unroll
    for (int i = 0; i < COUNT * 2 * PAIRS; i++) {
        float &sum = sums[i / (2 * PAIRS)][i % (2 * PAIRS)];
        sum = __fmul_rn(sum, factors[i / 2 % 2]);
    }
}

// The row of a warpgroup's sums that this thread stores.
__device__ inline int stored_row() {
    return threadIdx.x % WARPGROUP / WARP * 16 + portable::chunk_row();
}

// Rounds the sums, and stores the first `cols` of the thread's stored_row.
template <int COUNT>
__device__ inline void store_row(bf16 *row, int cols, const Sums (&sums)[COUNT]) {
#pragma unroll
    for (int i = 0; i < 4 * COUNT; i++) {
        int col = 16 * i + portable::chunk_col();
        portable::store_chunk(row + col, col < cols, &sums[i / 4][i % 4 * 8]);
    }
}

// Stores the thread's columns of its row r, unrounded.
template <int COUNT>
__device__ inline void store_row_pairs(float *row, int r, const Sums (&sums)[COUNT]) {
#pragma unroll
    for (int n = r; n < COUNT * PAIRS; n += 2) {
        const float *pair = &sums[n / PAIRS][n % PAIRS * 2];
        *reinterpret_cast<float2 *>(row + pair_col(n)) = {pair[0], pair[1]};
    }
}

} // namespace hopper
