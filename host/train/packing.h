// Packs sequences into the rows of a pass, with no padding, and with a common prefix held only once.
//
// Sorted by their tokens, sequences are the leaves of a trie in depth-first order: each shares a prefix with
// the one before it, and adds rows for the rest. Equal tokens with different routes are different rows.
#pragma once

#include "host/model/head.h"
#include "host/model/rows.h"

typedef struct {
    int index; // in the caller's batch
    int length;
    int32_t *tokens;
    Choice *choices; // [length]: how to score each token; `token` is -1 where it isn't a target
    // NULL, or [length]: each token's experts, [layers, top_k], or NULL where the router chooses.
    const uint16_t **routes;
    uint16_t *received_routes; // what they point into, on ranks other than 0
    int route_size;            // layers * top_k
    // packing_sort sets these.
    int targets;
    int inputs; // the tokens before its last target
    int shared; // of those, how many the sequence before it has too
} Sequence;

void packing_sort(Sequence *sequences, int count);

// The first of some sorted sequences.
typedef struct {
    int sequences, rows, targets;
} Portion;

// As many as fit in `limit` rows and as many targets, and at least one if there is one.
Portion packing_portion(const Sequence *sequences, int count, int64_t limit);

// Empty when zeroed.
typedef struct {
    Rows rows;
    int32_t *viewers_end;   // as Layout has it
    ARRAY(int32_t) members; // the sequences' indices, ascending
    // The targets, member by member.
    ARRAY(int32_t) target_rows;
    ARRAY(Choice) choices;
    // The targets of row r are targets_by_row[row_starts[r]] up to row_starts[r + 1].
    int32_t *targets_by_row, *row_starts;
} Packing;

// Packs sorted sequences, and pads them to `rows` with rows that have no target.
Packing packing_build(const Sequence *sequences, int count, int rows);
// Writes the same sequences' routes as Pass has them, [layers, rows, top_k]. Rows that have none get -1.
void packing_write_routes(int32_t *routes, const Sequence *sequences, int count, int rows, int layers,
                          int top_k);
void packing_free(Packing *packing); // and leaves it empty
