#include "host/adapter/adapter.h"

#include <string.h>

#include <float.h>

#include "host/dist/world.h"
#include "kernels/numbers.h"

enum { FACTOR_ALIGNMENT = 128 }; // values, so that a bf16 factor starts on 256 bytes

static uint64_t last_serial;

static size_t factor_size(Weight factor) {
    return round_up((size_t)factor.count * factor.rows * factor.cols, FACTOR_ALIGNMENT);
}

static size_t take_values(Adapter *adapter, Weight factor) {
    size_t start = adapter->count;
    adapter->count += factor_size(factor);
    return start;
}

// A has a module's columns and B its rows, so a split cuts one factor and leaves the other whole.
GroupKind factor_holders(const Adapter *adapter, const Module *module, bool is_b) {
    if (is_b && module->split == SPLIT_KEY_HEADS)
        return adapter->model->mesh.sizes.key_copies ? GROUP_KEY_HOLDERS : GROUP_DATA;
    bool cut = module->split == (is_b ? SPLIT_ROWS : SPLIT_COLS);
    if (module->role != ROLE_EXPERT || factor_is_shared(adapter, module, is_b))
        return cut ? GROUP_DATA : GROUP_ALL;
    return cut ? GROUP_EXPERT_DATA : GROUP_EXPERT_HOLDERS;
}

// Lays out those of the module's factors that `holders` hold.
static void add_factors(Adapter *adapter, const Module *module, LoraShape shape, GroupKind holders) {
    int padded_rank = (int)round_up(shape.rank, adapter->model->device.backend->width_multiple);
    Weight a = {NULL, DTYPE_BF16, module->held.matrices, padded_rank, module->held.cols};
    if (factor_is_shared(adapter, module, false)) a.count = 1;
    bool has_a = factor_holders(adapter, module, false) == holders,
         has_b = factor_holders(adapter, module, true) == holders;
    size_t a_offset = has_a ? take_values(adapter, a) : 0;
    for (const Linear *linear = module->parts; linear < module->parts + module->part_count; linear++) {
        Weight b = {NULL, DTYPE_BF16, linear->weight.count, linear->weight.rows, padded_rank};
        if (factor_is_shared(adapter, module, true)) b.count = 1;
        adapter->loras[linear->id] = (Lora){a, b, .scale = shape.scale, .rank = shape.rank};
        if (has_a) adapter->offsets[linear->id].a = a_offset;
        if (has_b) adapter->offsets[linear->id].b = take_values(adapter, b);
    }
    adapter->first_block = MIN(adapter->first_block, module->block);
}

// Points each Lora into the buffers.
static void link_factors(Adapter *adapter) {
    float *gradient = adapter->buffers[GRADIENT];
    for (int id = 0; id < adapter->model->linear_count; id++) {
        Lora *lora = &adapter->loras[id];
        FactorOffsets at = adapter->offsets[id];
        lora->a.data = adapter->rounded + at.a;
        lora->b.data = adapter->rounded + at.b;
        lora->d_a = gradient ? gradient + at.a : NULL;
        lora->d_b = gradient ? gradient + at.b : NULL;
    }
}

static void *allocate_zeros(Adapter *adapter, size_t value_size, const char *purpose, Error *error) {
    Device *device = &adapter->model->device;
    void *memory = device_allocate(device, adapter->count * value_size, purpose, error);
    if (memory) RUN(device, zero, memory, adapter->count * value_size);
    if (world_agree(memory != NULL, error)) return memory;
    device_release(device, memory, adapter->count * value_size);
    error_append(error, "; lower the rank or target fewer modules");
    return NULL;
}

