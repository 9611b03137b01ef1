#include "host/weights/export.h"

#include "kernels/numbers.h"

static bool put(Export *e, const char *name, const char *dtype, int dims, const int64_t *shape,
                const void *bytes, Error *error) {
    if (!e->writing) {
        tensor_writer_declare(&e->writer, name, dtype, dims, shape);
        return true;
    }
    progress_update(&e->progress, (double)e->writer.appended + 1, NULL);
    return tensor_writer_append(&e->writer, bytes, error);
}

void export_drop(Export *e, Name name) {
    const TensorFiles *files = e->source->files;
    const StoredTensor *old = files ? tensor_files_find(files, name.text) : NULL;
    if (old) e->dropped[old - files->tensors.items] = true;
}

bool export_put(Export *e, Name name, const char *dtype, int rows, int cols, const void *bytes,
                Error *error) {
    export_drop(e, name);
    return put(e, name.text, dtype, rows ? 2 : 0, (int64_t[]){rows, cols}, bytes, error);
}

static bool put_quantized(Export *e, int index, int matrix, Error *error) {
    const Module *module = e->model->modules.items[index];
    if (e->source->files && source_stored_type(e->source, module) == source_staged_type(e->source, module))
        return true;
    StagedMatrix staged = {0};
    if (e->writing && !source_stage(&staged, e->source, &e->device, module, matrix, error)) return false;
    Name weight = module_name(module, matrix, "", ".weight");
    int rows = module->rows, cols = module->cols;
    if (!module->quantize) return export_put(e, weight, "BF16", rows, cols, staged.values.data, error);
    const float uncalibrated = 1; // servers require an activation scale, and qhost quantizes only weights
    return export_put(e, weight, "U8", rows, cols / 2, staged.codes, error) &&
           export_put(e, module_name(module, matrix, "", ".weight_scale"), "F8_E4M3", rows,
                      cols / NVFP4_BLOCK, staged.scales, error) &&
           export_put(e, module_name(module, matrix, "", ".weight_scale_2"), "F32", 0, 0,
                      &staged.tensor_scale, error) &&
           export_put(e, module_name(module, matrix, "", ".input_scale"), "F32", 0, 0, &uncalibrated, error);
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

static bool put_all(Export *e, PutMatrix *put_matrix, Error *error) {
    const Model *model = e->model;
    const TensorFiles *files = e->source->files;
    for (int i = 0; i < (int)model->modules.count; i++)
        for (int matrix = 0; matrix < model->modules.items[i]->matrices; matrix++)
            if (!put_matrix(e, i, matrix, error)) return false;
    for (size_t i = 0; !files && i < model->vectors.count; i++)
        if (!put_seeded_vector(e, model->vectors.items[i], error)) return false;
    for (size_t i = 0; files && i < files->tensors.count; i++)
        if (!e->dropped[i] && !put_copy(e, &files->tensors.items[i], error)) return false;
    return true;
}

bool export_run(Export *e, PutMatrix *put_matrix, const char *activity, Error *error) {
    if (!source_check(e->source, e->model, error) || !device_open(&e->device, "cpu", error)) return false;
    e->dropped = NEW(bool, e->source->files ? e->source->files->tensors.count : 0);
    bool written = put_all(e, put_matrix, error);
    e->writing = true;
    e->progress = progress_begin(activity, (double)e->writer.tensors.count);
    written = written && put_all(e, put_matrix, error);
    progress_end(&e->progress);
    free(e->dropped);
    tensor_writer_free(&e->writer);
    device_close(&e->device);
    return written;
}

bool model_export(const Model *model, const WeightSource *source, const char *folder, size_t shard_limit,
                  Error *error) {
    return export_run(&(Export){model, source, {folder, shard_limit}}, put_quantized, "quantizing", error);
}
