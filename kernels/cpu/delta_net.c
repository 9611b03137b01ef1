// Gated DeltaNet. A task takes one head through one chain of runs.
//
// The gradient of a row's log decay is the sum of d_read . read - d_v . v over that row and all that follow
// from it.
#include "kernels/delta_net.h"

#include "kernels/cpu/context.h"

INLINE Floats silu_derivative(Floats x) {
    Floats s = sigmoid(x);
    return s * (1.0f + x * (1.0f - s));
}

static void add_elementwise_product(float *out, const float *a, const float *b, int count) {
    for (int i = 0, rest = count; rest > 0; i += LANES, rest -= LANES)
        store(out + i, rest, multiply_add(load(a + i, rest), load(b + i, rest), load(out + i, rest)));
}

// The convolution at one row, before SiLU.
static void convolve(float *out, const DeltaNet *d, int row, DeltaHead head) {
    memset(out, 0, head.cols * sizeof *out);
    DeltaWindow window = {row};
    for (int tap = d->taps - 1; tap >= 0; tap--) {
        const float *x = delta_window_next(&window, d, head);
        if (x) add_elementwise_product(out, delta_filter(d, head, tap), x, head.cols);
    }
}

static void silu(float *out, const float *in, int count) {
    for (int i = 0, rest = count; rest > 0; i += LANES, rest -= LANES)
        store(out + i, rest, load(in + i, rest) * sigmoid(load(in + i, rest)));
}

static void scale_by(float *x, float factor, int count) {
    PRAGMA(omp simd)
    for (int i = 0; i < count; i++) x[i] *= factor;
}

static DeltaGates *gates_at(const DeltaNet *d, int row, int head) {
    return &d->gates[(size_t)row * d->out.heads + head];
}

static void mix_head(const DeltaNet *d, int row, DeltaHead head) {
    float *x = floats_at(d->mixed, row, 0) + head.own_first;
    convolve(x, d, row, head);
    silu(x, x, head.cols);
    if (head.value_head < 0) {
        scale_by(x, head.scale / sqrtf(dot(x, x, head.cols) + L2_EPSILON), head.cols);
        return;
    }
    int whole = d->part * d->out.heads + head.value_head;
    *gates_at(d, row, head.value_head) =
        (DeltaGates){delta_log_decay(d, whole, floats_at(d->a, row, 0)[whole]),
                     1 / (1 + expf(-floats_at(d->b, row, 0)[whole]))};
}

// The oldest row moves first, and the last run first, since a chain may overwrite the tail that it reads.
static void keep_tails(const DeltaNet *d, const ScanRun *chain, DeltaHead head) {
    for (const ScanRun *run = chain + chain->chained; run-- > chain;) {
        const float *rows[MAX_TAPS] = {0};
        DeltaWindow window = {run->first_row + run->rows - 1};
        for (int age = 0; age < d->taps - 1; age++) rows[age] = delta_window_next(&window, d, head);
        for (int age = d->taps - 2; run->to != NO_STATE && age >= 0; age--) {
            float *tail = floats_at(d->tails, run->to, age) + head.own_first;
            for (int i = 0; i < head.cols; i++) tail[i] = rows[age] ? rows[age][i] : 0;
        }
    }
}

// One head's part of a token. The state has a line of key_cols for each value column.
typedef struct {
    const DeltaNet *d;
    const DeltaNetGradients *g;
    int row, head;
    const float *q, *k;
    float *v; // the backward pass replaces it with its gradient
    float decay, beta;
} Token;

typedef void Advance(float *state, const Token *);

static void advance(float *state, const Token *t) {
    const DeltaNet *d = t->d;
    for (int j = 0; j < d->out.cols; j++, state += d->key_cols) {
        scale_by(state, t->decay, d->key_cols);
        float error = t->v[j] - dot(state, t->k, d->key_cols);
        add_scaled(state, t->beta * error, t->k, d->key_cols);
        floats_at(d->read, t->row, t->head)[j] = dot(state, t->q, d->key_cols);
        if (tensor_present(d->errors)) floats_at(d->errors, t->row, t->head)[j] = error;
    }
}

static double *decay_terms(const DeltaNetGradients *g, const DeltaNet *d, int head) {
    return (double *)g->decay_terms + (size_t)head * d->out.rows;
}

// Takes dS back through the token. That gives the gradients of v and b, and k's through what it writes.
static void retreat(float *d_state, const Token *t) {
    const DeltaNet *d = t->d;
    const float *d_read = floats_at(t->g->d_out, t->row, t->head),
                *errors = floats_at(d->errors, t->row, t->head), *read = floats_at(d->read, t->row, t->head);
    float *d_k = floats_at(t->g->d_written_keys, t->row, t->head), beta = t->beta, d_beta = 0;
    double decay_term = 0;
    memset(d_k, 0, d->key_cols * sizeof *d_k);
    for (int j = 0; j < d->out.cols; j++, d_state += d->key_cols) {
        add_scaled(d_state, d_read[j], t->q, d->key_cols);
        add_scaled(d_k, beta * errors[j], d_state, d->key_cols);
        float d_written = dot(d_state, t->k, d->key_cols), d_v = beta * d_written;
        add_scaled(d_state, -d_v, t->k, d->key_cols);
        scale_by(d_state, t->decay, d->key_cols);
        d_beta += d_written * errors[j];
        decay_term += (double)d_read[j] * read[j] - (double)d_v * t->v[j];
        t->v[j] = d_v;
    }
    floats_at(t->g->d_b, t->row, 0)[d->part * d->out.heads + t->head] = d_beta * beta * (1 - beta);
    decay_terms(t->g, d, t->head)[t->row] = decay_term;
}

