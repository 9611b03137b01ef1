// Stands in for NCCL and NVML on a machine whose GPUs have NVLink. It moves no data.
//
// It logs the transport STAND_IN_VIA, or TCP if it is told that each rank is another host, as NCCL would.
// The rank STAND_IN_FAULT finds a fault of the network. With STAND_IN_SLOW, joining takes 4 seconds.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

typedef struct {
    char bytes[128];
} UniqueId;

static FILE *log_file;
static int own_place;

int ncclCommInitRank(void **group, int size, UniqueId id, int place) {
    (void)group, (void)id;
    const char *path = getenv("NCCL_DEBUG_FILE"), *via = getenv("STAND_IN_VIA");
    log_file = path ? fopen(path, "w") : stdout;
    setlinebuf(log_file);
    own_place = place;
    if (getenv("STAND_IN_SLOW")) sleep(4);
    fprintf(log_file, "NCCL INFO Channel 00/0 : %d[0] -> %d[0] via %s\n", place, (place + 1) % size,
            getenv("NCCL_HOSTID") ? "NET/Socket/0"
            : via                 ? via
                                  : "P2P/CUMEM");
    return 0;
}

int ncclCommGetAsyncError(void *group, int *code) {
    (void)group;
    const char *faulty = getenv("STAND_IN_FAULT");
    *code = faulty && strtol(faulty, NULL, 10) == own_place ? 6 : 0;
    if (*code) fputs("NCCL WARN NET/IB: Got completion with error 12\n", log_file);
    return 0;
}

const char *ncclGetErrorString(int code) {
    return code == 6 ? "remote process exited or there was a network error" : "no error";
}

int nvmlDeviceGetHandleByUUID(const char *uuid, void **gpu) {
    (void)gpu;
    return strcmp(uuid + strlen("GPU-xx"), "000000-0000-0000-0000-000000000000") != 0;
}

int nvmlDeviceGetNvLinkState(void *gpu, unsigned link, int *is_active) {
    (void)gpu;
    *is_active = link == 2;
    return 0;
}

#define SUCCEEDS(name)                                                                                       \
    int name(void) {                                                                                         \
        return 0;                                                                                            \
    }
SUCCEEDS(nvmlInit_v2)
SUCCEEDS(nvmlShutdown)
SUCCEEDS(ncclGetVersion)
SUCCEEDS(ncclGetUniqueId)
SUCCEEDS(ncclAllGather)
SUCCEEDS(ncclAllReduce)
SUCCEEDS(ncclReduceScatter)
SUCCEEDS(ncclSend)
SUCCEEDS(ncclRecv)
SUCCEEDS(ncclGroupStart)
SUCCEEDS(ncclGroupEnd)
