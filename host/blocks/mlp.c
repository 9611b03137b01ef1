#include "host/blocks/mlp.h"

// Declaration

Mlp declare_mlp(Scope scope) {
    int hidden = scope.model->config.hidden, cols = declare_width(scope, "intermediate_size", 1, MAX_WIDTH);
    bool is_stacked = scope.role == ROLE_EXPERT && spec_field(scope.spec, "stacked");
    Mlp mlp;
    mlp.gate = declare_linear(scope, "gate_proj", cols, hidden, SPLIT_ROWS, 0);
    mlp.up = declare_linear(scope, "up_proj", cols, hidden, SPLIT_ROWS, 0);
    declare_fused(scope, 2);
    if (is_stacked) declare_stacked(scope_within(scope, "stacked", scope.role), "gate_up_proj", 2);
    mlp.down = declare_output(scope, "down_proj", cols);
    if (is_stacked) declare_stacked(scope_within(scope, "stacked", scope.role), "down_proj", 1);
    return mlp;
}

static void declare(Block *block, Scope scope) {
    scope.role = ROLE_MLP;
    *(Mlp *)block->own = declare_mlp(scope);
}

// Passes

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

static void forward(const Pass *pass, const Block *block, void *tape, Tensor out, Tensor x) {
    swiglu_forward(pass, tape, out, block->own, x, NULL);
}

static void backward(const Pass *pass, const Block *block, const void *tape, Tensor d_x, Tensor d_out) {
    (void)block;
    swiglu_backward(pass, tape, d_x, NULL, d_out);
}

const BlockOps mlp_block = {"mlp",
                            sizeof(Mlp),
                            sizeof(MlpTape),
                            declare,
                            .forward = forward,
                            .backward = backward,
                            .is_row_wise = true};
