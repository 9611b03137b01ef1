#include "host/adapter/save.h"

#include <errno.h>
#include <libgen.h>
#include <semaphore.h>
#include <stdatomic.h>
#include <string.h>

#include "host/adapter/slices.h"
#include "host/base/thread.h"
#include "host/device/host_copy.h"
#include "host/dist/world.h"

typedef struct {
    char *path;
    BufferKind kind;
    HostCopy copy; // empty in the foreground
    JointFile file;
} Output;

// What a rank tells rank 0 once its slices are on the disk.
typedef struct {
    bool ok;
    uint32_t terms[BUFFER_KINDS]; // by output
    Error error;
} Outcome;

struct Save {
    Adapter *adapter;
    SliceMap map;
    Output outputs[BUFFER_KINDS];
    int count;
    char *checksums_path, *draft, *final;
    int64_t version; // the adapter's, when the save was opened
    bool has_copy;

    pthread_t thread;
    sem_t has_written; // this rank's slices
    atomic_bool is_done;
    Outcome outcome;
};

static Save *under_way; // the background save, of which there is at most one

static void await_background(void) {
    if (under_way) pthread_join(under_way->thread, NULL);
    under_way = NULL;
}

// Writing

// Each rank starts at a different file, since the page cache lets one process write a file at a time.
static bool write_slices(Save *save, Error *error) {
    Adapter *adapter = save->adapter;
    for (int i = 0; i < save->count; i++) {
        Output *output = &save->outputs[(i + world_rank()) % save->count];
        if (!slice_map_write(&save->map, &output->file, save->has_copy ? NULL : &adapter->model->device,
                             save->has_copy ? output->copy.bytes : adapter->buffers[output->kind],
                             buffer_type(adapter, output->kind), error))
            return false;
    }
    for (int i = 0; i < save->count; i++) {
        if (!joint_file_sync(&save->outputs[i].file, error)) return false;
        save->outcome.terms[i] = save->outputs[i].file.term;
    }
    return true;
}

static bool write_checksums(const Save *save, const Outcome *outcomes, Error *error) {
    AtomicFile file;
    if (!atomic_file_open(&file, save->checksums_path, error)) return false;
    for (int i = 0; i < save->count; i++) {
        uint32_t checksum = 0;
        for (int rank = 0; rank < world_size(); rank++) checksum ^= outcomes[rank].terms[i];
        const char *path = save->outputs[i].path, *slash = strrchr(path, '/');
        fprintf(file.stream, "%s %08X\n", slash ? slash + 1 : path, checksum);
    }
    return atomic_file_commit(&file, error);
}

static bool rename_folder(const char *draft, const char *final, Error *error) {
    char *parent = string_copy(final);
    bool renamed = path_sync(draft, error) &&
                   (rename(draft, final) == 0 ||
                    FAIL(error, "can't rename %s to %s: %s", draft, final, strerror(errno))) &&
                   path_sync(dirname(parent), error);
    free(parent);
    return renamed;
}

// On rank 0.
static bool publish(Save *save, const Outcome *outcomes, Error *error) {
    for (int rank = 0; rank < world_size(); rank++) {
        if (outcomes[rank].ok) continue;
        *error = outcomes[rank].error;
        return rank > 0 && FAIL_IN(error, "rank %d", rank);
    }
    for (int i = 0; i < save->count; i++)
        if (!atomic_file_commit(&save->outputs[i].file.target, error)) return false;
    return (!save->checksums_path || write_checksums(save, outcomes, error)) &&
           (!save->final || rename_folder(save->draft, save->final, error));
}

static void close_files(Save *save) {
    for (int i = 0; i < save->count; i++) joint_file_close(&save->outputs[i].file);
}

static void *write_and_publish(void *context) {
    Save *save = context;
    Outcome *own = &save->outcome;
    own->ok = write_slices(save, &own->error);
    sem_post(&save->has_written);
    Outcome *all = save->has_copy ? NEW(Outcome, world_size()) : world_gather(own, sizeof *own, NULL);
    if (save->has_copy && !world_gather_in_background(all, own, sizeof *own))
        own->ok = FAIL(&own->error, "a rank left before it had written its slices");
    else
        own->ok = world_rank() > 0 || publish(save, all, &own->error);
    free(all);
    close_files(save);
    save->is_done = true;
    return NULL;
}

