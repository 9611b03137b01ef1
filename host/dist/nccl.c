// Collectives between GPUs, from NCCL 2.
#include <stdatomic.h>
#include <stdio.h>

#include "host/base/memory.h"
#include "host/dist/collectives.h"
#include "host/dist/fabric.h"
#include "host/dist/job.h"
#include "host/dist/watch.h"
#include "host/dist/world.h"

enum { NCCL_SUM = 0, NCCL_FLOAT32 = 7, NCCL_BFLOAT16 = 9, NCCL_IN_PROGRESS = 7 };

typedef struct {
    char bytes[128];
} UniqueId;

typedef int Reduction(const void *in, void *out, size_t count, int type, int op, void *group, void *stream);

static struct {
    int (*get_version)(int *version);
    int (*get_unique_id)(UniqueId *id);
    int (*init_rank)(void **group, int size, UniqueId id, int place);
    int (*get_async_error)(void *group, int *code);
    const char *(*error_string)(int code);
    int (*all_gather)(const void *in, void *out, size_t count, int type, void *group, void *stream);
    Reduction *all_reduce, *reduce_scatter;
    int (*send)(const void *in, size_t count, int type, int peer, void *group, void *stream);
    int (*receive)(void *out, size_t count, int type, int peer, void *group, void *stream);
    int (*start_batch)(void), (*end_batch)(void);
} nccl;

// The groups that this rank has joined, which the watchdog reads.
typedef struct Joined {
    void *handle;
    const struct Joined *earlier;
} Joined;

static const Joined *_Atomic latest;

static bool load(Error *error) {
    static const Symbol symbols[] = {
        {"ncclGetVersion", &nccl.get_version},
        {"ncclGetUniqueId", &nccl.get_unique_id},
        {"ncclCommInitRank", &nccl.init_rank},
        {"ncclCommGetAsyncError", &nccl.get_async_error},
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

static bool is_sound(int code, Error *error) {
    if (code == 0) return true;
    Error warning;
    fabric_read_warnings(&warning);
    return FAIL(error, "NCCL failed on rank %d: %s; %s", job.rank, nccl.error_string(code),
                *warning.message ? warning.message : "NCCL_DEBUG=INFO says more");
}

static void check(int code) {
    Error error;
    if (!is_sound(code, &error)) watch_fail("%s", error.message);
}

// After a fault of the network, NCCL's kernels wait for ever, and only this call tells of it.
static bool check_network(Error *error) {
    fabric_read_warnings(error);
    for (const Joined *joined = latest; joined; joined = joined->earlier) {
        int code = 0;
        nccl.get_async_error(joined->handle, &code);
        if (code != NCCL_IN_PROGRESS && !is_sound(code, error)) return false;
    }
    return true;
}

// NCCL reads these at its first call. The user's own settings stand.
static void configure(const Backend *backend) {
    setenv("NCCL_RUNTIME_CONNECT", "0", false); // take its memory now, and not in a step or a graph's capture
    if (!job_spans_nodes()) setenv("NCCL_SOCKET_IFNAME", "lo", false);
    fabric_begin_log();
    if (!fabric_shares_gpus(backend)) return;
    // NCCL refuses two ranks on one GPU, unless it takes them for different hosts.
    char *host = string_format("qhost-rank-%d", job.rank);
    setenv("NCCL_HOSTID", host, true);
    setenv("NCCL_IB_DISABLE", "1", false);
    free(host);
}

static void join(Group *group, int leader, const Backend *backend) {
    if (!latest) configure(backend);
    UniqueId own = {0};
    if (leader == job.rank) check(nccl.get_unique_id(&own));
    UniqueId *ids = world_gather(&own, sizeof own, NULL);
    watch_wait_to_join();
    check(nccl.init_rank(&group->handle, group->size, ids[leader], group->place));
    watch_wait(false);
    free(ids);
    fabric_restore_variables();
    Joined *joined = NEW(Joined, 1);
    *joined = (Joined){group->handle, latest};
    latest = joined;
    watch_add_check(check_network);
    if (group->size == job.size) fabric_survey(backend);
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
