// The row-wise layers: norms, rotary positions and SwiGLU. A second pass over a line finds it in the cache.
#include "kernels/cuda/lines.cuh"

namespace {

__device__ float inverse_deviation(const Tensor &in, Line line, float mean, float epsilon) {
    float squares = 0;
    for (int col : line.columns(in.cols))
        for (float x : load8(line.at(in, col)).values) squares += (x - mean) * (x - mean);
    return rsqrtf(line.sum(squares) / in.cols + epsilon);
}

void rms_norm(Backend *backend, Tensor out, Tensor in, const float *gain, float epsilon) {
    for_lines(backend, "rms_norm", in, [=] __device__(Line line) {
        float scale = inverse_deviation(in, line, 0, epsilon);
        for (int col : line.columns(in.cols)) {
            Float8 x = load8(line.at(in, col)), g = load8(gain + col);
            for (int i = 0; i < 8; i++) x[i] = x[i] * scale * g[i];
            store8(line.at(out, col), x);
        }
    });
}

// With g = gain * dy and s the inverse RMS, dx = s * (g - x * s^2 * mean(g * x)).
void rms_norm_backward(Backend *backend, Tensor d_in, Tensor d_out, Tensor in, const float *gain,
                       float epsilon, bool accumulate) {
    for_lines(backend, "rms_norm_backward", in, [=] __device__(Line line) {
        float squares = 0, dot = 0;
        for (int col : line.columns(in.cols)) {
            Float8 x = load8(line.at(in, col)), dy = load8(line.at(d_out, col)), g = load8(gain + col);
            for (int i = 0; i < 8; i++) squares += x[i] * x[i], dot += g[i] * dy[i] * x[i];
        }
        float scale = rsqrtf(line.sum(squares) / in.cols + epsilon),
              pull = line.sum(dot) * scale * scale / in.cols;
        for (int col : line.columns(in.cols)) {
            Float8 x = load8(line.at(in, col)), dy = load8(line.at(d_out, col)), g = load8(gain + col);
            Float8 dx = accumulate ? load8(line.at(d_in, col)) : Float8{};
            for (int i = 0; i < 8; i++) dx[i] += scale * (g[i] * dy[i] - pull * x[i]);
            store8(line.at(d_in, col), dx);
        }
    });
}

void layer_norm(Backend *backend, Tensor out, Tensor in, const float *gain, const float *bias,
                float epsilon) {
    for_lines(backend, "layer_norm", in, [=] __device__(Line line) {
        float sum = 0;
        for (int col : line.columns(in.cols))
            for (float x : load8(line.at(in, col)).values) sum += x;
        float mean = line.sum(sum) / in.cols, scale = inverse_deviation(in, line, mean, epsilon);
        for (int col : line.columns(in.cols)) {
            Float8 x = load8(line.at(in, col)), g = load8(gain + col), b = load8(bias + col);
            for (int i = 0; i < 8; i++) x[i] = (x[i] - mean) * scale * g[i] + b[i];
            store8(line.at(out, col), x);
        }
    });
}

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

// A thread turns four pairs, which lie in two runs of four columns.
template <bool interleaved>
void turn_pairs(Backend *backend, Tensor out, Tensor in, Tensor angles, float sign) {
    int pairs = in.cols / 2;
    for_lines(backend, "rope", in, [=] __device__(Line line) {
        for (int pair : line.columns<4>(pairs)) {
            int first = interleaved ? 2 * pair : pair, second = first + (interleaved ? 4 : pairs);
            uint2 low = *reinterpret_cast<uint2 *>(line.at(in, first)),
                  high = *reinterpret_cast<uint2 *>(line.at(in, second));
            Float8 x = unpack8({low.x, low.y, high.x, high.y});
            const float *cosines = element<float>(angles, line.row, 0, pair), *sines = cosines + pairs;
            for (int i = 0; i < 4; i++) {
                int left = interleaved ? 2 * i : i, right = left + (interleaved ? 1 : 4);
                float a = x[left], b = x[right], cosine = cosines[i], sine = sign * sines[i];
                x[left] = a * cosine - b * sine;
                x[right] = a * sine + b * cosine;
            }
            uint4 turned = pack8(x);
            *reinterpret_cast<uint2 *>(line.at(out, first)) = {turned.x, turned.y};
            *reinterpret_cast<uint2 *>(line.at(out, second)) = {turned.z, turned.w};
        }
    });
}

void rope(Backend *backend, Tensor out, Tensor in, Tensor angles, bool interleaved, bool inverse) {
    (interleaved ? turn_pairs<true> : turn_pairs<false>)(backend, out, in, angles, inverse ? -1 : 1);
}

__device__ float sigmoid(float x) {
    return __fdividef(1, 1 + __expf(-x));
}

void swiglu(Backend *backend, Tensor out, Tensor gate, Tensor up, const float *row_weights) {
    for_lines(backend, "swiglu", out, [=] __device__(Line line) {
        float weight = row_weights ? row_weights[line.row] : 1;
        if (weight < 0) return;
        for (int col : line.columns(out.cols)) {
            Float8 g = load8(line.at(gate, col)), u = load8(line.at(up, col));
            for (int i = 0; i < 8; i++) g[i] = g[i] * sigmoid(g[i]) * u[i] * weight;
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
        if (threadIdx.x == 0) d_row_weights[line.row] = d_weight;
    });
}

} // namespace

void cuda_add_layer_ops(BackendOps &ops) {
    ops.rms_norm = rms_norm;
    ops.rms_norm_backward = rms_norm_backward;
    ops.layer_norm = layer_norm;
    ops.rope_angles = rope_angles;
    ops.rope = rope;
    ops.swiglu = swiglu;
    ops.swiglu_backward = swiglu_backward;
}
