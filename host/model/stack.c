#include "host/model/stack.h"

#include "host/blocks/block.h"
#include "host/model/exchange.h"

StackTape stack_tape_create(const Stack *stack, int first_trained) {
    StackTape tape = {stack->count, NEW(BlockTape, stack->count), first_trained};
    for (int i = first_trained; i < stack->count; i++)
        tape.blocks[i].own = memory_zeroed(1, stack->blocks[i].ops->tape_bytes);
    return tape;
}

void stack_tape_free(StackTape *tape) {
    for (int i = 0; i < tape->count; i++) free(tape->blocks[i].own);
    free(tape->blocks);
}

// Writes this rank's term of f(norm(input)) to a temporary tensor.
static Tensor block_forward(const Pass *pass, const Stack *stack, const Block *block, BlockTape *tape) {
    Tensor x = pass_like(pass, pass_taped(pass), tape->input), out = pass_like(pass, TEMPORARY, x);
    RUN(pass->device, rms_norm, x, tape->input, vector_floats(block->norm), stack->norm_epsilon);
    block->ops->forward(pass, block, tape->own, out, x);
    return out;
}

// Adds the block's share to `d_hidden`, if anything below needs it.
static void block_backward(const Pass *pass, const Stack *stack, const Block *block, const BlockTape *tape,
                           Tensor d_hidden, bool passes_down) {
    Tensor d_x = passes_down ? pass_like(pass, TEMPORARY, d_hidden) : (Tensor){0};
    block->ops->backward(pass, block, tape->own, d_x, d_hidden);
    if (!passes_down) return;
    exchange_sum(pass, GROUP_TENSOR, d_x);
    RUN(pass->device, rms_norm_backward, d_hidden, d_x, tape->input, vector_floats(block->norm),
        stack->norm_epsilon, true);
}

static Tensor embed(Pass *pass) {
    const Model *model = pass->model;
    Weight table = model->embedding->weight;
    pass->angles = workspace_tensor(pass->device, KEPT, DTYPE_F32, pass->rows, 1, model->config.rope_cols);
    RUN(pass->device, rope_angles, pass->angles, pass->layout.positions, model->rope_frequencies,
        model->config.rope_magnitude);
    Tensor hidden = pass_tensor(pass, KEPT, pass->rows, 1, table.cols);
    if (model->mesh.sizes.tp > 1) pass_zero(pass, hidden);
    RUN(pass->device, gather_rows, hidden, tensor_matrix(table.data, table.type, table.rows, table.cols),
        pass->tokens);
    exchange_sum(pass, GROUP_TENSOR, hidden);
    return hidden;
}

Tensor stack_forward(Pass *pass, const Stack *stack, StackTape *tape) {
    Tensor hidden = embed(pass);
    pass->selection = (Selection){0};
    for (int i = 0; i < stack->count; i++) {
        const Block *block = &stack->blocks[i];
        bool trained = tape && i >= tape->first_trained;
        BlockTape untrained = {.own = trained ? NULL : memory_zeroed(1, block->ops->tape_bytes)};
        BlockTape *own = trained ? &tape->blocks[i] : &untrained;
        own->input = hidden;
        if (block->ops->begin) block->ops->begin(pass, block, own->own, trained);
        if (trained) hidden = pass_like(pass, KEPT, hidden);
        pass->taping = trained && i >= tape->first_taped;
        Mark mark = pass->device->top;
        Tensor change = block_forward(pass, stack, block, own);
        exchange_sum(pass, GROUP_TENSOR, change);
        RUN(pass->device, add, hidden, own->input, change);
        workspace_return(pass->device, TEMPORARY, mark);
        free(untrained.own);
    }
    pass->taping = false;
    return hidden;
}

void stack_backward(Pass *pass, const Stack *stack, StackTape *tape, Tensor d_hidden) {
    pass->taping = true;
    for (int i = stack->count - 1; i >= tape->first_trained; i--) {
        const Block *block = &stack->blocks[i];
        Mark mark = pass->device->top;
        if (i < tape->first_taped) block_forward(pass, stack, block, &tape->blocks[i]);
        workspace_return(pass->device, TEMPORARY, mark);
        block_backward(pass, stack, block, &tape->blocks[i], d_hidden, i > tape->first_trained);
        workspace_return(pass->device, TEMPORARY, mark);
        workspace_return(pass->device, KEPT, mark);
    }
}
