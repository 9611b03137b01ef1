#include "host/adapter/merge.h"

#include "host/adapter/peft_folder.h"
#include "host/weights/export.h"
#include "kernels/numbers.h"

typedef struct {
    Export export;
    PeftFolder *adapter;
    LoraShape *shapes; // by module
    DType type;
} Merge;

// weights += scale * B A
static bool add_update(Merge *m, float *weights, int index, int matrix, Error *error) {
    const Module *module = m->export.model->modules.items[index];
    LoraShape shape = m->shapes[index];
    Factor a = {module, matrix, false}, b = {module, matrix, true};
    float *a_values = peft_folder_read(m->adapter, a, shape, factor_extent(a, shape.rank), error);
    float *b_values =
        a_values ? peft_folder_read(m->adapter, b, shape, factor_extent(b, shape.rank), error) : NULL;
    Matmul matmul = {
        .out = tensor_matrix(weights, DTYPE_F32, module->rows, module->cols),
        .in = tensor_matrix(b_values, DTYPE_F32, module->rows, shape.rank),
        .weight = {a_values, DTYPE_F32, 1, shape.rank, module->cols},
        .scale = shape.scale,
        .transposed = true,
        .accumulate = true,
    };
    if (b_values) RUN(&m->export.device, matmul, &matmul);
    bool added = b_values && device_wait(&m->export.device, error);
    free(a_values);
    free(b_values);
    return added;
}

static bool put_merged(Export *e, int index, int matrix, Error *error) {
    static const char *const nvfp4_parts[] = {
        ".weight_packed", ".weight_scale",       ".weight_scale_2", ".weight_global_scale",
        ".input_scale",   ".input_global_scale", ".k_scale",        ".v_scale"};
    Merge *m = (Merge *)e;
    const Module *module = e->model->modules.items[index];
    for (size_t i = 0; i < COUNT_OF(nvfp4_parts); i++)
        export_drop(e, module_name(module, matrix, "", nvfp4_parts[i]));
    DType stored = source_stored_type(e->source, module);
    if (stored != DTYPE_NVFP4 && !m->shapes[index].rank) return true;

    bool is_full = m->type == DTYPE_F32 || stored == DTYPE_F32;
    size_t count = e->writing && !is_full ? (size_t)module->rows * module->cols : 0;
    float *weights = e->writing ? source_decode(e->source, module, matrix, module->held, error) : NULL;
    bool written =
        !e->writing || (weights && (!m->shapes[index].rank || add_update(m, weights, index, matrix, error)));
    uint16_t *halves = NEW(uint16_t, count);
    for (size_t i = 0; written && i < count; i++) halves[i] = bf16_encode(weights[i]);
    written = written && export_put(e, module_name(module, matrix, "", ".weight"), is_full ? "F32" : "BF16",
                                    module->rows, module->cols, is_full ? (void *)weights : halves, error);
    free(weights);
    free(halves);
    return written;
}

bool merge_adapter(const Model *model, const WeightSource *source, const char *adapter_path, DType type,
                   const char *folder, size_t shard_limit, Error *error) {
    Merge m = {{model, source, {folder, shard_limit}},
               peft_folder_open(adapter_path, error),
               NEW(LoraShape, model->modules.count),
               type};
    bool merged = m.adapter && peft_folder_survey(m.shapes, m.adapter, model, error) &&
                  export_run(&m.export, put_merged, "merging", error);
    peft_folder_close(m.adapter);
    free(m.shapes);
    return merged;
}
