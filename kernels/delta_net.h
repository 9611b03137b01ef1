// Gated DeltaNet between its projections: a causal convolution, a recurrence, and a gated norm.
//
// Each value head has an fp32 state S, [key_cols, value_cols], which each token updates:
//   S *= decay;  error = v - S^T k;  S += beta k error^T;  read = S^T q
// The CPU runs that token by token, and a GPU in chunks that start at multiples of DELTA_CHUNK positions.
// Either way, a row's bits don't depend on how its sequence was divided among passes.
//
// The backward pass keeps no earlier S. It walks the rows backwards with dS, which doesn't depend on S, and
// forwards with S again.
#pragma once

#include <math.h>

#include "kernels/backend.h"

enum { NO_STATE = -1, MAX_TAPS = 8, MAX_GPU_DELTA_COLS = 128 };
enum { DELTA_CHUNK = 16, DELTA_SPAN = 8 }; // tokens, and the chunks from one anchor to the next

// Consecutive rows that hold consecutive positions of one sequence.
typedef struct {
    int32_t first_row, rows;
    // The states before and after the rows, which may be the same. NO_STATE reads as zeros, and isn't
    // written.
    int32_t from, to;
    int32_t chained; // in a chain's first run, the number of its runs, which go in order; otherwise 0
    // Its first chunk, in which `offset` tokens come before it. They are given as in Scan.previous.
    int32_t first_chunk, offset, earlier[DELTA_CHUNK - 1];
} ScanRun;

// How a pass's rows follow each other. No chain reads a state that another writes.
typedef struct {
    int run_count, chunk_count;
    int branch_points; // training: the states that the runs use
    const ScanRun *runs;
    const int32_t *run_of_chunk;
    // [rows]: the row of the token before, or -1 for none, or -2 - s if state s has that token.
    const int32_t *previous;
    const int32_t *positions, *viewers_end; // as Layout has them; for the backward pass
} Scan;

typedef struct {
    float log_decay, beta;
} DeltaGates;

// What a GPU works out for one head of one chunk before it needs the state (cuda/delta_net/pairs.cuh).
typedef struct {
    uint16_t matrices[2][DELTA_CHUNK][DELTA_CHUNK]; // BF16
    float from_start[DELTA_CHUNK];                  // the decay up to and including each token
    float to_end[DELTA_CHUNK];                      // beta, times the decay after the token
} DeltaPairs;

struct DeltaNet {
    // The first two have this rank's value heads. Value head h reads key head h / (heads / key_heads).
    Tensor out, z; // [rows, heads, value_cols]
    int key_heads, key_cols;
    // The rest of the inputs have every rank's heads, of which this rank's are part `part` of `parts`.
    int part, parts;
    Tensor qkv;           // [rows, channels]: all the queries, then the keys, then the values
    Tensor a, b;          // [rows, value heads]
    const float *filters; // [taps, channels], the row's own tap last
    int taps;
    const float *a_log, *dt_bias; // decay = exp(-exp(a_log) * softplus(a + dt_bias)), and beta = sigmoid(b)
    const float *gain;            // out = rms_norm(read) * silu(z)
    float epsilon;

    Scan scan;
    float *states;     // [states, heads, delta_state_floats], in the back end's own layout
    DeltaPairs *pairs; // scratch space, [chunks, heads]

    // The rest of a state, in sampling only. A GPU's S stops at a chunk's start, and tokens wait beside it.
    Tensor tails;              // [states, taps - 1, own channels]: the last rows of qkv, the latest first
    Tensor pending;            // [states, DELTA_CHUNK, own channels of k and v]
    DeltaGates *pending_gates; // [states, DELTA_CHUNK, heads]

    // What it leaves for the backward pass.
    Tensor mixed;      // [rows, own channels]: q, k and v after the convolution, SiLU and their norms
    DeltaGates *gates; // [rows, heads]
    Tensor read;       // like `out`
    Tensor errors;     // like `out`; absent if no backward pass follows
};

// The backward pass overwrites `d_out` and the forward pass's `mixed`. It needs twice as many `states`.
struct DeltaNetGradients {
    Tensor d_qkv, d_a, d_b; // only this rank's heads are written
    Tensor d_z;             // may be `z`
    Tensor d_out;
    // Scratch space
    Tensor d_queries, d_read_keys, d_written_keys; // [rows, heads, key_cols]; the first may be `read`
    void *decay_terms;                             // of delta_decay_bytes
};

