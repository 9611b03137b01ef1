// gpt-oss's steps after a matmul outside a fused chain: biases by group or in fp32, and the clamped SwiGLU.
#include "kernels/cuda/lines.cuh"
#include "kernels/cuda/swiglu.cuh"

namespace {

// The last group that starts at or before the row, which passes over empty ones.
__device__ int group_of(int row, RowStarts starts, int groups) {
    int low = 0;
    for (int high = groups; high - low > 1;) {
        int middle = (low + high) / 2;
        (starts[middle] <= row ? low : high) = middle;
    }
    return low;
}

void add_bias(Backend *backend, Tensor out, Tensor biases, RowStarts starts) {
    for_lines(backend, "add_bias", out, [=] __device__(Line line) {
        if (starts && (line.row < starts[0] || line.row >= starts[biases.rows])) return;
        const bf16 *bias = element(biases, starts ? group_of(line.row, starts, biases.rows) : 0);
        if (out.type == DTYPE_F32) {
            for (int col : line.columns<1>(out.cols))
                *line.at<float>(out, col) += __bfloat162float(bias[col]);
            return;
        }
        for (int col : line.columns(out.cols)) {
            Float8 sum = load8(line.at(out, col)), term = load8(bias + col);
            for (int i = 0; i < 8; i++) sum[i] += term[i];
            store8(line.at(out, col), sum);
        }
    });
}

void clamped_swiglu(Backend *backend, Tensor out, Tensor gate, Tensor up, Clamp clamp) {
    for_lines(backend, "clamped_swiglu", out, [=] __device__(Line line) {
        for (int col : line.columns(out.cols)) {
            Float8 x = load8(line.at(gate, col)), u = load8(line.at(up, col));
            for (int i = 0; i < 8; i++) x[i] = clamped_swiglu_value(x[i], u[i], clamp);
            store8(line.at(out, col), x);
        }
    });
}

void clamped_swiglu_backward(Backend *backend, Tensor d_out, Tensor gate, Tensor up, Clamp clamp) {
    for_lines(backend, "clamped_swiglu_backward", gate, [=] __device__(Line line) {
        for (int col : line.columns(gate.cols)) {
            Float8 x = load8(line.at(gate, col)), u = load8(line.at(up, col)), d = load8(line.at(d_out, col));
            for (int i = 0; i < 8; i++) {
                float g = clamped_gate(x[i], clamp), s = sigmoid(clamp.alpha * g), glu = g * s;
                x[i] = x[i] > clamp.limit
                           ? 0
                           : d[i] * clamped_up(u[i], clamp) * (s + clamp.alpha * glu * (1 - s));
                u[i] = fabsf(u[i]) > clamp.limit ? 0 : d[i] * glu;
            }
            store8(line.at(gate, col), x);
            store8(line.at(up, col), u);
        }
    });
}

} // namespace

void cuda_add_epilogue_ops(BackendOps &ops) {
    ops.add_bias = add_bias;
    ops.clamped_swiglu = clamped_swiglu;
    ops.clamped_swiglu_backward = clamped_swiglu_backward;
}
