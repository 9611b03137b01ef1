#include "host/model/linear.h"

// A factor that all the experts share takes their rows as one group.
static RowStarts groups_of(const Routing *routing, Weight weight) {
    return !routing ? NULL : weight.count == 1 ? routing->held_rows : routing->row_starts;
}

// W4A4 links run one at a time, so they can share their scratch space.
static Tensor w4a4_room(const Pass *pass, const MatmulChain *chain, Tensor in) {
    for (const ChainLink *link = chain->links; link < chain->links + chain->count; link++)
        if (link->w4a4_room.cols == in.cols && link->w4a4_room.rows == in.rows) return link->w4a4_room;
    return pass_like(pass, TEMPORARY, in);
}

// Completes `link`, whose input and output are set, with the weights and the adapter's term, and adds it to
// the chain. Returns the low-rank rows. In W4A4 the adapter still reads the unquantized input, and gradients
// pass straight through the quantizer.
static Tensor add_links(const Pass *pass, MatmulChain *chain, const LinearTape *tape, ChainLink link,
                        Lifetime lifetime) {
    const Linear *linear = tape->linear;
    const Lora *lora = pass_lora(pass, linear);
    Matmul *matmul = &link.matmul;
    if (lora) {
        ChainLink narrow = link;
        narrow.matmul.out = pass_tensor(pass, lifetime, matmul->in.rows, matmul->in.heads, lora->a.rows);
        narrow.matmul.weight = matmul->transposed ? lora->b : lora->a;
        narrow.matmul.row_starts = groups_of(tape->routing, narrow.matmul.weight);
        narrow.matmul.scale = lora->scale * linear->scale;
        narrow.matmul.accumulate = false;
        chain->links[chain->count++] = narrow;
        matmul->low = narrow.matmul.out;
        matmul->low_weight = matmul->transposed ? lora->a : lora->b;
    }
    if (!tensor_present(matmul->out)) return matmul->low;
    matmul->weight = linear->weight;
    matmul->row_starts = groups_of(tape->routing, matmul->weight);
    matmul->scale = linear->scale;
    if (linear->bias && !matmul->is_gradient) link.bias = linear->bias->values;
    if (linear->quantizes_input && !matmul->is_gradient) {
        link.w4a4_room = w4a4_room(pass, chain, matmul->in);
        link.input_scales = linear->input_scales;
    }
    chain->links[chain->count++] = link;
    return matmul->low;
}

void linear_link(const Pass *pass, MatmulChain *chain, LinearTape *tape, Tensor out) {
    ChainLink link = {{.out = out, .in = tape->in, .transposed = tape->transposed}};
    if (tensor_present(tape->tokens)) {
        link.source = tape->tokens;
        link.source_rows = tape->routing->token_of_row;
    }
    tape->low = add_links(pass, chain, tape, link, pass_taped(pass));
}

LinearTape linear_apply(const Pass *pass, MatmulChain *chain, Tensor out, const Linear *linear, Tensor in) {
    LinearTape tape = {linear, in};
    linear_link(pass, chain, &tape, out);
    return tape;
}

void linear_run(const Pass *pass, MatmulChain *chain) {
    if (chain->count) RUN(pass->device, matmul_chain, chain);
    chain->count = 0;
}

LinearTape linear_forward(const Pass *pass, Tensor out, const Linear *linear, Tensor in) {
    MatmulChain chain = {0};
    LinearTape tape = linear_apply(pass, &chain, out, linear, in);
    linear_run(pass, &chain);
    return tape;
}

// The input's gradient is the same matmul run the other way. Each factor's gradient then pairs the wide
// rows on its side with the low-rank rows that came from the other side.
void linear_backward(const Pass *pass, const LinearTape *tape, Tensor d_in, WriteMode mode, Tensor d_out) {
    Mark mark = pass->device->top;
    Matmul matmul = {.out = d_in,
                     .in = d_out,
                     .transposed = !tape->transposed,
                     .accumulate = mode == ADD,
                     .is_gradient = true};
    MatmulChain chain = {0};
    Tensor d_low = add_links(pass, &chain, tape, (ChainLink){matmul}, TEMPORARY);
    linear_run(pass, &chain);
    const Lora *lora = pass_lora(pass, tape->linear);
    if (lora) {
        bool transposed = tape->transposed; // then the rows on A's side are the output's
        RUN(pass->device, weight_gradient, lora->d_a, lora->a.count, transposed ? tape->low : d_low,
            transposed ? d_out : tape->in, groups_of(tape->routing, lora->a));
        RUN(pass->device, weight_gradient, lora->d_b, lora->b.count, transposed ? tape->in : d_out,
            transposed ? d_low : tape->low, groups_of(tape->routing, lora->b));
    }
    workspace_return(pass->device, TEMPORARY, mark);
}