// A GPU pads a head's state to whole blocks of 16 x 16.
HOST_DEVICE size_t delta_state_floats(int key_cols, int value_cols) {
    return (size_t)((key_cols + 15) / 16) * ((value_cols + 15) / 16) * 256;
}

// A GPU has an anchor after each span and at each branch point (cuda/delta_net/decay.cuh).
HOST_DEVICE size_t delta_anchor_count(const Scan *scan) {
    return scan->chunk_count / DELTA_SPAN + scan->branch_points;
}

enum { DELTA_TERMS = 2 * MAX_GPU_DELTA_COLS / 16 }; // on a GPU, for each head of each row

HOST_DEVICE size_t delta_decay_bytes(const DeltaNet *d) {
    size_t rows = d->out.rows, heads = d->out.heads;
    if (d->out.type == DTYPE_F32) return sizeof(double) * heads * rows;
    return sizeof(float) * heads *
           (rows * DELTA_TERMS + delta_anchor_count(&d->scan) * delta_state_floats(d->key_cols, d->out.cols));
}

// One head of q, k or v.
typedef struct {
    int first, own_first, cols; // its channels in `qkv`, and in `mixed` and `tails`
    int value_head;             // or a negative number
    float scale;                // q and k: of x / sqrt(x . x + L2_EPSILON)
} DeltaHead;

#define L2_EPSILON 1e-6f

HOST_DEVICE int delta_head_count(const DeltaNet *d) {
    return 2 * d->key_heads + d->out.heads;
}

HOST_DEVICE DeltaHead delta_head(const DeltaNet *d, int index) {
    int keys = d->key_heads * d->key_cols, value_head = index - 2 * d->key_heads;
    bool is_query = index < d->key_heads;
    DeltaHead head = {0, index * d->key_cols, d->key_cols, value_head, 1};
    if (value_head < 0) {
        head.first = head.own_first + (d->part + (is_query ? 0 : d->parts - 1)) * keys;
        if (is_query) head.scale = 1 / sqrtf((float)d->key_cols);
        return head;
    }
    head.cols = d->out.cols;
    head.own_first = 2 * keys + value_head * head.cols;
    head.first = 2 * keys * d->parts + (d->part * d->out.heads + value_head) * head.cols;
    return head;
}

HOST_DEVICE const float *delta_filter(const DeltaNet *d, DeltaHead head, int tap) {
    return d->filters + (size_t)tap * d->qkv.cols + head.first;
}

// The three parts of `mixed`, by head.
HOST_DEVICE Tensor delta_queries(const DeltaNet *d) {
    return tensor_split(tensor_cols(d->mixed, 0, d->key_heads * d->key_cols), d->key_heads);
}

HOST_DEVICE Tensor delta_keys(const DeltaNet *d) {
    int cols = d->key_heads * d->key_cols;
    return tensor_split(tensor_cols(d->mixed, cols, cols), d->key_heads);
}

HOST_DEVICE Tensor delta_values(const DeltaNet *d) {
    int first = 2 * d->key_heads * d->key_cols;
    return tensor_split(tensor_cols(d->mixed, first, d->out.heads * d->out.cols), d->out.heads);
}

// Goes back through the rows of `qkv` that a row's convolution reads, starting with its own.
typedef struct {
    int at;  // as Scan.previous has it
    int age; // within a state's tail
} DeltaWindow;

// The head's channels in the window's next row, or NULL before the sequence's start.
HOST_DEVICE const void *delta_window_next(DeltaWindow *window, const DeltaNet *d, DeltaHead head) {
    int at = window->at;
    if (at < 0) return at == -1 ? NULL : tensor_at(d->tails, -2 - at, window->age++, head.own_first);
    window->at = d->scan.previous[at];
    return tensor_at(d->qkv, at, 0, head.first);
}

// The rows that read `row` are those under it in the trie and fewer than `taps` positions later. Given one of
// them, this returns the next, or viewers_end[row] after the last.
HOST_DEVICE int delta_next_reader(const DeltaNet *d, int row, int reader) {
    const Scan *scan = &d->scan;
    return scan->positions[reader] - scan->positions[row] < d->taps - 1 ? reader + 1
                                                                        : scan->viewers_end[reader];
}

HOST_DEVICE float delta_log_decay(const DeltaNet *d, int head, float a) {
    float x = a + d->dt_bias[head];
    return -expf(d->a_log[head]) * (x > 20 ? x : log1pf(expf(x)));
}

// Its derivative in `a`.
HOST_DEVICE float delta_log_decay_derivative(const DeltaNet *d, int head, float a) {
    return -expf(d->a_log[head]) / (1 + expf(-a - d->dt_bias[head]));
}
