#include "host/weights/source.h"

#include <fnmatch.h>
#include <stdio.h>

#include "kernels/numbers.h"

static StoredTensor *find(const WeightSource *source, const Module *module, int matrix, const char *suffix) {
    return tensor_files_find(source->files, module_name(module, matrix, "", suffix).text);
}

// What a producer calls a matrix's codes and its tensor scales. The block scales are always ".weight_scale".
typedef struct {
    const char *codes, *tensor_scale, *input_scale;
    bool reciprocal;
} Nvfp4Names;

static Nvfp4Names nvfp4_names(const WeightSource *source, const Module *module, int matrix) {
    const Nvfp4Names modelopt = {".weight", ".weight_scale_2", ".input_scale"},
                     compressed_tensors = {".weight_packed", ".weight_global_scale", ".input_global_scale",
                                           true};
    return find(source, module, matrix, compressed_tensors.codes) ? compressed_tensors : modelopt;
}

static DType matrix_type(const WeightSource *source, const Module *module, int matrix) {
    if (!source->files) return DTYPE_BF16;
    const StoredTensor *weight = find(source, module, matrix, nvfp4_names(source, module, matrix).codes);
    if (find(source, module, matrix, ".weight_scale") || (weight && strcmp(weight->dtype, "U8") == 0))
        return DTYPE_NVFP4;
    return weight && strcmp(weight->dtype, "BF16") == 0 ? DTYPE_BF16 : DTYPE_F32;
}

DType source_stored_type(const WeightSource *source, const Module *module) {
    return matrix_type(source, module, 0);
}

DType source_staged_type(const WeightSource *source, const Module *module) {
    return module->quantize ? DTYPE_NVFP4 : source_stored_type(source, module);
}

// Without a `dtype`, any will do.
static bool expect(const WeightSource *source, Name name, const char *dtype, int rows, int cols,
                   Error *error) {
    const StoredTensor *tensor = tensor_files_take(source->files, name.text, rows, cols, error);
    return tensor && (!dtype || strcmp(tensor->dtype, dtype) == 0 ||
                      FAIL(error, "%s: tensor %s has dtype %s, but NVFP4 needs %s", source->files->path,
                           name.text, tensor->dtype, dtype));
}

