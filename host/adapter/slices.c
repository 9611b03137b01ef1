#include "host/adapter/slices.h"

#include <math.h>

#include "host/dist/world.h"
#include "host/io/safetensors_writer.h"

// Whether this rank writes the factor. Ranks that hold equal copies share the writing, round robin.
static bool is_own_turn(const Adapter *adapter, Factor factor, size_t turn) {
    const Module *module = factor.module;
    Slice held = module->held;
    if (factor.matrix < held.first_matrix || factor.matrix >= held.first_matrix + held.matrices) return false;
    GroupKind holders = factor_is_shared(adapter, module, factor.is_b)
                            ? GROUP_EXPERT_HOLDERS
                            : factor_holders(adapter, module, factor.is_b);
    Share place = adapter->model->mesh.groups[holders].place;
    return turn % place.count == (size_t)place.index;
}

// The factor's tensor starts at `start` values, and has `cols` columns.
static void add_slices(SliceMap *map, const Adapter *adapter, Factor factor, int64_t start, int cols,
                       float gain) {
    Slice block = held_block(adapter, factor, factor.module->held);
    for (int i = 0; i < factor_part_count(factor); i++) {
        FactorPart part = factor_part(adapter, factor, i);
        int64_t target = start + (int64_t)(block.first_row + part.first_row) * cols + block.first_col;
        ARRAY_PUSH(map->slices, (FileSlice){part, target, cols, gain});
    }
}

bool slice_map_make(SliceMap *map, const Adapter *adapter, const LoraShape *shapes, DType type,
                    Error *error) {
    *map = (SliceMap){type};
    TensorWriter names = {0};
    int64_t values = 0;
    bool fits = true;
    for (size_t i = 0; fits && i < adapter->model->modules.count; i++) {
        const Module *module = adapter->model->modules.items[i];
        const Lora *lora = adapter_lora(adapter, module);
        LoraShape shape = shapes ? shapes[i] : (LoraShape){lora->rank, .scale = lora->scale};
        float gain = lora->scale == shape.scale ? 1 : lora->scale / shape.scale;
        fits = !lora->rank || (lora->rank <= shape.rank && isfinite(gain)) ||
               FAIL(error, "%s doesn't fit in rank %d at scale %g", factor_key((Factor){module}).text,
                    shape.rank, shape.scale);
        for (int k = 0; fits && shape.rank && k < 2 * module->matrices; k++) {
            Factor factor = {module, k / 2, k % 2};
            Slice whole = factor_extent(factor, shape.rank);
            tensor_writer_declare(&names, factor_key(factor).text, type == DTYPE_BF16 ? "BF16" : "F32", 2,
                                  (int64_t[]){whole.rows, whole.cols});
            if (lora->rank && is_own_turn(adapter, factor, i + factor.matrix))
                add_slices(map, adapter, factor, values, whole.cols, factor.is_b ? gain : 1);
            values += (int64_t)whole.rows * whole.cols;
        }
    }
    map->header = tensor_writer_header(&names, 0, &map->header_bytes);
    map->file_bytes = map->header_bytes + values * dtype_size(type);
    tensor_writer_free(&names);
    return fits && (map->header || FAIL(error, "out of host memory"));
}

void slice_map_free(SliceMap *map) {
    free(map->header);
    free(map->slices.items);
}

// `values` is dense, and in the file's type.
static bool write_rows(const SliceMap *map, JointFile *file, const FileSlice *slice, const char *values,
                       Error *error) {
    size_t size = dtype_size(map->type), row_bytes = slice->part.cols * size;
    int run = slice->target_pitch == slice->part.cols ? slice->part.rows : 1;
    for (int64_t row = 0; row < slice->part.rows; row += run) {
        int64_t offset = (int64_t)(map->header_bytes + (slice->target + row * slice->target_pitch) * size);
        if (!joint_file_write(file, offset, values + row * row_bytes, run * row_bytes, error)) return false;
    }
    return true;
}

bool slice_map_write(const SliceMap *map, JointFile *file, Device *device, const char *buffer, DType type,
                     Error *error) {
    size_t largest = 0;
    for (size_t i = 0; i < map->slices.count; i++)
        largest = MAX(largest, (size_t)map->slices.items[i].part.rows * map->slices.items[i].part.pitch);
    float *fetched = NEW(float, largest), *converted = NEW(float, largest);
    bool written = world_rank() > 0 || joint_file_write(file, 0, map->header, map->header_bytes, error);
    for (size_t i = 0; written && i < map->slices.count; i++) {
        const FileSlice *slice = &map->slices.items[i];
        FactorPart part = slice->part;
        void *values = (char *)buffer + part.offset * dtype_size(type);
        if (device) {
            RUN(device, download, fetched, values, dtype_size(type) * part.rows * part.pitch);
            values = fetched;
        }
        if (type != map->type || part.pitch != part.cols || slice->gain != 1) {
            convert_rows(tensor_matrix(converted, map->type, part.rows, part.cols),
                         tensor_cols(tensor_matrix(values, type, part.rows, part.pitch), 0, part.cols),
                         slice->gain);
            values = converted;
        }
        written = write_rows(map, file, slice, values, error);
    }
    free(fetched);
    free(converted);
    return written && (!device || device_wait(device, error));
}
