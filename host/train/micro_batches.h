// The micro-batch loop, which scores a batch or trains on it. The caller drives it: micro_batches_forward
// gives the scores of the next micro-batch, and when training, micro_batches_backward takes their gradients.
// Every rank makes every call, and each replica computes a portion of each micro-batch. Only rank 0 has the
// routes and the results.
#pragma once

#include "host/adapter/adapter.h"
#include "host/model/stack.h"
#include "host/train/packing.h"

typedef enum { RECOMPUTE_IF_NEEDED, RECOMPUTE_ALWAYS, RECOMPUTE_NEVER } Recompute;

typedef struct {
    bool training;
    bool gradient_products; // also gives each target's GradientProducts
    bool likeliest;         // also gives the likeliest token at each target
    int row_limit;          // of a micro-batch; 0 leaves it to the device
    Recompute recompute;
} MicroBatchOptions;

typedef struct {
    Model *model;
    Adapter *adapter; // NULL to score the base
    MicroBatchOptions options;
    // The caller on rank 0 fills these in before the first micro-batch.
    ARRAY(Sequence) sequences;
    AllowedSets allowed;
    bool has_routes; // in any sequence
    bool is_shared;  // the batch has been sent to the other ranks

    // The current micro-batch, in host memory. It has no members once the loop is over.
    int member_count, target_count;
    int32_t *members;           // the sequences' indices
    Score *scores;              // of their targets, member by member
    GradientProducts *products; // likewise, if the options ask for them
    Score *likeliest;           // likewise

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
    Tensor d_targets;        // [targets, hidden]
    bool has_logp_gradients; // d_targets holds d logp / d hidden
} MicroBatches;

MicroBatches *micro_batches_create(Model *model, Adapter *adapter, MicroBatchOptions options);
void micro_batches_free(MicroBatches *loop);

// A sequence for the caller to fill in.
Sequence *micro_batches_add_sequence(MicroBatches *loop, int length);
// Gives it a NULL route for each token. What the caller points them to must outlast the loop.
void micro_batches_add_routes(MicroBatches *loop, Sequence *sequence);

bool micro_batches_forward(MicroBatches *loop, Error *error);

// `gradients` are in host memory. If the device was used since micro_batches_forward, it runs the forward
// pass again.
bool micro_batches_backward(MicroBatches *loop, const ScoreGradient *gradients, Error *error);