static bool check_matrix(const WeightSource *source, const Module *module, int matrix, Error *error) {
    Nvfp4Names names = nvfp4_names(source, module, matrix);
    Name weight = module_name(module, matrix, "", names.codes);
    int rows = module->rows, cols = module->cols;
    DType type = matrix_type(source, module, matrix);
    bool whole = type != DTYPE_NVFP4 ? expect(source, weight, NULL, rows, cols, error)
                                     : expect(source, weight, "U8", rows, cols / 2, error) &&
                                           expect(source, module_name(module, matrix, "", ".weight_scale"),
                                                  "F8_E4M3", rows, cols / NVFP4_BLOCK, error) &&
                                           expect(source, module_name(module, matrix, "", names.tensor_scale),
                                                  NULL, 0, 0, error);
    return whole &&
           (type == source_stored_type(source, module) ||
            FAIL(error, "%s: %s is stored in another precision than expert 0's; a layer's experts must agree",
                 source->files->path, weight.text));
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

bool source_check(const WeightSource *source, const Model *model, Error *error) {
    for (size_t i = 0; i < model->modules.count; i++)
        if (!check_module(source, model->modules.items[i], error)) return false;
    TensorFiles *files = source->files;
    if (!files) return true;
    for (size_t i = 0; i < model->vectors.count; i++) {
        const Vector *vector = model->vectors.items[i];
        if (!tensor_files_take(files, vector->name, 0, vector->size, error)) return false;
    }
    for (size_t i = 0; i < files->tensors.count; i++) {
        const StoredTensor *tensor = &files->tensors.items[i];
        if (!tensor->used && !is_unneeded(tensor->name, model))
            return FAIL(error, "%s: tensor %s has no place in the model that config.json describes",
                        files->path, tensor->name);
    }
    return true;
}

// The stored tensor's block for a slice, where each stored value covers `packed` columns.
static StoredTensor block_of(const StoredTensor *tensor, Slice slice, int packed) {
    return stored_block(tensor, slice.first_row, slice.rows, slice.first_col / packed, slice.cols / packed);
}

// A slice of a matrix that isn't NVFP4, in host memory, with its largest magnitude. BF16 stays BF16.
static void *read_values(const WeightSource *source, const Module *module, int matrix, Slice slice,
                         float *largest, Error *error) {
    StoredTensor block = block_of(find(source, module, matrix, ".weight"), slice, 1);
    size_t count = (size_t)slice.rows * slice.cols;
    if (source_stored_type(source, module) == DTYPE_F32) {
        float *values = tensor_files_read_floats(source->files, &block, error);
        for (size_t i = 0; values && i < count; i++) *largest = MAX(*largest, fabsf(values[i]));
        return values;
    }
    int16_t *halves = tensor_files_read(source->files, &block, error), most = 0;
    if (!halves) return NULL;
#pragma omp simd reduction(max : most)
    for (size_t i = 0; i < count; i++)
        most = (int16_t)MAX(most, halves[i] & 0x7FFF); // ordered as the values are
    *largest = MAX(*largest, bf16_decode(most));
    if (isfinite(bf16_decode(most))) return halves;
    error_set(error, "%s: tensor %s holds a value that isn't finite", source->files->path, block.name);
    free(halves);
    return NULL;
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
            void *values = read_values(source, fused, matrix,
                                       (Slice){.rows = fused->rows, .cols = fused->cols}, &largest, error);
            if (!values) return false;
            free(values);
        }
        fused = fused->next_fused;
    } while (fused != module);
    *tensor_scale = nvfp4_tensor_scale(largest);
    return true;
}

