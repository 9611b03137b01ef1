#include "host/adapter/factors.h"
#include "host/adapter/peft.h"
#include "host/dist/world.h"
#include "host/io/safetensors_writer.h"
#include "kernels/numbers.h"

// The tensors are walked twice: to declare them, and then to write them.
typedef struct {
    const Adapter *adapter;
    BufferKind kind;
    DType type;
    TensorWriter writer;
    bool writing;
} Export;

// Frees the values, which only rank 0 needs.
static bool put(Export *e, Name name, int64_t rows, int64_t cols, float *values, Error *error) {
    if (!e->writing) {
        tensor_writer_declare(&e->writer, name.text, e->type == DTYPE_BF16 ? "BF16" : "F32", 2,
                              (int64_t[]){rows, cols});
        return true;
    }
    size_t count = world_rank() == 0 && e->type == DTYPE_BF16 ? rows * cols : 0;
    uint16_t *halves = NEW(uint16_t, count);
    for (size_t i = 0; i < count; i++) halves[i] = bf16_encode(values[i]);
    bool written = world_agree(device_wait(&e->adapter->model->device, error), error) &&
                   world_agree(world_rank() > 0 ||
                                   tensor_writer_append(&e->writer, count ? (void *)halves : values, error),
                               error);
    free(values);
    free(halves);
    return written;
}

static bool put_each_matrix(Export *e, const Module *module, Error *error) {
    for (int i = 0; i < 2 * module->matrices; i++) {
        Factor factor = {module, i / 2, i % 2};
        Slice whole = whole_factor(e->adapter, factor);
        float *values = e->writing ? gather_factor(e->adapter, e->kind, factor) : NULL;
        if (!put(e, factor_key(factor), whole.rows, whole.cols, values, error)) return false;
    }
    return true;
}

// One fused parameter: a layer's gate and up, or its down.
typedef struct {
    const Module *const *members;
    int count;
} Fused;

static int fused_rank(const Adapter *adapter, Fused fused) {
    int rank = 0;
    for (int i = 0; i < fused.count; i++) rank += adapter_lora(adapter, fused.members[i])->rank;
    return rank;
}

// Each member takes its own ranks, and in B its own outputs, so the product is block diagonal.
static float *gather_fused(const Export *e, Fused fused, bool is_b, size_t count) {
    float *all = NEW(float, world_rank() == 0 ? count : 0), first_scale = 0;
    size_t rank = fused_rank(e->adapter, fused), first_rank = 0;
    for (int i = 0; i < fused.count; i++) {
        const Module *module = fused.members[i];
        const Lora *lora = adapter_lora(e->adapter, module);
        if (!first_rank) first_scale = lora->scale;
        float gain = lora->scale == first_scale ? 1 : lora->scale / first_scale;
        size_t experts = module->matrices, rows = module->rows, cols = module->cols, own = lora->rank;
        for (size_t expert = 0; own && expert < experts; expert++) {
            float *values = gather_factor(e->adapter, e->kind, (Factor){module, (int)expert, is_b});
            if (world_rank() == 0 && !is_b)
                memcpy(all + (expert * rank + first_rank) * cols, values, own * cols * sizeof *values);
            for (size_t at = 0; world_rank() == 0 && is_b && at < rows * own; at++)
                all[((i * rows + at / own) * rank + first_rank + at % own) * experts + expert] =
                    gain * values[at];
            free(values);
        }
        first_rank += own;
    }
    return all;
}

static bool put_fused(Export *e, Fused fused, const char *middle, Error *error) {
    const Module *module = fused.members[0];
    int64_t stacked = (int64_t)module->matrices * fused_rank(e->adapter, fused);
    for (int is_b = 0; stacked && is_b < 2; is_b++) {
        int64_t rows = is_b ? (int64_t)fused.count * module->rows : stacked,
                cols = is_b ? stacked : module->cols;
        float *values = e->writing ? gather_fused(e, fused, is_b, rows * cols) : NULL;
        if (!put(e, stack_key(module, middle, is_b), rows, cols, values, error)) return false;
    }
    return true;
}

// `experts` is a layer's gate, up and down. PEFT wraps them in that order, so the first ends up inside.
static bool put_fused_layer(Export *e, const Module *const *experts, Error *error) {
    Fused gate_up = {experts, 2}, down = {experts + 2, 1};
    return put_fused(e, gate_up, fused_rank(e->adapter, down) ? "base_layer." : "", error) &&
           put_fused(e, down, "", error);
}

static bool put_all(Export *e, bool fused, Error *error) {
    const Model *model = e->adapter->model;
    const Module *const *modules = (const Module *const *)model->modules.items;
    for (size_t i = 0; i < model->modules.count; i++) {
        bool written = true;
        if (!fused || modules[i]->role != ROLE_EXPERT)
            written = !adapter_targets(e->adapter, modules[i]) || put_each_matrix(e, modules[i], error);
        else if (is_down(modules[i]))
            written = put_fused_layer(e, modules + i - 2, error);
        if (!written) return false;
    }
    return true;
}

bool peft_write(const Adapter *adapter, BufferKind kind, const char *path, DType type, bool fused,
                Error *error) {
    Export e = {adapter, kind, type, {.path = path}};
    put_all(&e, fused, error);
    e.writing = true;
    bool written = put_all(&e, fused, error);
    tensor_writer_free(&e.writer);
    return written;
}
