// Sigmoid gates, on attention's output and on a shared expert's.
#include "kernels/cuda/lines.cuh"
#include "kernels/cuda/swiglu.cuh"

namespace {

__device__ Float8 opening(const Tensor &gate, Line line, int col) {
    Float8 s;
    if (gate.cols > 1) s = load8(line.at(gate, col));
    for (int i = 0; i < 8; i++) s[i] = sigmoid(gate.cols > 1 ? s[i] : *line.at<float>(gate, 0));
    return s;
}

void sigmoid_gate(Backend *backend, Tensor out, Tensor in, Tensor gate) {
    for_lines(backend, "sigmoid_gate", in, [=] __device__(Line line) {
        for (int col : line.columns(in.cols)) {
            Float8 x = load8(line.at(in, col)), s = opening(gate, line, col);
            for (int i = 0; i < 8; i++) x[i] *= s[i];
            store8(line.at(out, col), x);
        }
    });
}

void sigmoid_gate_backward(Backend *backend, Tensor d_in, Tensor d_gate, Tensor d_out, Tensor in,
                           Tensor gate) {
    for_lines(backend, "sigmoid_gate_backward", in, [=] __device__(Line line) {
        float sum = 0;
        for (int col : line.columns(in.cols)) {
            Float8 x = load8(line.at(in, col)), d = load8(line.at(d_out, col)), s = opening(gate, line, col);
            for (int i = 0; i < 8; i++) {
                d[i] *= s[i];
                x[i] *= d[i] * (1 - s[i]);
                sum += x[i];
            }
            store8(line.at(d_in, col), d);
            if (gate.cols > 1) store8(line.at(d_gate, col), x);
        }
        if (gate.cols > 1) return;
        sum = line.sum(sum);
        if (line.member == 0) write_element(d_gate, line, 0, sum);
    });
}

} // namespace

void cuda_add_gate_ops(BackendOps &ops) {
    ops.sigmoid_gate = sigmoid_gate;
    ops.sigmoid_gate_backward = sigmoid_gate_backward;
}
