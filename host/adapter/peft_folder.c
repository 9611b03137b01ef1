#include "host/adapter/peft_folder.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

// A stored tensor's values. Where factors are interleaved, one tensor serves many in a row.
typedef struct {
    const StoredTensor *tensor;
    float *values;
} Loaded;

struct PeftFolder {
    PeftConfig *config;
    TensorFiles *files;
    Loaded loaded[2]; // by Factor.is_b
    // Set if the keys were renamed: how layers' names start in the model, and in the folder's config.
    const char *model_prefix, *stored_prefix;
};

// Where a factor lies in a tensor. Its wide axis is a module's inputs in A, and its outputs in B.
typedef struct {
    const StoredTensor *tensor;
    size_t offset, rank_stride, wide_stride;
    LoraShape shape;
} View;

PeftFolder *peft_folder_open(const char *path, Error *error) {
    const char *slash = strrchr(path, '/');
    char *config_path = string_format("%.*sadapter_config.json", slash ? (int)(slash + 1 - path) : 0, path);
    PeftFolder *folder = NEW(PeftFolder, 1);
    folder->config = peft_config_open(config_path, error);
    folder->files = folder->config ? tensor_files_open(path, error) : NULL;
    free(config_path);
    if (folder->files) return folder;
    peft_folder_close(folder);
    return NULL;
}

void peft_folder_close(PeftFolder *folder) {
    if (!folder) return;
    free(folder->loaded[0].values);
    free(folder->loaded[1].values);
    tensor_files_close(folder->files);
    peft_config_close(folder->config);
    free(folder);
}

Name stack_key(const Module *module, const char *middle, bool is_b) {
    Name name;
    snprintf(name.text, sizeof name.text, KEY_START "%s%slora_%c.weight", module->parent, middle,
             is_b ? 'B' : 'A');
    return name;
}

static StoredTensor *find_stacked(const PeftFolder *folder, Factor factor) {
    char middle[MAX_NAME + 2];
    snprintf(middle, sizeof middle, "%s.", factor.module->leaf);
    return factor.module->role == ROLE_EXPERT
               ? tensor_files_find(folder->files, stack_key(factor.module, middle, factor.is_b).text)
               : NULL;
}

static bool find_shape(LoraShape *shape, const PeftFolder *folder, Name name, Error *error) {
    Name stored = name;
    if (folder->model_prefix && string_starts_with(name.text, folder->model_prefix))
        snprintf(stored.text, sizeof stored.text, "%s%s", folder->stored_prefix,
                 name.text + strlen(folder->model_prefix));
    return peft_config_shape(shape, folder->config, stored.text, error);
}

static int fused_outputs(const Module *module) {
    return is_down(module) ? module->rows : 2 * module->rows;
}

// The keys don't say which fused parameter they wrap, but its two widths do. Returns stack_key's `middle`.
static const char *find_fused(const PeftFolder *folder, const Module *module) {
    static const char *const middles[] = {"base_layer.", ""};
    for (size_t i = 0; module->role == ROLE_EXPERT && i < COUNT_OF(middles); i++) {
        const StoredTensor *a = tensor_files_find(folder->files, stack_key(module, middles[i], false).text);
        const StoredTensor *b = tensor_files_find(folder->files, stack_key(module, middles[i], true).text);
        if (!a || !b || a->dims != 2 || b->dims != 2) continue;
        int64_t in = a->shape[1], out = b->shape[0];
        if (MIN(in, out) == MIN(module->cols, fused_outputs(module)) &&
            MAX(in, out) == MAX(module->cols, fused_outputs(module)))
            return middles[i];
    }
    return NULL;
}

