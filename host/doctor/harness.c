#include "host/doctor/harness.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "kernels/numbers.h"

enum { MARGIN = 256, POISON = 0xFF, MAX_BLOCKS = 256, MAX_RESULTS = 64, SHOWN = 6 };

typedef struct {
    char *memory;  // with a margin on each side
    size_t bytes;  // between the margins
    Tensor tensor; // if present, the only part that may be written
} Block;

typedef struct {
    double *values;
    size_t count;
} Result;

typedef struct {
    Run run;
    bool comparing;
    uint64_t draws;
    Block blocks[MAX_BLOCKS];
    void *host_blocks[MAX_BLOCKS];
    int block_count, host_block_count;
    Result results[MAX_RESULTS];
    int result_count;
    double norm, worst; // the largest errors of the case
    bool failed;
    FILE *notes;
} Trial;

static CheckSession *session;
static Backend *reference;

static Trial *trial_of(Run *run) {
    return (Trial *)run;
}

static void require(bool holds, const char *what) {
    if (holds) return;
    fprintf(stderr, "qhost: a check ran out of %s\n", what);
    exit(1);
}

PRINTF_LIKE(2) static void complain(Run *run, const char *format, ...) {
    Trial *trial = trial_of(run);
    trial->failed = true;
    va_list arguments;
    va_start(arguments, format);
    fprintf(trial->notes, "     %s: ", run->backend->name);
    vfprintf(trial->notes, format, arguments);
    fputc('\n', trial->notes);
    va_end(arguments);
}

// Inputs

int random_below(Run *run, int limit) {
    return (int)(noise_bits(1, trial_of(run)->draws++) % (uint64_t)limit);
}

float random_normal(Run *run, float deviation) {
    return bf16_decode(bf16_encode(deviation * noise_bell(1, trial_of(run)->draws++)));
}

void *host_array(Run *run, size_t bytes) {
    Trial *trial = trial_of(run);
    require(trial->host_block_count < MAX_BLOCKS, "host blocks");
    return trial->host_blocks[trial->host_block_count++] = NEW(char, bytes);
}

void *poisoned_array(Run *run, size_t bytes) {
    Trial *trial = trial_of(run);
    require(trial->block_count < MAX_BLOCKS, "blocks");
    size_t whole = MARGIN + bytes + MARGIN;
    char *memory = run->ops->allocate(run->backend, whole);
    require(memory, "device memory");
    void *poison = memset(NEW(char, whole), POISON, whole);
    run->ops->upload(run->backend, memory, poison, whole);
    free(poison);
    trial->blocks[trial->block_count++] = (Block){memory, bytes};
    return memory + MARGIN;
}

void *uploaded_array(Run *run, const void *host, size_t bytes) {
    void *memory = poisoned_array(run, bytes);
    run->ops->upload(run->backend, memory, host, bytes);
    return memory;
}

static float *draw_floats(Run *run, size_t count, float deviation) {
    float *values = host_array(run, count * sizeof *values);
    for (size_t i = 0; i < count; i++) values[i] = random_normal(run, deviation);
    return values;
}

float *random_floats(Run *run, size_t count, float deviation) {
    return uploaded_array(run, draw_floats(run, count, deviation), count * sizeof(float));
}

static size_t count_of(Tensor t) {
    return (size_t)t.rows * t.heads * t.cols;
}

static size_t span_of(Tensor t) {
    return ((t.rows - 1) * t.row_stride + (t.heads - 1) * t.head_stride + t.cols) * dtype_size(t.type);
}

Tensor typed_tensor(Run *run, DType type, int rows, int heads, int cols) {
    Tensor t = {.type = type, .rows = rows, .heads = heads, .cols = cols};
    t.head_stride = (cols + 7) / 8 * 8 + run->gap;
    t.row_stride = heads * t.head_stride + run->gap;
    t.data = poisoned_array(run, rows * t.row_stride * dtype_size(type));
    Trial *trial = trial_of(run);
    trial->blocks[trial->block_count - 1].tensor = t;
    return t;
}

Tensor poisoned_tensor(Run *run, int rows, int heads, int cols) {
    return typed_tensor(run, run->backend->activation_type, rows, heads, cols);
}

void fill_random(Run *run, Tensor t, float deviation) {
    write_tensor(run, t, draw_floats(run, count_of(t), deviation));
}

Tensor random_tensor(Run *run, int rows, int heads, int cols, float deviation) {
    Tensor t = poisoned_tensor(run, rows, heads, cols);
    fill_random(run, t, deviation);
    return t;
}

static void *downloaded(Run *run, const void *memory, size_t bytes) {
    void *host = NEW(char, bytes);
    run->ops->download(run->backend, host, memory, bytes);
    return host;
}

