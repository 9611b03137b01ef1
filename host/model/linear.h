// A frozen matrix with its adapter, forward and backward.
#pragma once

#include "host/model/pass.h"

// What the backward pass needs of the forward one. The caller sets every field but `low`.
typedef struct {
    const Linear *linear;
    Tensor in;
    const Routing *routing; // for a stack of experts
    Tensor tokens;          // if present, the input is gathered from these rows, and `in` is scratch space
    bool transposed;        // multiply by W rather than W^T
    Tensor low;             // `in` through the adapter's first factor
} LinearTape;

// Adds the forward pass to a chain, as at most two links. With `out` absent, it only fills in the tape.
void linear_link(const Pass *pass, MatmulChain *chain, LinearTape *tape, Tensor out);
// The usual case: a whole Linear, applied to every row.
LinearTape linear_apply(const Pass *pass, MatmulChain *chain, Tensor out, const Linear *linear, Tensor in);
void linear_run(const Pass *pass, MatmulChain *chain); // and empties it

// linear_apply, in a chain of its own.
LinearTape linear_forward(const Pass *pass, Tensor out, const Linear *linear, Tensor in);

typedef enum { OVERWRITE, ADD } WriteMode;

// Adds to the adapter's gradient, and writes the input's unless `d_in` is absent.
void linear_backward(const Pass *pass, const LinearTape *tape, Tensor d_in, WriteMode mode, Tensor d_out);
// The same for two Linears of one input, whose gradient it overwrites.
void linear_pair_backward(const Pass *pass, const LinearTape *first, const LinearTape *second, Tensor d_in,
                          Tensor d_first, Tensor d_second);