// The main thread's side

static void drop_copy(Save *save) {
    for (int i = 0; i < save->count; i++) host_copy_free(&save->outputs[i].copy);
    save->has_copy = false;
}

static size_t output_bytes(const Save *save, int index) {
    return save->adapter->count * dtype_size(buffer_type(save->adapter, save->outputs[index].kind));
}

static void copy_if_there_is_room(Save *save) {
    Adapter *adapter = save->adapter;
    size_t bytes = 0;
    for (int i = 0; i < save->count; i++) bytes += output_bytes(save, i);
    if (!host_has_room(bytes)) return;
    bool copied = true;
    for (int i = 0; copied && i < save->count; i++)
        copied = host_copy_make(&save->outputs[i].copy, &adapter->model->device,
                                adapter->buffers[save->outputs[i].kind], output_bytes(save, i));
    save->has_copy = !world_max(!copied);
    if (!save->has_copy) drop_copy(save);
}

Save *save_open(Adapter *adapter, const SaveRequest *request, Error *error) {
    for (BufferKind kind = 0; kind < BUFFER_KINDS; kind++)
        if (request->paths[kind] && !adapter_require(adapter, kind, error)) return NULL;
    Save *save = NEW(Save, 1);
    save->adapter = adapter_retain(adapter);
    save->version = adapter->version;
    save->checksums_path = string_copy(request->checksums_path);
    sem_init(&save->has_written, false, 0);
    for (BufferKind kind = 0; kind < BUFFER_KINDS; kind++)
        if (request->paths[kind])
            save->outputs[save->count++] = (Output){string_copy(request->paths[kind]), kind};
    if (request->in_background) copy_if_there_is_room(save);
    if (world_agree(slice_map_make(&save->map, adapter, request->shapes, request->type, error) &&
                        device_wait(&adapter->model->device, error),
                    error))
        return save;
    save_close(save);
    return NULL;
}

static bool is_unchanged(const Save *save) {
    for (int i = 0; i < save->count; i++)
        if (!save->adapter->buffers[save->outputs[i].kind]) return false;
    return save->adapter->version == save->version;
}

bool save_start(Save *save, const char *draft, const char *final, Error *error) {
    if (save->has_copy) await_background();
    if (!save->has_copy && !is_unchanged(save)) return FAIL(error, "the adapter changed before it was saved");
    free(save->draft);
    free(save->final);
    save->draft = string_copy(draft);
    save->final = string_copy(final);
    for (int i = 0; i < save->count; i++) {
        Output *output = &save->outputs[i];
        if (joint_file_open(&output->file, output->path, (int64_t)save->map.file_bytes,
                            save->checksums_path != NULL, error))
            continue;
        close_files(save);
        return false;
    }
    save->is_done = false;
    if (save->has_copy && thread_start(&save->thread, write_and_publish, save)) {
        static bool is_registered; // so that os.exit loses no save
        is_registered = is_registered || atexit(await_background) == 0;
        under_way = save;
    } else {
        write_and_publish(save);
    }
    return true;
}

bool save_finish(Save *save, Error *error) {
    if (under_way == save) {
        // Waiting here first lets the watchdog blame a rank whose disk hangs: all the others reach the
        // barrier.
        while (sem_wait(&save->has_written) != 0) continue;
    }
    world_max(0); // a barrier
    if (under_way == save) await_background();
    while (sem_trywait(&save->has_written) == 0) continue;
    if (!save->is_done) return FAIL(error, "the save hasn't started");
    *error = save->outcome.error;
    return world_agree(save->outcome.ok, error);
}

bool save_is_done(const Save *save) {
    return save->is_done;
}

void save_close(Save *save) {
    if (under_way == save) await_background();
    drop_copy(save);
    for (int i = 0; i < save->count; i++) free(save->outputs[i].path);
    slice_map_free(&save->map);
    adapter_release(save->adapter);
    sem_destroy(&save->has_written);
    free(save->checksums_path);
    free(save->draft);
    free(save->final);
    free(save);
}

bool save_now(Adapter *adapter, const SaveRequest *request, Error *error) {
    Save *save = save_open(adapter, request, error);
    bool saved = save && save_start(save, NULL, NULL, error) && save_finish(save, error);
    if (save) save_close(save);
    return saved;
}
