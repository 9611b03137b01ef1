#include "kernels/cuda/path.cuh"

#include <cstdlib>
#include <string>

namespace {

__global__ void probe() {}

bool build_suits_gpu() {
    cudaFuncAttributes attributes;
    cudaFuncGetAttributes(&attributes, probe);
    cudaError_t status = cudaGetLastError();
    return status != cudaErrorNoKernelImageForDevice && status != cudaErrorInvalidDeviceFunction &&
           status != cudaErrorUnsupportedPtxVersion;
}

const Path *hopper_path([[maybe_unused]] const cudaDeviceProp &properties) {
#ifdef QHOST_HAS_HOPPER
    if (properties.major == 9 && properties.minor == 0) return hopper::path();
#endif
    return nullptr;
}

} // namespace

bool choose_path(CudaBackend &gpu, const cudaDeviceProp &properties) {
    const char *variable = getenv("QHOST_KERNELS");
    std::string wanted = variable && *variable ? variable : "auto";
    if (wanted != "auto" && wanted != "portable")
        gpu.fail("QHOST_KERNELS must be auto or portable, got '%.100s'", variable);
    else if (properties.major < 8)
        gpu.fail("%.100s has compute capability %d.%d, but qhost needs 8.0 or later", properties.name,
                 properties.major, properties.minor);
    else if (!build_suits_gpu())
        gpu.fail("%.80s has compute capability %d.%d, but this qhost was built for " QHOST_CUDA_TARGETS
                 "; configure it with -DQHOST_CUDA_TARGETS=all",
                 properties.name, properties.major, properties.minor);
    const Path *fastest = wanted == "auto" ? hopper_path(properties) : nullptr;
    gpu.path = fastest ? fastest : portable::path();
    gpu.kernels = fastest ? "hopper" : "portable";
    return !gpu.failed;
}