bool adapter_require(Adapter *adapter, BufferKind kind, Error *error) {
    static const char *const purposes[] = {"the adapter's masters", "the adapter's gradient",
                                           "AdamW's first moment", "AdamW's second moment"};
    Device *device = &adapter->model->device;
    if (kind == GRADIENT) adapter->is_gradient_clear = false; // the caller may write to it
    if (adapter->buffers[kind]) return true;
    if (adapter->has_lent) workspace_drop(device); // it has grown into the memory that was lent
    adapter->has_lent = false;
    adapter->buffers[kind] =
        allocate_zeros(adapter, dtype_size(buffer_type(adapter, kind)), purposes[kind], error);
    link_factors(adapter);
    if (!adapter->buffers[kind]) return false;
    HostCopy *offloaded = &adapter->offloaded[kind];
    if (offloaded->bytes) RUN(device, upload, adapter->buffers[kind], offloaded->bytes, offloaded->size);
    host_copy_free(offloaded);
    return true;
}

static size_t buffer_bytes(const Adapter *adapter, BufferKind kind) {
    return adapter->count * dtype_size(buffer_type(adapter, kind));
}

static void release_buffer(Adapter *adapter, BufferKind kind) {
    device_release(&adapter->model->device, adapter->buffers[kind], buffer_bytes(adapter, kind));
    adapter->buffers[kind] = NULL;
}

void adapter_discard(Adapter *adapter, BufferKind kind) {
    release_buffer(adapter, kind);
    host_copy_free(&adapter->offloaded[kind]);
}

// Copies a buffer to host memory, on every rank or on none. Returns whether the caller may free it.
static bool offload(Adapter *adapter, BufferKind kind) {
    Device *device = &adapter->model->device;
    if (!adapter->shape.offloads || !adapter->buffers[kind]) return false;
    if (device->has_dry_backend) return true;
    if (!host_has_room(buffer_bytes(adapter, kind))) return false;
    bool copied = host_copy_make(&adapter->offloaded[kind], device, adapter->buffers[kind],
                                 buffer_bytes(adapter, kind));
    if (!world_max(!copied || !device_wait(device, &(Error){0}))) return true;
    host_copy_free(&adapter->offloaded[kind]);
    return false;
}

bool adapter_lend(Adapter *adapter) {
    bool lends = false;
    for (BufferKind kind = GRADIENT; kind < BUFFER_KINDS; kind++) {
        if (kind == GRADIENT ? !adapter->buffers[kind] || !adapter->is_gradient_clear
                             : !offload(adapter, kind))
            continue;
        release_buffer(adapter, kind);
        lends = adapter->has_lent = true;
    }
    return lends;
}

static Adapter *empty_adapter(Model *model, AdapterShape shape) {
    Adapter *adapter = NEW(Adapter, 1);
    *adapter = (Adapter){
        .model = model_retain(model),
        .shape = shape,
        .first_block = INT32_MAX,
        .loras = NEW(Lora, model->linear_count),
        .offsets = NEW(FactorOffsets, model->linear_count),
        .serial = ++last_serial,
        .owners = 1,
    };
    return adapter;
}

Adapter *adapter_create(Model *model, const LoraShape *shapes, AdapterShape shape, Error *error) {
    Adapter *adapter = empty_adapter(model, shape);
    for (GroupKind holders = 0; holders < GROUP_KINDS; holders++) {
        for (size_t i = 0; i < model->modules.count; i++)
            if (shapes[i].rank) add_factors(adapter, model->modules.items[i], shapes[i], holders);
        adapter->ends[holders] = adapter->count;
    }
    adapter->rounded = allocate_zeros(adapter, sizeof(uint16_t), "the adapter", error);
    if (adapter->rounded && adapter_require(adapter, MASTERS, error)) return adapter;
    adapter_release(adapter);
    return NULL;
}

static Tensor flat_tensor(const Adapter *adapter, void *values, DType type) {
    return tensor_matrix(values, type, (int)(adapter->count / FACTOR_ALIGNMENT), FACTOR_ALIGNMENT);
}

