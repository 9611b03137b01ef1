// The SwiGLU MLP, which is a block, and which the MoE block uses for its experts.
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

// Whether routing weights scale the experts' outputs. Usually they scale the hidden rows, since their
// gradient then needs only what SwiGLU keeps. That isn't possible in W4A4, where servers quantize the
// unweighted row, nor with a bias on the output or a clamp.
static inline bool weighs_outputs(const Mlp *experts) {
    return experts->down->quantizes_input || !experts->is_plain;
}

// Takes at most six links. `input` says what gate and up read, and `out` may be its `in`.
void swiglu_link(const Pass *pass, MatmulChain *chain, MlpTape *tape, Tensor out, const Mlp *mlp,
                 LinearTape input);

// Overwrites the tape's gates and ups with their gradients. `d_x` may be `d_out`.
void swiglu_backward(const Pass *pass, const MlpTape *tape, Tensor d_x, float *d_row_weights, Tensor d_out);
