// What a step runs on the device: drafts from the MTP layer, the trunk and the head, and the MTP layer again.
#pragma once

#include "host/sample/batch.h"

// What steps leave on the device for later ones.
typedef struct {
    Tensor *cache;           // for each of Model.states
    Score *report, *reports; // this rank's and every rank's, of the last step
    Tensor mtp_states;       // [slots, hidden]: the layer's output for each draw of the last step that ran it
} StepMemory;

// A pass whose tokens may come from scores on the device.
typedef struct {
    Pass pass;
    const int32_t *sources;
} FedPass;

// A batch in device memory.
typedef struct {
    StepShape shape;
    FedPass trunk, mtp, drafts[MOST_MTP_DRAFTS - 1];
    Targets draws, drafting;
    const int32_t *state_rows;
} Passes;

// Also makes the batch's copies within the cache.
Passes passes_upload(Model *model, const StepMemory *memory, const Batch *batch, const Adapter *adapter);

// Leaves the scores in the report. It uploads nothing, so a graph can hold it.
void passes_run(Passes *passes, const StepMemory *memory);
