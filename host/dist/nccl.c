// Collectives between GPUs, from NCCL 2.
#include <stdio.h>

#include "host/base/memory.h"
#include "host/dist/collectives.h"
#include "host/dist/job.h"
#include "host/dist/watch.h"
#include "host/dist/world.h"

enum { NCCL_SUM = 0, NCCL_FLOAT32 = 7, NCCL_BFLOAT16 = 9 };

typedef struct {
    char bytes[128];
} UniqueId;

typedef int Reduction(const void *in, void *out, size_t count, int type, int op, void *group, void *stream);

static struct {
    int (*get_version)(int *version);
    int (*get_unique_id)(UniqueId *id);
    int (*init_rank)(void **group, int size, UniqueId id, int place);
    const char *(*error_string)(int code);
    int (*all_gather)(const void *in, void *out, size_t count, int type, void *group, void *stream);
    Reduction *all_reduce, *reduce_scatter;
    int (*send)(const void *in, size_t count, int type, int peer, void *group, void *stream);
    int (*receive)(void *out, size_t count, int type, int peer, void *group, void *stream);
    int (*start_batch)(void), (*end_batch)(void);
} nccl;

static bool load(Error *error) {
    static const Symbol symbols[] = {
        {"ncclGetVersion", &nccl.get_version},
        {"ncclGetUniqueId", &nccl.get_unique_id},
        {"ncclCommInitRank", &nccl.init_rank},
        {"ncclGetErrorString", &nccl.error_string},
        {"ncclAllGather", &nccl.all_gather},
        {"ncclAllReduce", &nccl.all_reduce},
        {"ncclReduceScatter", &nccl.reduce_scatter},
        {"ncclSend", &nccl.send},
        {"ncclRecv", &nccl.receive},
        {"ncclGroupStart", &nccl.start_batch},
        {"ncclGroupEnd", &nccl.end_batch},
        {0},
    };
    return library_load("libnccl.so.2", symbols, error) ||
           FAIL_IN(error,
                   "GPU ranks need NCCL (NVIDIA's package libnccl2, or its folder in LD_LIBRARY_PATH)");
}

static void describe(char *text, size_t size) {
    int version = 0;
    nccl.get_version(&version);
    snprintf(text, size, "NCCL %d.%d.%d", version / 10000, version % 10000 / 100, version % 100);
}

static void check(int code) {
    if (code != 0)
        watch_fail("NCCL failed on rank %d: %s; NCCL_DEBUG=WARN says more", job.rank,
                   nccl.error_string(code));
}

// NCCL reads these at its first call. The user's own settings stand.
static void configure(const Backend *backend) {
    setenv("NCCL_RUNTIME_CONNECT", "0", false); // take its memory now, and not in a step or a recording
    if (!job_spans_nodes()) setenv("NCCL_SOCKET_IFNAME", "lo", false);
    if (!world_max(job.local_rank >= backend->cards)) return;
    // NCCL refuses two ranks on one card, unless it takes them for different hosts.
    char *host = string_format("qhost-rank-%d", job.rank);
    setenv("NCCL_HOSTID", host, true);
    setenv("NCCL_IB_DISABLE", "1", false);
    free(host);
}

static void join(Group *group, int leader, const Backend *backend) {
    configure(backend);
    UniqueId own = {0};
    if (leader == job.rank) check(nccl.get_unique_id(&own));
    UniqueId *ids = world_gather(&own, sizeof own, NULL);
    watch_wait(true);
    check(nccl.init_rank(&group->handle, group->size, ids[leader], group->place));
    watch_wait(false);
    free(ids);
}

static void all_to_all(const Group *group, const Collective *c, int type, void *stream) {
    size_t share_bytes = c->count * dtype_size(c->type);
    check(nccl.start_batch());
    for (int peer = 0; peer < group->size; peer++) {
        check(
            nccl.send((const char *)c->in + peer * share_bytes, c->count, type, peer, group->handle, stream));
        check(nccl.receive((char *)c->out + peer * share_bytes, c->count, type, peer, group->handle, stream));
    }
    check(nccl.end_batch());
}

// This only queues the work, and any later launch may block behind it. So the rank counts as waiting until
// the back end has next drained its stream.
static void run(const Group *group, const Collective *collective, const Backend *backend) {
    int type = collective->type == DTYPE_F32 ? NCCL_FLOAT32 : NCCL_BFLOAT16;
    const void *in = collective->in;
    watch_wait(true);
    if (collective->kind == ALL_GATHER) {
        check(nccl.all_gather(in, collective->out, collective->count, type, group->handle,
                              backend->cuda_stream));
    } else if (collective->kind == ALL_TO_ALL) {
        all_to_all(group, collective, type, backend->cuda_stream);
    } else {
        Reduction *reduction = collective->kind == ALL_REDUCE ? nccl.all_reduce : nccl.reduce_scatter;
        check(reduction(in, collective->out, collective->count, type, NCCL_SUM, group->handle,
                        backend->cuda_stream));
    }
}

const Collectives nccl_collectives = {load, describe, join, run};
