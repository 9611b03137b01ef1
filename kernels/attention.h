// What the back ends and their callers work out from attention's arguments.
#pragma once

#include "kernels/backend.h"

#ifdef __cplusplus
extern "C" {
#endif

// Shifts a tensor of the query rows alone, so that the batch's row numbers index it. Its `rows` is then where
// the queries end, and the rows before layout->first_query must not be read.
HOST_DEVICE Tensor by_batch_row(Tensor t, const Layout *layout) {
    return tensor_rows(t, -layout->first_query, layout->first_query + t.rows);
}

HOST_DEVICE Selection selection_by_batch_row(Selection selection, const Layout *layout) {
    if (selection.count) selection.positions -= (int64_t)layout->first_query * selection.count;
    return selection;
}

HOST_DEVICE Attention attention_by_batch_row(Attention a) {
    a.out = by_batch_row(a.out, &a.layout);
    a.queries = by_batch_row(a.queries, &a.layout);
    a.selection = selection_by_batch_row(a.selection, &a.layout);
    if (a.log_sum) a.log_sum -= (int64_t)a.layout.first_query * a.queries.heads;
    return a;
}

// The blocks of 64 keys for which a GPU keeps a row's scores. With a window they are a ring, a power of two
// that holds the keys of 64 consecutive rows.
int attention_score_blocks(const Attention *);

// The scratch space with which each operation runs at full speed on any GPU. These read only shapes, and grow
// with them. With less, an operation takes fewer rows at a time, and fails if one band of them doesn't fit.
// The CPU, whose activations are F32, needs none.

size_t attention_scratch_bytes(const Attention *);
size_t attention_backward_scratch_bytes(const Attention *);
size_t select_keys_scratch_bytes(Tensor queries, const Layout *);

enum { ATTENTION_CHUNK = 512 }; // keys that decoding reads as one task, for heads of up to 128 columns

#ifdef __cplusplus
}
#endif
