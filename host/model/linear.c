#include "host/model/linear.h"

// A factor that all the experts share meets all their rows.
static RowStarts groups_of(const Routing *routing, Weight weight) {
    return !routing ? NULL : weight.count == 1 ? routing->held_rows : routing->row_starts;
}

static void multiply_quantized(const Pass *pass, const Linear *linear, const Matmul *matmul) {
    Mark mark = pass->device->top;
    Tensor room = pass_like(pass, TEMPORARY, matmul->in);
    RUN(pass->device, w4a4_matmul, matmul, linear->input_scales, room);
    workspace_return(pass->device, TEMPORARY, mark);
}

// Runs `matmul`, which the caller has aimed, with the adapter's term. Returns the low-rank rows.
// In W4A4 the adapter still reads the plain input, and gradients pass straight through the quantizer.
static Tensor multiply(const Pass *pass, const LinearTape *tape, Matmul matmul, Lifetime lifetime) {
    const Lora *lora = pass_lora(pass, tape->linear);
    if (lora) {
        Matmul narrow = matmul;
        narrow.out = pass_tensor(pass, lifetime, matmul.in.rows, matmul.in.heads, lora->a.rows);
        narrow.weight = matmul.transposed ? lora->b : lora->a;
        narrow.row_starts = groups_of(tape->routing, narrow.weight);
        narrow.scale = lora->scale * tape->linear->scale;
        narrow.accumulate = false;
        RUN(pass->device, matmul, &narrow);
        matmul.low = narrow.out;
        matmul.low_weight = matmul.transposed ? lora->a : lora->b;
    }
    matmul.weight = tape->linear->weight;
    matmul.row_starts = groups_of(tape->routing, matmul.weight);
    matmul.scale = tape->linear->scale;
    if (!tensor_present(matmul.out)) return matmul.low;
    if (tape->linear->quantizes_input && !matmul.is_gradient)
        multiply_quantized(pass, tape->linear, &matmul);
    else
        RUN(pass->device, matmul, &matmul);
    return matmul.low;
}

void linear_forward(const Pass *pass, LinearTape *tape, Tensor out) {
    Matmul matmul = {.out = out, .in = tape->in, .transposed = tape->transposed};
    tape->low = multiply(pass, tape, matmul, pass_taped(pass));
    if (tape->linear->bias && tensor_present(out)) {
        Tensor bias = tape->linear->bias->values;
        bias.rows = out.rows;
        bias.row_stride = 0;
        RUN(pass->device, add, out, out, bias);
    }
}

LinearTape linear_apply(const Pass *pass, Tensor out, const Linear *linear, Tensor in) {
    LinearTape tape = {linear, in};
    linear_forward(pass, &tape, out);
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
    Tensor d_low = multiply(pass, tape, matmul, TEMPORARY);
    const Lora *lora = pass_lora(pass, tape->linear);
    if (lora) {
        bool turned = tape->transposed; // then the rows on A's side are the output's
        RUN(pass->device, weight_gradient, lora->d_a, lora->a.count, turned ? tape->low : d_low,
            turned ? d_out : tape->in, groups_of(tape->routing, lora->a));
        RUN(pass->device, weight_gradient, lora->d_b, lora->b.count, turned ? tape->in : d_out,
            turned ? d_low : tape->low, groups_of(tape->routing, lora->b));
    }
    workspace_return(pass->device, TEMPORARY, mark);
}
