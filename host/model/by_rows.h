// Attention divided by rows. A replica's weights are divided by heads, but where all heads read one key, a
// rank with a few heads of every row reads as many keys as with all of them. So around such attention the
// ranks trade: each gets all the heads of its own rows, and afterwards gives them back.
#pragma once

#include "host/model/pass.h"

// The trade pays where each row has keys of its own, since dense rows share their reading. It is the only way
// where each token is cached on one rank.
static inline bool attends_by_rows(const Pass *pass, bool is_sparse) {
    return pass->slots.count || (pass->divides_rows && is_sparse);
}

// The layout for attention by rows, and how many rows this rank attends for.
Layout by_rows_layout(const Pass *pass);
int by_rows_count(const Pass *pass);

// The rows that this rank attends for, from a matrix of all the rows, or of each rank's own.
Tensor by_rows_pick(const Pass *pass, Tensor all);
Tensor by_rows_from_own(const Pass *pass, Tensor own);

// [rows, heads / ranks, cols] to [this rank's rows, heads, cols], and back. Each is the other's backward
// pass.
Tensor heads_to_rows(const Pass *pass, Lifetime lifetime, Tensor by_heads);
Tensor rows_to_heads(const Pass *pass, Lifetime lifetime, Tensor by_rows);
