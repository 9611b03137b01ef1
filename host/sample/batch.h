// A step as one replica runs it: the arrays that go to the device, padded to a shape that all replicas share.
//
// With an MTP layer, a step may begin by drafting from the states that the last one left. It ends by running
// that layer over its own rows, which fills the layer's cache and leaves the states for the next.
#pragma once

#include "host/sample/request.h"
#include "host/sample/step_rows.h"

// What a step's kernel launches depend on, and so the key of its CUDA graph. A step is steady if it only
// decodes, at padded sizes. Steady steps of one shape differ only in what they upload.
typedef struct {
    uint64_t variant;
    RowShape rows;
    int draws; // the most of any replica; with the likeliest tokens, a greedy draw follows for each
    int allowed_sets;
    bool with_likeliest, with_mtp;
    int mtp_drafts;    // the most of any sequence
    RowShape drafting; // a row for each sequence that has some
} StepShape;

// A pass of the MTP layer from one draft to the next.
typedef struct {
    StepRows rows;
    ARRAY(int32_t) rope_positions;
} DraftPass;

// Empty when zeroed.
typedef struct {
    StepShape shape;
    StepRows rows; // with MTP drafts, its sources are slots of this step's own report
    ARRAY(int32_t) copy_from, copy_to;
    ARRAY(int32_t) draw_rows;
    ARRAY(Choice) choices;
    AllowedSets allowed;

    // The token after each row's, and the slot of the own report that holds it if this step draws it.
    ARRAY(int32_t) next_tokens, next_sources;
    ARRAY(Chunk) drafting;        // of all replicas
    ARRAY(int32_t) state_rows;    // of each drafting row, among the last step's draws
    ARRAY(int32_t) drafting_rows; // 0, 1, 2 and so on
    ARRAY(Choice) draft_choices;
    DraftPass passes[MOST_MTP_DRAFTS - 1];
} Batch;

// A rank reports a step in slots of a Score each: a note for the other ranks, its draws, and then every
// drafting row's first draft, every second, and so on. The ranks' reports stand one after another.
static inline int first_draft_slot(StepShape shape) {
    return 1 + shape.draws * (shape.with_likeliest ? 2 : 1);
}

static inline int report_slots(StepShape shape) {
    return first_draft_slot(shape) + shape.mtp_drafts * shape.drafting.rows;
}

// Gives each pick's sequence its slots.
void batch_fill(Batch *batch, const Step *step, const Model *model, Homes homes, bool may_be_steady);
void batch_free(Batch *batch);
