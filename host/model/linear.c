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

// If there is an adapter, adds the link of its first factor to the chain, and gives `link` the adapter's
// term. In W4A4 the adapter still reads the unquantized input.
static void add_low_link(const Pass *pass, MatmulChain *chain, const LinearTape *tape, ChainLink *link,
                         Lifetime lifetime) {
    const Lora *lora = pass_lora(pass, tape->linear);
    if (!lora) return;
    Matmul *matmul = &link->matmul;
    ChainLink narrow = *link;
    narrow.matmul.out = pass_tensor(pass, lifetime, matmul->in.rows, matmul->in.heads, lora->a.rows);
    narrow.matmul.weight = matmul->transposed ? lora->b : lora->a;
    narrow.matmul.row_starts = groups_of(tape->routing, narrow.matmul.weight);
    narrow.matmul.scale = lora->scale * tape->linear->scale;
    narrow.matmul.accumulate = false;
    chain->links[chain->count++] = narrow;
    matmul->low = narrow.matmul.out;
    matmul->low_weight = matmul->transposed ? lora->a : lora->b;
}

// Completes `link` with the frozen weights and adds it to the chain, unless it has no output. In W4A4,
// gradients pass straight through the quantizer.
static void add_link(const Pass *pass, MatmulChain *chain, const LinearTape *tape, ChainLink link) {
    const Linear *linear = tape->linear;
    Matmul *matmul = &link.matmul;
    if (!tensor_present(matmul->out)) return;
    matmul->weight = linear->weight;
    matmul->row_starts = groups_of(tape->routing, matmul->weight);
    matmul->scale = linear->scale;
    if (linear->bias && !matmul->is_gradient) link.bias = linear->bias->values;
    if (linear->quantizes_input && !matmul->is_gradient) {
        link.w4a4_room = w4a4_room(pass, chain, matmul->in);
        link.input_scales = linear->input_scales;
    }
    chain->links[chain->count++] = link;
}

void linear_link(const Pass *pass, MatmulChain *chain, LinearTape *tape, Tensor out) {
    ChainLink link = {{.out = out, .in = tape->in, .transposed = tape->transposed}};
    if (tensor_present(tape->tokens)) {
        link.source = tape->tokens;
        link.source_rows = tape->routing->token_of_row;
    }
    add_low_link(pass, chain, tape, &link, pass_taped(pass));
    add_link(pass, chain, tape, link);
    tape->low = link.matmul.low;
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

// Each factor's gradient pairs the wide rows on its side with the low-rank rows that came from the other
// side.
static void lora_backward(const Pass *pass, const LinearTape *tape, Tensor d_out, Tensor d_low) {
    const Lora *lora = pass_lora(pass, tape->linear);
    if (!lora) return;
    bool transposed = tape->transposed; // then the rows on A's side are the output's
    const int32_t *in_rows = tensor_present(tape->tokens) ? tape->routing->token_of_row : NULL;
    Tensor in = in_rows ? tape->tokens : tape->in;
    RUN(pass->device, weight_gradient, lora->d_a, lora->a.count, transposed ? tape->low : d_low,
        transposed ? d_out : in, in_rows, groups_of(tape->routing, lora->a));
    RUN(pass->device, weight_gradient, lora->d_b, lora->b.count, transposed ? in : d_out,
        transposed ? d_low : tape->low, NULL, groups_of(tape->routing, lora->b));
}

// The input's gradient is the same matmuls run the other way. Those with the frozen weights go last, where a
// back end can sum them at once.
static void backward(const Pass *pass, int count, const LinearTape *tapes, Tensor d_in, WriteMode mode,
                     const Tensor *d_outs) {
    Mark mark = pass->device->top;
    MatmulChain chain = {0};
    ChainLink links[2];
    for (int i = 0; i < count; i++) {
        links[i] = (ChainLink){{.out = d_in,
                                .in = d_outs[i],
                                .transposed = !tapes[i].transposed,
                                .accumulate = mode == ADD || i > 0,
                                .is_gradient = true}};
        add_low_link(pass, &chain, &tapes[i], &links[i], TEMPORARY);
    }
    for (int i = 0; i < count; i++) add_link(pass, &chain, &tapes[i], links[i]);
    linear_run(pass, &chain);
    for (int i = 0; i < count; i++) lora_backward(pass, &tapes[i], d_outs[i], links[i].matmul.low);
    workspace_return(pass->device, TEMPORARY, mark);
}

void linear_backward(const Pass *pass, const LinearTape *tape, Tensor d_in, WriteMode mode, Tensor d_out) {
    backward(pass, 1, tape, d_in, mode, &d_out);
}

void linear_pair_backward(const Pass *pass, const LinearTape *first, const LinearTape *second, Tensor d_in,
                          Tensor d_first, Tensor d_second) {
    backward(pass, 2, (LinearTape[]){*first, *second}, d_in, OVERWRITE, (Tensor[]){d_first, d_second});
}
