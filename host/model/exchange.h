// Collectives on whole rows of workspace tensors. A stand-in mesh copies its own rows in place of the
// others'. What they return is temporary, unless they take a lifetime.
#pragma once

#include "host/model/pass.h"

// Up to this many rows, an ordered sum is one all-gather, and not an all-to-all and then an all-gather.
enum { FEW_ROWS = 32 };

void exchange_sum(const Pass *pass, GroupKind kind, Tensor t);

// Every member's rows, one member after another. In a group of one it is `t` itself.
Tensor exchange_gather(const Pass *pass, GroupKind kind, Lifetime lifetime, Tensor t);

// Part i of the result's rows is this member's part of member i's.
Tensor exchange_all_to_all(const Pass *pass, GroupKind kind, Lifetime lifetime, Tensor t);

// The members' parts of a matrix, [members * rows, cols], seen as [rows, members, cols].
static inline Tensor parts_as_heads(Tensor t, int members) {
    t.rows /= members;
    t.heads = members;
    t.head_stride = t.rows * t.row_stride;
    return t;
}

// The reverse of exchange_gather: this member's part of the sum of the members' `all`, in the library's
// order, which is enough for a gradient. These two write to a tensor that the caller has taken.
void exchange_reduce_scatter(const Pass *pass, GroupKind kind, Tensor own, Tensor all);
void exchange_gather_into(const Pass *pass, GroupKind kind, Tensor all, Tensor own);

// Between a replica's ranks. "Own rows" are all the rows, unless the pass divides them.
// All the rows, from each rank's own.
Tensor exchange_all_rows(const Pass *pass, Lifetime lifetime, Tensor own);
// The own rows of the sum of the ranks' `t`, in the library's order.
Tensor exchange_own_sum(const Pass *pass, Tensor t);
// The same sum as a stack of terms, for add_norm to add in order. In exact mode it is batch-invariant.
Tensor exchange_own_terms(const Pass *pass, Tensor t);

// Between the replicas of an expert-parallel group. exchange_to_experts gathers every replica's rows, in an
// order of its own. exchange_open_experts gives a tensor of those rows for the experts to add to.
// exchange_close_experts sums it over the group, and adds this replica's rows to `out`, this rank's term.
typedef enum { OUTPUTS, GRADIENTS } Summand; // only OUTPUTS must be batch-invariant
Tensor exchange_to_experts(const Pass *pass, Lifetime lifetime, Tensor t);
Tensor exchange_open_experts(const Pass *pass, Summand summand, Tensor out);
void exchange_close_experts(const Pass *pass, Summand summand, Tensor out, Tensor sums);
