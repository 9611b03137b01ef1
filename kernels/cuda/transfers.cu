// Copies between the host and the GPU. Those of a decoding step go through pinned memory, so that the host
// can queue the next step while this one runs.
#include <cstring>
#include <list>

#include "kernels/cuda/context.cuh"

namespace {

// The driver queues a copy of up to SMALL_BYTES without waiting. No decoding step copies over STAGED_BYTES.
constexpr size_t SMALL_BYTES = 64 << 10, STAGED_BYTES = 4 << 20;
constexpr int STAGES = 4;

// Pinned host memory, and the end of the last copy that used it.
struct Pinned {
    void *host = nullptr;
    size_t capacity = 0;
    cudaEvent_t copied = nullptr;

    Pinned() = default;
    Pinned(const Pinned &) = delete;
    ~Pinned() {
        cudaFreeHost(host);
        if (copied) cudaEventDestroy(copied);
    }

    bool reserve(size_t bytes) {
        if (bytes <= capacity) return true;
        cudaFreeHost(host);
        bool ok = cudaMallocHost(&host, bytes) == cudaSuccess &&
                  (copied || cudaEventCreateWithFlags(&copied, cudaEventDisableTiming) == cudaSuccess);
        if (!ok) {
            host = nullptr;
            cudaGetLastError();
        }
        capacity = ok ? bytes : 0;
        return ok;
    }

    void queue_copy(CudaBackend &gpu, void *to, const void *from, size_t bytes, const char *what) {
        gpu.check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, gpu.stream), what);
        gpu.check(cudaEventRecord(copied, gpu.stream), what);
    }
};

} // namespace

struct Download {
    Pinned memory;
    size_t bytes = 0; // 0 while it is free
};

struct Transfers {
    Pinned stages[STAGES];
    int uploads = 0;
    std::list<Download> downloads;
};

namespace {

Transfers &transfers_of(CudaBackend &gpu) {
    if (!gpu.transfers) gpu.transfers = new Transfers();
    return *gpu.transfers;
}

// The driver stages pageable memory before it returns, so `host` is free either way.
void upload(Backend *backend, void *memory, const void *host, size_t bytes) {
    CudaBackend &gpu = cuda(backend);
    if (gpu.capturing) return gpu.fail("a graph can't hold an upload");
    Transfers &transfers = transfers_of(gpu);
    Pinned &stage = transfers.stages[transfers.uploads];
    if (bytes <= SMALL_BYTES || bytes > STAGED_BYTES || !stage.reserve(STAGED_BYTES)) {
        gpu.check(cudaMemcpyAsync(memory, host, bytes, cudaMemcpyHostToDevice, gpu.stream), "upload");
        return;
    }
    transfers.uploads = (transfers.uploads + 1) % STAGES;
    gpu.check(cudaEventSynchronize(stage.copied), "an earlier operation");
    memcpy(stage.host, host, bytes);
    stage.queue_copy(gpu, memory, stage.host, bytes, "upload");
}

void download(Backend *backend, void *host, const void *memory, size_t bytes) {
    CudaBackend &gpu = cuda(backend);
    gpu.announce_wait(true);
    gpu.check(cudaMemcpyAsync(host, memory, bytes, cudaMemcpyDeviceToHost, gpu.stream), "download");
    gpu.drain();
}

Download *start_download(Backend *backend, const void *memory, size_t bytes) {
    CudaBackend &gpu = cuda(backend);
    std::list<Download> &all = transfers_of(gpu).downloads;
    auto free = all.begin();
    while (free != all.end() && free->bytes) ++free;
    Download &download = free != all.end() ? *free : all.emplace_back();
    if (!download.memory.reserve(ceil_div(bytes, SMALL_BYTES) * SMALL_BYTES)) return nullptr;
    download.bytes = bytes;
    download.memory.queue_copy(gpu, download.memory.host, memory, bytes, "download");
    return &download;
}

const char *finish_download(Backend *backend, void *host, Download *download) {
    CudaBackend &gpu = cuda(backend);
    gpu.announce_wait(true);
    gpu.check(cudaEventSynchronize(download->memory.copied), "an earlier operation");
    gpu.announce_wait(false);
    memcpy(host, download->memory.host, download->bytes);
    download->bytes = 0;
    return gpu.take_failure();
}

} // namespace

void CudaBackend::close_transfers() {
    delete transfers;
}

void cuda_add_transfer_ops(BackendOps &ops) {
    ops.upload = upload;
    ops.download = download;
    ops.start_download = start_download;
    ops.finish_download = finish_download;
}
