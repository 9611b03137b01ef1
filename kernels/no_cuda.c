// Takes the place of kernels/cuda in a build without the CUDA toolkit.
#include <stdio.h>

#include "kernels/backend.h"

Backend *cuda_backend_open(int device, char *why, size_t why_size) {
    (void)device;
    snprintf(why, why_size, "this qhost was built without CUDA");
    return NULL;
}

CudaFacts cuda_facts(void) {
    return (CudaFacts){""};
}

GpuFacts cuda_gpu_facts(int index) {
    (void)index;
    return (GpuFacts){0};
}