// Line `index` of a tensor is one head of one row.
static void *line_of(Tensor t, size_t index) {
    return tensor_at(t, (int64_t)(index / t.heads), (int)(index % t.heads), 0);
}

void write_tensor(Run *run, Tensor t, const float *values) {
    Tensor host = t;
    host.data = downloaded(run, t.data, span_of(t));
    for (size_t index = 0; index < (size_t)t.rows * t.heads; index++, values += t.cols) {
        void *line = line_of(host, index);
        if (t.type == DTYPE_F32)
            memcpy(line, values, t.cols * sizeof *values);
        else
            for (int c = 0; c < t.cols; c++) ((uint16_t *)line)[c] = bf16_encode(values[c]);
    }
    run->ops->upload(run->backend, t.data, host.data, span_of(t));
    free(host.data);
}

float *read_tensor(Run *run, Tensor t) {
    float *values = host_array(run, count_of(t) * sizeof *values), *next = values;
    t.data = downloaded(run, t.data, span_of(t));
    for (size_t index = 0; index < (size_t)t.rows * t.heads; index++) {
        const void *line = line_of(t, index);
        for (int c = 0; c < t.cols; c++)
            *next++ =
                t.type == DTYPE_F32 ? ((const float *)line)[c] : bf16_decode(((const uint16_t *)line)[c]);
    }
    free(t.data);
    return values;
}

// Results

static double element_error(double got, double wanted, double typical) {
    if (got == wanted || (isnan(got) && isnan(wanted))) return 0;
    return isfinite(got) && isfinite(wanted) ? fabs(got - wanted) / (fabs(wanted) + typical) : INFINITY;
}

// `shape` only names the places of wrong elements.
static void compare(Run *run, const char *what, const double *got, Result wanted, Tensor shape,
                    Tolerance limit) {
    double squares = 0, error_squares = 0, worst = 0;
    for (size_t i = 0; i < wanted.count; i++) {
        if (!isfinite(wanted.values[i])) continue;
        squares += wanted.values[i] * wanted.values[i];
        error_squares += (got[i] - wanted.values[i]) * (got[i] - wanted.values[i]);
    }
    double typical = sqrt(squares / (double)wanted.count),
           norm = error_squares == 0 ? 0 : sqrt(error_squares / squares);
    size_t wrong = 0, last = 0;
    for (size_t i = 0; i < wanted.count; i++) {
        double error = element_error(got[i], wanted.values[i], typical);
        worst = fmax(worst, error);
        if (error <= limit.worst) continue;
        last = i;
        if (wrong++ < SHOWN)
            complain(run, "%s[%zu, %zu, %zu] is %.8g, not %.8g", what, i / shape.cols / shape.heads,
                     i / shape.cols % shape.heads, i % shape.cols, got[i], wanted.values[i]);
    }
    if (wrong || !(norm <= limit.norm))
        complain(run, "%s: norm error %.2e (limit %.1e); %zu of %zu elements are wrong, the last in row %zu",
                 what, norm, limit.norm, wrong, wanted.count, last / shape.cols / shape.heads);
    Trial *trial = trial_of(run);
    trial->norm = fmax(trial->norm, norm);
    trial->worst = fmax(trial->worst, worst);
}

// On the CPU's run, records `values`. On the GPU's, compares them with that record. It frees them.
static void expect(Run *run, const char *what, double *values, size_t count, Tensor shape, Tolerance limit) {
    Trial *trial = trial_of(run);
    require(trial->result_count < MAX_RESULTS, "results");
    Result *result = &trial->results[trial->result_count++];
    if (!trial->comparing) {
        *result = (Result){values, count};
        size_t written = 0;
        while (written < count && isnan(values[written])) written++;
        if (written == count) complain(run, "%s was never written", what);
        return;
    }
    if (result->count == count)
        compare(run, what, values, *result, shape, limit);
    else
        complain(run, "%s has %zu elements, not %zu", what, count, result->count);
    free(values);
}

static double *widened(const float *values, size_t count) {
    double *wide = NEW(double, count);
    for (size_t i = 0; i < count; i++) wide[i] = values[i];
    return wide;
}

static const Tensor LIST = {.heads = 1, .cols = 1};

void expect_close(Run *run, const char *what, Tensor t, Tolerance limit) {
    expect(run, what, widened(read_tensor(run, t), count_of(t)), count_of(t), t, limit);
}

void expect_host_floats(Run *run, const char *what, const float *values, size_t count, Tolerance limit) {
    expect(run, what, widened(values, count), count, LIST, limit);
}

