// Sigmoid gates, on attention's output and on a shared expert's.
#include "kernels/cpu/context.h"

static Floats gate_values(Tensor gate, int row, int head, int col, int count) {
    const float *line = floats_at(gate, row, head);
    return sigmoid(gate.cols == 1 ? splat(*line) : load(line + col, count));
}

static void sigmoid_gate(Backend *backend, Tensor out, Tensor in, Tensor gate) {
    (void)backend;
    PARALLEL_FOR(2 * elements(in))
    for (int row = 0; row < in.rows; row++)
        for (int head = 0; head < in.heads; head++)
            for (int i = 0, rest = in.cols; rest > 0; i += LANES, rest -= LANES)
                store(floats_at(out, row, head) + i, rest,
                      load(floats_at(in, row, head) + i, rest) * gate_values(gate, row, head, i, rest));
}

static void sigmoid_gate_backward(Backend *backend, Tensor d_in, Tensor d_gate, Tensor d_out, Tensor in,
                                  Tensor gate) {
    (void)backend;
    PARALLEL_FOR(3 * elements(in))
    for (int row = 0; row < in.rows; row++) {
        for (int head = 0; head < in.heads; head++) {
            Floats sum = {0};
            for (int i = 0, rest = in.cols; rest > 0; i += LANES, rest -= LANES) {
                Floats s = gate_values(gate, row, head, i, rest),
                       d = s * load(floats_at(d_out, row, head) + i, rest);
                Floats d_logit = d * (1.0f - s) * load(floats_at(in, row, head) + i, rest);
                store(floats_at(d_in, row, head) + i, rest, d);
                if (gate.cols > 1) store(floats_at(d_gate, row, head) + i, rest, d_logit);
                sum += d_logit;
            }
            if (gate.cols == 1) *floats_at(d_gate, row, head) = total(sum);
        }
    }
}

void cpu_add_gate_ops(BackendOps *ops) {
    ops->sigmoid_gate = sigmoid_gate;
    ops->sigmoid_gate_backward = sigmoid_gate_backward;
}
