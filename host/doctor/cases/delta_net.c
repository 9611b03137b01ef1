// Gated DeltaNet, and the sigmoid gates that come with it.
#include "host/doctor/harness.h"
#include "host/model/scan.h"

// A GPU rounds q, k and v, and each gradient on its way back.
#define FORWARD ((Tolerance){1e-2, 0.1})
#define BACKWARD ((Tolerance){2e-2, 0.25})

typedef struct {
    int key_heads, heads, key_cols, value_cols, taps, part, parts;
} Shape;

enum { PROMPT = 37, ROWS = 150, STATES = 5 };

static Tensor fp32_tensor(Run *run, int heads, int cols) {
    return typed_tensor(run, DTYPE_F32, ROWS, heads, cols);
}

// From heads that remember every row to heads that forget at once.
static const float *decay_rates(Run *run, int count) {
    float *a_log = host_array(run, count * sizeof *a_log);
    for (int i = 0; i < count; i++) a_log[i] = (float)(i * 3 % 8) - 6;
    return uploaded_array(run, a_log, count * sizeof *a_log);
}

static DeltaNet random_net(Run *run, const Shape *s) {
    int channels = 2 * s->key_heads * s->key_cols + s->heads * s->value_cols, heads = s->heads * s->parts;
    // The large epsilon keeps the norm from magnifying the rounding in a read that is nearly zero.
    DeltaNet d = {
        .key_heads = s->key_heads, s->key_cols, s->part, s->parts, .taps = s->taps, .epsilon = 0.01f};
    d.out = poisoned_tensor(run, ROWS, s->heads, s->value_cols);
    d.z = random_tensor(run, ROWS, s->heads, s->value_cols, 1);
    d.qkv = random_tensor(run, ROWS, 1, channels * s->parts, 1);
    d.a = random_tensor(run, ROWS, 1, heads, 1);
    d.b = random_tensor(run, ROWS, 1, heads, 1);
    d.filters = random_floats(run, (size_t)d.qkv.cols * s->taps, 0.5f);
    d.a_log = decay_rates(run, heads);
    d.dt_bias = random_floats(run, heads, 0.5f);
    d.gain = random_floats(run, s->value_cols, 1);
    d.states = poisoned_array(run, sizeof(float) * STATES * s->heads * s->key_cols * s->value_cols);
    d.mixed = poisoned_tensor(run, ROWS, 1, channels);
    d.gates = poisoned_array(run, sizeof(DeltaGates) * ROWS * s->heads);
    d.read = fp32_tensor(run, s->heads, s->value_cols);
    return d;
}

// Uploads the plan, and empties it.
static Scan uploaded_scan(Run *run, ScanPlan *plan) {
    Scan scan = {(int)plan->runs.count, plan->branch_points};
    scan.runs = uploaded_array(run, plan->runs.items, plan->runs.count * sizeof(ScanRun));
    scan.previous = uploaded_array(run, plan->previous.items, plan->previous.count * sizeof(int32_t));
    scan_free(plan);
    *plan = (ScanPlan){0};
    return scan;
}

// A prompt has three branches, of which the second forks again after one row. Two other sequences follow.
static Scan trie_scan(Run *run) {
    static const struct {
        int end, first_position, viewers_end;
    } runs[] = {{PROMPT, 0, 130},     {70, PROMPT, 70},   {71, PROMPT, 89}, {73, PROMPT + 1, 73},
                {89, PROMPT + 1, 89}, {130, PROMPT, 130}, {131, 0, 131},    {ROWS, 0, ROWS}};
    int32_t positions[ROWS], viewers_end[ROWS];
    for (int i = 0, row = 0; row < ROWS; i++)
        for (int position = runs[i].first_position; row < runs[i].end; row++) {
            positions[row] = position++;
            viewers_end[row] = runs[i].viewers_end;
        }
    ScanPlan plan = {0};
    scan_add_trie(&plan, positions, viewers_end, ROWS);
    Scan scan = uploaded_scan(run, &plan);
    scan.positions = uploaded_array(run, positions, sizeof positions);
    scan.viewers_end = uploaded_array(run, viewers_end, sizeof viewers_end);
    return scan;
}

