#include "kernels/cuda/launch.cuh"

#include <unordered_map>

namespace {

// A process uses one GPU, so a kernel's attributes are asked for once.
cudaFuncAttributes *attributes_of(CudaBackend &gpu, const Launch &launch) {
    static std::unordered_map<const void *, cudaFuncAttributes> known;
    auto [entry, is_new] = known.try_emplace(launch.kernel);
    if (!is_new || gpu.check(cudaFuncGetAttributes(&entry->second, launch.kernel), launch.name))
        return &entry->second;
    known.erase(entry);
    return nullptr;
}

} // namespace

void launch_kernel(CudaBackend &gpu, const Launch &launch, void **arguments) {
    cudaFuncAttributes *attributes = attributes_of(gpu, launch);
    if (!attributes) return;
    int shared_bytes = int(launch.shared_bytes);
    if (shared_bytes > attributes->maxDynamicSharedSizeBytes) {
        if (cudaFuncSetAttribute(launch.kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes))
            return gpu.fail("%s can't have %d KiB of shared memory: %s", launch.name, shared_bytes >> 10,
                            cudaGetErrorString(cudaGetLastError()));
        attributes->maxDynamicSharedSizeBytes = shared_bytes;
    }

    bool overlapped = launch.overlapped && attributes->ptxVersion >= 90;
    cudaLaunchAttribute early = {cudaLaunchAttributeProgrammaticStreamSerialization};
    early.val.programmaticStreamSerializationAllowed = true;
    cudaLaunchConfig_t config = {launch.grid, launch.block, launch.shared_bytes,
                                 gpu.stream,  &early,       overlapped && gpu.may_overlap};
    gpu.check(cudaLaunchKernelExC(&config, launch.kernel, arguments), launch.name);
    gpu.may_overlap = overlapped;
}
