#include "host/dist/fabric.h"

#include <glob.h>
#include <pthread.h>
#include <string.h>
#include <sys/mman.h>

#include "host/base/memory.h"
#include "host/base/progress.h"
#include "host/dist/collectives.h"
#include "host/dist/job.h"
#include "host/dist/world.h"
#include "host/io/file.h"

typedef enum {
    USES_P2P = 1,
    USES_SHM = 2,
    USES_TCP = 4,
    USES_IB = 8,
    USES_PLUGIN = 16,
    HAS_NVLINK = 32,
    HAS_IB = 64,
} Fact;

static const char *const LOG_VARIABLES[] = {"NCCL_DEBUG", "NCCL_DEBUG_SUBSYS", "NCCL_DEBUG_FILE"};

static struct {
    pthread_mutex_t lock;
    FILE *stream;
    char *variables_before[COUNT_OF(LOG_VARIABLES)];
    bool is_borrowing, shows_warnings;
    unsigned facts;
    Error last_warning;
} nccl_log = {PTHREAD_MUTEX_INITIALIZER};

static char description[96];

// Sharing

// The number of GPUs that a process sees tells nothing, since a scheduler may show each rank only its own.
static int first_rank_on_gpu(const Backend *backend) {
    uint8_t(*uuids)[sizeof backend->uuid] = world_gather(backend->uuid, sizeof backend->uuid, NULL);
    int rank = 0;
    while (memcmp(uuids[rank], backend->uuid, sizeof backend->uuid) != 0) rank++;
    free(uuids);
    return rank;
}

bool fabric_is_first_on_gpu(const Backend *backend) {
    return first_rank_on_gpu(backend) == job.rank;
}

bool fabric_shares_gpus(const Backend *backend) {
    return world_max(!fabric_is_first_on_gpu(backend));
}

// NCCL's log

void fabric_begin_log(void) {
    const char *level = getenv("NCCL_DEBUG");
    bool is_warn = level && strcasecmp(level, "WARN") == 0;
    if (level && *level && !is_warn && strcasecmp(level, "VERSION") != 0) return;
    int memory = nccl_log.stream || getenv("NCCL_DEBUG_FILE") ? -1 : memfd_create("nccl-log", MFD_CLOEXEC);
    if (memory < 0) return;
    char *path = string_format("/proc/self/fd/%d", memory);
    const char *values[] = {"INFO", "INIT", path};
    for (size_t i = 0; i < COUNT_OF(LOG_VARIABLES); i++) {
        const char *before = getenv(LOG_VARIABLES[i]);
        nccl_log.variables_before[i] = string_copy(before);
        setenv(LOG_VARIABLES[i], values[i], true);
    }
    free(path);
    nccl_log.is_borrowing = true;
    nccl_log.shows_warnings = is_warn;
    nccl_log.stream = fdopen(memory, "r");
}

// A recipe's child processes must not inherit the logging variables.
void fabric_restore_variables(void) {
    for (size_t i = 0; nccl_log.is_borrowing && i < COUNT_OF(LOG_VARIABLES); i++) {
        unsetenv(LOG_VARIABLES[i]);
        if (nccl_log.variables_before[i]) setenv(LOG_VARIABLES[i], nccl_log.variables_before[i], true);
    }
    nccl_log.is_borrowing = false;
}

// A connection is logged as "Channel 00/0 : 0[0] -> 1[1] via P2P/CUMEM", "via SHM/..." or "via NET/IB/0".
static unsigned transport_in(const char *line) {
    if (strstr(line, " via P2P")) return USES_P2P;
    if (strstr(line, " via SHM")) return USES_SHM;
    if (strstr(line, " via NET/Socket")) return USES_TCP;
    if (strstr(line, " via NET/IB")) return USES_IB;
    return strstr(line, " via NET/") ? USES_PLUGIN : 0;
}

void fabric_read_warnings(Error *last) {
    pthread_mutex_lock(&nccl_log.lock);
    for (char line[1024]; nccl_log.stream && fgets(line, sizeof line, nccl_log.stream);) {
        nccl_log.facts |= transport_in(line);
        const char *warning = strstr(line, "NCCL WARN ");
        if (!warning) continue;
        if (nccl_log.shows_warnings) dprintf(2, "%s", line);
        error_set(&nccl_log.last_warning, "%.*s", (int)strcspn(warning, "\n"), warning);
    }
    if (nccl_log.stream) clearerr(nccl_log.stream);
    *last = nccl_log.last_warning;
    pthread_mutex_unlock(&nccl_log.lock);
}

