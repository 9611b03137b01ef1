#include "host/blocks/mlp.h"

// Declaration

Mlp declare_mlp(Scope scope) {
    int hidden = scope.model->config.hidden, cols = declare_width(scope, "intermediate_size", 1, MAX_WIDTH);
    bool is_stacked = scope.role == ROLE_EXPERT && spec_field(scope.spec, "stacked");
    Mlp mlp = {0};
    if (spec_field(scope.spec, "swiglu_limit"))
        mlp.clamp = (Clamp){spec_positive(scope.spec, "swiglu_limit", REQUIRED),
                            spec_positive(scope.spec, "swiglu_alpha", REQUIRED)};
    mlp.gate = declare_linear(scope, "gate_proj", cols, hidden, SPLIT_ROWS, 0);
    mlp.up = declare_linear(scope, "up_proj", cols, hidden, SPLIT_ROWS, 0);
    declare_fused(scope, 2);
    if (is_stacked) declare_stacked(scope_within(scope, "stacked", scope.role), "gate_up_proj", 2);
    mlp.down = declare_output(scope, "down_proj", cols);
    if (is_stacked) declare_stacked(scope_within(scope, "stacked", scope.role), "down_proj", 1);
    mlp.is_plain = !mlp.clamp.limit && !mlp.down->bias;
    return mlp;
}

static void declare(Block *block, Scope scope) {
    scope.role = ROLE_MLP;
    *(Mlp *)block->own = declare_mlp(scope);
}

// Passes

void swiglu_link(const Pass *pass, MatmulChain *chain, MlpTape *tape, Tensor out, const Mlp *mlp,
                 LinearTape input) {
    Tensor hidden =
        pass_tensor(pass, pass_input_of(pass, mlp->down), input.in.rows, 1, mlp->gate->weight.rows);
    *tape = (MlpTape){
        .gate = input,
        .up = input,
        .down = {mlp->down, hidden, input.routing},
        .row_weights = input.routing && !weighs_outputs(mlp) ? input.routing->row_weights : NULL,
        .clamp = mlp->clamp,
    };
    tape->gate.linear = mlp->gate;
    tape->up.linear = mlp->up;
    tape->gates = pass_like(pass, pass_taped(pass), hidden);
    tape->ups = pass_like(pass, pass_taped(pass), hidden);
    linear_link(pass, chain, &tape->gate, tape->gates);
    linear_link(pass, chain, &tape->up, tape->ups);
    ChainLink *up = &chain->links[chain->count - 1];
    up->hidden = hidden;
    up->gate = tape->gates;
    up->row_weights = tape->row_weights;
    up->clamp = mlp->clamp;
    linear_link(pass, chain, &tape->down, out);
}

void swiglu_backward(const Pass *pass, const MlpTape *tape, Tensor d_x, float *d_row_weights, Tensor d_out) {
    Mark mark = pass->device->top;
    Tensor d_hidden = pass_like(pass, TEMPORARY, tape->gates);
    linear_backward(pass, &tape->down, d_hidden, OVERWRITE, d_out);
    if (tape->clamp.limit > 0)
        RUN(pass->device, clamped_swiglu_backward, d_hidden, tape->gates, tape->ups, tape->clamp);
    else
        RUN(pass->device, swiglu_backward, tape->gates, tape->ups, d_row_weights, d_hidden, tape->gates,
            tape->ups, tape->row_weights);
    workspace_return(pass->device, TEMPORARY, mark);
    linear_pair_backward(pass, &tape->gate, &tape->up, d_x, tape->gates, tape->ups);
}

static void forward(const Pass *pass, const Block *block, void *tape, Tensor out, Tensor x) {
    MatmulChain chain = {0};
    swiglu_link(pass, &chain, tape, out, block->own, (LinearTape){.in = x});
    linear_run(pass, &chain);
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
