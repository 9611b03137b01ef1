// A frozen matrix with its adapter, forward and backward.
#pragma once

#include "host/model/pass.h"

// The caller sets the first four, and keeps the whole for the backward pass.
typedef struct {
    const Linear *linear;
    Tensor in;
    const Routing *routing; // for a stack of experts
    bool transposed;        // multiply by W rather than W^T
    Tensor low;             // `in` through the adapter's first factor
} LinearTape;

void linear_forward(const Pass *pass, LinearTape *tape, Tensor out);

// The usual case: a whole Linear, applied to every row.
LinearTape linear_apply(const Pass *pass, Tensor out, const Linear *linear, Tensor in);

typedef enum { OVERWRITE, ADD } WriteMode;

// Adds to the adapter's gradient, and writes the input's unless `d_in` is absent.
void linear_backward(const Pass *pass, const LinearTape *tape, Tensor d_in, WriteMode mode, Tensor d_out);
