#include "host/weights/read_ahead.h"

#include "host/base/thread.h"

// A network file system or a stripe of disks needs several requests at once.
enum { THREADS = 4, WINDOW = 64 };
static const size_t MOST_VALUES = (size_t)1 << 28; // that have been read and not taken

typedef struct {
    const Module *module;
    bool is_ready, is_read;
    HostMatrix host;
    Error error;
} Slot;

struct ReadAhead {
    const WeightSource *source;
    const Model *model;
    pthread_t threads[THREADS];
    int thread_count;

    pthread_mutex_t lock;
    pthread_cond_t has_changed;
    size_t next_module;
    int next_matrix;
    size_t begun, taken, values;
    Slot slots[WINDOW]; // a ring
    bool is_stopping;
};

static size_t held_values(const Module *module) {
    return (size_t)module->held.rows * module->held.cols;
}

// On the CPU, a matrix that is held as it is stored can be read straight into the weights.
static Place place_of(const ReadAhead *reader, const Module *module, int index) {
    const Backend *backend = reader->model->device.backend;
    Weight w = module->parts[0].weight;
    size_t count = held_values(module);
    if (!backend->is_host || module->part_count > 1 || w.count != module->held.matrices ||
        w.type != source_stored_type(reader->source, module))
        return (Place){0};
    if (w.type == DTYPE_BF16) return (Place){(uint16_t *)w.data + index * count};
    if (w.type != DTYPE_NVFP4) return (Place){0};
    uint8_t *codes = (uint8_t *)w.data + index * backend->ops->nvfp4_bytes(w.rows, w.cols);
    return (Place){codes, codes + count / 2};
}

// The caller holds the lock, which this gives up while it reads.
static void read_next(ReadAhead *reader) {
    const Module *module = reader->model->modules.items[reader->next_module];
    int matrix = module->held.first_matrix + reader->next_matrix;
    Place place = place_of(reader, module, reader->next_matrix);
    if (++reader->next_matrix == module->held.matrices) {
        reader->next_module++;
        reader->next_matrix = 0;
    }
    Slot *slot = &reader->slots[reader->begun++ % WINDOW];
    *slot = (Slot){module, .host.place = place};
    reader->values += held_values(module);
    pthread_mutex_unlock(&reader->lock);
    slot->is_read = source_read(&slot->host, reader->source, module, matrix, &slot->error);
    pthread_mutex_lock(&reader->lock);
    slot->is_ready = true;
    pthread_cond_broadcast(&reader->has_changed);
}

static void *keep_reading(void *context) {
    ReadAhead *reader = context;
    pthread_mutex_lock(&reader->lock);
    while (!reader->is_stopping && reader->next_module < reader->model->modules.count) {
        if (reader->begun - reader->taken < WINDOW && reader->values < MOST_VALUES) {
            read_next(reader);
        } else {
            pthread_cond_wait(&reader->has_changed, &reader->lock);
        }
    }
    pthread_mutex_unlock(&reader->lock);
    return NULL;
}

ReadAhead *read_ahead_start(const WeightSource *source, const Model *model) {
    ReadAhead *reader = NEW(ReadAhead, 1);
    reader->source = source;
    reader->model = model;
    pthread_mutex_init(&reader->lock, NULL);
    pthread_cond_init(&reader->has_changed, NULL);
    while (reader->thread_count < THREADS &&
           thread_start(&reader->threads[reader->thread_count], keep_reading, reader))
        reader->thread_count++;
    return reader;
}

bool read_ahead_take(ReadAhead *reader, HostMatrix *host, Error *error) {
    pthread_mutex_lock(&reader->lock);
    if (reader->begun == reader->taken) read_next(reader);
    const Slot *slot = &reader->slots[reader->taken % WINDOW];
    while (!slot->is_ready) pthread_cond_wait(&reader->has_changed, &reader->lock);
    bool is_read = slot->is_read;
    *host = slot->host;
    if (!is_read) *error = slot->error;
    reader->values -= held_values(slot->module);
    reader->taken++;
    pthread_cond_broadcast(&reader->has_changed);
    pthread_mutex_unlock(&reader->lock);
    return is_read;
}

void read_ahead_stop(ReadAhead *reader) {
    if (!reader) return;
    pthread_mutex_lock(&reader->lock);
    reader->is_stopping = true;
    pthread_cond_broadcast(&reader->has_changed);
    pthread_mutex_unlock(&reader->lock);
    for (int i = 0; i < reader->thread_count; i++) pthread_join(reader->threads[i], NULL);
    for (size_t i = reader->taken; i < reader->begun; i++) host_matrix_free(&reader->slots[i % WINDOW].host);
    pthread_cond_destroy(&reader->has_changed);
    pthread_mutex_destroy(&reader->lock);
    free(reader);
}
