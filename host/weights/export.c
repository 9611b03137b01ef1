#include "host/weights/export.h"

#include <stdio.h>

#include "kernels/numbers.h"

static bool put(Export *e, const char *name, const char *dtype, int dims, const int64_t *shape,
                const void *bytes, Error *error) {
    if (!e->writing) {
        tensor_writer_declare(&e->writer, name, dtype, dims, shape);
        return true;
    }
    size_t size = e->writer.tensors.items[e->writer.appended].bytes;
    progress_update(&e->progress, e->progress.done + (double)size, NULL);
    return tensor_writer_append(&e->writer, bytes, error);
}

void export_drop_tensor(Export *e, const StoredTensor *tensor) {
    if (tensor) e->dropped[tensor - e->source->files->tensors.items] = true;
}

void export_drop(Export *e, const StoredMatrix *matrix) {
    const Format *format = format_of(matrix);
    const char *const suffixes[] = {format->values, format->scales, format->tensor_scale,
                                    format->input_scale};
    export_drop_tensor(e, matrix->stack);
    for (size_t i = 0; i < COUNT_OF(suffixes); i++)
        if (suffixes[i]) export_drop_tensor(e, stored_part(matrix, suffixes[i]));
}

bool export_put_values(Export *e, const char *name, DType type, int dims, const int64_t *shape,
                       const void *values, Error *error) {
    return put(e, name, type == DTYPE_BF16 ? "BF16" : "F32", dims, shape, values, error);
}

// As one plain tensor of its own.
static bool put_decoded(Export *e, const StoredMatrix *matrix, Error *error) {
    const Format *format = format_of(matrix);
    DType type = format->is_quantized ? DTYPE_BF16 : format->type;
    int rows = matrix->rows, cols = matrix->cols;
    size_t count = e->writing ? (size_t)rows * cols : 0;
    Tensor decoded = tensor_matrix(NEW(float, count), DTYPE_F32, rows, cols),
           out = tensor_matrix(memory_zeroed(count, dtype_size(type)), type, rows, cols);
    bool is_ready =
        !count || stored_decode(decoded.data, matrix, (Slice){.rows = rows, .cols = cols}, NULL, error);
    if (count) RUN(&e->device, copy, out, decoded);
    export_drop(e, matrix);
    Name name = stored_name(&(StoredMatrix){.stem = matrix->stem}, ".weight"); // and not its stack's
    bool written =
        is_ready && export_put_values(e, name.text, type, 2, (int64_t[]){rows, cols}, out.data, error);
    free(decoded.data);
    free(out.data);
    return written;
}

// Without rows it is a scalar.
static bool put_part(Export *e, Name name, const char *dtype, int rows, int cols, const void *bytes,
                     Error *error) {
    return put(e, name.text, dtype, rows ? 2 : 0, (int64_t[]){rows, cols}, bytes, error);
}

static bool put_staged(Export *e, const Module *module, int matrix, Error *error) {
    StagedMatrix staged = {0};
    HostMatrix host = {0};
    bool is_ready =
        !e->writing || ((!e->source->files || source_read(&host, e->source, module, matrix, error)) &&
                        source_stage(&staged, e->source, &e->device, module, matrix, &host, error));
    host_matrix_free(&host);
    if (!is_ready) return false;
    Name weight = module_name(module, matrix, "", ".weight");
    int rows = module->rows, cols = module->cols;
    if (!module->quantize) return put_part(e, weight, "BF16", rows, cols, staged.values.data, error);
    const float uncalibrated = 1; // servers require an activation scale, and qhost quantizes only weights
    return put_part(e, weight, "U8", rows, cols / 2, staged.codes, error) &&
           put_part(e, module_name(module, matrix, "", ".weight_scale"), "F8_E4M3", rows, cols / NVFP4_BLOCK,
                    staged.scales, error) &&
           put_part(e, module_name(module, matrix, "", ".weight_scale_2"), "F32", 0, 0, &staged.tensor_scale,
                    error) &&
           put_part(e, module_name(module, matrix, "", ".input_scale"), "F32", 0, 0, &uncalibrated, error);
}

