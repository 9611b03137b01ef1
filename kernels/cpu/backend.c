// The CPU back end's life cycle and memory.
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "kernels/cpu/context.h"

typedef struct {
    Backend backend;
    BackendOps ops;
    float *scratch;
    size_t scratch_count;
    const char *failure;
} CpuBackend;

enum { HUGE_PAGE = 2 << 20 };

static void *allocate(Backend *backend, size_t bytes) {
    (void)backend;
    void *memory;
    if (posix_memalign(&memory, bytes < HUGE_PAGE ? 256 : HUGE_PAGE, bytes ? bytes : 1)) return NULL;
    if (bytes >= HUGE_PAGE) madvise(memory, bytes, MADV_HUGEPAGE);
    return memory;
}

static void release(Backend *backend, void *memory) {
    (void)backend;
    free(memory);
}

// The number after `label` in a small text file, or -1.
static double read_number(const char *path, const char *label) {
    char text[8192] = "";
    FILE *file = fopen(path, "r");
    if (!file) return -1;
    text[fread(text, 1, sizeof text - 1, file)] = '\0';
    fclose(file);
    char *start = strstr(text, label), *end;
    if (!start) return -1;
    double number = strtod(start + strlen(label), &end);
    return end == start + strlen(label) ? -1 : number;
}

// The least room under the limits of a control group and of those above it.
static double room_in_group(char *folder, const char *limit_file, const char *used_label) {
    double room = INFINITY;
    for (char *end = folder + strlen(folder), path[PATH_MAX + 32]; end; end = strrchr(folder, '/')) {
        *end = '\0';
        snprintf(path, sizeof path, "%s/%s", folder, limit_file);
        double limit = read_number(path, "");
        snprintf(path, sizeof path, "%s/memory.stat", folder);
        if (limit > 0) room = fmin(room, fmax(0, limit - read_number(path, used_label)));
    }
    return room;
}

// What the system can spare, within the limits of a container or of a scheduler's job.
static size_t available(Backend *backend) {
    (void)backend;
    double bytes = 1024 * read_number("/proc/meminfo", "MemAvailable:");
    if (bytes < 0) bytes = (double)sysconf(_SC_AVPHYS_PAGES) * (double)sysconf(_SC_PAGESIZE);
    FILE *groups = fopen("/proc/self/cgroup", "re");
    for (char line[PATH_MAX - 32], folder[PATH_MAX]; groups && fgets(line, sizeof line, groups);) {
        line[strcspn(line, "\n")] = '\0';
        const char *old = strstr(line, ":memory:"); // version 1
        if (!old && strncmp(line, "0::", 3) != 0) continue;
        snprintf(folder, sizeof folder, "/sys/fs/cgroup%s%s", old ? "/memory" : "", old ? old + 8 : line + 3);
        bytes = fmin(bytes, room_in_group(folder, old ? "memory.limit_in_bytes" : "memory.max",
                                          old ? "total_rss " : "anon "));
    }
    if (groups) fclose(groups);
    return (size_t)bytes;
}

static void zero(Backend *backend, void *memory, size_t bytes) {
    (void)backend;
    memset(memory, 0, bytes);
}

static void transfer(Backend *backend, void *to, const void *from, size_t bytes) {
    (void)backend;
    if (bytes) memcpy(to, from, bytes);
}

static void feed_tokens(Backend *backend, int32_t *tokens, int rows, const int32_t *sources,
                        const Score *scores, int first_id, int ids) {
    (void)backend;
    for (int row = 0; row < rows; row++) {
        if (sources[row] < 0) continue;
        int32_t id = scores[sources[row]].token;
        tokens[row] = id >= first_id && id - first_id < ids ? id - first_id : -1;
    }
}

static const char *take_failure(Backend *backend) {
    CpuBackend *cpu = (CpuBackend *)backend;
    const char *failure = cpu->failure;
    cpu->failure = NULL;
    return failure;
}

float *cpu_scratch(Backend *backend, size_t count) {
    CpuBackend *cpu = (CpuBackend *)backend;
    if (count > cpu->scratch_count) {
        free(cpu->scratch);
        cpu->scratch = allocate(backend, count * sizeof(float));
        cpu->scratch_count = cpu->scratch ? count : 0;
        if (!cpu->scratch) cpu->failure = "out of memory for an operation's scratch space";
    }
    return cpu->scratch;
}

static void close_backend(Backend *backend) {
    free(((CpuBackend *)backend)->scratch);
    free(backend);
}

Backend *cpu_backend_open(void) {
    CpuBackend *cpu = calloc(1, sizeof *cpu);
    if (!cpu) return NULL;
    BackendOps *ops = &cpu->ops;
    *ops = (BackendOps){
        .close = close_backend,
        .allocate = allocate,
        .release = release,
        .available = available,
        .zero = zero,
        .upload = transfer,
        .download = transfer,
        .wait = take_failure,
        .feed_tokens = feed_tokens,
    };
    cpu_add_weight_ops(ops);
    cpu_add_matmul_ops(ops);
    cpu_add_w4a4_ops(ops);
    cpu_add_row_ops(ops);
    cpu_add_layer_ops(ops);
    cpu_add_gate_ops(ops);
    cpu_add_delta_net_ops(ops);
    cpu_add_routing_ops(ops);
    cpu_add_indexer_ops(ops);
    cpu_add_attention_ops(ops);
    cpu_add_head_ops(ops);
    cpu_add_optimizer_ops(ops);
    cpu->backend = (Backend){.ops = ops,
                             .name = "cpu",
                             .activation_type = DTYPE_F32,
                             .width_multiple = 1,
                             .is_host = true,
                             .exact = true};
    int threads = omp_get_max_threads();
    snprintf(cpu->backend.description, sizeof cpu->backend.description, "CPU, %d thread%s", threads,
             threads == 1 ? "" : "s");
    return &cpu->backend;
}
