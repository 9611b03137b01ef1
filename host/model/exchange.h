// Collectives on whole workspace tensors. A stand-in mesh copies its own rows in place of the others'.
#pragma once

#include "host/model/pass.h"

void exchange_sum(const Pass *pass, GroupKind kind, Tensor t);

// Every member's rows, one member after another. In a group of one it is `t` itself.
Tensor exchange_gather(const Pass *pass, GroupKind kind, Lifetime lifetime, Tensor t);

// The reverse of exchange_gather, in two halves. The first gives a tensor of every member's rows to add to.
// The second sums those over the group, and adds this member's rows to `out`.
Tensor exchange_open_sum(const Pass *pass, GroupKind kind, Tensor out);
void exchange_close_sum(const Pass *pass, GroupKind kind, Tensor out, Tensor all);

// The same pair for the experts' forward pass, whose sum must not depend on the batch.
Tensor exchange_open_experts(const Pass *pass, Tensor out);
void exchange_close_experts(const Pass *pass, Tensor out, Tensor sums);
