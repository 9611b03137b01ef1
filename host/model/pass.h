// One pass of packed rows through the model. Training, scoring, prefill and decoding differ only in here.
#pragma once

#include "host/model/model.h"
#include "host/model/scan.h"

// An adapter's share of one Linear, which then computes x W^T + scale * x A^T B^T.
typedef struct {
    Weight a, b; // BF16; absent when `a.count` is 0
    float *d_a, *d_b;
    float scale;
    int rank; // further rows of A and columns of B are zero, and their gradients keep them so
} Lora;

// Where each token is cached on one of a replica's ranks, its home, that rank attends for its row. Every rank
// has `count` slots for rows, so that they all send as much.
typedef struct {
    int count;                  // 0 if every rank caches every token
    Layout layout;              // of this rank's slots
    const int32_t *row_of_slot; // [ranks * count]; any row for a slot that is padding
    const int32_t *slot_of_row; // [rows]
} Slots;

typedef struct {
    const Model *model;
    Device *device;
    const Lora *loras; // by Linear.id; NULL for the base alone
    int rows;
    const int32_t *tokens; // rows of this rank's part of the embedding; negative for another rank's
    Layout layout;
    Scan scan; // empty unless a block is recurrent

    const Tensor *states;      // [cache rows, cols] for each of Model.states; NULL outside sampling
    const int32_t *cache_rows; // where each row's keys go
    Layout window_layout;      // these two are the same for a STATE_WINDOW, which has pages of its own
    const int32_t *window_rows;
    Slots slots;
    const int32_t *rope_positions; // NULL for the layout's
    Tensor mtp_input;              // the MTP stack's alone: the normed state that predicted each row's token
    int32_t *routes;               // [layers, rows, top_k]: each layer's Router.forced, or NULL
    int chunk_rows; // a block that keeps no tape and treats rows apart takes this many at a time; 0 for all

    // The stack and its blocks set these as they go.
    bool divides_rows; // sequence parallelism: between blocks, a replica's ranks divide the rows
    int32_t *forced;   // Router.forced for the rows that this block is given
    Terms *terms; // if set, a block whose output is a sum of rows may leave that here, and `out` unwritten
    Tensor angles;
    Selection selection; // the latest indexer's
    bool taping;         // a backward pass will follow this block
} Pass;

static inline const Lora *pass_lora(const Pass *pass, const Linear *linear) {
    return pass->loras && pass->loras[linear->id].a.count ? &pass->loras[linear->id] : NULL;
}

static inline Tensor pass_tensor(const Pass *pass, Lifetime lifetime, int rows, int heads, int cols) {
    return workspace_tensor(pass->device, lifetime, pass->device->backend->activation_type, rows, heads,
                            cols);
}

static inline Tensor pass_like(const Pass *pass, Lifetime lifetime, Tensor shape) {
    return pass_tensor(pass, lifetime, shape.rows, shape.heads, shape.cols);
}

// This rank's part of a tensor that has all the rows.
static inline Tensor pass_own_rows(const Pass *pass, Tensor all) {
    Share share = pass->divides_rows ? pass->model->mesh.rows : (Share){0, 1};
    return tensor_rows(all, share_start(share, all.rows), share_size(share, all.rows));
}

// Of a whole tensor from the workspace.
static inline void pass_zero(const Pass *pass, Tensor t) {
    RUN(pass->device, zero, t.data, t.rows * t.row_stride * dtype_size(t.type));
}

// The lifetime of what the backward pass reads.
static inline Lifetime pass_taped(const Pass *pass) {
    return pass->taping ? KEPT : TEMPORARY;
}

// The lifetime of a Linear's input, which only an adapter's gradient reads.
static inline Lifetime pass_input_of(const Pass *pass, const Linear *linear) {
    return pass_lora(pass, linear) ? pass_taped(pass) : TEMPORARY;
}
