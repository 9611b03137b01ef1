// A step as one replica runs it: the arrays that go to the device, padded to a shape that all replicas share.
#pragma once

#include "host/model/rows.h"
#include "host/sample/request.h"
#include "host/sample/scheduler.h"

// What a step's launches depend on. Steps of one shape differ only in what they upload.
typedef struct {
    uint64_t variant;
    int rows, max_keys; // the most of any replica
    int draws;          // likewise; with the likeliest tokens, a greedy draw follows for each
    int home_rows;      // the most of any home, where a replica has several; or else 0
    int allowed_sets;
    int with_likeliest;
    int is_steady; // every row decodes, and the sizes are rounded up so that the shape comes back
} StepShape;

// Empty when zeroed.
typedef struct {
    StepShape shape;
    int homes; // of a replica
    int32_t spare_page;
    Rows rows;
    ARRAY(int32_t) cache_rows; // where each row's keys go
    ARRAY(int32_t) sources;    // the slot of the last step's score that holds a row's token, or -1
    ARRAY(int32_t) copy_from, copy_to;
    ARRAY(int32_t) draw_rows;
    ARRAY(Choice) choices;
    AllowedSets allowed;
    // Where a replica has several homes, as Slots has them. Then `rows` needs no pages.
    Rows home;
    ARRAY(int32_t) row_of_slot, slot_of_row;
} Batch;

// A rank reports a step in this many slots: a note for the other ranks, and then its scores. The ranks'
// reports stand one after another.
static inline int report_slots(StepShape shape) {
    return 1 + shape.draws * (shape.with_likeliest ? 2 : 1);
}

// What a steady step's sizes are rounded up to.
int steady_rows(int rows);
int steady_keys(int keys);

// Gives each pick's sequence its slot. A replica has `homes`, 1 or one for each rank. Rows of padding, and
// those of another rank's home, write their keys to `spare_page`.
void batch_fill(Batch *batch, const Step *step, const Mesh *mesh, int homes, int32_t spare_page,
                bool may_be_steady);
Slots batch_upload_slots(const Batch *batch, Device *device);
void batch_free(Batch *batch);