static void training_case(Run *run, const void *shape) {
    const Shape *s = shape;
    DeltaNet d = random_net(run, s);
    d.scan = trie_scan(run);
    d.errors = poisoned_tensor(run, ROWS, s->heads, s->value_cols);
    run->ops->delta_net(run->backend, &d);
    expect_close(run, "read", d.read, FORWARD);
    expect_close(run, "out", d.out, FORWARD);

    DeltaNetGradients g = {.d_z = d.z, .d_out = random_tensor(run, ROWS, s->heads, s->value_cols, 1)};
    g.d_qkv = poisoned_tensor(run, ROWS, 1, d.qkv.cols);
    g.d_a = poisoned_tensor(run, ROWS, 1, d.a.cols);
    g.d_b = poisoned_tensor(run, ROWS, 1, d.b.cols);
    g.d_queries = poisoned_tensor(run, ROWS, s->heads, s->key_cols);
    g.d_written_keys = poisoned_tensor(run, ROWS, s->heads, s->key_cols);
    g.sums = fp32_tensor(run, s->heads, MAX(s->key_cols, s->value_cols));
    g.decay_terms = poisoned_array(run, sizeof(double) * s->heads * (ROWS + 1));
    run->ops->delta_net_backward(run->backend, &g, &d);
    expect_close(run, "d_z", g.d_z, BACKWARD);
    expect_close(run, "d_qkv", g.d_qkv, BACKWARD);
    expect_close(run, "d_a", g.d_a, BACKWARD);
    expect_close(run, "d_b", g.d_b, BACKWARD);
}

// Runs the rows from `first` on, as many as the plan has.
static void run_step(Run *run, DeltaNet d, ScanPlan *plan, int first) {
    Tensor *by_row[] = {&d.out, &d.z, &d.qkv, &d.a, &d.b, &d.mixed, &d.read, NULL};
    for (size_t i = 0; by_row[i]; i++) *by_row[i] = tensor_rows(*by_row[i], first, (int)plan->previous.count);
    d.scan = uploaded_scan(run, plan);
    run->ops->delta_net(run->backend, &d);
}

// One sequence at once, and then in steps: in place, from a snapshot, and with a rejected draft.
static void sampling_case(Run *run, const void *shape) {
    DeltaNet d = random_net(run, shape);
    ScanPlan plan = {0};
    scan_add_run(&plan, ROWS, -1, NO_STATE, NO_STATE);
    run_step(run, d, &plan, 0);
    Tensor whole = d.out;
    d.out = poisoned_tensor(run, ROWS, whole.heads, whole.cols);
    d.tails = poisoned_tensor(run, STATES, d.taps - 1, d.mixed.cols);
    static const struct {
        int first, rows, from, to, drafts;
    } steps[] = {{0, 1, NO_STATE, 0}, {1, 1, 0, 0},     {2, 30, 0, 0},
                 {32, 1, 0, 1},       {33, 1, 1, 1, 3}, {36, ROWS - 36, 3, 3}};
    for (size_t i = 0; i < COUNT_OF(steps); i++) {
        scan_add_run(&plan, steps[i].rows, -1, steps[i].from, steps[i].to);
        for (int draft = 0; draft < steps[i].drafts; draft++)
            scan_add_run(&plan, 1, draft, 1 + draft, 2 + draft);
        run_step(run, d, &plan, steps[i].first);
    }
    expect_close(run, "out", whole, FORWARD);
    expect_identical(run, "in steps", d.out, whole);
}

static void gate_case(Run *run, const void *is_one_column) {
    int heads = is_one_column ? 1 : 3, cols = is_one_column ? 2056 : 40;
    Tensor in = random_tensor(run, 9, heads, cols, 1), out = poisoned_tensor(run, 9, heads, cols);
    Tensor gate =
        is_one_column ? typed_tensor(run, DTYPE_F32, 9, 1, 1) : poisoned_tensor(run, 9, heads, cols);
    fill_random(run, gate, 2);
    run->ops->sigmoid_gate(run->backend, out, in, gate);
    expect_close(run, "out", out, BF16_ROUNDING);
    Tensor d = random_tensor(run, 9, heads, cols, 1), d_gate = poisoned_tensor(run, 9, heads, gate.cols);
    run->ops->sigmoid_gate_backward(run->backend, d, d_gate, d, in, gate);
    expect_close(run, "d_in", d, BF16_ROUNDING);
    expect_close(run, "d_gate", d_gate, TWO_ROUNDINGS);
}

void delta_net_cases(void) {
    static const Shape shapes[] = {
        {2, 4, 128, 128, 4, 0, 1}, {1, 3, 24, 40, 4, 1, 2}, {2, 2, 72, 8, 2, 2, 4}};
    for (const Shape *s = shapes; s < shapes + COUNT_OF(shapes); s++) {
        run_case(training_case, s, "delta_net training, %d heads of %d x %d", s->heads, s->key_cols,
                 s->value_cols);
        run_case(sampling_case, s, "delta_net sampling, %d heads of %d x %d", s->heads, s->key_cols,
                 s->value_cols);
    }
    run_case(gate_case, NULL, "sigmoid_gate by column");
    run_case(gate_case, shapes, "sigmoid_gate by row");
}
