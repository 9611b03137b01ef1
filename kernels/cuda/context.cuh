// The state behind the CUDA back end, shared by its launchers.
#pragma once

#include <cuda.h>
#include <cuda_bf16.h>
#include <cuda_runtime.h>

#include "kernels/backend.h"

using bf16 = __nv_bfloat16;

enum class Fp4 { EMULATED, NATIVE_IF_LARGE, NATIVE, SIMULATED }; // how W4A4 runs

// What the blocks of one launch count together, in device memory. All but the last are zero between launches.
struct Counters {
    struct Claims {
        unsigned taken, finished; // tiles, and blocks
    };
    static constexpr int CHAIN_TURNS = 256, CHAIN_GROUPS = 512, MULTIPROCESSORS = 256;

    Claims tiles;
    Claims chain_tiles[CHAIN_TURNS]; // taken in turn, since a chain claims tiles while earlier ones still run
    unsigned chain_rows[MAX_CHAIN_LINKS * CHAIN_GROUPS]; // [link, group]: of its finished tiles
    unsigned chain_arrivals[MULTIPROCESSORS];            // of blocks
};

struct CudaBackend : Backend {
    cudaStream_t stream, other_stream; // operations go to the first
    cudaEvent_t junction;
    int multiprocessors;
    const struct Path *path;
    struct Cublas *cublas;
    decltype(&cuTensorMapEncodeTiled) encode_tensor_map;
    Counters *counters;
    unsigned chains_launched;
    void *scratch_memory;
    size_t scratch_bytes;
    Fp4 fp4;
    struct Transfers *transfers;
    struct Capture *capture;
    bool capturing;
    bool may_overlap; // the last kernel lets the next one start early
    bool failed;
    char failure[256];

    // Records the first failure for the next wait.
    void fail(const char *format, ...) __attribute__((format(printf, 2, 3)));
    bool check(cudaError_t status, const char *what);
    void check_launch(const char *kernel) {
        may_overlap = false;
        check(cudaGetLastError(), kernel);
    }
    const char *take_failure(); // as `wait` returns it
    // A collective on the stream may be waiting for other ranks, so the watchdog times every wait.
    void announce_wait(bool is_waiting) {
        if (on_wait) on_wait(is_waiting);
    }
    void drain();

    // Memory that is valid until the current operation ends. Null, with a failure, if it doesn't fit.
    void *scratch(size_t bytes);

    void *graph_scratch(size_t bytes); // what `scratch` gives during a capture

    void close_streams();
    void close_transfers();
    void close_capture();
    bool open_cublas();
    void close_cublas();
};

inline CudaBackend &cuda(Backend *backend) {
    return *static_cast<CudaBackend *>(backend);
}

template <typename T>
__host__ __device__ constexpr T ceil_div(T a, T b) {
    return (a + b - 1) / b;
}

// Each family of operations enters its own launchers in the table.
void cuda_add_transfer_ops(BackendOps &ops);
void cuda_add_stream_ops(BackendOps &ops);
void cuda_add_graph_ops(BackendOps &ops);
void cuda_add_weight_ops(BackendOps &ops);
void cuda_add_matmul_ops(BackendOps &ops);
void cuda_add_attention_ops(BackendOps &ops);
void cuda_add_w4a4_ops(BackendOps &ops);
void cuda_add_row_ops(BackendOps &ops);
void cuda_add_layer_ops(BackendOps &ops); // rotary angles and SwiGLU
void cuda_add_norm_ops(BackendOps &ops);
void cuda_add_gate_ops(BackendOps &ops);
void cuda_add_epilogue_ops(BackendOps &ops);
void cuda_add_delta_net_ops(BackendOps &ops);
void cuda_add_routing_ops(BackendOps &ops);
void cuda_add_head_ops(BackendOps &ops);
void cuda_add_optimizer_ops(BackendOps &ops);