Adapter *adapter_snapshot(const Adapter *source, Error *error) {
    Model *model = source->model;
    Adapter *adapter = empty_adapter(model, source->shape);
    adapter->first_block = source->first_block;
    adapter->count = source->count;
    memcpy(adapter->loras, source->loras, model->linear_count * sizeof(Lora));
    memcpy(adapter->offsets, source->offsets, model->linear_count * sizeof(FactorOffsets));
    adapter->rounded = allocate_zeros(adapter, sizeof(uint16_t), "a snapshot of the adapter", error);
    if (adapter->rounded) {
        link_factors(adapter);
        RUN(&model->device, copy, flat_tensor(adapter, adapter->rounded, DTYPE_BF16),
            flat_tensor(source, source->rounded, DTYPE_BF16));
        if (world_agree(device_wait(&model->device, error), error)) return adapter;
    }
    adapter_release(adapter);
    return NULL;
}

Adapter *adapter_retain(Adapter *adapter) {
    adapter->owners++;
    return adapter;
}

void adapter_release(Adapter *adapter) {
    if (--adapter->owners) return;
    for (BufferKind kind = 0; kind < BUFFER_KINDS; kind++) adapter_discard(adapter, kind);
    device_release(&adapter->model->device, adapter->rounded, adapter->count * sizeof(uint16_t));
    model_release(adapter->model);
    free(adapter->loras);
    free(adapter->offsets);
    free(adapter);
}

void adapter_round_masters(Adapter *adapter) {
    Device *device = &adapter->model->device;
    RUN(device, copy, flat_tensor(adapter, adapter->rounded, DTYPE_BF16),
        flat_tensor(adapter, adapter->buffers[MASTERS], DTYPE_F32));
    device->epoch++;
    adapter->version++;
}

// Draws each whole A and keeps this rank's columns, so that the adapter is the same under any layout.
static bool seed_module(Adapter *adapter, const Module *module, uint64_t seed, Error *error) {
    Device *device = &adapter->model->device;
    const Lora *lora = adapter_lora(adapter, module);
    Slice held = module->held;
    if (factor_is_shared(adapter, module, false)) held = (Slice){0, 1, .cols = module->cols};
    size_t bytes = sizeof(float) * lora->rank * module->cols;
    if (!workspace_begin(device, bytes, "drawing an adapter", error)) return false;
    Tensor whole = tensor_matrix(workspace_take(device, KEPT, bytes), DTYPE_F32, lora->rank, module->cols);
    float *a = (float *)adapter->buffers[MASTERS] + adapter->offsets[module->parts[0].id].a;
    float deviation = 1 / sqrtf(3 * (float)module->cols); // as PEFT's initialization has
    for (int i = 0; i < held.matrices; i++, a += (size_t)lora->a.rows * held.cols) {
        RUN(device, fill_noise, whole, noise_bits(seed, held.first_matrix + i), deviation);
        RUN(device, copy, tensor_matrix(a, DTYPE_F32, lora->rank, held.cols),
            tensor_cols(whole, held.first_col, held.cols));
    }
    return true;
}

bool adapter_seed(Adapter *adapter, uint64_t seed, Error *error) {
    Model *model = adapter->model;
    bool drawn = true;
    for (size_t i = 0; drawn && i < model->modules.count; i++)
        if (adapter_targets(adapter, model->modules.items[i]))
            drawn = seed_module(adapter, model->modules.items[i], noise_bits(seed, i), error);
    adapter_round_masters(adapter);
    return world_agree(drawn && device_wait(&model->device, error), error);
}

// All-reduces each factor's gradient among its holders. Returns this rank's term of the squared norm.
static double all_reduce_gradient(Adapter *adapter, double *scratch) {
    Device *device = &adapter->model->device;
    double squares = 0;
    for (GroupKind kind = 0; kind < GROUP_KINDS; kind++) {
        size_t first = kind ? adapter->ends[kind - 1] : 0, count = adapter->ends[kind] - first;
        const MeshGroup *holders = &adapter->model->mesh.groups[kind];
        float *gradient = (float *)adapter->buffers[GRADIENT] + first;
        if (count && holders->communicator)
            communicator_all_reduce(holders->communicator, gradient, count, DTYPE_F32);
        if (!count || holders->place.index > 0) continue;
        double sum = 0;
        RUN(device, sum_squares, scratch, gradient, count);
        RUN(device, download, &sum, scratch, sizeof sum);
        squares += sum;
    }
    return squares;
}

