#include "host/weights/audit.h"

#include "host/dist/world.h"
#include "host/model/pass.h"
#include "kernels/numbers.h"

typedef struct {
    Slice slice;
    uint64_t fingerprint;
} Holding;

static int probed_row(const Linear *linear, int index) {
    return (int)(noise_bits(linear->id, index) % linear->weight.rows);
}

// A row of each matrix of the stack: [count, cols] in host memory.
static void probe(float *rows, const Pass *pass, const Linear *linear) {
    Device *device = pass->device;
    Weight w = linear->weight;
    Tensor picks = workspace_tensor(device, KEPT, DTYPE_F32, w.count, 1, w.rows);
    float *one_hot = NEW(float, w.count *picks.row_stride);
    int32_t *starts = NEW(int32_t, w.count + 1);
    for (int i = 0; i < w.count; i++) {
        one_hot[i * picks.row_stride + probed_row(linear, i)] = 1;
        starts[i + 1] = i + 1;
    }
    RUN(device, upload, picks.data, one_hot, sizeof(float) * w.count * picks.row_stride);
    Matmul matmul = {
        .out = pass_tensor(pass, KEPT, w.count, 1, w.cols), .weight = w, .scale = 1, .transposed = true};
    matmul.in = pass_like(pass, KEPT, picks);
    matmul.row_starts =
        w.count > 1 ? workspace_upload(device, KEPT, starts, (w.count + 1) * sizeof *starts) : NULL;
    size_t bytes = sizeof(float) * w.count * w.cols;
    Tensor result = tensor_matrix(workspace_take(device, KEPT, bytes), DTYPE_F32, w.count, w.cols);
    RUN(device, copy, matmul.in, picks);
    RUN(device, matmul, &matmul);
    RUN(device, copy, result, matmul.out);
    RUN(device, download, rows, result.data, bytes);
    free(one_hot);
    free(starts);
}

static void round_to_nvfp4(float *values, int count, Device *device, const float *device_tensor_scale) {
    float tensor_scale = 1;
    RUN(device, download, &tensor_scale, device_tensor_scale, sizeof tensor_scale);
    for (int i = 0; i < count; i += NVFP4_BLOCK) nvfp4_round_block(values + i, values + i, tensor_scale);
}

static bool matches_file(const float *found, Device *device, const WeightSource *source, const Linear *linear,
                         int index, Error *error) {
    const Module *module = linear->module;
    Slice row = module->held;
    int matrix = row.first_matrix + index / linear_slices(linear);
    row.first_row +=
        linear->first_row + index % linear_slices(linear) * linear->row_step + probed_row(linear, index);
    row.rows = 1;
    StoredMatrix whole = source_matrix(source, module, matrix);
    float *stored = NEW(float, row.cols);
    if (!stored_decode(stored, &whole, row, NULL, error)) {
        free(stored);
        return false;
    }
    if (module->quantize && source_stored_type(source, module) != DTYPE_NVFP4)
        round_to_nvfp4(stored, row.cols, device, linear->weight.tensor_scales + index);
    bool equal = true;
    for (int i = 0; i < row.cols; i++)
        equal &= fabsf(found[i] - stored[i]) <= fabsf(stored[i]) / 128 + 1e-30f; // a GPU gives bf16
    free(stored);
    return equal || FAIL(error, "load audit: row %d of %s in device memory isn't that of the file",
                         row.first_row, module_name(module, matrix, "", ".weight").text);
}

static bool audit_linear(uint64_t *fingerprint, Model *model, const WeightSource *source,
                         const Linear *linear, Error *error) {
    Device *device = &model->device;
    Pass pass = {model, device};
    size_t cols = linear->weight.cols, count = linear->weight.count * cols;
    float *rows = NEW(float, count);
    dry_run_begin(device);
    probe(rows, &pass, linear);
    bool sound = workspace_begin(device, dry_run_end(device), "the load audit", error);
    if (sound) probe(rows, &pass, linear);
    sound = sound && device_wait(device, error);
    for (size_t i = 0; i < count; i++) *fingerprint = noise_bits(*fingerprint, float_bits(rows[i]));
    for (int index = 0; sound && source->files && index < linear->weight.count; index++)
        sound = matches_file(rows + index * cols, device, source, linear, index, error);
    free(rows);
    return sound;
}

static double volume(Slice s) {
    return (double)s.matrices * s.rows * s.cols;
}

static bool ranges_meet(int first_a, int count_a, int first_b, int count_b) {
    return first_a < first_b + count_b && first_b < first_a + count_a;
}

static bool overlap(Slice a, Slice b) {
    return ranges_meet(a.first_matrix, a.matrices, b.first_matrix, b.matrices) &&
           ranges_meet(a.first_row, a.rows, b.first_row, b.rows) &&
           ranges_meet(a.first_col, a.cols, b.first_col, b.cols);
}

// `holdings` has one for each rank, `stride` apart.
static bool tiles_module(const Module *module, const Holding *holdings, size_t stride, Error *error) {
    double covered = 0;
    for (int rank = 0; rank < world_size(); rank++) {
        Holding own = holdings[rank * stride];
        bool is_first = true;
        for (int earlier = 0; earlier < rank; earlier++) {
            Holding other = holdings[earlier * stride];
            if (!overlap(own.slice, other.slice)) continue;
            if (memcmp(&own, &other, sizeof own) != 0)
                return FAIL(error, "load audit: ranks %d and %d disagree about %s", earlier, rank,
                            module_name(module, own.slice.first_matrix, "", ".weight").text);
            is_first = false;
        }
        covered += is_first ? volume(own.slice) : 0;
    }
    double whole = (double)module->matrices * module->rows * module->cols;
    return covered == whole || FAIL(error, "load audit: between them, the ranks hold %.0f%% of %s%s",
                                    100 * covered / whole, module->parent, module->leaf);
}

bool model_audit(Model *model, const WeightSource *source, Error *error) {
    size_t count = model->modules.count;
    Holding *own = NEW(Holding, count);
    bool sound = true;
    for (size_t i = 0; i < count; i++) {
        const Module *module = model->modules.items[i];
        own[i].slice = module->held;
        for (int part = 0; sound && part < module->part_count; part++)
            sound = audit_linear(&own[i].fingerprint, model, source, &module->parts[part], error);
    }
    sound = world_agree(sound, error);
    Holding *all = world_gather(own, count * sizeof *own, NULL);
    bool is_stand_in = model->mesh.sizes.ranks != world_size();
    for (size_t i = 0; sound && !is_stand_in && i < count; i++)
        sound = tiles_module(model->modules.items[i], all + i, count, error);
    free(own);
    free(all);
    return sound;
}