// Takes S forward again. That gives the gradient of q, and k's through what it reads.
static void replay(float *state, const Token *t) {
    const DeltaNet *d = t->d;
    float *d_q = floats_at(t->g->d_queries, t->row, t->head),
          *d_k = floats_at(t->g->d_read_keys, t->row, t->head);
    memset(d_q, 0, d->key_cols * sizeof *d_q);
    memset(d_k, 0, d->key_cols * sizeof *d_k);
    for (int j = 0; j < d->out.cols; j++, state += d->key_cols) {
        scale_by(state, t->decay, d->key_cols);
        add_scaled(d_k, -t->v[j], state, d->key_cols);
        add_scaled(state, t->beta * floats_at(d->errors, t->row, t->head)[j], t->k, d->key_cols);
        add_scaled(d_q, floats_at(t->g->d_out, t->row, t->head)[j], state, d->key_cols);
    }
}

static size_t state_size(const DeltaNet *d) {
    return delta_state_floats(d->key_cols, d->out.cols);
}

static float *kept_state(const DeltaNet *d, int index, int head) {
    return index == NO_STATE ? NULL : d->states + ((size_t)index * d->out.heads + head) * state_size(d);
}

// Going backwards, a branch point's state is the sum of the gradients from its branches.
static void walk_run(float *state, Token t, const ScanRun *run, Advance *step, bool backwards) {
    const DeltaNet *d = t.d;
    size_t bytes = state_size(d) * sizeof *state;
    const float *first = kept_state(d, backwards ? run->to : run->from, t.head);
    first ? memcpy(state, first, bytes) : memset(state, 0, bytes);
    int key_head = t.head / (d->out.heads / d->key_heads);
    for (int i = 0; i < run->rows; i++) {
        t.row = run->first_row + (backwards ? run->rows - 1 - i : i);
        t.q = floats_at(delta_queries(d), t.row, key_head);
        t.k = floats_at(delta_keys(d), t.row, key_head);
        t.v = floats_at(delta_values(d), t.row, t.head);
        t.decay = expf(gates_at(d, t.row, t.head)->log_decay);
        t.beta = gates_at(d, t.row, t.head)->beta;
        step(state, &t);
    }
    float *last = kept_state(d, backwards ? run->from : run->to, t.head);
    if (last && backwards) add_scaled(last, 1, state, (int)state_size(d));
    if (last && !backwards) memcpy(last, state, bytes);
}

static void walk(Backend *backend, const DeltaNet *d, const DeltaNetGradients *g, Advance *step,
                 bool backwards) {
    float *states = cpu_scratch(backend, omp_get_max_threads() * state_size(d));
    if (!states) return;
    PARALLEL_TASKS(elements(d->out) * d->key_cols)
    for (int task = 0; task < d->scan.run_count * d->out.heads; task++) {
        const ScanRun *chain = &d->scan.runs[task / d->out.heads];
        for (int i = 0; i < chain->chained; i++)
            walk_run(states + omp_get_thread_num() * state_size(d),
                     (Token){d, g, .head = task % d->out.heads},
                     chain + (backwards ? chain->chained - 1 - i : i), step, backwards);
    }
}

static float inverse_rms(const DeltaNet *d, const float *read) {
    return 1 / sqrtf(dot(read, read, d->out.cols) / (float)d->out.cols + d->epsilon);
}

static void gated_norm(const DeltaNet *d, int row, int head) {
    const float *read = floats_at(d->read, row, head);
    float *out = floats_at(d->out, row, head), scale = inverse_rms(d, read);
    silu(out, floats_at(d->z, row, head), d->out.cols);
    for (int i = 0; i < d->out.cols; i++) out[i] *= read[i] * scale * d->gain[i];
}

static void delta_net(Backend *backend, const DeltaNet *d) {
    PARALLEL_FOR(8 * elements(d->mixed))
    for (int row = 0; row < d->out.rows; row++)
        for (int i = 0; i < delta_head_count(d); i++) mix_head(d, row, delta_head(d, i));
    for (int run = 0; tensor_present(d->tails) && run < d->scan.run_count; run++)
        for (int i = 0; i < delta_head_count(d); i++) keep_tails(d, &d->scan.runs[run], delta_head(d, i));
    walk(backend, d, NULL, advance, false);
    PARALLEL_FOR(3 * elements(d->out))
    for (int row = 0; row < d->out.rows; row++)
        for (int head = 0; head < d->out.heads; head++) gated_norm(d, row, head);
}

