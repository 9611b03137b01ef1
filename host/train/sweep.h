// One sweep over a batch, a micro-batch at a time. The caller drives it: sweep_forward gives the scores of
// the next micro-batch, and when training, sweep_backward takes their gradients. Every rank makes every
// call, and each replica computes a portion of each micro-batch. Only rank 0 has the routes and the results.
#pragma once

#include "host/adapter/adapter.h"
#include "host/model/stack.h"
#include "host/train/packing.h"

typedef enum { RECOMPUTE_IF_NEEDED, RECOMPUTE_ALWAYS, RECOMPUTE_NEVER } Recompute;

typedef struct {
    bool training;
    bool slope_products; // gives those too
    bool likeliest;      // and the likeliest token in place of each target
    int row_limit;       // of a micro-batch; 0 leaves it to the device
    Recompute recompute;
} SweepOptions;

typedef struct {
    Model *model;
    Adapter *adapter; // NULL to score the base
    SweepOptions options;
    // The caller on rank 0 fills these in before the first micro-batch.
    ARRAY(Sequence) sequences;
    AllowedSets allowed;
    bool has_routes; // some sequence has
    bool is_shared;  // with the other ranks

    // The current micro-batch, in host memory. It has no members once the sweep is over.
    int member_count, target_count;
    int32_t *members;        // the sequences' indices
    Score *scores;           // of their targets, member by member
    SlopeProducts *products; // likewise, if the options ask for them
    Score *likeliest;        // likewise

    Packing packing;   // this replica's portion
    Portion *portions; // [replicas]
    int padded_rows;   // of each, or 0 if they needn't be equal
    uint8_t *routes;   // of this rank's part of its replica's rows, from routes_pack
    int chunk_rows;    // as Pass has it
    int first_target;  // of this replica's portion
    size_t done;       // sequences
    size_t workspace_bytes;
    uint64_t epoch;
    Pass pass;
    StackTape tape;
    Targets targets, greedy;
    Tensor hidden;
    Tensor d_targets; // [targets, hidden]
    bool has_slopes;
} Sweep;

Sweep *sweep_create(Model *model, Adapter *adapter, SweepOptions options);
void sweep_free(Sweep *sweep);

// A sequence for the caller to fill in.
Sequence *sweep_add_sequence(Sweep *sweep, int length);
void sweep_add_routes(Sweep *sweep,
                      Sequence *sequence); // all NULL; what they point to must outlast the sweep

bool sweep_forward(Sweep *sweep, Error *error);

// `gradients` are in host memory. If the device was used since sweep_forward, it runs the forward pass again.
bool sweep_backward(Sweep *sweep, const ScoreGradient *gradients, Error *error);
