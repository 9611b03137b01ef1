#include "host/model/source.h"

#include <stdio.h>

#include "kernels/numbers.h"

static StoredTensor *find(const WeightSource *source, const Module *module, int matrix, const char *suffix) {
    return tensor_files_find(source->files, module_name(module, matrix, "", suffix).text);
}

// What a producer calls a matrix's codes and its tensor scale. The block scales are always ".weight_scale".
typedef struct {
    const char *codes, *tensor_scale;
    bool reciprocal;
} Nvfp4Names;

static Nvfp4Names nvfp4_names(const WeightSource *source, const Module *module, int matrix) {
    const Nvfp4Names modelopt = {".weight", ".weight_scale_2"},
                     compressed_tensors = {".weight_packed", ".weight_global_scale", true};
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

// Draft layers, a tied head's copy, indexers that the config shares away, and activation and cache scales.
static bool is_unneeded(const char *name, const ModelConfig *config) {
    static const char layers[] = "model.layers.";
    if (strncmp(name, layers, strlen(layers)) == 0) {
        unsigned long layer = strtoul(name + strlen(layers), NULL, 10);
        if (layer >= (unsigned long)config->layers) return true;
        if (config->attention == ATTENTION_MLA && strstr(name, ".indexer.") &&
            !config->indexer.runs_in[layer])
            return true;
    }
    static const char *const endings[] = {".input_scale", ".input_global_scale", ".k_scale", ".v_scale",
                                          ".rotary_emb.inv_freq"};
    for (size_t i = 0; i < COUNT_OF(endings); i++)
        if (ends_with(name, endings[i])) return true;
    return config->tied_head && strcmp(name, "lm_head.weight") == 0;
}

bool source_check(const WeightSource *source, const Model *model, Error *error) {
    for (size_t i = 0; i < model->modules.count; i++)
        if (!check_module(source, model->modules.items[i], error)) return false;
    TensorFiles *files = source->files;
    if (!files) return true;
    for (size_t i = 0; i < model->vectors.count; i++) {
        const Vector *vector = model->vectors.items[i];
        if (!tensor_files_take(files, vector->name, 0, vector->values.cols, error)) return false;
    }
    for (size_t i = 0; i < files->tensors.count; i++) {
        const StoredTensor *tensor = &files->tensors.items[i];
        if (!tensor->used && !is_unneeded(tensor->name, &model->config))
            return FAIL(error, "%s: tensor %s has no place in the %s model that config.json describes",
                        files->path, tensor->name, model->config.model_type);
    }
    return true;
}

// A matrix that isn't NVFP4, in host memory, with its largest magnitude. BF16 stays BF16.
static void *read_values(const WeightSource *source, const Module *module, int matrix, float *largest,
                         Error *error) {
    const StoredTensor *tensor = find(source, module, matrix, ".weight");
    size_t count = (size_t)module->rows * module->cols;
    if (source_stored_type(source, module) == DTYPE_F32) {
        float *values = tensor_files_read_floats(source->files, tensor, error);
        for (size_t i = 0; values && i < count; i++) *largest = MAX(*largest, fabsf(values[i]));
        return values;
    }
    int16_t *halves = tensor_files_read(source->files, tensor, error), most = 0;
    if (!halves) return NULL;
#pragma omp simd reduction(max : most)
    for (size_t i = 0; i < count; i++)
        most = (int16_t)MAX(most, halves[i] & 0x7FFF); // ordered as the values are
    *largest = MAX(*largest, bf16_decode(most));
    if (isfinite(bf16_decode(most))) return halves;
    error_set(error, "%s: tensor %s holds a value that isn't finite", source->files->path, tensor->name);
    free(halves);
    return NULL;
}

static bool stage_stored_values(Tensor values, float *largest, const WeightSource *source, Device *device,
                                const Module *module, int matrix, Error *error) {
    void *host = read_values(source, module, matrix, largest, error);
    if (!host) return false;
    RUN(device, upload, values.data, host, (size_t)values.rows * values.cols * dtype_size(values.type));
    free(host);
    for (const Module *other = module->next_fused; module->quantize && other != module;
         other = other->next_fused) {
        if (!other->quantize || source_stored_type(source, other) == DTYPE_NVFP4) continue;
        host = read_values(source, other, matrix, largest, error);
        if (!host) return false;
        free(host);
    }
    return true;
}

// Weights at 1 / sqrt(fan-in) and embeddings at 1 keep a frozen random model trainable.
static float stage_seeded_values(Tensor values, uint64_t seed, Device *device, const Module *module,
                                 int matrix) {
    float deviation = module->role == ROLE_EMBEDDING ? 1 : 1 / sqrtf((float)module->cols);
    for (const char *c = module->parent; *c; c++) seed = noise_bits(seed, (uint64_t)*c);
    for (const char *c = module->leaf; *c; c++) seed = noise_bits(seed, (uint64_t)*c);
    RUN(device, fill_noise, values, noise_bits(seed, matrix), deviation);
    return deviation * NOISE_BELL_MAX;
}

static bool stage_stored_nvfp4(StagedMatrix *staged, const WeightSource *source, Device *device,
                               const Module *module, int matrix, Error *error) {
    const TensorFiles *files = source->files;
    Nvfp4Names names = nvfp4_names(source, module, matrix);
    const StoredTensor *stored_codes = find(source, module, matrix, names.codes);
    const StoredTensor *stored_scales = find(source, module, matrix, ".weight_scale");
    uint8_t *codes = tensor_files_read(files, stored_codes, error);
    uint8_t *scales = codes ? tensor_files_read(files, stored_scales, error) : NULL, most = 0;
    float *tensor_scale =
        scales ? tensor_files_read_floats(files, find(source, module, matrix, names.tensor_scale), error)
               : NULL;
    bool valid = tensor_scale != NULL;
    if (valid) {
#pragma omp simd reduction(max : most)
        for (size_t i = 0; i < stored_scales->bytes; i++) most = MAX(most, scales[i]);
        valid = most < 0x7F || FAIL(error, "%s: tensor %s holds a scale that is negative or NaN", files->path,
                                    stored_scales->name);
        RUN(device, upload, staged->codes, codes, stored_codes->bytes);
        RUN(device, upload, staged->scales, scales, stored_scales->bytes);
        staged->tensor_scale = names.reciprocal ? 1 / *tensor_scale : *tensor_scale;
        valid = valid && (isfinite(staged->tensor_scale) ||
                          FAIL(error, "%s: the global scale of %s is zero", files->path, stored_codes->name));
    }
    free(codes);
    free(scales);
    free(tensor_scale);
    return valid;
}

static StagedMatrix take_room(const WeightSource *source, Device *device, const Module *module) {
    StagedMatrix staged = {0};
    size_t count = (size_t)module->rows * module->cols;
    DType type = source_stored_type(source, module);
    if (type != DTYPE_NVFP4)
        staged.values = tensor_matrix(workspace_take(device, KEPT, count * dtype_size(type)), type,
                                      module->rows, module->cols);
    if (source_staged_type(source, module) == DTYPE_NVFP4) {
        staged.codes = workspace_take(device, KEPT, count / 2);
        staged.scales = workspace_take(device, KEPT, count / NVFP4_BLOCK);
    }
    return staged;
}

bool source_stage(StagedMatrix *staged, const WeightSource *source, Device *device, const Module *module,
                  int matrix, Error *error) {
    workspace_rehearse(device);
    take_room(source, device, module);
    if (!workspace_begin(device, workspace_rehearsed(device), "loading a tensor", error)) return false;
    *staged = take_room(source, device, module);
    if (!tensor_present(staged->values))
        return stage_stored_nvfp4(staged, source, device, module, matrix, error);

    float largest = 0;
    if (!source->files)
        largest = stage_seeded_values(staged->values, source->seed, device, module, matrix);
    else if (!stage_stored_values(staged->values, &largest, source, device, module, matrix, error))
        return false;
    if (module->quantize) {
        staged->tensor_scale = nvfp4_tensor_scale(largest);
        RUN(device, nvfp4_quantize, staged->codes, staged->scales, staged->values, staged->tensor_scale);
        staged->values = (Tensor){0};
    }
    return true;
}

float *source_vector(const WeightSource *source, const Vector *vector, Error *error) {
    if (source->files)
        return tensor_files_read_floats(source->files, tensor_files_find(source->files, vector->name), error);
    float *values = NEW(float, vector->values.cols);
    for (int i = 0; i < vector->values.cols; i++) values[i] = vector->seeded_value;
    return values;
}
