// Launching kernels whose shared memory is too large to be static.
#pragma once

#include "kernels/cuda/context.cuh"

template <typename... Parameters, typename... Arguments>
void launch(CudaBackend &gpu, const char *name, void (*kernel)(Parameters...), dim3 grid, int threads,
            size_t shared_bytes, const Arguments &...arguments) {
    if (shared_bytes &&
        cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, (int)shared_bytes)) {
        gpu.fail("%s can't have %zu KiB of shared memory: %s", name, shared_bytes >> 10,
                 cudaGetErrorString(cudaGetLastError()));
        return;
    }
    kernel<<<grid, threads, shared_bytes, gpu.stream>>>(arguments...);
    gpu.check_launch(name);
}
