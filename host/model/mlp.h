// The SwiGLU MLP, and the mixture of experts that is built on it.
#pragma once

#include "host/model/linear.h"

typedef struct {
    LinearTape gate, up, down;
    Tensor gates, ups;
    const float *row_weights;
} MlpTape;

typedef struct {
    LinearTape scoring;
    Tensor logits;
    Router router;
    Routing routing;
    MlpTape experts;
    Tensor unweighted; // the experts' outputs, if the routing weights come after them
} MoeTape;

// x and out: [rows, hidden]. An absent MLP gives zeros.
void mlp_forward(const Pass *pass, MlpTape *tape, Tensor out, const Mlp *mlp, Tensor x);
void mlp_backward(const Pass *pass, const MlpTape *tape, Tensor d_x, Tensor d_out);

// These add the routed experts' share to `out` and to `d_x`.
void moe_forward(const Pass *pass, MoeTape *tape, Tensor out, const Moe *moe, int layer, Tensor x);
void moe_backward(const Pass *pass, const MoeTape *tape, Tensor d_x, Tensor d_out);
