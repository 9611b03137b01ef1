#include "host/model/export.h"

#include "host/base/progress.h"
#include "host/io/safetensors_writer.h"
#include "kernels/numbers.h"

// The tensors are walked twice: to declare them, and then to write them.
typedef struct {
    const WeightSource *source;
    Device device; // the CPU, so that a staged matrix is in host memory
    TensorWriter writer;
    bool *replaced; // for each tensor of the source
    bool writing;
    Progress progress;
} Export;

static bool put(Export *e, const char *name, const char *dtype, int dims, const int64_t *shape,
                const void *bytes, Error *error) {
    if (!e->writing) {
        tensor_writer_declare(&e->writer, name, dtype, dims, shape);
        return true;
    }
    progress_update(&e->progress, (double)e->writer.appended + 1, NULL);
    return tensor_writer_append(&e->writer, bytes, error);
}

// Takes the place of the source's tensor of that name, if it has one.
static bool put_new(Export *e, Name name, const char *dtype, int rows, int cols, const void *bytes,
                    Error *error) {
    const TensorFiles *files = e->source->files;
    const StoredTensor *old = files ? tensor_files_find(files, name.text) : NULL;
    if (old) e->replaced[old - files->tensors.items] = true;
    return put(e, name.text, dtype, rows ? 2 : 0, (int64_t[]){rows, cols}, bytes, error);
}

static bool put_matrix(Export *e, const Module *module, int matrix, Error *error) {
    StagedMatrix staged = {0};
    if (e->writing && !source_stage(&staged, e->source, &e->device, module, matrix, error)) return false;
    Name weight = module_name(module, matrix, "", ".weight");
    int rows = module->rows, cols = module->cols;
    if (!module->quantize) return put_new(e, weight, "BF16", rows, cols, staged.values.data, error);
    const float uncalibrated = 1; // servers require an activation scale, and qhost quantizes only weights
    return put_new(e, weight, "U8", rows, cols / 2, staged.codes, error) &&
           put_new(e, module_name(module, matrix, "", ".weight_scale"), "F8_E4M3", rows, cols / NVFP4_BLOCK,
                   staged.scales, error) &&
           put_new(e, module_name(module, matrix, "", ".weight_scale_2"), "F32", 0, 0, &staged.tensor_scale,
                   error) &&
           put_new(e, module_name(module, matrix, "", ".input_scale"), "F32", 0, 0, &uncalibrated, error);
}

static bool put_seeded_vector(Export *e, const Vector *vector, Error *error) {
    float *values = source_vector(e->source, vector, error);
    bool written = values && put(e, vector->name, "F32", 1, (int64_t[]){vector->values.cols}, values, error);
    free(values);
    return written;
}

static bool put_copy(Export *e, const StoredTensor *tensor, Error *error) {
    void *bytes = e->writing ? tensor_files_read(e->source->files, tensor, error) : NULL;
    bool written = (bytes || !e->writing) &&
                   put(e, tensor->name, tensor->dtype, tensor->dims, tensor->shape, bytes, error);
    free(bytes);
    return written;
}

static bool put_all(Export *e, const Model *model, Error *error) {
    const TensorFiles *files = e->source->files;
    for (size_t i = 0; i < model->modules.count; i++) {
        const Module *module = model->modules.items[i];
        if (files && source_stored_type(e->source, module) == source_staged_type(e->source, module)) continue;
        for (int matrix = 0; matrix < module->matrices; matrix++)
            if (!put_matrix(e, module, matrix, error)) return false;
    }
    for (size_t i = 0; !files && i < model->vectors.count; i++)
        if (!put_seeded_vector(e, model->vectors.items[i], error)) return false;
    for (size_t i = 0; files && i < files->tensors.count; i++)
        if (!e->replaced[i] && !put_copy(e, &files->tensors.items[i], error)) return false;
    return true;
}

bool model_export(const Model *model, const WeightSource *source, const char *folder, size_t shard_limit,
                  Error *error) {
    Export e = {.source = source, .writer = {.path = folder, .shard_limit = shard_limit}};
    if (!source_check(source, model, error) || !device_open(&e.device, "cpu", error)) return false;
    e.replaced = NEW(bool, source->files ? source->files->tensors.count : 0);
    bool written = put_all(&e, model, error);
    e.writing = true;
    e.progress = progress_begin("quantizing", (double)e.writer.tensors.count);
    written = written && put_all(&e, model, error);
    progress_end(&e.progress);
    free(e.replaced);
    tensor_writer_free(&e.writer);
    device_close(&e.device);
    return written;
}
