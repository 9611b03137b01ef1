#include "host/weights/load.h"

#include <stdio.h>

#include "host/base/progress.h"
#include "host/dist/world.h"
#include "host/model/shard.h"
#include "host/weights/audit.h"
#include "host/weights/read_ahead.h"
#include "kernels/numbers.h"

static bool check_widths(const Model *model, Error *error) {
    int multiple = model->device.backend->width_multiple;
    Width least = model->least_aligned;
    return least.width % multiple == 0 ||
           FAIL(error,
                "%s is %d, but a GPU needs a multiple of %d, so this model runs only with --device cpu",
                least.field, least.width, multiple);
}

// The next slice of the weights' allocation, or NULL while there is none and the slices are only counted.
static void *slice(Model *model, size_t *used, size_t bytes) {
    size_t start = *used;
    *used += round_up(bytes, 256);
    return model->weights ? (char *)model->weights + start : NULL;
}

// Absorbed attention never forms the input of kv_b_proj, which is the one module in two parts.
static bool quantizes_input(const Model *model, const WeightSource *source, const Module *module) {
    return model->inputs != INPUTS_PLAIN && module->part_count == 1 && !module->is_mtp &&
           source_staged_type(source, module) == DTYPE_NVFP4;
}

static bool reads_input_scales(const Model *model, const WeightSource *source, const Module *module) {
    return quantizes_input(model, source, module) && model->inputs != INPUT_SCALES_DYNAMIC &&
           (model->inputs == INPUT_SCALES_STORED || source_has_input_scales(source, module));
}

// Every rank checks every scale, before anything takes long.
static bool check_input_scales(const Model *model, const WeightSource *source, Error *error) {
    bool takes_effect = model->inputs == INPUTS_PLAIN;
    for (size_t i = 0; i < model->modules.count; i++) {
        const Module *module = model->modules.items[i];
        takes_effect |= quantizes_input(model, source, module);
        for (int matrix = 0; reads_input_scales(model, source, module) && matrix < module->matrices; matrix++)
            if (!source_input_scale(&(float){0}, source, module, matrix, error)) return false;
    }
    return takes_effect ||
           FAIL(error, "activations = \"nvfp4\" needs NVFP4 weights; add quantize = \"nvfp4\"");
}

static size_t lay_out_weights(Model *model, const WeightSource *source) {
    const Backend *backend = model->device.backend;
    size_t used = 0;
    for (size_t i = 0; i < model->modules.count; i++) {
        Module *module = model->modules.items[i];
        DType type = source_staged_type(source, module);
        for (int part = 0; part < module->part_count; part++) {
            Weight *w = &module->parts[part].weight;
            w->type = type == DTYPE_F32 ? backend->activation_type : type;
            size_t matrix_bytes = type == DTYPE_NVFP4 ? backend->ops->nvfp4_bytes(w->rows, w->cols)
                                                      : (size_t)w->rows * w->cols * dtype_size(w->type);
            w->data = slice(model, &used, w->count * matrix_bytes);
            if (type == DTYPE_NVFP4) w->tensor_scales = slice(model, &used, w->count * sizeof(float));
        }
        module->parts[0].quantizes_input = quantizes_input(model, source, module);
        if (reads_input_scales(model, source, module))
            module->parts[0].input_scales = slice(model, &used, module->held.matrices * sizeof(float));
    }
    for (size_t i = 0; i < model->vectors.count; i++) {
        Vector *vector = model->vectors.items[i];
        if (vector->bias_of) vector->values.type = backend->activation_type;
        vector->values.data = slice(model, &used, sizeof(float) * vector->values.rows * vector->values.cols);
    }
    model->rope_frequencies = slice(model, &used, sizeof model->config.rope_frequencies);
    return used;
}

static void store_matrix(Device *device, const Linear *linear, int matrix, const StagedMatrix *staged) {
    Weight w = linear->weight;
    for (int i = 0; i < linear_slices(linear); i++) {
        int index = matrix * linear_slices(linear) + i, first_row = linear->first_row + i * linear->row_step;
        if (w.type == DTYPE_NVFP4) {
            size_t first = (size_t)first_row * w.cols;
            RUN(device, nvfp4_store, w, index, staged->codes + first / 2,
                staged->scales + first / NVFP4_BLOCK);
            RUN(device, upload, w.tensor_scales + index, &staged->tensor_scale, sizeof(float));
        } else {
            char *out = (char *)w.data + (size_t)index * w.rows * w.cols * dtype_size(w.type);
            RUN(device, copy, tensor_matrix(out, w.type, w.rows, w.cols),
                tensor_rows(staged->values, first_row, w.rows));
        }
    }
}

static bool load_input_scale(Device *device, const WeightSource *source, const Module *module, int matrix,
                             Error *error) {
    float scale, *scales = module->parts[0].input_scales;
    if (!scales) return true;
    if (!source_input_scale(&scale, source, module, module->held.first_matrix + matrix, error)) return false;
    RUN(device, upload, scales + matrix, &scale, sizeof scale);
    return true;
}

static bool load_matrix(Device *device, const WeightSource *source, const Module *module, int matrix,
                        const HostMatrix *host, Error *error) {
    if (host_matrix_is_in_place(host)) {
        if (host->type == DTYPE_NVFP4) module->parts[0].weight.tensor_scales[matrix] = host->tensor_scale;
        return true;
    }
    StagedMatrix staged;
    if (!source_stage(&staged, source, device, module, module->held.first_matrix + matrix, host, error))
        return false;
    for (int part = 0; part < module->part_count; part++)
        store_matrix(device, &module->parts[part], matrix, &staged);
    return true;
}

