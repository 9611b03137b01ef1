// The SwiGLU MLP, which is a block, and which the mixture's block builds on.
#pragma once

#include "host/blocks/block.h"
#include "host/model/linear.h"

typedef struct {
    const Linear *gate, *up, *down;
    Clamp clamp;
    bool is_plain; // no clamp, and no bias on `down`, which only one of the ranks adds
} Mlp;

Mlp declare_mlp(Scope scope); // a stack of them if the scope's role is ROLE_EXPERT

typedef struct {
    LinearTape gate, up, down;
    Tensor gates, ups;
    const float *row_weights;
    Clamp clamp;
} MlpTape;

// An expert's routing weight scales its hidden row rather than its output. The weight's gradient then needs
// nothing beyond what SwiGLU keeps. W4A4 can't do that, since a server quantizes the row without its weight.
// Nor can it with a bias on the output, or a clamp, whose operation takes no weights.
static inline bool weighs_outputs(const Mlp *experts) {
    return experts->down->quantizes_input || !experts->is_plain;
}

// Takes at most six links. `input` says what gate and up read, and `out` may be its `in`.
void swiglu_link(const Pass *pass, MatmulChain *chain, MlpTape *tape, Tensor out, const Mlp *mlp,
                 LinearTape input);

// Overwrites the tape's gates and ups with their gradients. `d_x` may be `d_out`.
void swiglu_backward(const Pass *pass, const MlpTape *tape, Tensor d_x, float *d_row_weights, Tensor d_out);
