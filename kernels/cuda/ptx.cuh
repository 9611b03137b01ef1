// Thin wrappers of the PTX that every GPU from sm_80 has.
// Shared memory is addressed by its 32-bit offset, which `shared_address` gives.
#pragma once

#include <cstdint>

constexpr int WARPGROUP = 128; // four warps, which together hold the sums of 64 rows

__device__ inline uint32_t shared_address(const void *pointer) {
    return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// The byte offset of a 16-byte chunk in a tile of 128-byte rows with the 128-byte swizzle, which TMA writes
// and wgmma reads. The tile is 1024-byte aligned.
__host__ __device__ constexpr uint32_t swizzled(int row, int chunk) {
    return row * 128 + (chunk ^ (row & 7)) * 16;
}

// Tells the compiler that every lane holds the same value.
__device__ inline int warp_uniform(int value) {
    return __shfl_sync(0xFFFFFFFF, value, 0);
}

// Barrier 0 belongs to __syncthreads.
__device__ inline void sync_threads(int barrier, int threads) {
    asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// Counts that the blocks of one launch wait for

__device__ inline void add_release(unsigned *count, unsigned more) {
    asm volatile("red.release.gpu.global.add.u32 [%0], %1;" ::"l"(count), "r"(more) : "memory");
}

__device__ inline unsigned load_acquire(const unsigned *count) {
    unsigned value;
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(count) : "memory");
    return value;
}

__device__ inline void prefetch(const void *address) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// Reads a kernel's parameter past the constant cache, which serves one address at a time.
__device__ inline uint4 load_generic(const uint4 *from) {
    uint4 v;
    asm volatile("ld.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "l"(from));
    return v;
}

// Copies of 16 bytes a thread

// Reads only the first `bytes`, and writes zeros for the rest.
__device__ inline void copy_async_part(uint32_t to, const void *from, int bytes) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes) : "memory");
}

__device__ inline void copy_async(uint32_t to, const void *from, bool valid = true) {
    copy_async_part(to, from, valid ? 16 : 0);
}

__device__ inline void copy_async_commit() {
    asm volatile("cp.async.commit_group;" ::: "memory");
}

template <int pending>
__device__ inline void copy_async_wait() {
    asm volatile("cp.async.wait_group %0;" ::"n"(pending) : "memory");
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
