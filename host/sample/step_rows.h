// The rows of one pass of a step, as one replica runs them.
#pragma once

#include "host/model/rows.h"
#include "host/sample/scheduler.h"

// How the KV cache is divided. A home is a part with tokens of its own: a replica's whole cache, or one
// rank's where the replica divides it by tokens. The scheduler numbers them replica by replica.
typedef struct {
    const Mesh *mesh;
    int count;          // of a replica: 1, or one for each of its ranks
    int32_t spare_page; // takes the keys of padding, and of another rank's home
    CacheSize size;
} Homes;

static inline int replica_of(Homes homes, int home) {
    return home / homes.count;
}

static inline bool is_own_home(Homes homes, int home) {
    return replica_of(homes, home) == homes.mesh->sequences.index;
}

// Whether this rank holds the home's keys.
static inline bool is_held_home(Homes homes, int home) {
    return is_own_home(homes, home) &&
           (homes.count == 1 || home % homes.count == homes.mesh->groups[GROUP_TENSOR].place.index);
}

typedef enum {
    PAD_LEAST,  // each replica runs its own rows
    PAD_EQUAL,  // they all run as many
    PAD_STEADY, // and every size is rounded up, so that the shape recurs and its graph is reused
} Padding;

// It is the same on every rank.
typedef struct {
    Padding padding;
    int rows, max_keys; // the most of any replica
    int home_rows;      // the most of any home, where a replica has several; or else 0
} RowShape;

// Where the same segments find the keys of a sliding window. Each lists only the pages that it can see, so
// its `first_page` may be negative.
typedef struct {
    ARRAY(Segment) segments;
    ARRAY(int32_t) pages, cache_rows;
} WindowRows;

// Empty when zeroed.
typedef struct {
    Rows rows;
    ARRAY(int32_t) cache_rows; // where each row's keys go
    ARRAY(int32_t) sources;    // the slot of the score on the device that holds a row's token, or -1
    ScanPlan scan;
    WindowRows window;
    // Where a replica has several homes, as Slots has them. Then `rows` needs no pages.
    Rows home;
    ARRAY(int32_t) row_of_slot, slot_of_row;
} StepRows;

// What steady sizes are rounded up to.
int steady_rows(int rows);
int steady_keys(int keys);

RowShape row_shape_of(const Chunk *chunks, size_t count, Homes homes, Padding padding);

// Lays out this replica's chunks in their order, and then padding. The caller sets the tokens and sources.
void step_rows_fill(StepRows *step, const Chunk *chunks, size_t count, Homes homes, RowShape shape);

// Sets the pass's rows, tokens, layouts, scan, cache rows and slots, and returns the sources.
const int32_t *step_rows_upload(const StepRows *step, Pass *pass);
void step_rows_free(StepRows *step);
