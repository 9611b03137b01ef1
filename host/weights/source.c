#include "host/weights/source.h"

#include <fnmatch.h>
#include <stdio.h>

#include "kernels/numbers.h"

bool source_open(WeightSource *source, const Model *model, const char *folder, Error *error) {
    source->fp8_block = model->fp8_block;
    source->files = tensor_files_open_model(folder, error);
    bool opened = source->files != NULL;
    for (size_t i = 0; opened && i < model->renamed.count; i++)
        opened = tensor_files_rename(source->files, model->renamed.items[i].from, model->renamed.items[i].to,
                                     error);
    return opened;
}

static bool same_matrix(const TensorFiles *files, const StoredTensor *a, const StoredTensor *b) {
    enum { BLOCK_ROWS = 1024 };
    bool same = a->dims == 2 && b->dims == 2 && a->shape[0] == b->shape[0] && a->shape[1] == b->shape[1] &&
                strcmp(a->dtype, b->dtype) == 0;
    for (int64_t row = 0; same && row < a->shape[0]; row += BLOCK_ROWS) {
        int rows = (int)MIN(BLOCK_ROWS, a->shape[0] - row), cols = (int)a->shape[1];
        StoredTensor of_a = stored_block(a, row, rows, 0, cols), of_b = stored_block(b, row, rows, 0, cols);
        Error error;
        void *first = tensor_files_read(files, &of_a, &error),
             *second = tensor_files_read(files, &of_b, &error);
        same = first && second && memcmp(first, second, of_a.bytes) == 0;
        free(first);
        free(second);
    }
    return same;
}

bool source_has_own_head(const Model *model, const char *folder, const char *head) {
    WeightSource source = {0};
    Error error;
    bool has_own = false;
    if (source_open(&source, model, folder, &error)) {
        Name name = module_name(model->embedding->module, 0, "", ".weight");
        const StoredTensor *own = tensor_files_find(source.files, head);
        const StoredTensor *embedding = tensor_files_find(source.files, name.text);
        has_own = own && embedding && !same_matrix(source.files, own, embedding);
    }
    tensor_files_close(source.files);
    return has_own;
}

StoredMatrix source_matrix(const WeightSource *source, const Module *module, int matrix) {
    return (StoredMatrix){source->files,
                          module_name(module, matrix, "", ""),
                          module->rows,
                          module->cols,
                          source->fp8_block,
                          module,
                          matrix,
                          stored_stack(source->files, module)};
}

DType source_stored_type(const WeightSource *source, const Module *module) {
    if (!source->files) return DTYPE_BF16;
    StoredMatrix first = source_matrix(source, module, 0);
    return format_of(&first)->type;
}

DType source_staged_type(const WeightSource *source, const Module *module) {
    return module->quantize ? DTYPE_NVFP4 : source_stored_type(source, module);
}

static bool check_matrix(const WeightSource *source, const Module *module, int matrix, Error *error) {
    StoredMatrix stored = source_matrix(source, module, matrix);
    const Format *format = format_of(&stored);
    if (stored.stack) return format->check(format, &stored, error);
    if (module->stack.name && matrix == 0 && !stored_part(&stored, format->values))
        return FAIL(error, "%s: tensor %s is missing", source->files->path, module->stack.name);
    return format->check(format, &stored, error) &&
           (format->type == source_stored_type(source, module) ||
            FAIL(error, "%s: %s is stored in another precision than expert 0's; a layer's experts must agree",
                 source->files->path, stored_name(&stored, format->values).text));
}

static bool check_module(const WeightSource *source, const Module *module, Error *error) {
    if (source_staged_type(source, module) == DTYPE_NVFP4) {
        Name name = module_name(module, 0, "", "");
        if (module->role == ROLE_EMBEDDING)
            return FAIL(error, "%s is quantized, which isn't supported", name.text);
        if (module->cols % NVFP4_BLOCK)
            return FAIL(error, "%s can't be NVFP4: its %d inputs aren't a multiple of %d", name.text,
                        module->cols, NVFP4_BLOCK);
    }
    for (int matrix = 0; source->files && matrix < module->matrices; matrix++)
        if (!check_matrix(source, module, matrix, error)) return false;
    return true;
}

static bool ends_with(const char *text, const char *end) {
    return strlen(text) >= strlen(end) && strcmp(text + strlen(text) - strlen(end), end) == 0;
}

// What the family ignores, draft layers and any others past the last, and activation and cache scales.
static bool is_unneeded(const char *name, const Model *model) {
    size_t path = strlen(model->layer_path);
    if (strncmp(name, model->layer_path, path) == 0 &&
        strtoul(name + path, NULL, 10) >= (unsigned long)model->config.layers)
        return true;
    static const char *const endings[] = {".input_scale", ".input_global_scale", ".k_scale", ".v_scale",
                                          ".rotary_emb.inv_freq"};
    for (size_t i = 0; i < COUNT_OF(endings); i++)
        if (ends_with(name, endings[i])) return true;
    for (size_t i = 0; i < model->ignored.count; i++)
        if (fnmatch(model->ignored.items[i], name, 0) == 0) return true;
    return false;
}

