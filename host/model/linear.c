#include "host/model/linear.h"

// Runs `product`, which the caller has aimed, with the adapter's term. Returns the low-rank rows.
static Tensor multiply(const Pass *pass, const Linear *linear, Product product, Lifetime lifetime) {
    const Lora *lora = pass_lora(pass, linear);
    if (lora) {
        Product narrow = product;
        narrow.out = pass_tensor(pass, lifetime, product.in.rows, product.in.heads, lora->a.rows);
        narrow.weight = product.transposed ? lora->b : lora->a;
        narrow.scale = lora->scale;
        narrow.accumulate = false;
        RUN(pass->device, product, &narrow);
        product.low = narrow.out;
        product.low_weight = product.transposed ? lora->a : lora->b;
    }
    product.weight = linear->weight;
    product.scale = 1;
    if (tensor_present(product.out)) RUN(pass->device, product, &product);
    return product.low;
}

void linear_forward(const Pass *pass, LinearTape *tape, Tensor out) {
    Product product = {
        .out = out, .in = tape->in, .row_starts = tape->row_starts, .transposed = tape->transposed};
    tape->low = multiply(pass, tape->linear, product, pass_taped(pass));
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
    RowStarts starts = tape->row_starts;
    Product product = {.out = d_in,
                       .in = d_out,
                       .row_starts = starts,
                       .transposed = !tape->transposed,
                       .accumulate = mode == ADD};
    Tensor d_low = multiply(pass, tape->linear, product, TEMPORARY);
    const Lora *lora = pass_lora(pass, tape->linear);
    if (lora && tape->transposed) {
        RUN(pass->device, weight_gradient, lora->d_a, lora->a.count, tape->low, d_out, starts);
        RUN(pass->device, weight_gradient, lora->d_b, lora->b.count, tape->in, d_low, starts);
    } else if (lora) {
        RUN(pass->device, weight_gradient, lora->d_a, lora->a.count, d_low, tape->in, starts);
        RUN(pass->device, weight_gradient, lora->d_b, lora->b.count, d_out, tape->low, starts);
    }
    workspace_return(pass->device, TEMPORARY, mark);
}
