// Launching kernels whose shared memory is one struct, too large to be static.
#pragma once

#include "kernels/cuda/context.cuh"

template <typename Shared>
__device__ inline Shared &shared_memory() {
    static_assert(sizeof(Shared) <= 227 << 10, "a thread block has 227 KiB of shared memory");
    extern __shared__ __align__(1024) char shared_bytes[];
    return *reinterpret_cast<Shared *>(shared_bytes);
}

template <typename... Parameters, typename... Arguments>
void launch(CudaBackend &gpu, const char *name, void (*kernel)(Parameters...), dim3 grid, int threads,
            size_t shared_bytes, const Arguments &...arguments) {
    if (shared_bytes)
        cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, (int)shared_bytes);
    kernel<<<grid, threads, shared_bytes, gpu.stream>>>(arguments...);
    gpu.check_launch(name);
}