// Replaces d_out with the gradient of `read`.
static void gated_norm_backward(const DeltaNetGradients *g, const DeltaNet *d, int row, int head) {
    const float *read = floats_at(d->read, row, head);
    float *d_read = floats_at(g->d_out, row, head), scale = inverse_rms(d, read);
    for (int i = 0, rest = d->out.cols; rest > 0; i += LANES, rest -= LANES) {
        Floats z = load(floats_at(d->z, row, head) + i, rest);
        Floats dy = load(d_read + i, rest) * load(d->gain + i, rest) * scale;
        store(floats_at(g->d_z, row, head) + i, rest, dy * load(read + i, rest) * silu_derivative(z));
        store(d_read + i, rest, dy * z * sigmoid(z));
    }
    add_scaled(d_read, -dot(d_read, read, d->out.cols) * scale * scale / (float)d->out.cols, read,
               d->out.cols);
}

static void decay_backward(const DeltaNetGradients *g, const DeltaNet *d, int head) {
    double *terms = decay_terms(g, d, head);
    int whole = d->part * d->out.heads + head;
    for (int row = d->out.rows - 1; row >= 0; row--) {
        if (d->scan.previous[row] >= 0) terms[d->scan.previous[row]] += terms[row];
        floats_at(g->d_a, row, 0)[whole] =
            (float)terms[row] * delta_log_decay_derivative(d, whole, floats_at(d->a, row, 0)[whole]);
    }
}

// Leaves the gradient of the convolution's result in `mixed`.
static void mix_backward(const DeltaNetGradients *g, const DeltaNet *d, int row, int index, float *room) {
    DeltaHead head = delta_head(d, index);
    float *d_x = floats_at(d->mixed, row, 0) + head.own_first, *sum = room, *x = room + head.cols;
    convolve(sum, d, row, head);
    if (head.value_head < 0) {
        int group = d->out.heads / d->key_heads, first = index % d->key_heads * group;
        memset(d_x, 0, head.cols * sizeof *d_x);
        for (int h = first; h < first + group; h++) {
            add_scaled(d_x, 1, floats_at(index < d->key_heads ? g->d_queries : g->d_read_keys, row, h),
                       head.cols);
            if (index >= d->key_heads) add_scaled(d_x, 1, floats_at(g->d_written_keys, row, h), head.cols);
        }
        silu(x, sum, head.cols);
        float squares = dot(x, x, head.cols) + L2_EPSILON;
        add_scaled(d_x, -dot(d_x, x, head.cols) / squares, x, head.cols);
        scale_by(d_x, head.scale / sqrtf(squares), head.cols);
    }
    for (int i = 0, rest = head.cols; rest > 0; i += LANES, rest -= LANES)
        store(d_x + i, rest, load(d_x + i, rest) * silu_derivative(load(sum + i, rest)));
}

static void convolve_backward(const DeltaNetGradients *g, const DeltaNet *d, int row, DeltaHead head) {
    float *d_x = floats_at(g->d_qkv, row, 0) + head.first;
    memset(d_x, 0, head.cols * sizeof *d_x);
    for (int reader = row; reader < d->scan.viewers_end[row]; reader = delta_next_reader(d, row, reader)) {
        int tap = d->taps - 1 - (d->scan.positions[reader] - d->scan.positions[row]);
        add_elementwise_product(d_x, delta_filter(d, head, tap),
                                floats_at(d->mixed, reader, 0) + head.own_first, head.cols);
    }
}

static void delta_net_backward(Backend *backend, const DeltaNetGradients *g, const DeltaNet *d) {
    PARALLEL_FOR(4 * elements(d->out))
    for (int row = 0; row < d->out.rows; row++)
        for (int head = 0; head < d->out.heads; head++) gated_norm_backward(g, d, row, head);
    memset(d->states, 0, sizeof(float) * d->scan.branch_points * d->out.heads * state_size(d));
    walk(backend, d, g, retreat, true);
    walk(backend, d, g, replay, false);
    for (int head = 0; head < d->out.heads; head++) decay_backward(g, d, head);

    size_t room = 2 * (size_t)(d->key_cols > d->out.cols ? d->key_cols : d->out.cols);
    float *rooms = cpu_scratch(backend, omp_get_max_threads() * room);
    if (!rooms) return;
    PARALLEL_FOR(8 * elements(d->mixed))
    for (int row = 0; row < d->out.rows; row++)
        for (int i = 0; i < delta_head_count(d); i++)
            mix_backward(g, d, row, i, rooms + omp_get_thread_num() * room);
    PARALLEL_FOR(4 * elements(d->mixed))
    for (int row = 0; row < d->out.rows; row++)
        for (int i = 0; i < delta_head_count(d); i++) convolve_backward(g, d, row, delta_head(d, i));
}

void cpu_add_delta_net_ops(BackendOps *ops) {
    ops->delta_net = delta_net;
    ops->delta_net_backward = delta_net_backward;
}
