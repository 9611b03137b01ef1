#include "host/model/stack.h"

#include "host/blocks/block.h"
#include "host/model/exchange.h"
#include "host/model/linear.h"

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

// Some of a rank's own rows.
typedef struct {
    int first, rows;
} Chunk;

// The own rows of the residual stream, and the same through the next block's norm.
typedef struct {
    Tensor sum, normed;
} Residual;

static Residual residual_rows(Residual h, Chunk chunk) {
    return (Residual){tensor_rows(h.sum, chunk.first, chunk.rows),
                      tensor_rows(h.normed, chunk.first, chunk.rows)};
}

// sum = residual + the sum of the terms, and then the norm of block `next`, if there is one.
static void add_norm(const Pass *pass, const Stack *stack, int next, Residual out, Tensor residual,
                     Terms terms) {
    if (next < stack->count) {
        RUN(pass->device, add_norm, out.normed, out.sum, residual, terms,
            vector_floats(stack->blocks[next].norm), stack->norm_epsilon);
        return;
    }
    RUN(pass->device, sum_rows, out.normed, terms.in, terms.rows, NULL, terms.weights, false);
    RUN(pass->device, add, out.sum, residual, out.normed);
}

static int row_sharers(const Pass *pass) {
    return pass->divides_rows ? pass->model->mesh.sizes.tp : 1;
}

// How many of its own rows each rank gives to a block at a time.
static int chunk_size(const Pass *pass, const Block *block, bool keeps_tape) {
    int chunks = block->ops->is_row_wise && !keeps_tape && pass->chunk_rows
                     ? (pass->rows - 1) / pass->chunk_rows + 1
                     : 1;
    return (pass->rows / row_sharers(pass) - 1) / chunks + 1;
}

static int32_t *forced_picks(const Pass *pass, const Block *block, Chunk chunk) {
    int top_k = pass->model->config.moe.top_k, rows = chunk.rows * row_sharers(pass);
    ForcedRoutes drawn = pass->model->drawn_routes;
    size_t drawn_layer =
        MIN(block->layer, pass->model->config.layers - 1); // the MTP layer has no routes of its own
    if (!pass->routes) return drawn.rows < rows ? NULL : drawn.picks + drawn_layer * drawn.rows * top_k;
    int32_t *picks = pass->routes + (size_t)block->layer * pass->rows * top_k;
    if (rows == pass->rows) return picks;
    Tensor own = pass_own_rows(pass, tensor_matrix(picks, DTYPE_F32, pass->rows, top_k)); // only bytes move
    return exchange_all_rows(pass, TEMPORARY, tensor_rows(own, chunk.first, chunk.rows)).data;
}

// Whether the block is given every rank's rows, and so needs a gathered copy of them.
static bool gathers_input(const Pass *pass, const Block *block) {
    return pass->divides_rows && !block->ops->takes_own_rows;
}

// The pass as a block sees it when each rank gives it a chunk of its own rows.
static Pass chunk_pass(const Pass *pass, const Block *block, Chunk chunk) {
    Pass part = *pass;
    part.rows = chunk.rows * row_sharers(pass);
    part.forced = forced_picks(pass, block, chunk);
    return part;
}

static void block_forward(const Pass *pass, const Block *block, const BlockTape *tape, Tensor out,
                          Tensor normed) {
    Tensor x = gathers_input(pass, block) ? exchange_all_rows(pass, pass_taped(pass), normed) : normed;
    block->ops->forward(pass, block, tape->own, out, x);
}

// Takes the stream from before block `index` to after it.
static void run_block(const Pass *pass, const Stack *stack, int index, const BlockTape *tape, Residual after,
                      Residual before) {
    const Block *block = &stack->blocks[index];
    Mark mark = pass->device->top;
    int size = chunk_size(pass, block, pass->taping);
    for (int first = 0; first < before.sum.rows; first += size) {
        Chunk chunk = {first, MIN(size, before.sum.rows - first)};
        Pass part = chunk_pass(pass, block, chunk);
        Residual in = residual_rows(before, chunk);
        Tensor out = pass_tensor(pass, TEMPORARY, part.rows, 1, in.sum.cols);
        Mark with_out = pass->device->top;
        Terms terms = {0};
        if (pass->model->mesh.sizes.tp == 1) part.terms = &terms;
        block_forward(&part, block, tape, out, in.normed);
        if (!tensor_present(terms.in)) {
            workspace_return(pass->device, TEMPORARY, with_out);
            terms.in = exchange_own_terms(pass, out);
        }
        add_norm(pass, stack, index + 1, residual_rows(after, chunk), in.sum, terms);
        workspace_return(pass->device, TEMPORARY, mark);
    }
}