static bool view_fused(View *view, PeftFolder *folder, Factor factor, const char *middle, Error *error) {
    const Module *module = factor.module;
    Name name;
    snprintf(name.text, sizeof name.text, "%s%s", module->parent,
             is_down(module) ? "down_proj" : "gate_up_proj");
    if (!find_shape(&view->shape, folder, name, error)) return false;
    int experts = module->matrices, rank = view->shape.rank,
        wide = factor.is_b ? fused_outputs(module) : module->cols;
    if ((int64_t)experts * rank > INT32_MAX)
        return FAIL(error, "%s: the rank of %s is too large", folder->files->path, name.text);
    // Early PEFT took every stack for a transposed one.
    bool in_b = factor.is_b != (peft_config_swaps_fused(folder->config) && !module->stack.is_transposed);
    view->tensor = tensor_files_take(folder->files, stack_key(module, middle, in_b).text,
                                     in_b ? wide : experts * rank, in_b ? experts * rank : wide, error);
    view->offset = in_b ? (size_t)factor.matrix : (size_t)factor.matrix * rank * wide;
    view->rank_stride = in_b ? experts : wide;
    view->wide_stride = in_b ? (size_t)experts * rank : 1;
    if (factor.is_b) view->offset += stacked_row(module, 0) * view->wide_stride;
    if (factor.is_b) view->wide_stride *= stacked_row(module, 1) - stacked_row(module, 0);
    return view->tensor != NULL;
}

static bool view_stacked(View *view, const PeftFolder *folder, Factor factor, int rows, int cols,
                         Error *error) {
    const int64_t *shape = view->tensor->shape;
    int experts = factor.module->matrices;
    if (view->tensor->dims != 3 || (shape[0] != 1 && shape[0] != experts) || shape[1] != rows ||
        shape[2] != cols)
        return FAIL(error, "%s: tensor %s must have shape [1 or %d, %d, %d]", folder->files->path,
                    view->tensor->name, experts, rows, cols);
    view->offset = shape[0] == 1 ? 0 : (size_t)factor.matrix * rows * cols;
    return find_stacked(folder, factor)->used = true;
}

static bool view_factor(View *view, PeftFolder *folder, Factor factor, Error *error) {
    const Module *module = factor.module;
    *view = (View){find_stacked(folder, factor)};
    const char *fused = find_fused(folder, module);
    if (fused) return view_fused(view, folder, factor, fused, error);

    Name name = module_name(module, factor.matrix, "", "");
    if (view->tensor) snprintf(name.text, sizeof name.text, "%s%s", module->parent, module->leaf);
    if (!find_shape(&view->shape, folder, name, error)) return false;
    int rows = factor_extent(factor, view->shape.rank).rows,
        cols = factor_extent(factor, view->shape.rank).cols;
    view->rank_stride = factor.is_b ? 1 : cols;
    view->wide_stride = factor.is_b ? cols : 1;
    if (view->tensor) return view_stacked(view, folder, factor, rows, cols, error);
    view->tensor = tensor_files_take(folder->files, factor_key(factor).text, rows, cols, error);
    return view->tensor != NULL;
}

static bool has_factors(const PeftFolder *folder, const Module *module) {
    bool found = find_fused(folder, module) || find_stacked(folder, (Factor){module});
    for (int matrix = 0; !found && matrix < module->matrices; matrix++)
        found = tensor_files_find(folder->files, factor_key((Factor){module, matrix}).text) != NULL;
    return found && role_takes_adapter(module->role);
}

static bool module_shape(LoraShape *shape, PeftFolder *folder, const Module *module, Error *error) {
    *shape = (LoraShape){0};
    if (!has_factors(folder, module)) return true;
    for (int matrix = 0; matrix < module->matrices; matrix++) {
        View a, b;
        if (!view_factor(&a, folder, (Factor){module, matrix, false}, error) ||
            !view_factor(&b, folder, (Factor){module, matrix, true}, error))
            return false;
        bool is_wider = a.shape.rank > shape->rank;
        if (is_wider || (a.shape.rank == shape->rank && a.shape.scale > shape->scale)) *shape = a.shape;
    }
    return true;
}

bool peft_folder_shares(PeftFolder *folder, Factor factor) {
    const StoredTensor *tensor = find_stacked(folder, factor);
    return tensor && tensor->dims == 3 && tensor->shape[0] == 1;
}

