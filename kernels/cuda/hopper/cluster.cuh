// Thin wrappers of the PTX with which the thread blocks of a cluster reach each other's shared memory.
#pragma once

#include "kernels/cuda/hopper/ptx.cuh"

// As __syncthreads, but for the whole cluster. Peers may then use the barriers that were made before it.
__device__ inline void sync_cluster() {
    asm volatile("fence.mbarrier_init.release.cluster;\n"
                 "barrier.cluster.arrive.relaxed.aligned;\n"
                 "barrier.cluster.wait.aligned;" ::
                     : "memory");
}

// Where the thread block of that rank has what this one has at `own`.
__device__ inline uint32_t peer_address(const void *own, int rank) {
    uint32_t address;
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(own)), "r"(rank));
    return address;
}

__device__ inline void peer_arrive(uint32_t barrier) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// Counts towards the bytes that the peer's barrier expects. The cluster needs two thread blocks or more.
__device__ inline void peer_store(uint32_t to, float4 four, uint32_t barrier) {
    asm volatile(
        "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, [%5];" ::"r"(
            to),
        "f"(four.x), "f"(four.y), "f"(four.z), "f"(four.w), "r"(barrier)
        : "memory");
}