static bool gradient_norm(Adapter *adapter, double *norm, Error *error) {
    Device *device = &adapter->model->device;
    if (!world_agree(workspace_begin(device, sizeof *norm, "the gradient's norm", error), error))
        return false;
    double own = all_reduce_gradient(adapter, workspace_take(device, KEPT, sizeof *norm)), sum = 0;
    double *terms = world_gather(&own, sizeof own, NULL);
    for (int rank = 0; rank < world_size(); rank++) sum += terms[rank];
    free(terms);
    *norm = sqrt(sum);
    return world_agree(device_wait(device, error), error);
}

static bool is_finite_factor(Device *device, double *scratch, float *gradient, Weight factor) {
    double squares = 0;
    RUN(device, sum_squares, scratch, gradient, factor_size(factor));
    RUN(device, download, &squares, scratch, sizeof squares);
    return isfinite(squares);
}

// Names the last module whose gradient isn't finite: the fault spreads from there to those before it.
static void blame_module(Adapter *adapter, Error *error) {
    Model *model = adapter->model;
    Device *device = &model->device;
    double *scratch = (double *)device->workspace; // which gradient_norm is done with
    int64_t last = -1;
    for (size_t i = 0; i < model->modules.count; i++) {
        const Module *module = model->modules.items[i];
        for (int part = 0; adapter_targets(adapter, module) && part < module->part_count; part++) {
            const Lora *lora = &adapter->loras[module->parts[part].id];
            if (!is_finite_factor(device, scratch, lora->d_a, lora->a) ||
                !is_finite_factor(device, scratch, lora->d_b, lora->b))
                last = (int64_t)i;
        }
    }
    last = world_max(last);
    if (last < 0) {
        error_set(error, "the gradient isn't finite");
    } else {
        const Module *module = model->modules.items[last];
        error_set(error, "the gradient isn't finite in %s%s%s, and in no later module", module->parent,
                  module->role == ROLE_EXPERT ? "*." : "", module->leaf);
    }
}

bool adapter_step(Adapter *adapter, const StepOptions *options, double *grad_norm, Error *error) {
    for (BufferKind kind = GRADIENT; kind <= (options->adam_step ? ADAM_VARIANCE : GRADIENT); kind++)
        if (!adapter_require(adapter, kind, error)) return false;
    if (!gradient_norm(adapter, grad_norm, error)) return false;
    bool overflows = options->adam_step && MIN(*grad_norm, options->max_grad_norm) > sqrtf(FLT_MAX);
    if (!isfinite(*grad_norm) || overflows) {
        if (isfinite(*grad_norm))
            error_set(error, "the gradient's norm, %.3g, is too large for AdamW to square", *grad_norm);
        else
            blame_module(adapter, error);
        adapter_discard(adapter, GRADIENT);
        error_append(error, ", so it was cleared and the adapter is unchanged");
        return false;
    }
    Update update = {
        .count = adapter->count,
        .master = adapter->buffers[MASTERS],
        .gradient = adapter->buffers[GRADIENT],
        .mean = options->adam_step ? adapter->buffers[ADAM_MEAN] : NULL,
        .variance = options->adam_step ? adapter->buffers[ADAM_VARIANCE] : NULL,
        .rounded = adapter->rounded,
        .gradient_scale =
            (float)(*grad_norm > options->max_grad_norm ? options->max_grad_norm / *grad_norm : 1),
        .lr = (float)options->lr,
        .weight_decay = (float)options->weight_decay,
        .beta1 = (float)options->beta1,
        .beta2 = (float)options->beta2,
        .correction1 = (float)(1 - pow((float)options->beta1, (double)options->adam_step)),
        .correction2 = (float)(1 - pow((float)options->beta2, (double)options->adam_step)),
        .epsilon = (float)options->epsilon,
        .moment_type = adapter->shape.moment_type,
        .seed = options->adam_step,
    };
    adapter->version++;
    RUN(&adapter->model->device, update, &update);
    adapter->is_gradient_clear = true;
    return world_agree(device_wait(&adapter->model->device, error), error);
}
