// A back end and its memory: lasting allocations, and one workspace for the call in progress.
//
// The workspace holds two stacks that grow towards each other. A dry run measures how much of it a
// computation needs: the same code runs, but RUN skips the operations and only the stacks move.
#pragma once

#include "host/base/memory.h"
#include "kernels/backend.h"

#define GIB(bytes) ((double)(bytes) / (1 << 30))

typedef enum {
    KEPT,     // what a later stage reads: activations for the backward pass, the KV cache
    TEMPORARY // what one block reads
} Lifetime;

typedef struct {
    size_t used[2]; // by Lifetime
} Mark;

typedef struct {
    Backend *backend;
    int batch_rows, head_rows; // more rows at once than these gain no speed

    size_t held, peak; // bytes, the workspace included
    size_t free_at_open;
    size_t limit; // on `held`; 0 for whatever the device has

    char *workspace;
    size_t workspace_bytes;
    Mark top;
    uint64_t epoch;       // changes whenever the workspace's contents stop being valid
    bool has_dry_backend; // every operation is skipped, and memory is only counted
    bool in_dry_run;
    size_t dry_run_bytes; // the most so far
    Mark top_before_dry_run;
} Device;

static inline void device_name_range(const Device *device, const char *name) {
    if (device->backend->ops->name_range) device->backend->ops->name_range(name);
}

// Runs an operation of the back end, inside a range that a profiler shows under its name.
#define RUN(device, operation, ...)                                                                          \
    ((device)->in_dry_run || (device)->has_dry_backend                                                       \
         ? (void)0                                                                                           \
         : (device_name_range(device, #operation),                                                           \
            (void)(device)->backend->ops->operation((device)->backend, __VA_ARGS__),                         \
            device_name_range(device, NULL)))

// `name` is "cpu", "cuda", "dry-run", or NULL for CUDA where there is a usable GPU.
bool device_open(Device *device, const char *name, Error *error);
void device_close(Device *device);
bool device_wait(Device *device, Error *error);

// `purpose` names the memory in the message if it doesn't fit.
void *device_allocate(Device *device, size_t bytes, const char *purpose, Error *error);
void device_release(Device *device, void *memory, size_t bytes); // NULL is allowed

void dry_run_begin(Device *device); // counts from empty stacks; the workspace's contents stay valid
size_t dry_run_end(Device *device); // returns the bytes that it needed

// Every rank makes these two calls, and gets the answer of the rank with the least room.
bool workspace_fits(Device *device, size_t bytes);
size_t workspace_room(Device *device); // the most that workspace_begin can give

bool workspace_begin(Device *device, size_t bytes, const char *purpose, Error *error);
void workspace_drop(Device *device);

void *workspace_take(Device *device, Lifetime lifetime, size_t bytes);
void *workspace_upload(Device *device, Lifetime lifetime, const void *host, size_t bytes);
Tensor workspace_tensor(Device *device, Lifetime lifetime, DType type, int rows, int heads, int cols);
// Frees what one stack has taken since `mark`, which is an earlier copy of `top`.
void workspace_return(Device *device, Lifetime lifetime, Mark mark);

// Keeps a copy of an ARRAY's items in the workspace.
#define UPLOAD_ARRAY(device, array)                                                                          \
    workspace_upload(device, KEPT, (array).items, (array).count *ARRAY_ITEM_SIZE(array))