// The own rows of what the MTP stack starts from, given the terms of their tokens' embeddings.
static Tensor project_mtp_input(const Pass *pass, Tensor terms) {
    const Mtp *mtp = &pass->model->mtp;
    Tensor state = pass_own_rows(pass, pass->mtp_input), out = pass_like(pass, TEMPORARY, state);
    Tensor both = pass_tensor(pass, TEMPORARY, state.rows, 1, 2 * state.cols);
    RUN(pass->device, add_norm, tensor_cols(both, 0, state.cols), out, (Tensor){0}, (Terms){terms},
        vector_floats(mtp->token_norm), mtp->stack.norm_epsilon);
    RUN(pass->device, rms_norm, tensor_cols(both, state.cols, state.cols), state,
        vector_floats(mtp->state_norm), mtp->stack.norm_epsilon);
    linear_forward(pass, out, mtp->projection, both);
    return out;
}

static void embed(Pass *pass, const Stack *stack, Residual out) {
    const Model *model = pass->model;
    Weight table = model->embedding->weight;
    pass->angles = workspace_tensor(pass->device, KEPT, DTYPE_F32, pass->rows, 1, model->config.rope_cols);
    RUN(pass->device, rope_angles, pass->angles,
        pass->rope_positions ? pass->rope_positions : pass->layout.positions, model->rope_frequencies,
        model->config.rope_magnitude);
    Mark mark = pass->device->top;
    Tensor term = pass_tensor(pass, TEMPORARY, pass->rows, 1, table.cols);
    bool is_mtp = stack == &model->mtp.stack;
    if (model->mesh.sizes.tp > 1 || is_mtp) pass_zero(pass, term);
    RUN(pass->device, gather_rows, term, tensor_matrix(table.data, table.type, table.rows, table.cols),
        pass->tokens);
    Tensor terms = exchange_own_terms(pass, term);
    add_norm(pass, stack, 0, out, (Tensor){0}, (Terms){is_mtp ? project_mtp_input(pass, terms) : terms});
    workspace_return(pass->device, TEMPORARY, mark);
}

// Row-wise blocks (MLP and MoE) are recomputed first, since that saves the most memory for the work. Within a
// kind, the lowest go first.
static void choose_taped(const Stack *stack, StackTape *tape) {
    int left = tape->recomputed;
    for (int row_wise = 1; row_wise >= 0; row_wise--)
        for (int i = tape->first_trained; i < stack->count; i++)
            if (stack->blocks[i].ops->is_row_wise == row_wise) tape->blocks[i].is_taped = left-- <= 0;
}

static bool is_taped(const StackTape *tape, int index) {
    return tape && index < tape->count && tape->blocks[index].is_taped;
}

// Where block `index` finds its normed input: in `reused`, unless its tape will point there.
static Tensor take_normed(const Pass *pass, const Stack *stack, const StackTape *tape, int index,
                          Tensor reused) {
    return is_taped(tape, index) && !gathers_input(pass, &stack->blocks[index])
               ? pass_like(pass, KEPT, reused)
               : reused;
}

int stack_padded_rows(const Mesh *mesh, int rows) {
    return rows > FEW_ROWS ? (int)round_up(rows, mesh->sizes.tp) : rows;
}

Tensor stack_forward(Pass *pass, const Stack *stack, StackTape *tape) {
    int tp = pass->model->mesh.sizes.tp;
    pass->divides_rows = tp > 1 && pass->rows % tp == 0 && (!pass->states || pass->rows > FEW_ROWS);
    pass->selection = (Selection){0};
    if (tape) choose_taped(stack, tape);
    Tensor reused = pass_tensor(pass, KEPT, pass->rows / row_sharers(pass), 1, pass->model->config.hidden);
    Residual h = {pass_like(pass, KEPT, reused)};
    h.normed = take_normed(pass, stack, tape, 0, reused);
    embed(pass, stack, h);
    for (int i = 0; i < stack->count; i++) {
        const Block *block = &stack->blocks[i];
        bool trained = tape && i >= tape->first_trained;
        BlockTape untrained = {.own = trained ? NULL : memory_zeroed(1, block->ops->tape_bytes)};
        BlockTape *own = trained ? &tape->blocks[i] : &untrained;
        own->input = h.sum;
        if (block->ops->begin) block->ops->begin(pass, block, own->own, trained);
        Residual after = {trained ? pass_like(pass, KEPT, h.sum) : h.sum};
        after.normed = take_normed(pass, stack, tape, i + 1, reused);
        pass->taping = own->is_taped;
        run_block(pass, stack, i, own, after, h);
        h = after;
        free(untrained.own);
    }
    pass->taping = false;
    return exchange_all_rows(pass, KEPT, h.sum);
}

