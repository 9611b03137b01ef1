// Gated DeltaNet, and the sigmoid gates that come with it.
#include "host/doctor/harness.h"
#include "host/model/scan.h"

// A GPU rounds q, k and v, and each gradient on its way back.
#define FORWARD ((Tolerance){1e-2, 0.1})
#define BACKWARD ((Tolerance){2e-2, 0.25})

typedef struct {
    int key_heads, heads, key_cols, value_cols, taps, part, parts;
    int rows; // of the last sequence in training
} Shape;

enum { STATES = 8, MOST_RUNS = 16 };

// From heads that remember every row to heads that forget at once.
static const float *decay_rates(Run *run, int count) {
    float *a_log = host_array(run, count * sizeof *a_log);
    for (int i = 0; i < count; i++) a_log[i] = (float)(i * 3 % 8) - 6;
    return uploaded_array(run, a_log, count * sizeof *a_log);
}

static DeltaNet random_net(Run *run, const Shape *s, int rows) {
    int channels = 2 * s->key_heads * s->key_cols + s->heads * s->value_cols, heads = s->heads * s->parts;
    // The large epsilon keeps the norm from magnifying the rounding in a read that is nearly zero.
    DeltaNet d = {
        .key_heads = s->key_heads, s->key_cols, s->part, s->parts, .taps = s->taps, .epsilon = 0.01f};
    d.out = poisoned_tensor(run, rows, s->heads, s->value_cols);
    d.z = random_tensor(run, rows, s->heads, s->value_cols, 1);
    d.qkv = random_tensor(run, rows, 1, channels * s->parts, 1);
    d.a = random_tensor(run, rows, 1, heads, 1);
    d.b = random_tensor(run, rows, 1, heads, 1);
    d.filters = random_floats(run, (size_t)d.qkv.cols * s->taps, 0.5f);
    d.a_log = decay_rates(run, heads);
    d.dt_bias = random_floats(run, heads, 0.5f);
    d.gain = random_floats(run, s->value_cols, 1);
    d.states = poisoned_array(run, sizeof(float) * STATES * s->heads *
                                       delta_state_floats(s->key_cols, s->value_cols));
    d.pairs = poisoned_array(run, sizeof(DeltaPairs) * (rows / DELTA_CHUNK + MOST_RUNS) * s->heads);
    d.mixed = poisoned_tensor(run, rows, 1, channels);
    d.gates = poisoned_array(run, sizeof(DeltaGates) * rows * s->heads);
    d.read = poisoned_tensor(run, rows, s->heads, s->value_cols);
    return d;
}

// Uploads the plan, and empties it.
static Scan uploaded_scan(Run *run, ScanPlan *plan) {
    Scan scan = {(int)plan->runs.count, (int)plan->run_of_chunk.count, plan->branch_points};
    scan.runs = uploaded_array(run, plan->runs.items, plan->runs.count * sizeof(ScanRun));
    scan.run_of_chunk = uploaded_array(run, plan->run_of_chunk.items, scan.chunk_count * sizeof(int32_t));
    scan.previous = uploaded_array(run, plan->previous.items, plan->previous.count * sizeof(int32_t));
    scan_free(plan);
    *plan = (ScanPlan){0};
    return scan;
}

enum { TRIE_ROWS = 260 };

// A prompt has three branches from mid-chunk. The second forks again after one row, and the third at a
// chunk's edge. Sequences of 1, 15, 16 and 17 rows follow, and then one that fills the rest.
static Scan trie_scan(Run *run, int rows) {
    const struct {
        int end, first_position, viewers_end;
    } runs[] = {{37, 0, 211},   {70, 37, 70},   {71, 37, 89},   {73, 38, 73},
                {89, 38, 89},   {116, 37, 211}, {117, 64, 117}, {211, 64, 211},
                {212, 0, 212},  {227, 0, 227},  {243, 0, 243},  {TRIE_ROWS, 0, TRIE_ROWS},
                {rows, 0, rows}};
    size_t bytes = rows * sizeof(int32_t);
    int32_t *positions = host_array(run, bytes), *viewers_end = host_array(run, bytes);
    for (int i = 0, row = 0; row < rows; i++)
        for (int position = runs[i].first_position; row < runs[i].end; row++) {
            positions[row] = position++;
            viewers_end[row] = runs[i].viewers_end;
        }
    ScanPlan plan = {0};
    scan_add_trie(&plan, positions, viewers_end, rows);
    Scan scan = uploaded_scan(run, &plan);
    scan.positions = uploaded_array(run, positions, bytes);
    scan.viewers_end = uploaded_array(run, viewers_end, bytes);
    return scan;
}

// Runs the rows from `first` on, as many as the plan has.
static void run_step(Run *run, DeltaNet d, ScanPlan *plan, int first) {
    Tensor *by_row[] = {&d.out, &d.z, &d.qkv, &d.a, &d.b, &d.mixed, &d.read, NULL};
    for (size_t i = 0; by_row[i]; i++) *by_row[i] = tensor_rows(*by_row[i], first, (int)plan->previous.count);
    d.scan = uploaded_scan(run, plan);
    run->ops->delta_net(run->backend, &d);
}

