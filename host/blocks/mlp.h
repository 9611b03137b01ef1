// The SwiGLU MLP, which is a block, and which the mixture's block builds on.
#pragma once

#include "host/blocks/block.h"
#include "host/model/linear.h"

typedef struct {
    const Linear *gate, *up, *down;
} Mlp;

Mlp declare_mlp(Scope scope); // a stack of them if the scope's role is ROLE_EXPERT

typedef struct {
    LinearTape gate, up, down;
    Tensor gates, ups;
    const float *row_weights;
} MlpTape;

// An expert's routing weight scales its hidden row rather than its output. The weight's gradient then needs
// nothing beyond what SwiGLU keeps. W4A4 can't do that, since a server quantizes the row without its weight.
static inline bool weighs_outputs(const Mlp *experts) {
    return experts->down->quantizes_input;
}

// `out` may be `x`. `routing` is NULL unless the MLP is a stack of experts.
void swiglu_forward(const Pass *pass, MlpTape *tape, Tensor out, const Mlp *mlp, Tensor x,
                    const Routing *routing);

// Overwrites the tape's gates and ups with their gradients. `d_x` may be `d_out`.
void swiglu_backward(const Pass *pass, const MlpTape *tape, Tensor d_x, float *d_row_weights, Tensor d_out);