void expect_floats(Run *run, const char *what, const float *values, size_t count, Tolerance limit) {
    float *host = downloaded(run, values, count * sizeof *values);
    expect_host_floats(run, what, host, count, limit);
    free(host);
}

void expect_ints(Run *run, const char *what, const int32_t *values, size_t count) {
    int32_t *host = downloaded(run, values, count * sizeof *values);
    double *wide = NEW(double, count);
    for (size_t i = 0; i < count; i++) wide[i] = host[i];
    free(host);
    expect(run, what, wide, count, LIST, EXACT);
}

void expect_bytes(Run *run, const char *what, const void *bytes, size_t count) {
    uint8_t *host = downloaded(run, bytes, count);
    double *wide = NEW(double, count);
    for (size_t i = 0; i < count; i++) wide[i] = host[i];
    free(host);
    expect(run, what, wide, count, LIST, EXACT);
}

void expect_identical(Run *run, const char *what, Tensor a, Tensor b) {
    double *got = widened(read_tensor(run, a), count_of(a));
    Result wanted = {widened(read_tensor(run, b), count_of(b)), count_of(b)};
    if (count_of(a) == count_of(b))
        compare(run, what, got, wanted, a, EXACT);
    else
        complain(run, "%s: the sizes differ", what);
    free(got);
    free(wanted.values);
}

void expect_true(Run *run, const char *what, bool holds) {
    if (!holds) complain(run, "it is not true that %s", what);
}

// Cases

static void check_margins(Run *run, Block block, int number) {
    size_t whole = MARGIN + block.bytes + MARGIN;
    uint8_t *host = downloaded(run, block.memory, whole);
    Tensor t = block.tensor;
    t.data = host + MARGIN;
    if (!tensor_present(t)) memset(t.data, POISON, block.bytes);
    for (size_t index = 0; index < (size_t)t.rows * t.heads; index++)
        memset(line_of(t, index), POISON, t.cols * dtype_size(t.type));
    size_t i = 0;
    while (i < whole && host[i] == POISON) i++;
    if (i < whole)
        complain(run, "a stray write at byte %td of allocation %d (%zu bytes)", (ptrdiff_t)i - MARGIN, number,
                 block.bytes);
    free(host);
}

static void run_on(Backend *backend, Trial *trial, Case *body, const void *parameters) {
    Run *run = &trial->run;
    *run = (Run){backend, backend->ops, .gap = 8};
    trial->draws = 0;
    trial->block_count = trial->host_block_count = trial->result_count = 0;
    body(run, parameters);
    const char *failure = run->ops->wait(backend);
    if (failure) complain(run, "%s", failure);
    for (int i = 0; i < trial->block_count; i++) {
        if (!failure) check_margins(run, trial->blocks[i], i);
        run->ops->release(backend, trial->blocks[i].memory);
    }
    for (int i = 0; i < trial->host_block_count; i++) free(trial->host_blocks[i]);
}

static bool selected(const char *name) {
    for (int i = 0; i < session->filter_count; i++)
        if (strstr(name, session->filters[i])) return true;
    return session->filter_count == 0;
}

void run_case(Case *body, const void *parameters, const char *name_format, ...) {
    char name[160];
    va_list arguments;
    va_start(arguments, name_format);
    vsnprintf(name, sizeof name, name_format, arguments);
    va_end(arguments);
    if (!selected(name)) return;
    session->cases++;
    if (!session->subject) return;

    char *notes = NULL;
    size_t notes_size = 0;
    Trial trial = {.notes = open_memstream(&notes, &notes_size)};
    require(trial.notes, "host memory");
    run_on(reference, &trial, body, parameters);
    trial.comparing = true;
    session->subject->exact = false; // until the case sets it
    run_on(session->subject, &trial, body, parameters);
    for (int i = 0; i < MAX_RESULTS; i++) free(trial.results[i].values);
    fclose(trial.notes);

    if (trial.failed || session->lists_passes)
        fprintf(session->report, "%s %-70s norm %.1e  worst %.1e\n%s", trial.failed ? "FAIL" : "ok  ", name,
                trial.norm, trial.worst, notes);
    fflush(session->report);
    free(notes);
    session->failures += trial.failed;
}

void run_all_cases(CheckSession *given) {
    static void (*const suites[])(void) = {
        weight_cases,          matmul_cases,    chain_cases,   w4a4_cases,
        weight_gradient_cases, row_cases,       routing_cases, attention_cases,
        indexer_cases,         delta_net_cases, head_cases,    optimizer_cases};
    session = given;
    reference = cpu_backend_open();
    require(reference, "host memory");
    for (size_t i = 0; i < COUNT_OF(suites); i++) suites[i]();
    reference->ops->close(reference);
}
