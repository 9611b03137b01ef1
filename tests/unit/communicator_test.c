// The exchanges and collectives on four ranks, each of which is this program. They run on GPUs where there
// is one.
#include <string.h>

#include "host/base/memory.h"
#include "host/dist/communicator.h"
#include "host/dist/job.h"
#include "host/dist/world.h"
#include "tests/unit/check.h"

enum { RANKS = 4, GROUP = 2, SHARE = 8, VALUES = GROUP * SHARE };

static Backend *backend;

static void test_exchanges(void) {
    size_t sizes[RANKS];
    char *all = world_gather("abc", world_rank(), sizes);
    CHECK(memcmp(all, "aababc", 6) == 0 && sizes[0] == 0 && sizes[3] == 3);
    free(all);
    CHECK(world_max(world_rank() == 2 ? -5 : -9) == -5);

    Error error;
    CHECK(world_agree(true, &error));
    error_set(&error, "from %d", world_rank());
    CHECK(!world_agree(world_rank() < 2, &error) && strcmp(error.message, "from 2") == 0);
}

// Small enough for bf16 to hold their sums exactly.
static float term(int rank, int index) {
    return (float)(rank * VALUES + index);
}

static void upload_terms(void *memory, DType type) {
    float full[VALUES];
    uint16_t halves[VALUES];
    for (int i = 0; i < VALUES; i++) halves[i] = bf16_encode(full[i] = term(world_rank(), i));
    if (type == DTYPE_F32) backend->ops->upload(backend, memory, full, sizeof full);
    if (type == DTYPE_BF16) backend->ops->upload(backend, memory, halves, sizeof halves);
}

static float value_at(const void *memory, int index, DType type) {
    float full;
    uint16_t half;
    if (type == DTYPE_F32) {
        backend->ops->download(backend, &full, (const float *)memory + index, sizeof full);
        return full;
    }
    backend->ops->download(backend, &half, (const uint16_t *)memory + index, sizeof half);
    return bf16_decode(half);
}

// The even ranks are one group, and the odd ones another.
static void test_collectives(DType type) {
    int first = world_rank() % 2, second = first + 2, place = world_rank() / 2;
    Error error;
    Communicator *communicator = communicator_open(backend, first, &error);
    CHECK(communicator);
    if (!communicator) return;
    void *in = backend->ops->allocate(backend, VALUES * sizeof(float));
    void *out = backend->ops->allocate(backend, VALUES * sizeof(float));
    upload_terms(in, type);

    communicator_all_gather(communicator, out, in, SHARE, type);
    for (int i = 0; i < VALUES; i++)
        CHECK(value_at(out, i, type) == term(i < SHARE ? first : second, i % SHARE));
    communicator_reduce_scatter(communicator, out, in, SHARE, type);
    for (int i = 0, at = place * SHARE; i < SHARE; i++, at++)
        CHECK(value_at(out, i, type) == term(first, at) + term(second, at));
    communicator_all_to_all(communicator, out, in, SHARE, type);
    for (int i = 0; i < VALUES; i++)
        CHECK(value_at(out, i, type) == term(i < SHARE ? first : second, place * SHARE + i % SHARE));
    communicator_all_reduce(communicator, in, VALUES, type);
    for (int i = 0; i < VALUES; i++) CHECK(value_at(in, i, type) == term(first, i) + term(second, i));

    backend->ops->release(backend, in);
    backend->ops->release(backend, out);
    communicator_close(communicator);
}

int main(void) {
    Error error;
    if (!job_join(&error) || !job_launch(RANKS, NULL, &error)) {
        printf("%s\n", error.message);
        return strstr(error.message, "ranks need") ? 77 : 1;
    }
    size_t size;
    if (world_rank() == 0) world_send_call("", 1);
    if (world_rank() > 0) free(world_receive_call(&size));

    backend = cuda_backend_open(world_local_rank(), error.message, sizeof error.message);
    if (!backend) backend = cpu_backend_open();
    if (world_rank() == 0) printf("%d ranks on %s\n", RANKS, backend->description);
    test_exchanges();
    test_collectives(DTYPE_F32);
    test_collectives(DTYPE_BF16);
    backend->ops->close(backend);

    error_set(&error, "a check failed");
    bool passed = world_end_call(check_status() == 0, &error);
    if (world_rank() > 0) free(world_receive_call(&size)); // returns when rank 0 exits
    return !passed;
}
