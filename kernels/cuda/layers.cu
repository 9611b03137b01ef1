// The angles of rotary positions, and SwiGLU.
#include "kernels/cuda/lines.cuh"
#include "kernels/cuda/swiglu.cuh"

namespace {

void rope_angles(Backend *backend, Tensor angles, const int32_t *positions, const float *frequencies,
                 float magnitude) {
    int pairs = angles.cols / 2;
    for_lines(backend, "rope_angles", angles, [=] __device__(Line line) {
        for (int i : line.columns<1>(pairs)) {
            float sine, cosine;
            sincosf(float(positions[line.row]) * frequencies[i], &sine, &cosine);
            *line.at<float>(angles, i) = magnitude * cosine;
            *line.at<float>(angles, pairs + i) = magnitude * sine;
        }
    });
}

void swiglu(Backend *backend, Tensor out, Tensor gate, Tensor up, const float *row_weights) {
    for_lines(backend, "swiglu", out, [=] __device__(Line line) {
        float weight = row_weights ? row_weights[line.row] : 1;
        if (weight < 0) return;
        for (int col : line.columns(out.cols)) {
            Float8 g = load8(line.at(gate, col)), u = load8(line.at(up, col));
            for (int i = 0; i < 8; i++) g[i] = swiglu_value(g[i], u[i], weight);
            store8(line.at(out, col), g);
        }
    });
}

void swiglu_backward(Backend *backend, Tensor d_gate, Tensor d_up, float *d_row_weights, Tensor d_out,
                     Tensor gate, Tensor up, const float *row_weights) {
    for_lines(backend, "swiglu_backward", gate, [=] __device__(Line line) {
        float weight = row_weights ? row_weights[line.row] : 1, d_weight = 0;
        if (weight < 0) return;
        for (int col : line.columns(gate.cols)) {
            Float8 g = load8(line.at(gate, col)), u = load8(line.at(up, col)), d = load8(line.at(d_out, col)),
                   dg, du;
            for (int i = 0; i < 8; i++) {
                float s = sigmoid(g[i]), silu = g[i] * s;
                d_weight += d[i] * silu * u[i];
                dg[i] = weight * d[i] * u[i] * (s + silu * (1 - s));
                du[i] = weight * d[i] * silu;
            }
            store8(line.at(d_gate, col), dg);
            store8(line.at(d_up, col), du);
        }
        if (!d_row_weights) return;
        d_weight = line.sum(d_weight);
        if (line.member == 0) d_row_weights[line.row] = d_weight;
    });
}

} // namespace

void cuda_add_layer_ops(BackendOps &ops) {
    ops.rope_angles = rope_angles;
    ops.swiglu = swiglu;
    ops.swiglu_backward = swiglu_backward;
}
