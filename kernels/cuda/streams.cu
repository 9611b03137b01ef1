// The second stream, on which collectives run beside compute, and the names that a profiler shows.
#include <utility>

#include "kernels/cuda/context.cuh"

#if __has_include(<nvtx3/nvToolsExt.h>) // a package of its own in some toolkits
#include <nvtx3/nvToolsExt.h>
#define HAS_NVTX
#endif

namespace {

// It has the highest priority, so that a collective gets the multiprocessors that a kernel leaves.
bool open_other_stream(CudaBackend &gpu) {
    int least = 0, highest = 0;
    cudaDeviceGetStreamPriorityRange(&least, &highest);
    return gpu.check(cudaEventCreateWithFlags(&gpu.junction, cudaEventDisableTiming), "a second stream") &&
           gpu.check(cudaStreamCreateWithPriority(&gpu.other_stream, cudaStreamNonBlocking, highest),
                     "a second stream");
}

// Makes the other stream wait for what has been queued on this one.
void hand_over(CudaBackend &gpu) {
    gpu.check(cudaEventRecord(gpu.junction, gpu.stream), "a branch");
    gpu.check(cudaStreamWaitEvent(gpu.other_stream, gpu.junction), "a branch");
}

void branch(Backend *backend, BranchStep step) {
    CudaBackend &gpu = cuda(backend);
    if (!gpu.other_stream && !open_other_stream(gpu)) return;
    gpu.may_overlap = false;
    if (step != BRANCH_SWITCH) hand_over(gpu);
    if (step == BRANCH_FORK) return;
    std::swap(gpu.stream, gpu.other_stream);
    gpu.cuda_stream = gpu.stream;
}

} // namespace

void CudaBackend::close_streams() {
    if (junction) cudaEventDestroy(junction);
    if (other_stream) cudaStreamDestroy(other_stream);
    if (stream) cudaStreamDestroy(stream);
}

void cuda_add_stream_ops(BackendOps &ops) {
    ops.branch = branch;
#ifdef HAS_NVTX
    ops.name_range = [](const char *name) { name ? nvtxRangePushA(name) : nvtxRangePop(); };
#endif
}
