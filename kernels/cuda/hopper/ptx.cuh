// Thin wrappers of Hopper's PTX: barriers, asynchronous copies and matrix moves. wgmma.cuh has the matmuls.
#pragma once

#include <cuda.h>

#include "kernels/cuda/ptx.cuh"

// True in one lane, always the same. The whole warp calls it. The compiler keeps that lane's work scalar.
__device__ inline bool elect_one() {
    uint32_t elected;
    asm volatile("{\n.reg .pred one;\nelect.sync _|one, 0xFFFFFFFF;\nselp.b32 %0, 1, 0, one;\n}"
                 : "=r"(elected));
    return elected;
}

// Read afresh by each phase of a tile. Otherwise every phase's addresses are worked out once, and then
// held in registers that the sums need.
__device__ inline int fresh_lane() {
    int lane;
    asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
    return lane;
}

// As an instruction of its own, since a branch around each of these takes ptxas minutes.
__device__ inline void store_if(bool wanted, float *to, float value) {
    asm volatile(
        "{\n.reg .pred wanted;\nsetp.ne.b32 wanted, %0, 0;\n@wanted st.global.f32 [%1], %2;\n}" ::"r"(
            int(wanted)),
        "l"(to), "f"(value)
        : "memory");
}

// Barriers

// Counts towards another warpgroup's sync_threads, without waiting.
__device__ inline void arrive_threads(int barrier, int threads) {
    asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// Follow it with fence_async_proxy and __syncthreads.
__device__ inline void mbarrier_init(uint32_t barrier, int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

__device__ inline void mbarrier_arrive(uint32_t barrier) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// Arrives, and holds the phase open until bulk copies have delivered `bytes`.
__device__ inline void mbarrier_arrive_expecting(uint32_t barrier, uint32_t bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
                 : "memory");
}

// The same, without arriving.
__device__ inline void mbarrier_expect(uint32_t barrier, uint32_t bytes) {
    asm volatile("mbarrier.expect_tx.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

// Arrives once this thread's copy_async calls have finished.
__device__ inline void mbarrier_arrive_after_copies(uint32_t barrier) {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

// Waits for the end of the phase with this parity. On a fresh barrier, parity 1 passes at once.
__device__ inline void mbarrier_wait(uint32_t barrier, uint32_t parity) {
    asm volatile("{\n.reg .pred done;\n"
                 "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
                 "@!done bra again;\n}" ::"r"(barrier),
                 "r"(parity)
                 : "memory");
}

// Orders this thread's ordinary accesses to shared memory before those of wgmma and bulk copies.
__device__ inline void fence_async_proxy() {
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Bulk copies, which one thread issues

// Addresses and the size are multiples of 16.
__device__ inline void bulk_load(uint32_t to, const void *from, uint32_t bytes, uint32_t barrier) {
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(to),
        "l"(from), "r"(bytes), "r"(barrier)
        : "memory");
}

// One box of a three-dimensional tensor map, innermost coordinate first. What lies outside the tensor
// arrives as zeros, and counts towards the barrier's bytes.
__device__ inline void tma_load(uint32_t to, const CUtensorMap &map, int x, int y, int z, uint32_t barrier) {
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {%2, %3, %4}], [%5];" ::"r"(to),
                 "l"(&map), "r"(x), "r"(y), "r"(z), "r"(barrier)
                 : "memory");
}

__device__ inline void prefetch_tensor_map(const CUtensorMap &map) {
    asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// The inverse of load_matrices.
template <bool transposed = false>
__device__ inline void store_matrices(uint32_t row, const uint32_t (&m)[4]) {
    if constexpr (transposed)
        asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
                     "r"(m[0]), "r"(m[1]), "r"(m[2]), "r"(m[3])
                     : "memory");
    else
        asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row), "r"(m[0]),
                     "r"(m[1]), "r"(m[2]), "r"(m[3])
                     : "memory");
}

// Of an 8 x 8 matrix that is held as load_matrices leaves it.
__device__ inline uint32_t transpose_matrix(uint32_t pair) {
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
    return pair;
}

// Registers move between warpgroups. The kernel needs __launch_bounds__(threads, blocks).

template <int registers>
__device__ inline void shrink_registers() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(registers));
}

template <int registers>
__device__ inline void grow_registers() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(registers));
}
