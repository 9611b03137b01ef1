// A mixture of SwiGLU experts.
#pragma once

#include "host/blocks/mlp.h"

typedef struct {
    LinearTape scoring;
    Tensor logits;
    Router router;
    Routing routing;
    MlpTape experts;
    Tensor unweighted; // the experts' outputs, if the routing weights come after them
} MoeTape;

// These add the routed experts' share to `out` and to `d_x`.
void moe_forward(const Pass *pass, MoeTape *tape, Tensor out, const Moe *moe, int layer, Tensor x);
void moe_backward(const Pass *pass, const MoeTape *tape, Tensor d_x, Tensor d_out);
