// Rows, norms, rotary positions and SwiGLU. Results that may replace an input are checked in place too.
#include <math.h>

#include "host/doctor/harness.h"

typedef struct {
    int rows, heads, cols;
} Shape;

static Tensor random_of(Run *run, const Shape *s) {
    return random_tensor(run, s->rows, s->heads, s->cols, 2);
}

static Tensor poisoned_like(Run *run, Tensor t) {
    return poisoned_tensor(run, t.rows, t.heads, t.cols);
}

static int32_t *random_rows(Run *run, int count, int limit) {
    int32_t *rows = host_array(run, count * sizeof *rows);
    for (int i = 0; i < count; i++) rows[i] = random_below(run, limit + 1) - 1; // -1 is passed over
    return uploaded_array(run, rows, count * sizeof *rows);
}

static void copy_case(Run *run, const void *shape) {
    const Shape *s = shape;
    for (int types = 0; types < 4; types++) {
        Tensor in = typed_tensor(run, types & 1 ? DTYPE_F32 : DTYPE_BF16, s->rows, s->heads, s->cols);
        Tensor out = typed_tensor(run, types & 2 ? DTYPE_F32 : DTYPE_BF16, s->rows, s->heads, s->cols);
        float *values = host_array(run, sizeof(float) * s->rows * s->heads * s->cols);
        for (int i = 0; i < s->rows * s->heads * s->cols; i++) values[i] = random_normal(run, 1) / 3;
        write_tensor(run, in, values);
        run->ops->copy(run->backend, out, in);
        expect_close(run, "copy", out, EXACT);
        in.row_stride = 0;
        run->ops->copy(run->backend, out, in);
        expect_close(run, "repeated row", out, EXACT);
    }
}

static void add_case(Run *run, const void *shape) {
    Tensor a = random_of(run, shape), b = random_of(run, shape), out = poisoned_like(run, a);
    run->ops->add(run->backend, out, a, b);
    run->ops->add(run->backend, a, a, b);
    expect_close(run, "sum", out, BF16_ROUNDING);
    expect_identical(run, "in place", a, out);
}

// Some groups are empty, and the last rows are in none.
static void bias_case(Run *run, const void *shape) {
    enum { GROUPS = 7 };
    const Shape *s = shape;
    int32_t starts[GROUPS + 1] = {0};
    for (int i = 0; i < GROUPS; i++)
        starts[i + 1] = MIN(starts[i] + (i % 3 ? 1 + random_below(run, s->rows / 4 + 1) : 0), s->rows);
    Tensor out = random_of(run, s), logits = typed_tensor(run, DTYPE_F32, s->rows, 1, s->cols - 3);
    fill_random(run, logits, 1);
    run->ops->add_bias(run->backend, out, random_tensor(run, GROUPS, 1, s->cols, 1),
                       uploaded_array(run, starts, sizeof starts));
    run->ops->add_bias(run->backend, logits, random_tensor(run, 1, 1, logits.cols, 1), NULL);
    expect_close(run, "by group", out, BF16_ROUNDING);
    expect_close(run, "in fp32", logits, FP32_ROUNDING);
}

static void gather_case(Run *run, const void *shape) {
    const Shape *s = shape;
    Tensor table = typed_tensor(run, DTYPE_BF16, 19, 1, s->cols),
           out = poisoned_tensor(run, s->rows, 1, s->cols);
    fill_random(run, table, 1);
    run->ops->gather_rows(run->backend, out, table, random_rows(run, s->rows, table.rows));
    expect_close(run, "gathered", out, EXACT);
}

static void scatter_case(Run *run, const void *shape) {
    Tensor in = random_of(run, shape), out = poisoned_tensor(run, 2 * in.rows, 1, in.cols);
    int32_t *rows = host_array(run, in.rows * sizeof *rows);
    for (int i = 0; i < in.rows; i++) rows[i] = 2 * (in.rows - 1 - i) + random_below(run, 2);
    run->ops->scatter_rows(run->backend, out, in, uploaded_array(run, rows, in.rows * sizeof *rows));
    expect_close(run, "scattered", out, EXACT);
}

static void weigh_case(Run *run, const void *shape) {
    Tensor d_rows = random_of(run, shape), rows = random_of(run, shape);
    float *weights = host_array(run, rows.rows * sizeof *weights),
          *d_weights = poisoned_array(run, rows.rows * sizeof(float));
    for (int i = 0; i < rows.rows; i++) weights[i] = i % 4 == 3 ? -1 : fabsf(random_normal(run, 1));
    run->ops->weigh_rows_backward(run->backend, d_rows, d_weights, rows,
                                  uploaded_array(run, weights, rows.rows * sizeof *weights));
    expect_close(run, "d_rows", d_rows, BF16_ROUNDING);
    expect_floats(run, "d_weights", d_weights, rows.rows, FP32_ROUNDING);
}