static bool stage_stored_values(StagedMatrix *staged, const WeightSource *source, Device *device,
                                const Module *module, int matrix, Slice slice, Error *error) {
    float largest = 0;
    void *host = read_values(source, module, matrix, slice, &largest, error);
    if (!host) return false;
    RUN(device, upload, staged->values.data, host,
        (size_t)slice.rows * slice.cols * dtype_size(staged->values.type));
    free(host);
    return !module->quantize ||
           choose_tensor_scale(&staged->tensor_scale, largest, source, module, matrix, error);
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

// A slice of an NVFP4 matrix, in host memory that the caller frees whether or not it succeeds.
static bool read_nvfp4(StagedMatrix *host, const WeightSource *source, const Module *module, int matrix,
                       Slice slice, Error *error) {
    const TensorFiles *files = source->files;
    Nvfp4Names names = nvfp4_names(source, module, matrix);
    StoredTensor codes = block_of(find(source, module, matrix, names.codes), slice, 2);
    StoredTensor scales = block_of(find(source, module, matrix, ".weight_scale"), slice, NVFP4_BLOCK);
    *host = (StagedMatrix){.codes = tensor_files_read(files, &codes, error)};
    host->scales = host->codes ? tensor_files_read(files, &scales, error) : NULL;
    if (!host->scales) return false;
    float *tensor_scale =
        tensor_files_read_floats(files, find(source, module, matrix, names.tensor_scale), error);
    if (!tensor_scale) return false;
    host->tensor_scale = names.reciprocal ? 1 / *tensor_scale : *tensor_scale;
    free(tensor_scale);
    uint8_t most = 0;
#pragma omp simd reduction(max : most)
    for (size_t i = 0; i < scales.bytes; i++) most = MAX(most, host->scales[i]);
    if (most >= 0x7F)
        return FAIL(error, "%s: tensor %s holds a scale that is negative or NaN", files->path, scales.name);
    return isfinite(host->tensor_scale) ||
           FAIL(error, "%s: the global scale of %s is zero", files->path, codes.name);
}

static bool stage_stored_nvfp4(StagedMatrix *staged, const WeightSource *source, Device *device,
                               const Module *module, int matrix, Slice slice, Error *error) {
    StagedMatrix host;
    bool read = read_nvfp4(&host, source, module, matrix, slice, error);
    if (read) {
        RUN(device, upload, staged->codes, host.codes, (size_t)slice.rows * slice.cols / 2);
        RUN(device, upload, staged->scales, host.scales, (size_t)slice.rows * slice.cols / NVFP4_BLOCK);
        staged->tensor_scale = host.tensor_scale;
    }
    free(host.codes);
    free(host.scales);
    return read;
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
                  int matrix, Error *error) {
    Slice slice = module->held;
    workspace_rehearse(device);
    take_room(source, device, module, slice);
    if (!workspace_begin(device, workspace_rehearsed(device), "loading a tensor", error)) return false;
    *staged = take_room(source, device, module, slice);
    if (!tensor_present(staged->values))
        return stage_stored_nvfp4(staged, source, device, module, matrix, slice, error);

    if (!source->files)
        stage_seeded_values(staged, source->seed, device, module, matrix, slice);
    else if (!stage_stored_values(staged, source, device, module, matrix, slice, error))
        return false;
    if (module->quantize) {
        RUN(device, nvfp4_quantize, staged->codes, staged->scales, staged->values, staged->tensor_scale);
        staged->values = (Tensor){0};
    }
    return true;
}

float *source_decode(const WeightSource *source, const Module *module, int matrix, Slice slice,
                     Error *error) {
    if (source_stored_type(source, module) != DTYPE_NVFP4) {
        StoredTensor block = block_of(find(source, module, matrix, ".weight"), slice, 1);
        return tensor_files_read_floats(source->files, &block, error);
    }
    StagedMatrix host;
    size_t count = (size_t)slice.rows * slice.cols;
    float *values = read_nvfp4(&host, source, module, matrix, slice, error) ? NEW(float, count) : NULL;
    for (size_t i = 0; values && i < count; i += NVFP4_BLOCK)
        nvfp4_decode_block(values + i, host.codes + i / 2, host.scales[i / NVFP4_BLOCK], host.tensor_scale);
    free(host.codes);
    free(host.scales);
    return values;
}

bool source_input_scale(float *scale, const WeightSource *source, const Module *module, int matrix,
                        Error *error) {
    static const char remedy[] = "input_scale = \"dynamic\" does without it";
    if (source_stored_type(source, module) != DTYPE_NVFP4)
        return FAIL(error, "%s is quantized while loading, so it has no input_scale; %s",
                    module_name(module, matrix, "", "").text, remedy);
    Nvfp4Names names = nvfp4_names(source, module, matrix);
    Name name = module_name(module, matrix, "", names.input_scale);
    if (!tensor_files_find(source->files, name.text))
        return FAIL(error, "%s: tensor %s is missing; %s", source->files->path, name.text, remedy);
    const StoredTensor *tensor = tensor_files_take(source->files, name.text, 0, 0, error);
    float *stored = tensor ? tensor_files_read_floats(source->files, tensor, error) : NULL;
    if (!stored) return false;
    float value = *stored;
    free(stored);
    *scale = names.reciprocal ? 1 / value : value;
    return (*scale > 0 && isnormal(*scale)) || FAIL(error, "%s: tensor %s is %g, which is no scale; %s",
                                                    source->files->path, name.text, value, remedy);
}

float *source_vector(const WeightSource *source, const Vector *vector, Error *error) {
    if (source->files) {
        StoredTensor range = stored_block(tensor_files_find(source->files, vector->name), 0, 1, vector->first,
                                          vector->values.cols);
        return tensor_files_read_floats(source->files, &range, error);
    }
    float *values = NEW(float, vector->values.cols);
    for (int i = 0; i < vector->values.cols; i++) values[i] = vector->seeded_value;
    return values;
}
