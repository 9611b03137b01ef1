#include "host/model/linear.h"

// A factor that all the experts share meets all their rows.
static RowStarts groups_of(const Routing *routing, Weight weight) {
    return !routing ? NULL : weight.count == 1 ? routing->held_rows : routing->row_starts;
}

static void multiply_quantized(const Pass *pass, const Linear *linear, const Product *product) {
    Mark mark = pass->device->top;
    Tensor room = pass_like(pass, TEMPORARY, product->in);
    RUN(pass->device, w4a4_product, product, linear->input_scales, room);
    workspace_return(pass->device, TEMPORARY, mark);
}

// Runs `product`, which the caller has aimed, with the adapter's term. Returns the low-rank rows.
// In W4A4 the adapter still reads the plain input, and gradients pass straight through the quantizer.
static Tensor multiply(const Pass *pass, const LinearTape *tape, Product product, Lifetime lifetime) {
    const Lora *lora = pass_lora(pass, tape->linear);
    if (lora) {
        Product narrow = product;
        narrow.out = pass_tensor(pass, lifetime, product.in.rows, product.in.heads, lora->a.rows);
        narrow.weight = product.transposed ? lora->b : lora->a;
        narrow.row_starts = groups_of(tape->routing, narrow.weight);
        narrow.scale = lora->scale;
        narrow.accumulate = false;
        RUN(pass->device, product, &narrow);
        product.low = narrow.out;
        product.low_weight = product.transposed ? lora->a : lora->b;
    }
    product.weight = tape->linear->weight;
    product.row_starts = groups_of(tape->routing, product.weight);
    product.scale = 1;
    if (tape->linear->quantizes_input && !product.is_gradient)
        multiply_quantized(pass, tape->linear, &product);
    else if (tensor_present(product.out))
        RUN(pass->device, product, &product);
    return product.low;
}

void linear_forward(const Pass *pass, LinearTape *tape, Tensor out) {
    Product product = {.out = out, .in = tape->in, .transposed = tape->transposed};
    tape->low = multiply(pass, tape, product, pass_taped(pass));
    if (tape->linear->bias) {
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

// The input's gradient is the same product run the other way. Each factor's gradient then pairs the wide
// rows on its side with the low-rank rows that came from the other side.
void linear_backward(const Pass *pass, const LinearTape *tape, Tensor d_in, WriteMode mode, Tensor d_out) {
    Mark mark = pass->device->top;
    Product product = {.out = d_in,
                       .in = d_out,
                       .transposed = !tape->transposed,
                       .accumulate = mode == ADD,
                       .is_gradient = true};
    Tensor d_low = multiply(pass, tape, product, TEMPORARY);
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
