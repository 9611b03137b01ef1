// Moving and adding rows.
#include "kernels/cpu/context.h"

void cpu_widen(float *out, const void *in, DType type, int count) {
    if (type == DTYPE_F32) {
        memmove(out, in, count * sizeof *out);
        return;
    }
    const uint16_t *halves = in;
    int i = 0;
    for (; i + LANES <= count; i += LANES) store(out + i, LANES, widen(halves + i));
    for (; i < count; i++) out[i] = bf16_decode(halves[i]);
}

static void copy_row(Tensor out, int out_row, Tensor in, int in_row) {
    for (int head = 0; head < out.heads; head++) {
        void *to = tensor_at(out, out_row, head, 0);
        const void *from = tensor_at(in, in_row, head, 0);
        if (out.type == DTYPE_F32)
            cpu_widen(to, from, in.type, out.cols);
        else if (in.type == DTYPE_BF16)
            memmove(to, from, out.cols * sizeof(uint16_t));
        else
            for (int i = 0; i < out.cols; i++) ((uint16_t *)to)[i] = bf16_encode(((const float *)from)[i]);
    }
}

static void copy(Backend *backend, Tensor out, Tensor in) {
    (void)backend;
    PARALLEL_FOR(elements(out) / 2)
    for (int row = 0; row < out.rows; row++) copy_row(out, row, in, row);
}

static void add_bias(Backend *backend, Tensor out, Tensor biases, RowStarts starts) {
    (void)backend;
    for (int group = 0; group < biases.rows; group++) {
        int first = starts ? starts[group] : 0, end = starts ? starts[group + 1] : out.rows;
        PARALLEL_FOR((int64_t)(end - first) * out.cols / 2)
        for (int row = first; row < end; row++)
            add_scaled(floats_at(out, row, 0), 1, floats_at(biases, group, 0), out.cols);
    }
}

static void gather_rows(Backend *backend, Tensor out, Tensor in, const int32_t *rows) {
    (void)backend;
    PARALLEL_FOR(elements(out) / 2)
    for (int row = 0; row < out.rows; row++)
        if (rows[row] >= 0) copy_row(out, row, in, rows[row]);
}

static void scatter_rows(Backend *backend, Tensor out, Tensor in, const int32_t *rows) {
    (void)backend;
    PARALLEL_FOR(elements(in) / 2)
    for (int row = 0; row < in.rows; row++)
        if (rows[row] >= 0) copy_row(out, rows[row], in, row);
}

static void add(Backend *backend, Tensor out, Tensor a, Tensor b) {
    (void)backend;
    PARALLEL_FOR(elements(out) / 2)
    for (int row = 0; row < out.rows; row++) {
        for (int head = 0; head < out.heads; head++) {
            float *sum = floats_at(out, row, head);
            const float *x = floats_at(a, row, head), *y = floats_at(b, row, head);
            for (int i = 0, rest = out.cols; rest > 0; i += LANES, rest -= LANES)
                store(sum + i, rest, load(x + i, rest) + load(y + i, rest));
        }
    }
}

static void sum_rows(Backend *backend, Tensor out, Tensor in, const int32_t *rows, const int32_t *starts,
                     const float *weights, bool accumulate) {
    (void)backend;
    int terms = in.rows / out.rows;
    PARALLEL_FOR(elements(in) / 2)
    for (int row = 0; row < out.rows; row++) {
        int first = starts ? starts[row] : row * terms, end = starts ? starts[row + 1] : first + terms;
        if (!accumulate) memset(floats_at(out, row, 0), 0, out.cols * sizeof(float));
        for (int j = first; j < end; j++) {
            int i = rows ? rows[j] : (j - first) * out.rows + row;
            if (i >= 0)
                add_scaled(floats_at(out, row, 0), weights ? weights[i] : 1, floats_at(in, i, 0), out.cols);
        }
    }
}

static void weigh_rows_backward(Backend *backend, Tensor d_rows, float *d_weights, Tensor rows,
                                const float *weights) {
    (void)backend;
    PARALLEL_FOR(elements(rows))
    for (int row = 0; row < rows.rows; row++) {
        if (weights[row] < 0) continue;
        float *d_row = floats_at(d_rows, row, 0);
        d_weights[row] = dot(d_row, floats_at(rows, row, 0), rows.cols);
        for (int i = 0; i < rows.cols; i++) d_row[i] *= weights[row];
    }
}

void cpu_add_row_ops(BackendOps *ops) {
    ops->copy = copy;
    ops->add = add;
    ops->add_bias = add_bias;
    ops->gather_rows = gather_rows;
    ops->scatter_rows = scatter_rows;
    ops->sum_rows = sum_rows;
    ops->weigh_rows_backward = weigh_rows_backward;
}