// The hardware

static bool has_nvlink(const Backend *backend) {
    enum { MAX_LINKS = 18 };
    int (*start)(void), (*stop)(void), (*find)(const char *uuid, void **gpu);
    int (*link_state)(void *gpu, unsigned link, int *is_active);
    const Symbol symbols[] = {{"nvmlInit_v2", &start},
                              {"nvmlShutdown", &stop},
                              {"nvmlDeviceGetHandleByUUID", &find},
                              {"nvmlDeviceGetNvLinkState", &link_state},
                              {0}};
    if (!library_load("libnvidia-ml.so.1", symbols, &(Error){0}) || start() != 0) return false;
    char name[48] = "GPU", *end = name + strlen(name);
    for (int i = 0; i < (int)sizeof backend->uuid; i++) // as GPU-8-4-4-4-12 digits
        end += sprintf(end, i == 0 || (i >= 4 && i <= 10 && i % 2 == 0) ? "-%02x" : "%02x", backend->uuid[i]);
    void *gpu;
    int is_active = 0;
    if (find(name, &gpu) == 0)
        for (unsigned link = 0; link < MAX_LINKS && !is_active; link++) link_state(gpu, link, &is_active);
    stop();
    return is_active;
}

static bool has_infiniband(void) {
    glob_t ports = {0};
    bool is_active = false;
    glob("/sys/class/infiniband/*/ports/*/state", 0, NULL, &ports);
    for (size_t i = 0; i < ports.gl_pathc; i++) {
        char *state = file_read(ports.gl_pathv[i], 1 << 16, NULL, &(Error){0});
        is_active |= state && strstr(state, "ACTIVE");
        free(state);
    }
    globfree(&ports);
    return is_active;
}

// The survey

static void describe(unsigned facts) {
    const char *names[] = {facts & HAS_NVLINK ? "NVLink" : "PCIe", "host memory", "TCP", "InfiniBand",
                           "NCCL's network plugin"};
    int used = 0;
    for (size_t i = 0; i < COUNT_OF(names); i++)
        if (facts & 1U << i)
            used += snprintf(description + used, sizeof description - used, "%s%s", used ? " and " : "",
                             names[i]);
    if (!used) snprintf(description, sizeof description, "NCCL, whose own log has the paths");
}

void fabric_survey(const Backend *backend) {
    if (*description) return;
    fabric_read_warnings(&(Error){0});
    unsigned own = nccl_log.facts | (has_nvlink(backend) ? HAS_NVLINK : 0) | (has_infiniband() ? HAS_IB : 0);
    unsigned *all = world_gather(&own, sizeof own, NULL), facts = 0;
    for (int rank = 0; rank < job.size; rank++) facts |= all[rank];
    free(all);
    describe(facts);
    bool is_shared = fabric_shares_gpus(backend);
    if (job.rank > 0) return;
    if (is_shared) {
        progress_say(
            "warning: some ranks share a GPU, so NCCL sends everything over TCP, which is very slow");
        return;
    }
    if (job.local_size > 1 && facts & HAS_NVLINK && facts & (USES_SHM | USES_TCP | USES_IB | USES_PLUGIN) &&
        !(facts & USES_P2P))
        progress_say(
            backend->gpu_count < job.local_size
                ? "warning: the GPUs have NVLink, but NCCL isn't using it: a rank can't see the others' "
                  "GPUs. Under Slurm, use --gpus-per-node and srun --gpu-bind=none"
                : "warning: the GPUs have NVLink, but NCCL isn't using it; check NCCL_P2P_DISABLE, and "
                  "NCCL_DEBUG=INFO says more");
    if (job_spans_nodes() && facts & HAS_IB && facts & USES_TCP)
        progress_say(
            "warning: the nodes have InfiniBand or RoCE, but NCCL is using TCP; check NCCL_IB_DISABLE, "
            "libibverbs and a container's /dev/infiniband. NCCL_DEBUG=INFO says more");
}

const char *fabric_description(void) {
    return description;
}