static void training_case(Run *run, const void *shape) {
    const Shape *s = shape;
    int rows = TRIE_ROWS + s->rows;
    DeltaNet d = random_net(run, s, rows), alone = d;
    alone.out = poisoned_tensor(run, rows, s->heads, s->value_cols);
    ScanPlan plan = {0};
    scan_add_run(&plan, 0, 70, -1, NO_STATE, NO_STATE);
    run_step(run, alone, &plan, 0);

    d.scan = trie_scan(run, rows);
    d.errors = poisoned_tensor(run, rows, s->heads, s->value_cols);
    run->ops->delta_net(run->backend, &d);
    expect_close(run, "read", d.read, FORWARD);
    expect_close(run, "out", d.out, FORWARD);
    expect_identical(run, "the first branch alone", tensor_rows(alone.out, 0, 70), tensor_rows(d.out, 0, 70));

    DeltaNetGradients g = {.d_z = d.z, .d_out = random_tensor(run, rows, s->heads, s->value_cols, 1)};
    g.d_qkv = poisoned_tensor(run, rows, 1, d.qkv.cols);
    g.d_a = poisoned_tensor(run, rows, 1, d.a.cols);
    g.d_b = poisoned_tensor(run, rows, 1, d.b.cols);
    g.d_queries = poisoned_tensor(run, rows, s->heads, s->key_cols);
    g.d_read_keys = poisoned_tensor(run, rows, s->heads, s->key_cols);
    g.d_written_keys = poisoned_tensor(run, rows, s->heads, s->key_cols);
    g.decay_terms = poisoned_array(run, delta_decay_bytes(&d));
    run->ops->delta_net_backward(run->backend, &g, &d);
    expect_close(run, "d_z", g.d_z, BACKWARD);
    expect_close(run, "d_qkv", g.d_qkv, BACKWARD);
    expect_close(run, "d_a", g.d_a, BACKWARD);
    expect_close(run, "d_b", g.d_b, BACKWARD);
}

// One sequence at once, and then in steps: in place and from snapshots, within chunks, up to their edges and
// over them, and with drafts that are rejected.
static void sampling_case(Run *run, const void *shape) {
    enum { SAMPLED = 150 };
    DeltaNet d = random_net(run, shape, SAMPLED);
    ScanPlan plan = {0};
    scan_add_run(&plan, 0, SAMPLED, -1, NO_STATE, NO_STATE);
    run_step(run, d, &plan, 0);
    Tensor whole = d.out;
    d.out = poisoned_tensor(run, SAMPLED, whole.heads, whole.cols);
    d.tails = poisoned_tensor(run, STATES, d.taps - 1, d.mixed.cols);
    d.pending = poisoned_tensor(run, STATES, DELTA_CHUNK, d.mixed.cols - d.key_heads * d.key_cols);
    d.pending_gates = poisoned_array(run, sizeof(DeltaGates) * STATES * DELTA_CHUNK * whole.heads);
    static const struct {
        int first, rows, from, to, drafts;
    } steps[] = {
        {0, 1, NO_STATE, 0}, {1, 1, 0, 0},      {2, 30, 0, 0}, {32, 1, 0, 1},           {33, 1, 1, 1, 3},
        {36, 10, 3, 3},      {46, 1, 3, 4, 3},  {49, 1, 6, 6}, {50, 13, 6, 1},          {63, 1, 1, 1, 2},
        {64, 1, 1, 1},       {65, 17, 1, 1, 1}, {82, 1, 1, 5}, {83, SAMPLED - 83, 5, 5}};
    for (size_t i = 0; i < COUNT_OF(steps); i++) {
        int first = steps[i].first, to = steps[i].to;
        scan_add_run(&plan, first, steps[i].rows, -1, steps[i].from, to);
        for (int row = steps[i].rows; row < steps[i].rows + steps[i].drafts; row++, to++)
            scan_add_run(&plan, first + row, 1, row - 1, to, to + 1);
        run_step(run, d, &plan, first);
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
    static const Shape shapes[] = {{2, 4, 128, 128, 4, 0, 1, 129},
                                   {1, 3, 24, 40, 4, 1, 2, 128},
                                   {2, 2, 72, 8, 2, 2, 4, 127},
                                   {1, 3, 64, 72, 7, 0, 1, 1500}};
    for (const Shape *s = shapes; s < shapes + COUNT_OF(shapes); s++) {
        run_case(training_case, s, "delta_net training, %d heads of %d x %d", s->heads, s->key_cols,
                 s->value_cols);
        run_case(sampling_case, s, "delta_net sampling, %d heads of %d x %d", s->heads, s->key_cols,
                 s->value_cols);
    }
    run_case(gate_case, NULL, "sigmoid_gate by column");
    run_case(gate_case, shapes, "sigmoid_gate by row");
}