// A chunk of one block in the backward pass. `input` and `d_hidden` have its own rows.
typedef struct {
    const Block *block;
    const BlockTape *tape;
    Tensor input, d_hidden;
    Tensor d_x; // what the block leaves for its norm; absent if nothing below needs it
} BackwardStep;

static void recompute(const Pass *pass, const Stack *stack, const BackwardStep *step) {
    Mark mark = pass->device->top;
    Tensor normed = pass_like(pass, gathers_input(pass, step->block) ? TEMPORARY : KEPT, step->input);
    RUN(pass->device, rms_norm, normed, step->input, vector_floats(step->block->norm), stack->norm_epsilon);
    block_forward(pass, step->block, step->tape, (Tensor){0}, normed);
    workspace_return(pass->device, TEMPORARY, mark);
}

// Sums d_x over the ranks, and takes it through the norm. `room` has at least the own rows.
static void finish_step(const Pass *pass, const Stack *stack, const BackwardStep *step, Tensor room) {
    Tensor d_x = step->d_x;
    if (!tensor_present(d_x)) return;
    if (gathers_input(pass, step->block)) {
        d_x = tensor_rows(room, 0, step->input.rows);
        exchange_reduce_scatter(pass, GROUP_TENSOR, d_x, step->d_x);
    } else if (!pass->divides_rows) {
        exchange_sum(pass, GROUP_TENSOR, d_x);
    }
    RUN(pass->device, rms_norm_backward, step->d_hidden, d_x, step->input, vector_floats(step->block->norm),
        stack->norm_epsilon, true);
}

// Uses the second stream, unless there is an expert-parallel group: two communicators at once can deadlock.
static void branch(const Pass *pass, BranchStep step) {
    if (pass->device->backend->ops->branch && pass->divides_rows &&
        pass->model->mesh.groups[GROUP_EXPERT_PARALLEL].place.count == 1)
        RUN(pass->device, branch, step);
}

// Recomputation needs no gradient, so it overlaps with the collectives between the last step and this one.
// Those are queued after the recomputation's own, which NCCL keeps in order. Their memory is taken first, so
// that the recomputation doesn't reuse it.
static void run_step(const Pass *pass, const Stack *stack, const BackwardStep *step, const BackwardStep *last,
                     Tensor room) {
    Tensor d_out =
        pass->divides_rows ? pass_tensor(pass, TEMPORARY, pass->rows, 1, room.cols) : step->d_hidden;
    branch(pass, BRANCH_FORK);
    if (!step->tape->is_taped) recompute(pass, stack, step);
    branch(pass, BRANCH_SWITCH);
    finish_step(pass, stack, last, room);
    if (pass->divides_rows) exchange_gather_into(pass, GROUP_TENSOR, d_out, step->d_hidden);
    branch(pass, BRANCH_JOIN);
    step->block->ops->backward(pass, step->block, step->tape->own, step->d_x, d_out);
}

void stack_backward(Pass *pass, const Stack *stack, StackTape *tape, Tensor d_hidden) {
    pass->taping = true;
    Mark start = pass->device->top;
    Tensor d_x = pass_like(pass, TEMPORARY, d_hidden);
    d_hidden = pass_own_rows(pass, d_hidden);
    Tensor room = pass->divides_rows ? pass_like(pass, TEMPORARY, d_hidden) : d_x;
    Mark mark = pass->device->top;
    BackwardStep last = {0};
    for (int i = stack->count - 1; i >= tape->first_trained; i--) {
        const Block *block = &stack->blocks[i];
        int size = chunk_size(pass, block, tape->blocks[i].is_taped);
        for (int first = 0; first < d_hidden.rows; first += size) {
            Chunk chunk = {first, MIN(size, d_hidden.rows - first)};
            Pass part = chunk_pass(pass, block, chunk);
            BackwardStep step = {block, &tape->blocks[i],
                                 tensor_rows(tape->blocks[i].input, first, chunk.rows),
                                 tensor_rows(d_hidden, first, chunk.rows)};
            if (i > tape->first_trained)
                step.d_x = tensor_rows(d_x, 0, gathers_input(pass, block) ? part.rows : chunk.rows);
            run_step(&part, stack, &step, &last, room);
            last = step;
            workspace_return(pass->device, TEMPORARY, mark);
            workspace_return(pass->device, KEPT, mark);
        }
    }
    finish_step(pass, stack, &last, room);
    workspace_return(pass->device, TEMPORARY, start);
}