static void sum_rows_case(Run *run, const void *shape) {
    enum { TERMS = 6 };
    Tensor even = random_of(run, shape), uneven = random_of(run, shape), stacked = random_of(run, shape);
    Tensor in = random_tensor(run, TERMS * even.rows, 1, even.cols, 1);
    const int32_t *rows = random_rows(run, in.rows, in.rows);
    int32_t *starts = host_array(run, (even.rows + 1) * sizeof *starts);
    for (int i = 0; i < even.rows; i++) // the first of many rows has more terms than a warp has lanes
        starts[i + 1] = MIN(starts[i] + (i ? random_below(run, TERMS + 1) : in.rows / 20), in.rows);
    run->ops->sum_rows(run->backend, even, in, rows, NULL, NULL, true);
    run->ops->sum_rows(run->backend, uneven, in, rows,
                       uploaded_array(run, starts, (even.rows + 1) * sizeof *starts),
                       random_floats(run, in.rows, 1), true);
    run->ops->sum_rows(run->backend, stacked, in, NULL, NULL, NULL, false);
    expect_close(run, "stacked", stacked, BF16_ROUNDING);
    expect_close(run, "even", even, BF16_ROUNDING);
    expect_close(run, "uneven", uneven, BF16_ROUNDING);
}

static void rms_norm_case(Run *run, const void *shape) {
    Tensor in = random_of(run, shape), d_out = random_of(run, shape), d_sum = random_of(run, shape);
    Tensor out = poisoned_like(run, in), d_in = poisoned_like(run, in);
    const float *gain = random_floats(run, in.cols, 1), epsilon = 0.1f;
    run->ops->rms_norm(run->backend, out, in, gain, epsilon);
    run->ops->rms_norm_backward(run->backend, d_in, d_out, in, gain, epsilon, false);
    run->ops->rms_norm_backward(run->backend, d_sum, d_out, in, gain, epsilon, true);
    expect_close(run, "out", out, BF16_ROUNDING);
    expect_close(run, "d_in", d_in, BF16_ROUNDING);
    expect_close(run, "accumulated d_in", d_sum, BF16_ROUNDING);

    run->ops->rms_norm_backward(run->backend, d_out, d_out, in, gain, epsilon, false);
    run->ops->rms_norm(run->backend, in, in, gain, epsilon);
    expect_identical(run, "out in place", in, out);
    expect_identical(run, "d_in in place", d_out, d_in);
}

// The norm of the sum is rms_norm's, and terms give the bits of their sum.
static void check_add_norm(Run *run, const Shape *s, int count, bool picked, bool weighted) {
    Tensor residual = random_of(run, s);
    Terms terms = {random_tensor(run, count * s->rows, 1, s->cols, sqrtf(6.0f / (float)count))};
    if (picked) terms.rows = random_rows(run, terms.in.rows, terms.in.rows);
    if (weighted) terms.weights = random_floats(run, terms.in.rows, 1);
    Tensor sum = poisoned_like(run, residual), normed = poisoned_like(run, residual),
           again = poisoned_like(run, residual), change = poisoned_like(run, residual);
    const float *gain = random_floats(run, sum.cols, 1), epsilon = 0.1f;
    run->ops->add_norm(run->backend, normed, sum, residual, terms, gain, epsilon);
    expect_close(run, "sum", sum, TWO_ROUNDINGS);
    expect_close(run, "normed", normed, TWO_ROUNDINGS);
    run->ops->rms_norm(run->backend, again, sum, gain, epsilon);
    expect_identical(run, "its norm alone", again, normed);

    run->ops->sum_rows(run->backend, change, terms.in, terms.rows, NULL, terms.weights, false);
    run->ops->add_norm(run->backend, again, residual, residual, (Terms){change}, gain, epsilon);
    expect_identical(run, "in place, from one term", residual, sum);
}

static void add_norm_case(Run *run, const void *shape) {
    check_add_norm(run, shape, 3, false, false);
    check_add_norm(run, shape, 6, false, false);
    check_add_norm(run, shape, 16, false, false);
    check_add_norm(run, shape, 8, true, false);
    check_add_norm(run, shape, 11, true, true);
}

// Each kind of part at once: plain, with either norm, with partial or whole RoPE, in place, scattered and
// narrower.
static void norm_rope_case(Run *run, const void *shape) {
    const Shape *s = shape;
    int32_t *rows = host_array(run, s->rows * sizeof *rows);
    for (int i = 0; i < s->rows; i++)
        rows[i] = i % 5 == 3 ? -1 : 2 * (s->rows - 1 - i) + random_below(run, 2);
    for (int mode = 0; mode < 4; mode++) {
        NormRope parts[MAX_NORM_ROPES];
        for (int i = 0; i < MAX_NORM_ROPES; i++) {
            NormRope *p = &parts[i];
            int cols = i == 3 && mode % 2 ? (s->cols + 127) / 128 * 8 : s->cols;
            *p = (NormRope){.in = random_tensor(run, s->rows, s->heads, cols, 2),
                            .epsilon = 0.1f,
                            .interleaved = mode & 1,
                            .inverse = mode & 2};
            p->out = i == mode ? p->in : poisoned_tensor(run, 2 * s->rows, s->heads, cols);
            if (i != mode) p->out_rows = uploaded_array(run, rows, s->rows * sizeof *rows);
            if (i % 2) p->gain = random_floats(run, cols, 1);
            if (i == 3) p->bias = random_floats(run, cols, 1);
            if (i == 0) continue;
            p->angles = typed_tensor(run, DTYPE_F32, s->rows, 1, i == 1 ? cols : (cols + 15) / 16 * 8);
            fill_random(run, p->angles, 1);
            p->first_rotated = i == 2 ? cols - p->angles.cols : 0;
        }
        run->ops->norm_rope(run->backend, parts, MAX_NORM_ROPES);
        for (int i = 0; i < MAX_NORM_ROPES; i++) expect_close(run, "out", parts[i].out, BF16_ROUNDING);
    }
}