static bool put_quantized(Export *e, int index, int matrix, Error *error) {
    const Module *module = e->model->modules.items[index];
    if (!e->source->files) return put_staged(e, module, matrix, error);
    StoredMatrix stored = source_matrix(e->source, module, matrix);
    if (source_stored_type(e->source, module) != source_staged_type(e->source, module)) {
        export_drop(e, &stored);
        export_drop_tensor(e, stored_part(&stored, ".input_scale"));
        return put_staged(e, module, matrix, error);
    }
    bool loses_stack = stored.stack && module->next_fused->quantize;
    return !loses_stack || put_decoded(e, &stored, error);
}

// Rewrites any other FP8 matrix, such as an MTP layer's, as BF16, since the new config doesn't describe FP8.
static bool put_widened(Export *e, const StoredTensor *tensor, Error *error) {
    StoredMatrix matrix = {e->source->files, .fp8_block = e->source->fp8_block};
    const char *suffix = strrchr(tensor->name, '.');
    if (strcmp(tensor->dtype, "F8_E4M3") != 0 || !suffix || strcmp(suffix, ".weight") != 0) return true;
    if (tensor->dims != 2 || !tensor->bytes || MAX(tensor->shape[0], tensor->shape[1]) > MAX_WIDTH)
        return FAIL(error, "%s: tensor %s is FP8, but isn't a matrix", matrix.files->path, tensor->name);
    snprintf(matrix.stem.text, sizeof matrix.stem.text, "%.*s", (int)(suffix - tensor->name), tensor->name);
    matrix.rows = (int)tensor->shape[0];
    matrix.cols = (int)tensor->shape[1];
    const Format *format = format_of(&matrix);
    return format->check(format, &matrix, error) && put_decoded(e, &matrix, error);
}

// Seeded biases are zeros.
static bool put_stacked_biases(Export *e, const Vector *vector, Error *error) {
    const Module *module = vector->bias_of;
    int cols = module->stack.parts * vector->size;
    float *zeros = NEW(float, (size_t)module->matrices *cols);
    bool written = module->fused_index ||
                   put(e, vector->name, "F32", 2, (int64_t[]){module->matrices, cols}, zeros, error);
    free(zeros);
    return written;
}

static bool put_seeded_vector(Export *e, const Vector *vector, Error *error) {
    if (is_stacked_bias(vector)) return put_stacked_biases(e, vector, error);
    float *values = source_vector(e->source, vector, error);
    const int64_t shape[] = {vector->values.cols / MAX(vector->taps, 1), 1, vector->taps};
    bool written = values && put(e, vector->name, "F32", vector->taps ? 3 : 1, shape, values, error);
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
    if (files) memset(e->dropped, false, files->tensors.count * sizeof *e->dropped);
    for (int i = 0; i < (int)model->modules.count; i++)
        for (int matrix = 0; matrix < model->modules.items[i]->matrices; matrix++)
            if (!put_matrix(e, i, matrix, error)) return false;
    for (size_t i = 0; !files && i < model->vectors.count; i++)
        if (!put_seeded_vector(e, model->vectors.items[i], error)) return false;
    for (size_t i = 0; files && i < files->tensors.count; i++)
        if (!e->dropped[i] && !put_widened(e, &files->tensors.items[i], error)) return false;
    for (size_t i = 0; files && i < files->tensors.count; i++)
        if (!e->dropped[i] && !put_copy(e, &files->tensors.items[i], error)) return false;
    return true;
}

bool export_run(Export *e, PutMatrix *put_matrix, const char *activity, Error *error) {
    if (!source_check(e->source, e->model, error) || !device_open(&e->device, "cpu", error)) return false;
    e->dropped = NEW(bool, e->source->files ? e->source->files->tensors.count : 0);
    bool written = put_all(e, put_matrix, error);
    e->writing = true;
    size_t bytes = 0;
    for (size_t i = 0; i < e->writer.tensors.count; i++) bytes += e->writer.tensors.items[i].bytes;
    e->progress = progress_begin(activity, (double)bytes);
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
