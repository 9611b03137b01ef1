#include "host/blocks/mlp.h"

void swiglu_forward(const Pass *pass, MlpTape *tape, Tensor out, const Mlp *mlp, Tensor x,
                    const Routing *routing) {
    Tensor hidden = pass_tensor(pass, pass_input_of(pass, mlp->down), x.rows, 1, mlp->gate->weight.rows);
    *tape = (MlpTape){
        .gate = {mlp->gate, x, routing},
        .up = {mlp->up, x, routing},
        .down = {mlp->down, hidden, routing},
        .row_weights = routing && !weighs_outputs(mlp) ? routing->row_weights : NULL,
    };
    tape->gates = pass_like(pass, pass_taped(pass), hidden);
    tape->ups = pass_like(pass, pass_taped(pass), hidden);
    linear_forward(pass, &tape->gate, tape->gates);
    linear_forward(pass, &tape->up, tape->ups);
    RUN(pass->device, swiglu, hidden, tape->gates, tape->ups, tape->row_weights);
    linear_forward(pass, &tape->down, out);
}

void swiglu_backward(const Pass *pass, const MlpTape *tape, Tensor d_x, float *d_row_weights, Tensor d_out) {
    Mark mark = pass->device->top;
    Tensor d_hidden = pass_like(pass, TEMPORARY, tape->gates);
    linear_backward(pass, &tape->down, d_hidden, OVERWRITE, d_out);
    RUN(pass->device, swiglu_backward, tape->gates, tape->ups, d_row_weights, d_hidden, tape->gates,
        tape->ups, tape->row_weights);
    linear_backward(pass, &tape->gate, d_x, OVERWRITE, tape->gates);
    linear_backward(pass, &tape->up, d_x, ADD, tape->ups);
    workspace_return(pass->device, TEMPORARY, mark);
}

void mlp_forward(const Pass *pass, MlpTape *tape, Tensor out, const Mlp *mlp, Tensor x) {
    *tape = (MlpTape){0};
    if (mlp->gate)
        swiglu_forward(pass, tape, out, mlp, x, NULL);
    else
        pass_zero(pass, out);
}

void mlp_backward(const Pass *pass, const MlpTape *tape, Tensor d_x, Tensor d_out) {
    if (tape->gate.linear)
        swiglu_backward(pass, tape, d_x, NULL, d_out);
    else if (tensor_present(d_x))
        pass_zero(pass, d_x);
}
