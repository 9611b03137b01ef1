// The linker puts this in place of the CPU back end, so that all the time that is left is the host's. It
// keeps the CPU's memory and transfers, computes nothing, and makes up the tokens and their scores.
#include <string.h>
#include <time.h>

#include "host/dist/collectives.h"
#include "kernels/backend.h"
#include "kernels/numbers.h"

static void do_nothing(void) {}

static void score(Backend *backend, Score *scores, Tensor logits, Choices choices) {
    (void)backend;
    for (int row = 0; row < logits.rows; row++) {
        int32_t token = choices.rows[row].token;
        scores[row] = (Score){.token = token, .logp = -1 - (float)(token % 7) / 16, .entropy = 1};
    }
}

static void sample(Backend *backend, Score *scores, Tensor logits, Choices choices) {
    (void)backend;
    for (int row = 0; row < logits.rows; row++) {
        int32_t letter = 'a' + (int32_t)(choices.rows[row].uniform * 26);
        scores[row] = (Score){.token = letter, .logp = -1, .entropy = 1};
    }
}

static void gradient_products(Backend *backend, GradientProducts *products, const Score *scores,
                              Tensor logits, Choices choices) {
    (void)backend, (void)scores, (void)choices;
    for (int row = 0; row < logits.rows; row++) products[row] = (GradientProducts){1, 0, 1};
}

static void sum_squares(Backend *backend, double *sum, const float *values, size_t count) {
    (void)backend, (void)values, (void)count;
    *sum = 1;
}

static BackendOps ops;
double transfer_seconds;

// As on a GPU, the host copies a large upload to one of a few pinned buffers. The way on from there is the
// device's work, as are its memory's page faults, so host.lua leaves that time out.
static void upload(Backend *backend, void *memory, const void *host, size_t bytes) {
    (void)backend;
    static char stages[4][4 << 20];
    static int uploads;
    bool is_staged = bytes >= 256 << 10 && bytes <= sizeof *stages; // for less, the clock would cost more
    if (is_staged) host = memcpy(stages[uploads++ % 4], host, bytes);
    clock_t began = is_staged ? clock() : 0;
    memcpy(memory, host, bytes);
    if (is_staged) transfer_seconds += (double)(clock() - began) / CLOCKS_PER_SEC;
}

// Loading checks its own work, so the back end computes until the first pass reaches attention.
static void go_idle(Backend *backend, const Attention *attention) {
    (void)backend, (void)attention;
    void (*idle)(void) = do_nothing;
    for (size_t at = offsetof(BackendOps, matmul); at < sizeof ops; at += sizeof idle) // the computing ones
        memcpy((char *)&ops + at, &idle, sizeof idle);
    memcpy(&ops.zero, &idle, sizeof idle);
    ops.upload = upload;
    ops.log_softmax = score;
    ops.sample = sample;
    ops.gradient_products = gradient_products;
    ops.sum_squares = sum_squares;
}

// NOLINTBEGIN(bugprone-reserved-identifier): the linker's names
Backend *__real_cpu_backend_open(void);
extern const Collectives __real_mpi_collectives;
Collectives __wrap_mpi_collectives;

// On GPUs, collectives are the device's work. MPI's poll for as long as the other ranks wait for a core, so
// host.lua shows their processor time apart.
double collective_seconds;

static void run_collective(const Group *group, const Collective *collective, const Backend *backend) {
    clock_t began = clock();
    __real_mpi_collectives.run(group, collective, backend);
    collective_seconds += (double)(clock() - began) / CLOCKS_PER_SEC;
}

__attribute__((constructor)) static void time_collectives(void) {
    __wrap_mpi_collectives = __real_mpi_collectives;
    __wrap_mpi_collectives.run = run_collective;
}

Backend *__wrap_cpu_backend_open(void) {
    Backend *backend = __real_cpu_backend_open();
    ops = *backend->ops;
    ops.attention = go_idle;
    backend->ops = &ops;
    return backend;
}
// NOLINTEND(bugprone-reserved-identifier)
