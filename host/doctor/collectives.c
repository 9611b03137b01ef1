#include "host/doctor/collectives.h"

#include "host/base/clock.h"
#include "host/base/memory.h"
#include "host/dist/world.h"
#include "kernels/numbers.h"

enum { SHARE = 4104 }; // values for each member

const char *const COLLECTIVE_NAMES[] = {"all-reduce", "all-gather", "reduce-scatter", "all-to-all", NULL};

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

static void run(const Check *check, CollectiveKind kind, size_t share, size_t count, DType type) {
    Communicator *communicator = check->communicator;
    if (kind == ALL_REDUCE) communicator_all_reduce(communicator, check->in, count, type);
    if (kind == ALL_GATHER) communicator_all_gather(communicator, check->out, check->in, share, type);
    if (kind == REDUCE_SCATTER) communicator_reduce_scatter(communicator, check->out, check->in, share, type);
    if (kind == ALL_TO_ALL) communicator_all_to_all(communicator, check->out, check->in, share, type);
}

static bool check_one(const Check *check, CollectiveKind kind, DType type, Error *error) {
    Backend *backend = check->backend;
    size_t count = check->members.count * SHARE, bytes = count * dtype_size(type);
    float *full = NEW(float, count);
    uint16_t *halves = NEW(uint16_t, count);
    void *host = type == DTYPE_F32 ? (void *)full : halves;
    for (size_t i = 0; i < count; i++) halves[i] = bf16_encode(full[i] = term(check, check->place, i));
    backend->ops->upload(backend, check->in, host, bytes);
    backend->ops->zero(backend, check->out, bytes);

    run(check, kind, SHARE, count, type);
    backend->ops->download(backend, host, kind == ALL_REDUCE ? check->in : check->out, bytes);
    const char *failure = backend->ops->wait(backend);
    bool right = !failure || FAIL(error, "%s", failure);
    for (size_t i = 0; right && i < (kind == REDUCE_SCATTER ? SHARE : count); i++) {
        float got = type == DTYPE_F32 ? full[i] : bf16_decode(halves[i]), wanted = expected(check, kind, i);
        right = got == wanted || FAIL(error, "%s gave rank %d the value %g for %g, at index %zu",
                                      COLLECTIVE_NAMES[kind], world_rank(), got, wanted, i);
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

// The rounds double until they take long enough to time. The first also lets the library connect.
static bool time_rounds(double *seconds, const Check *check, CollectiveKind kind, size_t share,
                        Error *error) {
    enum { ENOUGH_NANOSECONDS = 50000000 };
    for (int rounds = 1;; rounds *= 2) {
        double began = clock_seconds();
        for (int i = 0; i < rounds; i++) run(check, kind, share, share * world_size(), DTYPE_BF16);
        const char *failure = check->backend->ops->wait(check->backend);
        int64_t nanoseconds = world_max((int64_t)((clock_seconds() - began) * 1e9));
        if (!world_agree(!failure || FAIL(error, "%s", failure), error)) return false;
        *seconds = (double)nanoseconds * 1e-9 / rounds;
        if (rounds > 1 && nanoseconds > ENOUGH_NANOSECONDS) return true;
    }
}

bool time_collective(double *seconds, Backend *backend, CollectiveKind kind, size_t bytes, Error *error) {
    *seconds = 0;
    if (world_size() == 1) return true;
    Check check = {backend, communicator_open(backend, 0, error)};
    if (!check.communicator) return false;
    check.in = backend->ops->allocate(backend, bytes);
    check.out = backend->ops->allocate(backend, bytes);
    bool timed =
        world_agree((check.in && check.out) || FAIL(error, "out of %s memory", backend->name), error);
    if (timed) backend->ops->zero(backend, check.in, bytes);
    timed = timed && time_rounds(seconds, &check, kind, bytes / sizeof(uint16_t) / world_size(), error);
    backend->ops->release(backend, check.in);
    backend->ops->release(backend, check.out);
    communicator_close(check.communicator);
    return timed;
}