static bool check_vector(TensorFiles *files, const Vector *vector, Error *error) {
    const Module *module = vector->bias_of;
    if (is_stacked_bias(vector))
        return tensor_files_take(files, vector->name, module->matrices, module->stack.parts * vector->size,
                                 error);
    StoredTensor *tensor = tensor_files_find(files, vector->name);
    if (!tensor || !vector->taps) return tensor_files_take(files, vector->name, 0, vector->size, error);
    const int64_t shape[] = {vector->size / vector->taps, 1, vector->taps};
    tensor->used = true;
    return (tensor->dims == 3 && memcmp(tensor->shape, shape, sizeof shape) == 0) ||
           FAIL(error, "%s: tensor %s must have shape [%d, 1, %d]", files->path, vector->name, (int)shape[0],
                vector->taps);
}

bool source_check(const WeightSource *source, const Model *model, Error *error) {
    for (size_t i = 0; i < model->modules.count; i++)
        if (!check_module(source, model->modules.items[i], error)) return false;
    TensorFiles *files = source->files;
    if (!files) return true;
    for (size_t i = 0; i < model->vectors.count; i++) {
        const Vector *vector = model->vectors.items[i];
        if (!check_vector(files, vector, error)) return false;
    }
    for (size_t i = 0; i < files->tensors.count; i++) {
        const StoredTensor *tensor = &files->tensors.items[i];
        if (!tensor->used && !is_unneeded(tensor->name, model))
            return FAIL(error, "%s: tensor %s has no place in the model that config.json describes",
                        files->path, tensor->name);
    }
    return true;
}

static float largest_magnitude(const HostMatrix *host, Slice slice) {
    size_t count = (size_t)slice.rows * slice.cols;
    if (host->type == DTYPE_F32) {
        const float *values = host->values;
        float most = 0;
#pragma omp simd reduction(max : most)
        for (size_t i = 0; i < count; i++) most = MAX(most, fabsf(values[i]));
        return most;
    }
    const int16_t *halves = host->values;
    int16_t most = 0;
#pragma omp simd reduction(max : most)
    for (size_t i = 0; i < count; i++)
        most = (int16_t)MAX(most, halves[i] & 0x7FFF); // ordered as the values are
    return bf16_decode(most);
}

// The tensor scale for quantizing a matrix, which covers the whole of it and of those fused with it.
// `largest` is the held slice's, so a matrix that is held whole isn't read again.
static bool choose_tensor_scale(float *tensor_scale, float largest, const WeightSource *source,
                                const Module *module, int matrix, Error *error) {
    bool held_whole = module->held.rows == module->rows && module->held.cols == module->cols;
    const Module *fused = module;
    do {
        bool is_read = fused == module && held_whole;
        if (!is_read && fused->quantize && source_stored_type(source, fused) != DTYPE_NVFP4) {
            StoredMatrix stored = source_matrix(source, fused, matrix);
            Slice whole = {.rows = fused->rows, .cols = fused->cols};
            HostMatrix host = {0};
            bool read = stored_read(&host, &stored, whole, error);
            if (read) largest = fmaxf(largest, largest_magnitude(&host, whole));
            host_matrix_free(&host);
            if (!read) return false;
        }
        fused = fused->next_fused;
    } while (fused != module);
    *tensor_scale = nvfp4_tensor_scale(largest);
    return true;
}

bool source_read(HostMatrix *host, const WeightSource *source, const Module *module, int matrix,
                 Error *error) {
    StoredMatrix stored = source_matrix(source, module, matrix);
    return stored_read(host, &stored, module->held, error) &&
           (host->type == DTYPE_NVFP4 || !module->quantize ||
            choose_tensor_scale(&host->tensor_scale, largest_magnitude(host, module->held), source, module,
                                matrix, error));
}

static void stage_stored(StagedMatrix *staged, Device *device, const HostMatrix *host, Slice slice) {
    size_t count = (size_t)slice.rows * slice.cols;
    if (host->type == DTYPE_NVFP4) {
        RUN(device, upload, staged->codes, host->values, count / 2);
        RUN(device, upload, staged->scales, host->scales, count / NVFP4_BLOCK);
    } else {
        RUN(device, upload, staged->values.data, host->values, count * dtype_size(host->type));
    }
    staged->tensor_scale = host->tensor_scale;
}

// Weights at 1 / sqrt(fan-in) and embeddings at 1 keep a frozen random model trainable. The whole matrix is
// drawn, so that it is the same however it is sliced.
static void stage_seeded_values(StagedMatrix *staged, uint64_t seed, Device *device, const Module *module,
                                int matrix, Slice slice) {
    float deviation = module->role == ROLE_EMBEDDING ? 1 : 1 / sqrtf((float)module->cols);
    for (const char *c = module->parent; *c; c++) seed = noise_bits(seed, (uint64_t)*c);
    for (const char *c = module->leaf; *c; c++) seed = noise_bits(seed, (uint64_t)*c);
    RUN(device, fill_noise, staged->values, noise_bits(seed, matrix), deviation);
    staged->values =
        tensor_cols(tensor_rows(staged->values, slice.first_row, slice.rows), slice.first_col, slice.cols);
    staged->tensor_scale = nvfp4_tensor_scale(deviation * NOISE_BELL_MAX);
}

