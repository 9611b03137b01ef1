// The fused layout interleaves a layer's experts value by value, so no rank's slice is a run of bytes in it.
// The ranks first write the per-expert layout, and then share the work of converting its tensors.
#include <string.h>
#include <unistd.h>

#include "host/adapter/factors.h"
#include "host/adapter/peft.h"
#include "host/adapter/save.h"
#include "host/dist/joint_file.h"
#include "host/dist/world.h"
#include "host/io/safetensors_writer.h"

// One tensor of the file: a factor of an ordinary module, or of a layer's gate and up, or of its down.
typedef struct {
    const Module *const *members;
    int count;
    bool is_b;
} Fused;

typedef struct {
    const Adapter *adapter;
    DType type;
    TensorWriter names;
    ARRAY(Fused) tensors;
} Export;

static int fused_rank(const Adapter *adapter, Fused fused) {
    int rank = 0;
    for (int i = 0; i < fused.count; i++) rank += adapter_lora(adapter, fused.members[i])->rank;
    return rank;
}

// `middle` is stack_key's, or NULL for an ordinary module.
static void declare(Export *e, Fused fused, const char *middle) {
    const Module *module = fused.members[0];
    int64_t stacked = (int64_t)module->matrices * fused_rank(e->adapter, fused);
    for (int is_b = 0; stacked && is_b < 2; is_b++) {
        fused.is_b = is_b;
        Name key = middle ? stack_key(module, middle, is_b) : factor_key((Factor){module, 0, is_b});
        int64_t shape[] = {is_b ? (int64_t)fused.count * module->rows : stacked,
                           is_b ? stacked : module->cols};
        tensor_writer_declare(&e->names, key.text, e->type == DTYPE_BF16 ? "BF16" : "F32", 2, shape);
        ARRAY_PUSH(e->tensors, fused);
    }
}

// A layer's gate, up and down follow each other. PEFT wraps them in that order, so the first ends up inside.
static void declare_all(Export *e) {
    const Model *model = e->adapter->model;
    const Module *const *modules = (const Module *const *)model->modules.items;
    for (size_t i = 0; i < model->modules.count; i++) {
        Fused alone = {modules + i, 1};
        if (modules[i]->role != ROLE_EXPERT) {
            declare(e, alone, NULL);
        } else if (is_down(modules[i])) {
            declare(e, (Fused){modules + i - 2, 2}, fused_rank(e->adapter, alone) ? "base_layer." : "");
            declare(e, alone, "");
        }
    }
}

// Each member takes its own ranks, and in B its own outputs, so the product is block diagonal.
static bool assemble(float *all, const Export *e, Fused fused, TensorFiles *source, Error *error) {
    float first_scale = 0;
    size_t rank = fused_rank(e->adapter, fused), first_rank = 0;
    for (int i = 0; i < fused.count; i++) {
        const Module *module = fused.members[i];
        const Lora *lora = adapter_lora(e->adapter, module);
        if (!first_rank) first_scale = lora->scale;
        float gain = lora->scale == first_scale ? 1 : lora->scale / first_scale;
        size_t experts = module->matrices, rows = module->rows, cols = module->cols, own = lora->rank;
        for (size_t expert = 0; own && expert < experts; expert++) {
            Factor factor = {module, (int)expert, fused.is_b};
            Slice whole = factor_extent(factor, lora->rank);
            const StoredTensor *stored =
                tensor_files_take(source, factor_key(factor).text, whole.rows, whole.cols, error);
            float *values = stored ? tensor_files_read(source, stored, error) : NULL;
            if (!values) return false;
            if (!fused.is_b) memcpy(all + (expert * rank + first_rank) * cols, values, stored->bytes);
            for (size_t at = 0; fused.is_b && at < rows * own; at++) {
                size_t row = fused.count > 1 ? (size_t)stacked_row(module, (int)(at / own)) : at / own;
                all[(row * rank + first_rank + at % own) * experts + expert] = gain * values[at];
            }
            free(values);
        }
        first_rank += own;
    }
    return true;
}

static bool write_own_tensors(const Export *e, JointFile *file, size_t start, const char *source_path,
                              Error *error) {
    TensorFiles *source = tensor_files_open(source_path, error);
    bool written = source != NULL;
    for (size_t i = 0; written && i < e->names.tensors.count; i++) {
        if ((int)(i % world_size()) != world_rank()) continue;
        const StoredTensor *tensor = &e->names.tensors.items[i];
        int rows = (int)tensor->shape[0], cols = (int)tensor->shape[1];
        Tensor full = tensor_matrix(NEW(float, (size_t)rows *cols), DTYPE_F32, rows, cols);
        Tensor stored = tensor_matrix(NEW(char, tensor->bytes), e->type, rows, cols);
        written = assemble(full.data, e, e->tensors.items[i], source, error);
        convert_rows(stored, full, 1);
        written = written &&
                  joint_file_write(file, (int64_t)start + tensor->offset, stored.data, tensor->bytes, error);
        free(full.data);
        free(stored.data);
    }
    tensor_files_close(source);
    return written && joint_file_sync(file, error);
}

static bool convert(const Export *e, const char *source_path, const char *path, Error *error) {
    size_t start = 0, size = 0;
    char *header = tensor_writer_header(&e->names, 0, &start);
    for (size_t i = 0; i < e->names.tensors.count; i++) size += e->names.tensors.items[i].bytes;
    JointFile file = {0};
    bool written = world_agree(header || FAIL(error, "out of host memory"), error) &&
                   joint_file_open(&file, path, (int64_t)(start + size), false, error) &&
                   world_agree((world_rank() > 0 || joint_file_write(&file, 0, header, start, error)) &&
                                   write_own_tensors(e, &file, start, source_path, error),
                               error) &&
                   world_agree(world_rank() > 0 || atomic_file_commit(&file.target, error), error);
    joint_file_close(&file);
    free(header);
    return written;
}

bool peft_write_fused(Adapter *adapter, BufferKind kind, const char *path, DType type, Error *error) {
    char *source_path = string_format("%s.per_expert", path);
    SaveRequest request = {.type = DTYPE_F32};
    request.paths[kind] = source_path;
    Export e = {adapter, type};
    declare_all(&e);
    bool written = save_now(adapter, &request, error) && convert(&e, source_path, path, error);
    if (world_rank() == 0) unlink(source_path);
    tensor_writer_free(&e.names);
    free(e.tensors.items);
    free(source_path);
    return written;
}
