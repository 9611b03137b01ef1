// Thin wrappers of Hopper's PTX: barriers, asynchronous copies and matrix moves. wgmma.cuh has the products.
// Shared memory is addressed by its 32-bit offset, which `shared_address` gives.
#pragma once

#include <cuda.h>

#include <cstdint>

constexpr int WARPGROUP = 128;

__device__ inline uint32_t shared_address(const void *pointer) {
    return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// The byte offset of a 16-byte chunk in a tile of 128-byte rows with the 128-byte swizzle, which TMA writes
// and wgmma reads. The tile is 1024-byte aligned.
__host__ __device__ constexpr uint32_t swizzled(int row, int chunk) {
    return row * 128 + (chunk ^ (row & 7)) * 16;
}

// True in one lane, always the same. The whole warp calls it. The compiler keeps that lane's work scalar.
__device__ inline bool elect_one() {
    uint32_t elected;
    asm volatile("{\n.reg .pred one;\nelect.sync _|one, 0xFFFFFFFF;\nselp.b32 %0, 1, 0, one;\n}"
                 : "=r"(elected));
    return elected;
}

// Tells the compiler that every lane holds the same value.
__device__ inline int warp_uniform(int value) {
    return __shfl_sync(0xFFFFFFFF, value, 0);
}

// Barriers

// Barrier 0 belongs to __syncthreads.
__device__ inline void sync_threads(int barrier, int threads) {
    asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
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

// Copies of 16 bytes a thread

// Writes zeros, and reads nothing, unless `valid`.
__device__ inline void copy_async(uint32_t to, const void *from, bool valid = true) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(valid ? 16 : 0)
                 : "memory");
}

__device__ inline void copy_async_commit() {
    asm volatile("cp.async.commit_group;" ::: "memory");
}

template <int pending>
__device__ inline void copy_async_wait() {
    asm volatile("cp.async.wait_group %0;" ::"n"(pending) : "memory");
}

// Arrives, as one of the barrier's counted arrivals, once this thread's earlier copies have landed.
__device__ inline void copy_async_arrive(uint32_t barrier) {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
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

// Four 8x8 matrices of 16-bit values. Lane l gives the address of row l % 8 of matrix l / 8, and holds
// columns 2 (l % 4) and the next of row l / 4 of each matrix, or of its transpose.

template <bool transposed = false>
__device__ inline void load_matrices(uint32_t (&m)[4], uint32_t row) {
    if constexpr (transposed)
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
                     : "r"(row)
                     : "memory");
    else
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
                     : "r"(row)
                     : "memory");
}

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

// Registers move between warpgroups. The kernel needs __launch_bounds__(threads, blocks).

template <int registers>
__device__ inline void shrink_registers() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(registers));
}

template <int registers>
__device__ inline void grow_registers() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(registers));
}