// transformers loads a multimodal checkpoint whole or as its text model alone, and PEFT's keys follow suit.
static bool match_wrapper(PeftFolder *folder, const Model *model, Error *error) {
    static const char *const keys[] = {KEY_START "model.layers.", KEY_START "model.language_model.layers."};
    const TensorFiles *files = folder->files;
    for (int own = 0; own < 2; own++) {
        bool in_model = false, in_folder = false;
        for (size_t i = 0; i < model->modules.count; i++)
            in_model |= string_starts_with(model->modules.items[i]->parent, keys[own] + strlen(KEY_START));
        for (size_t i = 0; i < files->tensors.count; i++)
            in_folder |= string_starts_with(files->tensors.items[i].name, keys[!own]);
        if (!in_model || !in_folder) continue;
        folder->model_prefix = keys[own] + strlen(KEY_START);
        folder->stored_prefix = keys[!own] + strlen(KEY_START);
        return tensor_files_rename(folder->files, keys[!own], keys[own], error);
    }
    return true;
}

bool peft_folder_survey(LoraShape *shapes, PeftFolder *folder, const Model *model, Error *error) {
    if (!match_wrapper(folder, model, error)) return false;
    const TensorFiles *files = folder->files;
    bool any = false;
    for (size_t i = 0; i < trunk_modules(model); i++) {
        if (!module_shape(&shapes[i], folder, model->modules.items[i], error)) return false;
        any |= shapes[i].rank > 0;
    }
    if (!any)
        return FAIL(error, "%s has no key that matches this model; its first is %s", files->path,
                    files->tensors.count ? files->tensors.items[0].name : "missing");
    for (size_t i = 0; i < files->tensors.count; i++)
        if (!files->tensors.items[i].used)
            return FAIL(error, "%s: the key %s matches no attention or MLP module of the adapter",
                        files->path, files->tensors.items[i].name);
    return true;
}

// Reads only the block, of a factor that is stored as a matrix of its own shape.
static float *read_directly(const PeftFolder *folder, const View *view, Factor factor, Slice block,
                            Error *error) {
    Slice whole = factor_extent(factor, view->shape.rank);
    StoredTensor matrix = *view->tensor;
    matrix.offset += (int64_t)(view->offset * stored_dtype_size(matrix.dtype));
    matrix.dims = 2;
    matrix.shape[0] = whole.rows;
    matrix.shape[1] = whole.cols;
    matrix = stored_block(&matrix, block.first_row, block.rows, block.first_col, block.cols);
    return tensor_files_read_floats(folder->files, &matrix, error);
}

float *peft_folder_read(PeftFolder *folder, Factor factor, LoraShape shape, Slice block, Error *error) {
    View view;
    if (!view_factor(&view, folder, factor, error)) return NULL;
    float gain = factor.is_b && view.shape.scale != shape.scale ? view.shape.scale / shape.scale : 1;
    if (view.shape.rank > shape.rank || !isfinite(gain)) {
        error_set(error, "%s: the rank and alpha of %s don't fit this adapter", folder->files->path,
                  view.tensor->name);
        return NULL;
    }
    Slice whole = factor_extent(factor, shape.rank);
    size_t row_stride = factor.is_b ? view.wide_stride : view.rank_stride,
           col_stride = factor.is_b ? view.rank_stride : view.wide_stride;
    if (view.shape.rank == shape.rank && gain == 1 && col_stride == 1 && row_stride == (size_t)whole.cols)
        return read_directly(folder, &view, factor, block, error);

    Loaded *loaded = &folder->loaded[factor.is_b];
    if (loaded->tensor != view.tensor || !loaded->values) {
        free(loaded->values);
        *loaded = (Loaded){view.tensor, tensor_files_read_floats(folder->files, view.tensor, error)};
        if (!loaded->values) return NULL;
    }
    float *values = NEW(float, (size_t)block.rows *block.cols), *next = values;
    for (int row = block.first_row; row < block.first_row + block.rows; row++) {
        for (int col = block.first_col; col < block.first_col + block.cols; col++, next++) {
            int k = factor.is_b ? col : row, wide = factor.is_b ? row : col;
            if (k < view.shape.rank)
                *next = gain * loaded->values[view.offset + k * view.rank_stride + wide * view.wide_stride];
        }
    }
    return values;
}
