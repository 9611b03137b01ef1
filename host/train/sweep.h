// One sweep over a batch, a micro-batch at a time. The caller drives it: sweep_forward gives the scores of
// the next micro-batch, and when training, sweep_backward takes their gradients.
#pragma once

#include "host/model/decoder.h"
#include "host/train/adapter.h"
#include "host/train/packing.h"

typedef enum { RECOMPUTE_IF_NEEDED, RECOMPUTE_ALWAYS, RECOMPUTE_NEVER } Recompute;

typedef struct {
    bool training;
    int row_limit; // of a micro-batch; 0 leaves it to the device
    Recompute recompute;
} SweepOptions;

typedef struct {
    Model *model;
    Adapter *adapter; // NULL to score the base
    SweepOptions options;
    // The caller fills these in before the first micro-batch.
    ARRAY(Sequence) sequences;
    AllowedSets allowed;

    // The current micro-batch. It has no members once the sweep is over.
    Packing packing;
    Score *scores; // of its targets, in host memory

    size_t done; // sequences
    size_t workspace_bytes;
    uint64_t epoch;
    Pass pass;
    DecoderTape tape;
    Targets targets;
    Tensor hidden;
    Tensor d_targets; // [targets, hidden]
    bool has_slopes;
} Sweep;

Sweep *sweep_create(Model *model, Adapter *adapter, SweepOptions options);
void sweep_free(Sweep *sweep);

// A sequence for the caller to fill in.
Sequence *sweep_add_sequence(Sweep *sweep, int length);

bool sweep_forward(Sweep *sweep, Error *error);

// `gradients` are in host memory. If the device was used since sweep_forward, it runs the forward pass again.
bool sweep_backward(Sweep *sweep, const ScoreGradient *gradients, Error *error);
