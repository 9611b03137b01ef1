// CUDA graphs, and the kernel that lets one follow another without the host.
//
// Each shape keeps a graph of its own, so none needs cudaGraphExecUpdate. Some drivers let that succeed and
// yet keep a node's old cluster size, which cuBLASLt's kernels change with the number of rows.
#include <algorithm>
#include <memory>
#include <vector>

#include "kernels/cuda/context.cuh"

// A graph keeps the scratch space that it was captured with. The back end's own moves when it grows.
struct Graph {
    cudaGraphExec_t executable = nullptr;
    std::vector<std::shared_ptr<void>> scratch;
};

struct Capture {
    Graph graph; // the one being captured
    std::shared_ptr<void> scratch;
    size_t scratch_bytes = 0;
};

void *CudaBackend::graph_scratch(size_t bytes) {
    if (!capture->scratch || bytes > capture->scratch_bytes) {
        size_t size = std::max({bytes, 2 * capture->scratch_bytes, size_t(1) << 20});
        void *memory = ops->allocate(this, size);
        if (!memory) {
            fail("out of GPU memory: a graph needs %zu MiB of scratch space", size >> 20);
            return nullptr;
        }
        if (capture->scratch) capture->graph.scratch.push_back(capture->scratch);
        capture->scratch.reset(memory, cudaFree);
        capture->scratch_bytes = size;
    }
    return capture->scratch.get();
}

void CudaBackend::close_capture() {
    delete capture;
}

namespace {

// Relaxed, so that scratch space can be allocated meanwhile.
void begin_capture(Backend *backend) {
    CudaBackend &gpu = cuda(backend);
    if (!gpu.capture) gpu.capture = new Capture();
    gpu.capturing = gpu.check(cudaStreamBeginCapture(gpu.stream, cudaStreamCaptureModeRelaxed), "a capture");
}

const char *end_capture(Backend *backend, Graph **out) {
    CudaBackend &gpu = cuda(backend);
    cudaGraph_t nodes = nullptr;
    if (gpu.capturing) gpu.check(cudaStreamEndCapture(gpu.stream, &nodes), "a capture");
    gpu.capturing = false;
    Graph graph = std::move(gpu.capture->graph);
    graph.scratch.push_back(gpu.capture->scratch);
    bool ok = !gpu.failed && gpu.check(cudaGraphInstantiate(&graph.executable, nodes), "making a graph");
    if (nodes) cudaGraphDestroy(nodes);
    *out = ok ? new Graph(std::move(graph)) : nullptr;
    return gpu.take_failure();
}

void launch_graph(Backend *backend, Graph *graph) {
    CudaBackend &gpu = cuda(backend);
    gpu.announce_wait(true); // it may hold collectives
    gpu.check(cudaGraphLaunch(graph->executable, gpu.stream), "a graph");
}

// CUDA lets a running graph finish, and cudaFree waits for it.
void release_graph(Backend *backend, Graph *graph) {
    cuda(backend).check(cudaGraphExecDestroy(graph->executable), "releasing a graph");
    delete graph;
}

__global__ void feed_tokens_kernel(int32_t *tokens, int rows, const int32_t *sources, const Score *scores,
                                   int first_id, int ids) {
    int row = blockIdx.x * blockDim.x + threadIdx.x;
    if (row >= rows || sources[row] < 0) return;
    int32_t id = scores[sources[row]].token;
    tokens[row] = id >= first_id && id - first_id < ids ? id - first_id : -1;
}

void feed_tokens(Backend *backend, int32_t *tokens, int rows, const int32_t *sources, const Score *scores,
                 int first_id, int ids) {
    constexpr int THREADS = 128;
    CudaBackend &gpu = cuda(backend);
    feed_tokens_kernel<<<ceil_div(rows, THREADS), THREADS, 0, gpu.stream>>>(tokens, rows, sources, scores,
                                                                            first_id, ids);
    gpu.check_launch("feed_tokens");
}

} // namespace

void cuda_add_graph_ops(BackendOps &ops) {
    ops.begin_capture = begin_capture;
    ops.end_capture = end_capture;
    ops.launch_graph = launch_graph;
    ops.release_graph = release_graph;
    ops.feed_tokens = feed_tokens;
}
