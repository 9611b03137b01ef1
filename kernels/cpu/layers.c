// The row-wise layers: norms, rotary positions and SwiGLU.
#include "kernels/cpu/context.h"

static float inverse_rms(const float *x, int count, float epsilon) {
    return 1 / sqrtf(dot(x, x, count) / (float)count + epsilon);
}

static void rms_norm_line(float *y, const float *x, int cols, const float *gain, float epsilon) {
    float scale = inverse_rms(x, cols, epsilon);
    for (int i = 0, rest = cols; rest > 0; i += LANES, rest -= LANES)
        store(y + i, rest, load(x + i, rest) * scale * load(gain + i, rest));
}

static void layer_norm_line(float *y, const float *x, int cols, const float *gain, const float *bias,
                            float epsilon) {
    float sum = 0;
    for (int i = 0; i < cols; i++) sum += x[i];
    for (int i = 0; i < cols; i++) y[i] = x[i] - sum / (float)cols;
    float scale = inverse_rms(y, cols, epsilon);
    for (int i = 0; i < cols; i++) y[i] = y[i] * scale * gain[i] + bias[i];
}

static void rms_norm(Backend *backend, Tensor out, Tensor in, const float *gain, float epsilon) {
    (void)backend;
    PARALLEL_FOR(elements(in))
    for (int row = 0; row < in.rows; row++)
        for (int head = 0; head < in.heads; head++)
            rms_norm_line(floats_at(out, row, head), floats_at(in, row, head), in.cols, gain, epsilon);
}

static void add_norm(Backend *backend, Tensor normed, Tensor sum, Tensor residual, Terms terms,
                     const float *gain, float epsilon) {
    backend->ops->sum_rows(backend, normed, terms.in, terms.rows, NULL, terms.weights, false);
    PARALLEL_FOR(2 * elements(sum))
    for (int row = 0; row < sum.rows; row++) {
        float *total = floats_at(sum, row, 0);
        for (int i = 0, rest = sum.cols; rest > 0; i += LANES, rest -= LANES) {
            Floats change = load(floats_at(normed, row, 0) + i, rest);
            if (tensor_present(residual)) change += load(floats_at(residual, row, 0) + i, rest);
            store(total + i, rest, change);
        }
        rms_norm_line(floats_at(normed, row, 0), total, sum.cols, gain, epsilon);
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
INLINE void rope_pairs(float *out, const float *in, const float *angles, int pairs, int step, int gap,
                       float sign) {
    PRAGMA(omp simd)
    for (int64_t i = 0; i < pairs; i++) {
        float cosine = angles[i], sine = sign * angles[pairs + i], a = in[i * step], b = in[i * step + gap];
        out[i * step] = a * cosine - b * sine;
        out[i * step + gap] = a * sine + b * cosine;
    }
}

static void norm_rope_line(const NormRope *p, float *y, int row, int head) {
    const float *x = floats_at(p->in, row, head);
    if (p->bias)
        layer_norm_line(y, x, p->in.cols, p->gain, p->bias, p->epsilon);
    else if (p->gain)
        rms_norm_line(y, x, p->in.cols, p->gain, p->epsilon);
    else
        memmove(y, x, p->in.cols * sizeof *y);
    if (!tensor_present(p->angles)) return;
    int pairs = p->angles.cols / 2;
    float *rotated = y + p->first_rotated, sign = p->inverse ? -1 : 1;
    if (p->interleaved)
        rope_pairs(rotated, rotated, floats_at(p->angles, row, 0), pairs, 2, 1, sign);
    else
        rope_pairs(rotated, rotated, floats_at(p->angles, row, 0), pairs, 1, pairs, sign);
}

static void norm_rope(Backend *backend, const NormRope *parts, int count) {
    (void)backend;
    for (const NormRope *p = parts; p < parts + count; p++) {
        PARALLEL_FOR(2 * elements(p->in))
        for (int row = 0; row < p->in.rows; row++) {
            int to = p->out_rows ? p->out_rows[row] : row;
            for (int head = 0; to >= 0 && head < p->in.heads; head++)
                norm_rope_line(p, floats_at(p->out, to, head), row, head);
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

INLINE Floats clamped_gate(Floats gate, Clamp clamp) {
    return where(gate > clamp.limit, splat(clamp.limit), gate);
}

INLINE Floats clamped_up(Floats up, Clamp clamp) {
    return where(up < -clamp.limit, splat(-clamp.limit), clamped_gate(up, clamp)) + 1.0f;
}

static void clamped_swiglu(Backend *backend, Tensor out, Tensor gate, Tensor up, Clamp clamp) {
    (void)backend;
    PARALLEL_FOR(2 * elements(out))
    for (int row = 0; row < out.rows; row++) {
        for (int i = 0, rest = out.cols; rest > 0; i += LANES, rest -= LANES) {
            Floats g = clamped_gate(load(floats_at(gate, row, 0) + i, rest), clamp);
            Floats u = clamped_up(load(floats_at(up, row, 0) + i, rest), clamp);
            store(floats_at(out, row, 0) + i, rest, g * sigmoid(clamp.alpha * g) * u);
        }
    }
}

static void clamped_swiglu_backward(Backend *backend, Tensor d_out, Tensor gate, Tensor up, Clamp clamp) {
    (void)backend;
    PARALLEL_FOR(3 * elements(gate))
    for (int row = 0; row < gate.rows; row++) {
        float *gates = floats_at(gate, row, 0), *ups = floats_at(up, row, 0);
        for (int i = 0, rest = gate.cols; rest > 0; i += LANES, rest -= LANES) {
            Floats x = load(gates + i, rest), u = load(ups + i, rest);
            Floats d = load(floats_at(d_out, row, 0) + i, rest);
            Floats g = clamped_gate(x, clamp), s = sigmoid(clamp.alpha * g), glu = g * s;
            Floats d_gate = d * clamped_up(u, clamp) * (s + clamp.alpha * glu * (1.0f - s));
            store(gates + i, rest, where(x > clamp.limit, splat(0), d_gate));
            store(ups + i, rest, where(larger(u, -u) > clamp.limit, splat(0), d * glu));
        }
    }
}

void cpu_add_layer_ops(BackendOps *ops) {
    ops->rms_norm = rms_norm;
    ops->add_norm = add_norm;
    ops->norm_rope = norm_rope;
    ops->rms_norm_backward = rms_norm_backward;
    ops->rope_angles = rope_angles;
    ops->swiglu = swiglu;
    ops->swiglu_backward = swiglu_backward;
    ops->clamped_swiglu = clamped_swiglu;
    ops->clamped_swiglu_backward = clamped_swiglu_backward;
}