static void angles_case(Run *run, const void *shape) {
    const Shape *s = shape;
    int pairs = s->cols / 2;
    float *frequencies = host_array(run, pairs * sizeof *frequencies);
    for (int i = 0; i < pairs; i++) frequencies[i] = powf(1e6f, -(float)i / (float)pairs);
    Tensor angles = typed_tensor(run, DTYPE_F32, s->rows, 1, s->cols);
    const int32_t *positions = random_rows(run, s->rows, 1 << 20);
    run->ops->rope_angles(run->backend, angles, positions,
                          uploaded_array(run, frequencies, pairs * sizeof *frequencies), 1.25f);
    expect_close(run, "angles", angles, FP32_ROUNDING);
}

static void swiglu_case(Run *run, const void *shape) {
    for (int weighted = 0; weighted < 2; weighted++) {
        Tensor gate = random_of(run, shape), up = random_of(run, shape), d_out = random_of(run, shape);
        if (!weighted) fill_random(run, gate, 50); // exp(-gate) overflows
        Tensor out = poisoned_like(run, gate);
        const float *weights = weighted ? random_floats(run, gate.rows, 1) : NULL;
        float *d_weights = weighted ? poisoned_array(run, gate.rows * sizeof(float)) : NULL;
        run->ops->swiglu(run->backend, out, gate, up, weights);
        Tensor d_gate = weighted ? gate : poisoned_like(run, gate),
               d_up = weighted ? up : poisoned_like(run, up);
        run->ops->swiglu_backward(run->backend, d_gate, d_up, d_weights, d_out, gate, up, weights);
        expect_close(run, "out", out, BF16_ROUNDING);
        expect_close(run, "d_gate", d_gate, BF16_ROUNDING);
        expect_close(run, "d_up", d_up, BF16_ROUNDING);
        if (weighted) expect_floats(run, "d_weights", d_weights, gate.rows, FP32_ROUNDING);
    }
}

static void clamped_swiglu_case(Run *run, const void *shape) {
    Tensor gate = random_of(run, shape), up = random_of(run, shape), out = poisoned_like(run, gate);
    Clamp clamp = {1.5f, 1.702f};
    run->ops->clamped_swiglu(run->backend, out, gate, up, clamp);
    run->ops->clamped_swiglu_backward(run->backend, random_of(run, shape), gate, up, clamp);
    expect_close(run, "out", out, BF16_ROUNDING);
    expect_close(run, "d_gate", gate, BF16_ROUNDING);
    expect_close(run, "d_up", up, BF16_ROUNDING);
}

void row_cases(void) {
    static const struct {
        const char *name;
        Case *body;
        bool takes_heads;
    } cases[] = {
        {"copy", copy_case, true},
        {"add", add_case, true},
        {"gather", gather_case},
        {"scatter", scatter_case},
        {"sum", sum_rows_case},
        {"weigh", weigh_case},
        {"rms_norm", rms_norm_case, true},
        {"add_norm", add_norm_case},
        {"norm_rope", norm_rope_case, true},
        {"rope_angles", angles_case},
        {"swiglu", swiglu_case},
        {"clamped_swiglu", clamped_swiglu_case},
        {"add_bias", bias_case},
    };
    static const Shape shapes[] = {{301, 1, 8}, {67, 3, 40}, {35, 5, 128},
                                   {9, 1, 512}, {1, 2, 576}, {13, 1, 6144}};
    for (size_t c = 0; c < COUNT_OF(cases); c++) {
        for (size_t i = 0; i < COUNT_OF(shapes); i++) {
            Shape s = shapes[i];
            if (!cases[c].takes_heads) s.heads = 1;
            run_case(cases[c].body, &s, "rows/%s/%dx%dx%d", cases[c].name, s.rows, s.heads, s.cols);
        }
    }
    run_case(sum_rows_case, &(Shape){300, 1, 1288}, "rows/sum/300x1x1288");
    run_case(add_norm_case, &(Shape){5, 1, 2880}, "rows/add_norm/5x1x2880");
    run_case(add_norm_case, &(Shape){3, 1, 8200}, "rows/add_norm/3x1x8200");
    run_case(copy_case, &(Shape){7, 1, 259}, "rows/copy/7x1x259");
}
