// Launching kernels, in order or overlapped.
//
// A decoding step is a thousand kernels of a few microseconds each. An overlapped one starts while those
// before it still run (programmatic dependent launch), which hides its launch and lets it fetch its weights.
#pragma once

#include "kernels/cuda/context.cuh"

// An overlapped kernel calls this first.
__device__ inline void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Until it has called this, an overlapped kernel may read only weights, uploads and a Segment's settled keys,
// and write only the counters that deal out its tiles. No overlapped kernel writes weights.
__device__ inline void wait_for_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// For a kernel with nothing to do meanwhile.
__device__ inline void overlap_launch() {
    let_next_kernel_start();
    wait_for_earlier_kernels();
}

struct Launch {
    const char *name;
    const void *kernel;
    dim3 grid, block;
    size_t shared_bytes;
    bool overlapped;
};

void launch_kernel(CudaBackend &gpu, const Launch &launch, void **arguments);

template <typename... Parameters>
struct Converted {
    static void launch(CudaBackend &gpu, const Launch &launch, const Parameters &...arguments) {
        const void *addresses[] = {&arguments...};
        launch_kernel(gpu, launch, const_cast<void **>(addresses));
    }
};

template <typename... Parameters, typename... Arguments>
void launch(CudaBackend &gpu, const char *name, void (*kernel)(Parameters...), dim3 grid, dim3 block,
            size_t shared_bytes, const Arguments &...arguments) {
    Converted<Parameters...>::launch(gpu, {name, (void *)kernel, grid, block, shared_bytes, false},
                                     arguments...);
}

// The kernel must call wait_for_earlier_kernels. Where its code is older than sm_90's, this is `launch`.
template <typename... Parameters, typename... Arguments>
void launch_overlapped(CudaBackend &gpu, const char *name, void (*kernel)(Parameters...), dim3 grid,
                       dim3 block, size_t shared_bytes, const Arguments &...arguments) {
    Converted<Parameters...>::launch(gpu, {name, (void *)kernel, grid, block, shared_bytes, true},
                                     arguments...);
}
