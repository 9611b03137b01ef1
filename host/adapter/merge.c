#include "host/adapter/merge.h"

#include "host/adapter/peft_folder.h"
#include "host/weights/export.h"
#include "kernels/numbers.h"

// Memory that serves every tensor in turn, since fresh pages cost more than the arithmetic does.
typedef struct {
    void *data;
    size_t bytes;
} Buffer;

typedef struct {
    Export export;
    PeftFolder *adapter;
    LoraShape *shapes; // by module
    DType type;
    size_t rounded;
    Buffer weights, tensor;
} Merge;

static void *reserve(Buffer *buffer, size_t bytes) {
    if (bytes > buffer->bytes) *buffer = (Buffer){memory_resize(buffer->data, bytes, 1), bytes};
    return buffer->data;
}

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

// Writes the matrix, with its update if it has one, to its place among the modules that it is stacked with.
static bool merge_matrix(Merge *m, void *out, DType type, int index, int matrix, Error *error) {
    const Module *module = m->export.model->modules.items[index];
    StoredMatrix stored = source_matrix(m->export.source, module, matrix);
    size_t cols = module->cols, row_stride = module->stack.is_transposed ? 1 : cols,
           col_stride = module->stack.is_transposed ? (size_t)module->stack.parts * module->rows : 1;
    float *weights = reserve(&m->weights, module->rows * cols * sizeof *weights);
    if (!stored_decode(weights, &stored, module->held, &m->rounded, error) ||
        (m->shapes[index].rank && !add_update(m, weights, index, matrix, error)))
        return false;
#pragma omp parallel for
    for (int row = 0; row < module->rows; row++) {
        size_t start = (module->stack.name ? stacked_row(module, row) : row) * row_stride;
        const float *from = weights + row * cols;
        if (type == DTYPE_F32)
            for (size_t col = 0; col < cols; col++) ((float *)out)[start + col * col_stride] = from[col];
        else
            for (size_t col = 0; col < cols; col++)
                ((uint16_t *)out)[start + col * col_stride] = bf16_encode(from[col]);
    }
    return true;
}

// One tensor, for `matrices` matrices from `first` on of each of `parts` modules from `index` on.
static bool put_tensor(Merge *m, const char *name, int index, int parts, int first, int matrices,
                       Error *error) {
    Export *e = &m->export;
    const Module *module = e->model->modules.items[index];
    bool changes = false;
    DType type = m->type;
    for (int i = 0; i < matrices * parts; i++) {
        StoredMatrix stored =
            source_matrix(e->source, e->model->modules.items[index + i % parts], first + i / parts);
        const Format *format = format_of(&stored);
        changes |= format->is_quantized || m->shapes[index + i % parts].rank ||
                   (module->stack.name && !stored.stack);
        if (format->type == DTYPE_F32 && !format->is_quantized) type = DTYPE_F32;
    }
    if (!changes) return true;

    size_t size = (size_t)module->rows * module->cols * dtype_size(type);
    char *values = e->writing ? reserve(&m->tensor, size * matrices * parts) : NULL;
    bool written = true;
    for (int i = 0; written && i < matrices * parts; i++) {
        StoredMatrix stored =
            source_matrix(e->source, e->model->modules.items[index + i % parts], first + i / parts);
        export_drop(e, &stored);
        written = !values || merge_matrix(m, values + (i - i % parts) * size, type, index + i % parts,
                                          first + i / parts, error);
    }
    int64_t rows = (int64_t)parts * module->rows, cols = module->cols;
    const int64_t shape[] = {matrices, module->stack.is_transposed ? cols : rows,
                             module->stack.is_transposed ? rows : cols};
    int dims = module->stack.name ? 3 : 2;
    return written && export_put_values(e, name, type, dims, shape + 3 - dims, values, error);
}

// A family that stacks its experts gets them stacked, since transformers reads them no other way.
static bool put_merged(Export *e, int index, int matrix, Error *error) {
    static const char *const unused_scales[] = {".input_scale", ".k_scale", ".v_scale"};
    Merge *m = (Merge *)e;
    const Module *module = e->model->modules.items[index];
    StoredMatrix stored = source_matrix(e->source, module, matrix);
    for (size_t i = 0; i < COUNT_OF(unused_scales); i++)
        export_drop_tensor(e, stored_part(&stored, unused_scales[i]));
    if (!module->stack.name)
        return put_tensor(m, stored_name(&stored, ".weight").text, index, 1, matrix, 1, error);
    return matrix || module->fused_index ||
           put_tensor(m, module->stack.name, index, module->stack.parts, 0, module->matrices, error);
}

bool merge_adapter(const Model *model, const WeightSource *source, const char *adapter_path, DType type,
                   const char *folder, size_t shard_limit, Error *error) {
    Merge m = {{model, source, {folder, shard_limit}},
               peft_folder_open(adapter_path, error),
               NEW(LoraShape, model->modules.count),
               type};
    bool merged = m.adapter && peft_folder_survey(m.shapes, m.adapter, model, error) &&
                  export_run(&m.export, put_merged, "merging", error);
    if (merged) source_report_rounding(m.rounded);
    peft_folder_close(m.adapter);
    free(m.shapes);
    free(m.weights.data);
    free(m.tensor.data);
    return merged;
}
