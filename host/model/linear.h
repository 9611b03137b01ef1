// A frozen matrix with its adapter, forward and backward.
#pragma once

#include "host/model/pass.h"

// The caller sets all but `low`, and keeps the whole for the backward pass.
typedef struct {
    const Linear *linear;
    Tensor in;
    const Routing *routing; // for a stack of experts
    Tensor tokens;   // if present, `in` is only room for a copy of each token's row for each of its experts
    bool transposed; // multiply by W rather than W^T
    Tensor low;      // `in` through the adapter's first factor
} LinearTape;

// Forward passes join a chain, which with few rows is one launch. Each takes at most two links. With `out`
// absent, only the tape is made.
void linear_link(const Pass *pass, MatmulChain *chain, LinearTape *tape, Tensor out);
// The usual case: a whole Linear, applied to every row.
LinearTape linear_apply(const Pass *pass, MatmulChain *chain, Tensor out, const Linear *linear, Tensor in);
void linear_run(const Pass *pass, MatmulChain *chain); // and empties it

// linear_apply, in a chain of its own.
LinearTape linear_forward(const Pass *pass, Tensor out, const Linear *linear, Tensor in);

typedef enum { OVERWRITE, ADD } WriteMode;

// Adds to the adapter's gradient, and writes the input's unless `d_in` is absent.
void linear_backward(const Pass *pass, const LinearTape *tape, Tensor d_in, WriteMode mode, Tensor d_out);