static StagedMatrix take_room(const WeightSource *source, Device *device, const Module *module, Slice slice) {
    StagedMatrix staged = {0};
    DType type = source_stored_type(source, module);
    if (type != DTYPE_NVFP4) {
        int rows = source->files ? slice.rows : module->rows,
            cols = source->files ? slice.cols : module->cols;
        staged.values =
            tensor_matrix(workspace_take(device, KEPT, dtype_size(type) * rows * cols), type, rows, cols);
    }
    if (source_staged_type(source, module) == DTYPE_NVFP4) {
        staged.codes = workspace_take(device, KEPT, (size_t)slice.rows * slice.cols / 2);
        staged.scales = workspace_take(device, KEPT, (size_t)slice.rows * slice.cols / NVFP4_BLOCK);
    }
    return staged;
}

bool source_stage(StagedMatrix *staged, const WeightSource *source, Device *device, const Module *module,
                  int matrix, const HostMatrix *host, Error *error) {
    Slice slice = module->held;
    dry_run_begin(device);
    take_room(source, device, module, slice);
    if (!workspace_begin(device, dry_run_end(device), "loading a tensor", error)) return false;
    *staged = take_room(source, device, module, slice);
    if (!source->files)
        stage_seeded_values(staged, source->seed, device, module, matrix, slice);
    else
        stage_stored(staged, device, host, slice);
    if (module->quantize && tensor_present(staged->values)) {
        RUN(device, nvfp4_quantize, staged->codes, staged->scales, staged->values, staged->tensor_scale);
        staged->values = (Tensor){0};
    }
    return true;
}

void source_report_rounding(size_t rounded) {
    if (rounded)
        fprintf(
            stderr,
            "qhost: rounded %zu MXFP4 weights whose scales are over 2^17 below their matrix's largest, each "
            "by at most 2^-19 of that scale\n",
            rounded);
}

bool source_has_input_scales(const WeightSource *source, const Module *module) {
    if (source_stored_type(source, module) != DTYPE_NVFP4) return false;
    StoredMatrix first = source_matrix(source, module, 0);
    return format_of(&first)->input_scale != NULL;
}

bool source_input_scale(float *scale, const WeightSource *source, const Module *module, int matrix,
                        Error *error) {
    static const char remedy[] = "input_scale = \"dynamic\" does without it";
    if (!source_has_input_scales(source, module))
        return FAIL(error, "%s is %s, so it has no input_scale; %s", module_name(module, matrix, "", "").text,
                    source_stored_type(source, module) == DTYPE_NVFP4 ? "MXFP4" : "quantized while loading",
                    remedy);
    StoredMatrix own = source_matrix(source, module, matrix);
    const Format *format = format_of(&own);
    Name name = stored_name(&own, format->input_scale);
    if (!tensor_files_find(source->files, name.text))
        return FAIL(error, "%s: tensor %s is missing; %s", source->files->path, name.text, remedy);
    const StoredTensor *tensor = tensor_files_take(source->files, name.text, 0, 0, error);
    float *stored = tensor ? tensor_files_read_floats(source->files, tensor, error) : NULL;
    if (!stored) return false;
    float value = *stored;
    free(stored);
    *scale = format->divides ? 1 / value : value;
    return (*scale > 0 && isnormal(*scale)) || FAIL(error, "%s: tensor %s is %g, which is no scale; %s",
                                                    source->files->path, name.text, value, remedy);
}

static float *read_stacked_biases(const TensorFiles *files, const Vector *vector, Error *error) {
    const Module *module = vector->bias_of;
    int width = module->stack.parts * module->rows, rows = vector->values.rows, cols = vector->values.cols;
    StoredTensor block =
        stored_block(tensor_files_find(files, vector->name), module->held.first_matrix, rows, 0, width);
    float *values = tensor_files_read_floats(files, &block, error);
    for (size_t i = 0; values && i < (size_t)rows * cols; i++) // in place, since no value moves up
        values[i] = values[i / cols * width + stacked_row(module, vector->first + (int)(i % cols))];
    return values;
}

float *source_vector(const WeightSource *source, const Vector *vector, Error *error) {
    if (source->files && is_stacked_bias(vector)) return read_stacked_biases(source->files, vector, error);
    if (source->files) {
        StoredTensor range = stored_block(tensor_files_find(source->files, vector->name), 0, 1, vector->first,
                                          vector->values.cols);
        return tensor_files_read_floats(source->files, &range, error);
    }
    size_t count = (size_t)vector->values.rows * vector->values.cols;
    float *values = NEW(float, count);
    for (size_t i = 0; i < count; i++) values[i] = vector->seeded_value;
    return values;
}
