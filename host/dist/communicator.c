#include "host/dist/communicator.h"

#include <dlfcn.h>
#include <string.h>

#include "host/base/memory.h"
#include "host/dist/collectives.h"
#include "host/dist/watch.h"
#include "host/dist/world.h"

struct Communicator {
    const Collectives *library;
    Backend *backend;
    Group group;
    Sent sent;
};

// A split of the ranks into groups, kept for the next model. It is never freed: a library may wait for the
// other ranks to free theirs, and NCCL waits for every CUDA graph that used it.
typedef struct {
    const Collectives *library;
    int *colors; // [world_size]
    Group group;
} GroupSplit;

static ARRAY(GroupSplit) splits;

bool library_load(const char *file, const Symbol *symbols, Error *error) {
    void *library = dlopen(file, RTLD_NOW | RTLD_GLOBAL);
    if (!library) return FAIL(error, "%s", dlerror());
    for (const Symbol *symbol = symbols; symbol->name; symbol++) {
        void *address = dlsym(library, symbol->name);
        if (!address) return FAIL(error, "%s has no %s", file, symbol->name);
        memcpy(symbol->slot, &address, sizeof address);
    }
    return true;
}

static Group find_group(const Collectives *library, const Backend *backend, int color) {
    int *colors = world_gather(&color, sizeof color, NULL);
    for (size_t i = 0; i < splits.count; i++) {
        const GroupSplit *known = &splits.items[i];
        if (known->library != library || memcmp(known->colors, colors, world_size() * sizeof color) != 0)
            continue;
        free(colors);
        return known->group;
    }
    Group group = {0};
    int leader = 0;
    for (int rank = 0; rank < world_size(); rank++) {
        if (colors[rank] != color) continue;
        if (group.size == 0) leader = rank;
        if (rank == world_rank()) group.place = group.size;
        group.size++;
    }
    library->join(&group, leader, backend);
    ARRAY_PUSH(splits, (GroupSplit){library, colors, group});
    return group;
}

Communicator *communicator_open(Backend *backend, int color, Error *error) {
    bool on_gpu = backend->cuda_stream != NULL;
    if (world_max(on_gpu) + world_max(!on_gpu) > 1) {
        error_set(error, "only some of the ranks have a usable GPU; --device cuda says why");
        return NULL;
    }
    const Collectives *library = on_gpu ? &nccl_collectives : &mpi_collectives;
    if (!world_agree(library->load(error), error)) return NULL;
    backend->on_wait = watch_wait;
    Communicator *communicator = NEW(Communicator, 1);
    *communicator = (Communicator){library, backend, find_group(library, backend, color)};
    return communicator;
}

void communicator_close(Communicator *communicator) {
    free(communicator);
}

Sent communicator_sent(const Communicator *communicator) {
    return communicator ? communicator->sent : (Sent){0};
}

// An all-reduce is a reduce-scatter and then an all-gather.
static void run(Communicator *communicator, Collective collective) {
    if (!collective.count) return;
    int64_t ranks = communicator->group.size;
    int64_t bytes = (ranks - 1) * (int64_t)(collective.count * dtype_size(collective.type));
    communicator->sent.collectives++;
    communicator->sent.bytes += collective.kind == ALL_REDUCE ? 2 * bytes / ranks : bytes;
    communicator->library->run(&communicator->group, &collective, communicator->backend);
}

void communicator_all_reduce(Communicator *communicator, void *values, size_t count, DType type) {
    run(communicator, (Collective){ALL_REDUCE, values, values, count, type});
}

void communicator_all_gather(Communicator *communicator, void *out, const void *in, size_t count,
                             DType type) {
    run(communicator, (Collective){ALL_GATHER, out, in, count, type});
}

void communicator_reduce_scatter(Communicator *communicator, void *out, const void *in, size_t count,
                                 DType type) {
    run(communicator, (Collective){REDUCE_SCATTER, out, in, count, type});
}

void communicator_all_to_all(Communicator *communicator, void *out, const void *in, size_t count,
                             DType type) {
    run(communicator, (Collective){ALL_TO_ALL, out, in, count, type});
}

bool communicator_connect_pairs(Communicator *communicator, Error *error) {
    Backend *backend = communicator->backend;
    size_t count = communicator->group.size;
    float *values = backend->ops->allocate(backend, 2 * count * sizeof *values);
    bool has_room = world_agree(values || FAIL(error, "out of %s memory", backend->name), error);
    if (has_room) {
        backend->ops->zero(backend, values, count * sizeof *values);
        communicator_all_to_all(communicator, values + count, values, 1, DTYPE_F32);
    }
    backend->ops->release(backend, values);
    return has_room;
}
