// What the CPU operations share. Each output has a fixed order of summation, so results
// don't depend on the batch or on the number of threads.
#pragma once

#include <omp.h>

#include "kernels/backend.h"
#include "kernels/cpu/simd.h"

enum { WORTH_THREADS = 100000 };

#define PRAGMA(text) _Pragma(#text)

// Shares the next loop among threads, if its `work`, in roughly cycles, repays waking them.
#define PARALLEL_FOR(work) PRAGMA(omp parallel for if ((work) > WORTH_THREADS))
// The same, for iterations of uneven cost.
#define PARALLEL_TASKS(work) PRAGMA(omp parallel for schedule(dynamic) if ((work) > WORTH_THREADS))
// The same, with an `omp ordered` section.
#define PARALLEL_ORDERED_TASKS(work) PRAGMA(omp parallel for ordered schedule(dynamic) if ((work) > WORTH_THREADS))

INLINE int smaller(int a, int b) {
    return a < b ? a : b;
}

INLINE int64_t elements(Tensor t) {
    return (int64_t)t.rows * t.heads * t.cols;
}

INLINE float *floats_at(Tensor t, int64_t row, int head) {
    return (float *)t.data + row * t.row_stride + head * t.head_stride;
}

// Floats that are valid until the current operation ends. NULL, with a failure, if they don't fit.
float *cpu_scratch(Backend *backend, size_t count);

// Reads `count` F32 or BF16 values as floats.
void cpu_widen(float *out, const void *in, DType type, int count);

// The largest t such that the values at or above t weigh at least `wanted`. Without `weights`, each weighs 1.
float cpu_threshold(const float *values, const float *weights, int count, float wanted);

// Each family of operations enters its own functions in the table.
void cpu_add_weight_ops(BackendOps *ops);
void cpu_add_matmul_ops(BackendOps *ops);
void cpu_add_w4a4_ops(BackendOps *ops);
void cpu_add_row_ops(BackendOps *ops);
void cpu_add_layer_ops(BackendOps *ops);
void cpu_add_gate_ops(BackendOps *ops);
void cpu_add_delta_net_ops(BackendOps *ops);
void cpu_add_routing_ops(BackendOps *ops);
void cpu_add_indexer_ops(BackendOps *ops);
void cpu_add_attention_ops(BackendOps *ops);
void cpu_add_head_ops(BackendOps *ops);
void cpu_add_optimizer_ops(BackendOps *ops);
