// Attention divided by rows. Tensor parallelism divides the weights by heads, but in MLA all heads read one
// key, so every rank would read every row's keys. Instead, an all-to-all gives each rank all the heads of its
// own rows, and a second one returns the results.
#pragma once

#include "host/model/pass.h"

// The all-to-alls pay in sparse attention, where each row reads keys of its own; dense rows share their
// reads. They are required when each token is cached on only one rank.
static inline bool attends_by_rows(const Pass *pass, bool is_sparse) {
    return pass->slots.count || (pass->divides_rows && is_sparse);
}

// The layout for attention by rows, and how many rows this rank attends for.
Layout by_rows_layout(const Pass *pass);
int by_rows_count(const Pass *pass);

// The rows that this rank attends for, taken from a matrix of all the rows, or from each rank's own rows.
Tensor by_rows_pick(const Pass *pass, Tensor all);
Tensor by_rows_from_own(const Pass *pass, Tensor own);

// [rows, heads / ranks, cols] to [this rank's rows, heads, cols], and back. Each is the other's gradient.
Tensor heads_to_rows(const Pass *pass, Lifetime lifetime, Tensor by_heads);
Tensor rows_to_heads(const Pass *pass, Lifetime lifetime, Tensor by_rows);
