// Packs sequences into the rows of a pass, with no padding, and with a common prefix held only once.
//
// Sorted by their tokens, sequences are the leaves of a trie in depth-first order: each shares a prefix with
// the one before it, and adds rows for the rest. Equal tokens with different routes are different rows.
#pragma once

#include "host/model/head.h"
#include "host/model/rows.h"

typedef enum { NOT_TARGET, TARGET, RESTRICTED_TARGET } TokenRole; // the last is chosen among the allowed ids

typedef struct {
    int index; // in the caller's batch
    int length;
    int32_t *tokens;
    uint8_t *roles; // [length] TokenRoles
    float temperature;
    int allowed_set;
    // NULL, or [length]: each token's experts, [layers, top_k], or NULL where the router chooses.
    const uint16_t **routes;
    int route_size; // layers * top_k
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
// Sets the route of each of the same sequences' rows, and NULL for the padding.
void packing_list_routes(const uint16_t **routes, const Sequence *sequences, int count, int rows);
void packing_free(Packing *packing); // and leaves it empty
