#include "host/device/dry_run.h"

#include "host/base/memory.h"
#include "kernels/numbers.h"

static void close_backend(Backend *backend) {
    free(backend);
}

static void *allocate(Backend *backend, size_t bytes) {
    (void)bytes;
    return backend; // an address that nothing reads
}

static void release(Backend *backend, void *memory) {
    (void)backend;
    (void)memory;
}

static size_t available(Backend *backend) {
    (void)backend;
    return (size_t)1 << 50;
}

static const char *no_failure(Backend *backend) {
    (void)backend;
    return NULL;
}

static size_t nvfp4_bytes(int rows, int cols) {
    size_t values = round_up(rows, 64) * round_up(cols, 64); // whole tiles
    return values / 2 + values / NVFP4_BLOCK;
}

Backend *dry_run_backend_open(void) {
    static const BackendOps ops = {.close = close_backend,
                                   .allocate = allocate,
                                   .release = release,
                                   .available = available,
                                   .wait = no_failure,
                                   .nvfp4_bytes = nvfp4_bytes};
    Backend *backend = NEW(Backend, 1);
    *backend = (Backend){.ops = &ops, .name = "dry-run", .activation_type = DTYPE_BF16, .width_multiple = 8};
    return backend;
}