static bool load_matrices(Model *model, const WeightSource *source, Error *error) {
    double done = 0;
    size_t rounded = 0;
    Progress progress = progress_begin("loading", model_parameter_count(model));
    ReadAhead *reader = source->files ? read_ahead_start(source, model) : NULL;
    bool loaded = true;
    for (size_t i = 0; loaded && i < model->modules.count; i++) {
        const Module *module = model->modules.items[i];
        for (int matrix = 0; loaded && matrix < module->held.matrices; matrix++) {
            HostMatrix host = {0};
            loaded = (!reader || read_ahead_take(reader, &host, error)) &&
                     load_matrix(&model->device, source, module, matrix, &host, error) &&
                     load_input_scale(&model->device, source, module, matrix, error);
            rounded += host.rounded;
            host_matrix_free(&host);
            done += (double)module->held.rows * module->held.cols;
            progress_update(&progress, done, NULL);
        }
        if (loaded && source->is_cancelled && source->is_cancelled()) loaded = FAIL(error, "interrupted");
        loaded = world_agree(loaded, error);
    }
    read_ahead_stop(reader);
    progress_end(&progress);
    if (loaded) source_report_rounding(rounded);
    return loaded;
}

// Frees the filters, and returns them as [taps, channels].
static float *order_by_tap(float *filters, int channels, int taps) {
    float *by_tap = NEW(float, (size_t)channels *taps);
    for (int i = 0; i < channels * taps; i++) by_tap[i % taps * channels + i / taps] = filters[i];
    free(filters);
    return by_tap;
}

static bool load_vector(Device *device, const Vector *vector, const WeightSource *source, Error *error) {
    float *values = source_vector(source, vector, error);
    if (!values) return false;
    if (vector->taps) values = order_by_tap(values, vector->size / vector->taps, vector->taps);
    Tensor out = vector->values;
    size_t count = (size_t)out.rows * out.cols;
    uint16_t *halves = NEW(uint16_t, count);
    for (size_t i = 0; i < count; i++) {
        values[i] = (vector->offset + values[i]) * vector->scale;
        halves[i] = bf16_encode(values[i]);
    }
    RUN(device, upload, out.data, out.type == DTYPE_F32 ? (void *)values : halves,
        count * dtype_size(out.type));
    free(halves);
    free(values);
    return true;
}

// Published checkpoints leave the MTP layer's experts in bf16. They are quantized if the trunk's are NVFP4.
static void quantize_mtp(Model *model, const WeightSource *source) {
    bool is_nvfp4 = false;
    for (size_t i = 0; i < model->modules.count; i++) {
        Module *module = model->modules.items[i];
        if (module->role != ROLE_EXPERT) continue;
        if (module->is_mtp)
            module->quantize = is_nvfp4;
        else
            is_nvfp4 = source_staged_type(source, module) == DTYPE_NVFP4;
    }
}

// The model works without its MTP layer, and many checkpoints leave it out though their config names it.
static bool check_source(Model *model, const WeightSource *source, Error *error) {
    quantize_mtp(model, source);
    if (source_check(source, model, error)) return true;
    if (!model->mtp.stack.count) return false;
    Error fault = *error;
    bool is_there =
        source->files &&
        tensor_files_find(source->files, module_name(model->mtp.projection->module, 0, "", ".weight").text);
    model_drop_mtp(model);
    if (!source_check(source, model, error)) return false;
    error_make_printable(&fault);
    if (is_there && world_rank() == 0)
        fprintf(stderr, "qhost: leaving out the MTP layer: %s\n", fault.message);
    return true;
}

bool model_allocate(Model *model, const WeightSource *source, Mesh mesh, Error *error) {
    if (!check_source(model, source, error) || !check_widths(model, error) ||
        !check_input_scales(model, source, error))
        return false;
    model_shard(model, mesh);
    if (mesh.sizes.kv > 1 && !model_can_divide_cache(model))
        return FAIL(error, "kv must be 1: this model's cache is divided by key heads");
    if (model->window && (model->mtp.stack.count || model_state_bytes(model, STATE_PER_SEQUENCE)))
        return FAIL(error, "a sliding window isn't supported beside recurrent blocks or an MTP layer");
    model->weight_bytes = lay_out_weights(model, source);
    model->weights = device_allocate(&model->device, model->weight_bytes, "the base weights", error);
    if (model->weights) lay_out_weights(model, source);
    if (!model->weights) error_append(error, "; quantize them, or use more ranks (see qhost plan)");
    return model->weights != NULL;
}

static void start_w4a4(Backend *backend) {
    char why[256] = "";
    if (backend->ops->start_w4a4) backend->ops->start_w4a4(backend, why, sizeof why);
    if (*why) fprintf(stderr, "qhost: emulating W4A4: %s\n", why);
}

static bool load_share(Model *model, const WeightSource *source, Error *error) {
    Device *device = &model->device;
    if (model->inputs != INPUTS_PLAIN) start_w4a4(device->backend);
    if (!load_matrices(model, source, error)) return false;
    for (size_t i = 0; i < model->vectors.count; i++)
        if (!load_vector(device, model->vectors.items[i], source, error)) return false;
    RUN(device, upload, model->rope_frequencies, model->config.rope_frequencies,
        sizeof model->config.rope_frequencies);
    return device_wait(device, error);
}

bool model_load(Model *model, const WeightSource *source, Error *error) {
    if (model->device.has_dry_backend) return true;
    bool loaded = mesh_connect(&model->mesh, model->device.backend, error) &&
                  world_agree(load_share(model, source, error), error) && model_audit(model, source, error);
    workspace_drop(&model->device);
    return loaded;
}
