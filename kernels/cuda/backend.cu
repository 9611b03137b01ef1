// Opening a GPU, and its memory.
#include <algorithm>
#include <cstdarg>
#include <cstdio>
#include <new>
#include <utility>

#include "kernels/cuda/path.cuh"

void CudaBackend::fail(const char *format, ...) {
    if (failed) return;
    failed = true;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(failure, sizeof failure, format, arguments);
    va_end(arguments);
}

bool CudaBackend::check(cudaError_t status, const char *what) {
    if (status == cudaSuccess) return true;
    fail("CUDA failed in %s: %s", what, cudaGetErrorString(status));
    cudaGetLastError(); // or the next launch would report it again
    return false;
}

const char *CudaBackend::take_failure() {
    return std::exchange(failed, false) ? failure : nullptr;
}

void CudaBackend::drain() {
    announce_wait(true);
    check(cudaStreamSynchronize(stream), "an earlier operation");
    announce_wait(false);
}

namespace {

void *allocate(Backend *backend, size_t bytes) {
    void *memory = nullptr;
    cudaError_t status = cudaMalloc(&memory, std::max<size_t>(bytes, 1));
    if (status == cudaErrorMemoryAllocation)
        cudaGetLastError();
    else
        cuda(backend).check(status, "allocate");
    return status == cudaSuccess ? memory : nullptr;
}

void release(Backend *backend, void *memory) {
    if (!memory) return;
    CudaBackend &gpu = cuda(backend);
    gpu.drain();
    gpu.check(cudaFree(memory), "release");
}

size_t available(Backend *backend) {
    size_t free_bytes = 0, total_bytes = 0;
    cuda(backend).check(cudaMemGetInfo(&free_bytes, &total_bytes), "available");
    return free_bytes;
}

void zero(Backend *backend, void *memory, size_t bytes) {
    CudaBackend &gpu = cuda(backend);
    gpu.check(cudaMemsetAsync(memory, 0, bytes, gpu.stream), "zero");
}

const char *wait_for_stream(Backend *backend) {
    cuda(backend).drain();
    return cuda(backend).take_failure();
}

void close_backend(Backend *backend) {
    CudaBackend &gpu = cuda(backend);
    release(backend, gpu.scratch_memory);
    release(backend, gpu.counters);
    gpu.close_cublas();
    gpu.close_transfers();
    gpu.close_capture();
    gpu.close_streams();
    delete &gpu;
}

BackendOps make_ops() {
    BackendOps ops = {};
    ops.close = close_backend;
    ops.allocate = allocate;
    ops.release = release;
    ops.available = available;
    ops.zero = zero;
    ops.wait = wait_for_stream;
    cuda_add_transfer_ops(ops);
    cuda_add_stream_ops(ops);
    cuda_add_graph_ops(ops);
    cuda_add_attention_ops(ops);
    cuda_add_routing_ops(ops);
    cuda_add_head_ops(ops);
    cuda_add_weight_ops(ops);
    cuda_add_matmul_ops(ops);
    cuda_add_w4a4_ops(ops);
    cuda_add_row_ops(ops);
    cuda_add_layer_ops(ops);
    cuda_add_norm_ops(ops);
    cuda_add_gate_ops(ops);
    cuda_add_epilogue_ops(ops);
    cuda_add_delta_net_ops(ops);
    cuda_add_optimizer_ops(ops);
    return ops;
}

bool count_gpus(CudaBackend &gpu) {
    int driver = 0;
    cudaDriverGetVersion(&driver);
    cudaError_t status = cudaGetDeviceCount(&gpu.gpu_count);
    if (driver == 0)
        gpu.fail("no NVIDIA driver is installed");
    else if (status == cudaErrorInsufficientDriver)
        gpu.fail("the NVIDIA driver supports CUDA %d.%d, but this qhost was built with CUDA %d.%d",
                 driver / 1000, driver % 1000 / 10, CUDART_VERSION / 1000, CUDART_VERSION % 1000 / 10);
    else if (status != cudaSuccess)
        gpu.fail("no usable GPU: %s", cudaGetErrorString(status));
    else if (gpu.gpu_count < 1)
        gpu.fail("this machine has no GPU");
    return !gpu.failed;
}

// The driver's library is reached through the runtime, so the binary doesn't link it.
bool prepare_matmuls(CudaBackend &gpu) {
    void *encode = nullptr;
    cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &encode, 12000, cudaEnableDefault, nullptr);
    if (!encode) gpu.fail("the NVIDIA driver lacks cuTensorMapEncodeTiled");
    gpu.encode_tensor_map = reinterpret_cast<decltype(gpu.encode_tensor_map)>(encode);
    if (gpu.check(cudaMalloc(&gpu.counters, sizeof(Counters)), "opening the GPU"))
        zero(&gpu, gpu.counters, sizeof(Counters));
    return !gpu.failed && gpu.open_cublas();
}

bool start(CudaBackend &gpu, int device) {
    if (!count_gpus(gpu)) return false;
    device %= gpu.gpu_count;
    cudaDeviceProp properties;
    if (!gpu.check(cudaGetDeviceProperties(&properties, device), "opening the GPU")) return false;
    static const BackendOps ops = make_ops();
    gpu.ops = &ops;
    gpu.name = "cuda";
    snprintf(gpu.description, sizeof gpu.description, "%.100s", properties.name);
    std::copy_n(properties.uuid.bytes, sizeof gpu.uuid, gpu.uuid);
    gpu.activation_type = DTYPE_BF16;
    gpu.width_multiple = 8;
    gpu.multiprocessors = properties.multiProcessorCount;
    if (!gpu.check(cudaSetDevice(device), "opening the GPU") || !choose_path(gpu, properties) ||
        !gpu.check(cudaStreamCreateWithFlags(&gpu.stream, cudaStreamNonBlocking), "opening the GPU"))
        return false;
    gpu.cuda_stream = gpu.stream;
    return prepare_matmuls(gpu);
}

} // namespace

void *CudaBackend::scratch(size_t bytes) {
    if (capturing) return graph_scratch(bytes);
    if (scratch_memory && bytes <= scratch_bytes) return scratch_memory;
    release(this, scratch_memory);
    // Growing waits for the stream, so leave room for the next few requests.
    scratch_bytes = std::max<size_t>(bytes + bytes / 8, 1 << 20);
    scratch_memory = allocate(this, scratch_bytes);
    if (!scratch_memory) fail("out of GPU memory: an operation needs %zu MiB of scratch space", bytes >> 20);
    return scratch_memory;
}

Backend *cuda_backend_open(int device, char *why, size_t why_size) {
    CudaBackend *gpu = new (std::nothrow) CudaBackend();
    if (gpu && start(*gpu, device)) return gpu;
    snprintf(why, why_size, "%s", gpu ? gpu->failure : "out of memory");
    if (gpu) close_backend(gpu);
    return nullptr;
}
