// Checks each CUDA operation against the CPU reference.
//
// A case is a function that runs twice, first on the CPU and then on the GPU, and draws the same inputs both
// times. Its `expect_` calls record the CPU's results and then compare the GPU's with them. All its memory
// starts as poison (every byte 0xFF: a NaN, or -1), has poisoned margins, and is freed when the case ends.
//
// A case is a function that runs twice, first on the CPU and then on the GPU, and draws the same inputs both
// times. Its `expect_` calls record the CPU's results and then compare the GPU's with them. All its memory
// starts as poison (every byte 0xFF: a NaN, or -1), has poisoned margins, and is released for it.
#pragma once

#include <stdio.h>

#include "host/base/error.h"
#include "host/base/memory.h"
#include "kernels/backend.h"

typedef struct {
    Backend *subject;     // NULL only counts the cases
    const char **filters; // a case runs if its name contains one, or if there are none
    int filter_count;
    FILE *report; // gets a line for each failed case, and then what was wrong
    bool lists_passes;
    int cases, failures;
} CheckSession;

void run_all_cases(CheckSession *given);

typedef struct {
    Backend *backend;
    const BackendOps *ops;
    // Poisoned elements after each head and each row of the tensors made from now on, so that every tensor
    // is a strided view. It starts at 8.
    int gap;
} Run;

typedef void Case(Run *, const void *parameters);

// Runs a case if its name passes the session's filters.
void run_case(Case *body, const void *parameters, const char *name_format, ...) PRINTF_LIKE(3);

// Each calls run_case for its cases.
void weight_cases(void);
void matmul_cases(void);
void chain_cases(void);
void w4a4_cases(void);
void weight_gradient_cases(void);
void row_cases(void);
void routing_cases(void);
void attention_cases(void);
void indexer_cases(void);
void delta_net_cases(void);
void head_cases(void);
void optimizer_cases(void);

// Inputs. Random floats are rounded to bf16, so that both back ends see equal values.

int random_below(Run *, int limit);
float random_normal(Run *, float deviation);

void *host_array(Run *, size_t bytes); // zeroed
void *poisoned_array(Run *, size_t bytes);
void *uploaded_array(Run *, const void *host, size_t bytes);
float *random_floats(Run *, size_t count, float deviation);

// These two have the back end's activation type.
Tensor poisoned_tensor(Run *, int rows, int heads, int cols);
Tensor random_tensor(Run *, int rows, int heads, int cols, float deviation);
// Strides are padded to a multiple of 8.
Tensor typed_tensor(Run *, DType, int rows, int heads, int cols);
void fill_random(Run *, Tensor, float deviation);

// Values are on the host, as [rows, heads, cols].
void write_tensor(Run *, Tensor, const float *values);
float *read_tensor(Run *, Tensor);

// Results

typedef struct {
    double norm;  // of |gpu - cpu| / |cpu|
    double worst; // of each element's error / (its magnitude + the root mean square of all)
} Tolerance;

#define EXACT ((Tolerance){0, 0})
#define FP32_ROUNDING ((Tolerance){1e-5, 1e-4})
#define BF16_ROUNDING ((Tolerance){2.5e-3, 4e-3}) // one rounding: at most 2^-8, and 1.7e-3 on average
// A sum whose terms are rounded first, and may cancel.
#define TWO_ROUNDINGS ((Tolerance){3.5e-3, 1.2e-2})

// An element that the CPU left as poison, or made infinite, must be the same on the GPU.
void expect_close(Run *, const char *what, Tensor, Tolerance);
void expect_floats(Run *, const char *what, const float *values, size_t count, Tolerance);
void expect_ints(Run *, const char *what, const int32_t *values, size_t count);
void expect_bytes(Run *, const char *what, const void *bytes, size_t count);
// Takes host values, which the case may have worked out from its results.
void expect_host_floats(Run *, const char *what, const float *values, size_t count, Tolerance);
// Two results of one back end are equal bit for bit.
void expect_identical(Run *, const char *what, Tensor a, Tensor b);
void expect_true(Run *, const char *what, bool holds);
