// The row-wise layers: norms, rotary positions and SwiGLU.
#include "kernels/cpu/context.h"

static float inverse_rms(const float *x, int count, float epsilon) {
    return 1 / sqrtf(dot(x, x, count) / (float)count + epsilon);
}

static void rms_norm(Backend *backend, Tensor out, Tensor in, const float *gain, float epsilon) {
    (void)backend;
    PARALLEL_FOR(elements(in))
    for (int row = 0; row < in.rows; row++) {
        for (int head = 0; head < in.heads; head++) {
            const float *x = floats_at(in, row, head);
            float *y = floats_at(out, row, head), scale = inverse_rms(x, in.cols, epsilon);
            for (int i = 0, rest = in.cols; rest > 0; i += LANES, rest -= LANES)
                store(y + i, rest, load(x + i, rest) * scale * load(gain + i, rest));
        }
    }
}

// With g = gain * dy and s the inverse RMS, dx = s * (g - x * s^2 * mean(g * x)).
static void rms_norm_backward(Backend *backend, Tensor d_in, Tensor d_out, Tensor in, const float *gain,
                              float epsilon, bool accumulate) {
    (void)backend;
    PARALLEL_FOR(2 * elements(in))
    for (int row = 0; row < in.rows; row++) {
        for (int head = 0; head < in.heads; head++) {
            const float *x = floats_at(in, row, head), *dy = floats_at(d_out, row, head);
            float *dx = floats_at(d_in, row, head), scale = inverse_rms(x, in.cols, epsilon);
            Floats sum = {0};
            for (int i = 0, rest = in.cols; rest > 0; i += LANES, rest -= LANES)
                sum += load(gain + i, rest) * load(dy + i, rest) * load(x + i, rest);
            float pull = total(sum) * scale * scale / (float)in.cols;
            for (int i = 0, rest = in.cols; rest > 0; i += LANES, rest -= LANES) {
                Floats d = scale * (load(gain + i, rest) * load(dy + i, rest) - pull * load(x + i, rest));
                store(dx + i, rest, accumulate ? d + load(dx + i, rest) : d);
            }
        }
    }
}

static void layer_norm(Backend *backend, Tensor out, Tensor in, const float *gain, const float *bias,
                       float epsilon) {
    (void)backend;
    PARALLEL_FOR(4 * elements(in))
    for (int row = 0; row < in.rows; row++) {
        for (int head = 0; head < in.heads; head++) {
            const float *x = floats_at(in, row, head);
            float *y = floats_at(out, row, head), sum = 0;
            for (int i = 0; i < in.cols; i++) sum += x[i];
            for (int i = 0; i < in.cols; i++) y[i] = x[i] - sum / (float)in.cols;
            float scale = inverse_rms(y, in.cols, epsilon);
            for (int i = 0; i < in.cols; i++) y[i] = y[i] * scale * gain[i] + bias[i];
        }
    }
}

static void rope_angles(Backend *backend, Tensor angles, const int32_t *positions, const float *frequencies,
                        float magnitude) {
    (void)backend;
    int pairs = angles.cols / 2;
    PARALLEL_FOR(20 * elements(angles))
    for (int row = 0; row < angles.rows; row++) {
        float *cosines = floats_at(angles, row, 0), *sines = cosines + pairs;
        for (int i = 0; i < pairs; i++)
            sincosf((float)positions[row] * frequencies[i], &sines[i], &cosines[i]);
        for (int i = 0; i < angles.cols; i++) cosines[i] *= magnitude;
    }
}

// Pair i is columns (i * step, i * step + gap).
INLINE void turn_pairs(float *out, const float *in, const float *angles, int pairs, int step, int gap,
                       float sign) {
    PRAGMA(omp simd)
    for (int64_t i = 0; i < pairs; i++) {
        float cosine = angles[i], sine = sign * angles[pairs + i], a = in[i * step], b = in[i * step + gap];
        out[i * step] = a * cosine - b * sine;
        out[i * step + gap] = a * sine + b * cosine;
    }
}

static void rope(Backend *backend, Tensor out, Tensor in, Tensor angles, bool interleaved, bool inverse) {
    (void)backend;
    int pairs = in.cols / 2;
    float sign = inverse ? -1 : 1;
    PARALLEL_FOR(elements(in))
    for (int row = 0; row < in.rows; row++) {
        for (int head = 0; head < in.heads; head++) {
            const float *x = floats_at(in, row, head), *row_angles = floats_at(angles, row, 0);
            if (interleaved)
                turn_pairs(floats_at(out, row, head), x, row_angles, pairs, 2, 1, sign);
            else
                turn_pairs(floats_at(out, row, head), x, row_angles, pairs, 1, pairs, sign);
        }
    }
}

static void swiglu(Backend *backend, Tensor out, Tensor gate, Tensor up, const float *row_weights) {
    (void)backend;
    PARALLEL_FOR(2 * elements(out))
    for (int row = 0; row < out.rows; row++) {
        float weight = row_weights ? row_weights[row] : 1;
        if (weight < 0) continue;
        for (int i = 0, rest = out.cols; rest > 0; i += LANES, rest -= LANES) {
            Floats g = load(floats_at(gate, row, 0) + i, rest), u = load(floats_at(up, row, 0) + i, rest);
            store(floats_at(out, row, 0) + i, rest, g * sigmoid(g) * u * weight);
        }
    }
}

static void swiglu_backward(Backend *backend, Tensor d_gate, Tensor d_up, float *d_row_weights, Tensor d_out,
                            Tensor gate, Tensor up, const float *row_weights) {
    (void)backend;
    PARALLEL_FOR(3 * elements(gate))
    for (int row = 0; row < gate.rows; row++) {
        float weight = row_weights ? row_weights[row] : 1;
        if (weight < 0) continue;
        Floats d_weight = {0};
        for (int i = 0, rest = gate.cols; rest > 0; i += LANES, rest -= LANES) {
            Floats g = load(floats_at(gate, row, 0) + i, rest), u = load(floats_at(up, row, 0) + i, rest);
            Floats d = load(floats_at(d_out, row, 0) + i, rest), s = sigmoid(g), silu = g * s;
            d_weight += d * silu * u;
            store(floats_at(d_gate, row, 0) + i, rest, weight * d * u * (s + silu * (1.0f - s)));
            store(floats_at(d_up, row, 0) + i, rest, weight * d * silu);
        }
        if (d_row_weights) d_row_weights[row] = total(d_weight);
    }
}

void cpu_add_layer_ops(BackendOps *ops) {
    ops->rms_norm = rms_norm;
    ops->rms_norm_backward = rms_norm_backward;
    ops->layer_norm = layer_norm;
    ops->rope_angles = rope_angles;
    ops->rope = rope;
    ops->swiglu = swiglu;
    ops->swiglu_backward = swiglu_backward;
}
