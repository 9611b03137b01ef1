#include "host/device/device.h"

#include <stdio.h>
#include <string.h>

#include "host/device/dry_run.h"
#include "host/dist/world.h"
#include "host/io/file.h"

enum { ALIGNMENT = 256 };
// Left free for the back end's own scratch space and its libraries.
static const size_t headroom_most = (size_t)3 << 29;

// Says why the CPU is used, but only on a machine that has an NVIDIA driver.
static void explain_fallback(const char *why) {
    static bool explained;
    if (explained || world_rank() > 0 || !file_exists("/dev/nvidiactl")) return;
    explained = true;
    fprintf(stderr, "qhost: using the CPU: %s\n", why);
}

bool device_open(Device *device, const char *name, Error *error) {
    char why[256] = "";
    Backend *gpu =
        !name || strcmp(name, "cuda") == 0 ? cuda_backend_open(world_local_rank(), why, sizeof why) : NULL;
    bool has_dry_backend = name && strcmp(name, "dry-run") == 0;
    if (has_dry_backend) gpu = dry_run_backend_open();
    if (!gpu && name && strcmp(name, "cpu") != 0)
        return FAIL(error, "can't use the device %s: %s", name, why);
    if (!gpu && !name) explain_fallback(why);
    *device = gpu ? (Device){gpu, .batch_rows = 16384, .head_rows = 1024, .has_dry_backend = has_dry_backend}
                  : (Device){cpu_backend_open(), .batch_rows = 1536, .head_rows = 192};
    if (!device->backend) return FAIL(error, "out of host memory");
    device->free_at_open = device->backend->ops->available(device->backend);
    return true;
}

void device_close(Device *device) {
    if (!device->backend) return;
    workspace_drop(device);
    device->backend->ops->close(device->backend);
    device->backend = NULL;
}

bool device_wait(Device *device, Error *error) {
    const char *failure = device->backend->ops->wait(device->backend);
    return !failure || FAIL(error, "%s: %s", device->backend->name, failure);
}

static size_t available_bytes(const Device *device) {
    size_t bytes = device->backend->ops->available(device->backend);
    return device->limit ? MIN(bytes, device->limit - MIN(device->held, device->limit)) : bytes;
}

static void *try_allocate(Device *device, size_t bytes) {
    // Linux overcommits memory, so an allocation that succeeds may still not fit.
    void *memory =
        bytes <= available_bytes(device) ? device->backend->ops->allocate(device->backend, bytes) : NULL;
    if (!memory) return NULL;
    device->held += bytes;
    device->peak = MAX(device->peak, device->held);
    return memory;
}

void *device_allocate(Device *device, size_t bytes, const char *purpose, Error *error) {
    void *memory = try_allocate(device, bytes);
    if (!memory) {
        workspace_drop(device);
        memory = try_allocate(device, bytes);
    }
    if (!memory)
        error_set(error, "out of %s memory: %.3g GiB needed for %s, %.3g GiB free", device->backend->name,
                  GIB(bytes), purpose, GIB(available_bytes(device)));
    return memory;
}

void device_release(Device *device, void *memory, size_t bytes) {
    if (!memory) return;
    device->backend->ops->release(device->backend, memory);
    device->held -= bytes;
}

static void empty_stacks(Device *device) {
    device->top = (Mark){0};
    device->epoch++;
}

void dry_run_begin(Device *device) {
    device->top_before_dry_run = device->top;
    device->top = (Mark){0};
    device->in_dry_run = true;
    device->dry_run_bytes = 0;
}

size_t dry_run_end(Device *device) {
    device->in_dry_run = false;
    device->top = device->top_before_dry_run;
    return device->dry_run_bytes;
}

size_t workspace_room(Device *device) {
    size_t room = available_bytes(device) + device->workspace_bytes;
    room = MAX(device->workspace_bytes, (room - MIN(room / 4, headroom_most)) / ALIGNMENT * ALIGNMENT);
    return -world_max(-(int64_t)room);
}

bool workspace_fits(Device *device, size_t bytes) {
    return !world_max(bytes > device->workspace_bytes) || bytes <= workspace_room(device);
}

void workspace_drop(Device *device) {
    device_release(device, device->workspace, device->workspace_bytes);
    device->workspace = NULL;
    device->workspace_bytes = 0;
    empty_stacks(device);
}

bool workspace_begin(Device *device, size_t bytes, const char *purpose, Error *error) {
    empty_stacks(device);
    if (bytes <= device->workspace_bytes) return true;
    workspace_drop(device);
    bytes = round_up(bytes, ALIGNMENT);
    device->workspace = device_allocate(device, bytes, purpose, error);
    device->workspace_bytes = device->workspace ? bytes : 0;
    return device->workspace != NULL;
}

void *workspace_take(Device *device, Lifetime lifetime, size_t bytes) {
    size_t *used = device->top.used, start = used[lifetime];
    used[lifetime] += round_up(bytes, ALIGNMENT);
    if (device->in_dry_run) {
        static char never_read;
        device->dry_run_bytes = MAX(device->dry_run_bytes, used[KEPT] + used[TEMPORARY]);
        return &never_read;
    }
    if (used[KEPT] + used[TEMPORARY] > device->workspace_bytes) {
        fputs("qhost: internal error: a computation took more memory than its dry run\n", stderr);
        abort();
    }
    return device->workspace + (lifetime == KEPT ? start : device->workspace_bytes - used[TEMPORARY]);
}

void *workspace_upload(Device *device, Lifetime lifetime, const void *host, size_t bytes) {
    void *memory = workspace_take(device, lifetime, bytes);
    if (bytes) RUN(device, upload, memory, host, bytes);
    return memory;
}

Tensor workspace_tensor(Device *device, Lifetime lifetime, DType type, int rows, int heads, int cols) {
    int64_t row_stride = (int64_t)round_up((size_t)heads * cols, device->backend->width_multiple);
    void *data = workspace_take(device, lifetime, rows * row_stride * dtype_size(type));
    return (Tensor){data, type, rows, heads, cols, row_stride, cols};
}

void workspace_return(Device *device, Lifetime lifetime, Mark mark) {
    device->top.used[lifetime] = mark.used[lifetime];
}
