#include "host/doctor/collectives.h"

#include "host/base/memory.h"
#include "host/dist/collectives.h"
#include "host/dist/world.h"
#include "kernels/numbers.h"

enum { SHARE = 4104 }; // values for each member

typedef struct {
    Backend *backend;
    Communicator *communicator;
    ARRAY(int) members; // their ranks
    int place;
    void *in, *out;
} Check;

// Small enough for bf16 to hold any partial sum exactly.
static float term(const Check *check, int member, size_t index) {
    return (float)(noise_bits(check->members.items[member], index) % MAX(256 / check->members.count, 1));
}

static float expected(const Check *check, CollectiveKind kind, size_t index) {
    size_t own_start = (size_t)check->place * SHARE;
    if (kind == ALL_GATHER) return term(check, (int)(index / SHARE), index % SHARE);
    if (kind == ALL_TO_ALL) return term(check, (int)(index / SHARE), own_start + index % SHARE);
    float sum = 0;
    for (int member = 0; member < (int)check->members.count; member++)
        sum += term(check, member, kind == ALL_REDUCE ? index : own_start + index);
    return sum;
}

static bool check_one(const Check *check, CollectiveKind kind, DType type, Error *error) {
    static const char *const names[] = {"all-reduce", "all-gather", "reduce-scatter", "all-to-all"};
    Backend *backend = check->backend;
    size_t count = check->members.count * SHARE, bytes = count * dtype_size(type);
    float *full = NEW(float, count);
    uint16_t *halves = NEW(uint16_t, count);
    void *host = type == DTYPE_F32 ? (void *)full : halves;
    for (size_t i = 0; i < count; i++) halves[i] = bf16_encode(full[i] = term(check, check->place, i));
    backend->ops->upload(backend, check->in, host, bytes);
    backend->ops->zero(backend, check->out, bytes);

    if (kind == ALL_REDUCE) communicator_all_reduce(check->communicator, check->in, count, type);
    if (kind == ALL_GATHER) communicator_all_gather(check->communicator, check->out, check->in, SHARE, type);
    if (kind == REDUCE_SCATTER)
        communicator_reduce_scatter(check->communicator, check->out, check->in, SHARE, type);
    if (kind == ALL_TO_ALL) communicator_all_to_all(check->communicator, check->out, check->in, SHARE, type);

    backend->ops->download(backend, host, kind == ALL_REDUCE ? check->in : check->out, bytes);
    const char *failure = backend->ops->wait(backend);
    bool right = !failure || FAIL(error, "%s", failure);
    for (size_t i = 0; right && i < (kind == REDUCE_SCATTER ? SHARE : count); i++) {
        float got = type == DTYPE_F32 ? full[i] : bf16_decode(halves[i]), wanted = expected(check, kind, i);
        right = got == wanted || FAIL(error, "%s gave rank %d the value %g for %g, at index %zu", names[kind],
                                      world_rank(), got, wanted, i);
    }
    free(full);
    free(halves);
    return world_agree(right, error);
}

bool check_collectives(Backend *backend, int color, Error *error) {
    if (world_size() == 1) return true;
    Check check = {backend, communicator_open(backend, color, error)};
    if (!check.communicator) return false;
    int *colors = world_gather(&color, sizeof color, NULL);
    for (int rank = 0; rank < world_size(); rank++) {
        if (rank == world_rank()) check.place = (int)check.members.count;
        if (colors[rank] == color) ARRAY_PUSH(check.members, rank);
    }
    check.in = backend->ops->allocate(backend, check.members.count * SHARE * sizeof(float));
    check.out = backend->ops->allocate(backend, check.members.count * SHARE * sizeof(float));
    bool right =
        world_agree((check.in && check.out) || FAIL(error, "out of %s memory", backend->name), error);
    for (CollectiveKind kind = ALL_REDUCE; right && kind <= ALL_TO_ALL; kind++)
        right = check_one(&check, kind, DTYPE_F32, error) && check_one(&check, kind, DTYPE_BF16, error);
    backend->ops->release(backend, check.in);
    backend->ops->release(backend, check.out);
    communicator_close(check.communicator);
    free(check.members.items);
    free(colors);
    return right;
}
