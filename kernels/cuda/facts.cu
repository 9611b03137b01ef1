// What the machine has, whether or not qhost can use it.
#include <cstdio>

#include "kernels/cuda/context.cuh"

CudaFacts cuda_facts(void) {
    CudaFacts facts = {QHOST_CUDA_TARGETS, CUDART_VERSION};
    cudaDriverGetVersion(&facts.driver);
    if (cudaGetDeviceCount(&facts.gpu_count) != cudaSuccess) facts.gpu_count = 0;
    return facts;
}

GpuFacts cuda_gpu_facts(int index) {
    cudaDeviceProp properties = {};
    cudaGetDeviceProperties(&properties, index);
    GpuFacts facts = {10 * properties.major + properties.minor, properties.totalGlobalMem};
    snprintf(facts.name, sizeof facts.name, "%.100s", properties.name);
    return facts;
}
