// The SwiGLU MLP.
#pragma once

#include "host/model/linear.h"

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

// x and out: [rows, hidden]. An absent MLP gives zeros.
void mlp_forward(const Pass *pass, MlpTape *tape, Tensor out, const Mlp *mlp, Tensor x);
void mlp_backward(const Pass *pass, const MlpTape *tape, Tensor d_x, Tensor d_out);
