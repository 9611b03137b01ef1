#include "host/adapter/factors.h"

#include "host/dist/world.h"
#include "host/model/shard.h"
#include "kernels/numbers.h"

static bool is_shared(const Adapter *adapter, Factor factor) {
    return factor_is_shared(adapter, factor.module, factor.is_b);
}

Slice whole_factor(const Adapter *adapter, Factor factor) {
    return factor_extent(factor, adapter_lora(adapter, factor.module)->rank);
}

Slice held_block(const Adapter *adapter, Factor factor, Slice held) {
    int rank = adapter_lora(adapter, factor.module)->rank;
    bool elsewhere = factor.matrix < held.first_matrix || factor.matrix >= held.first_matrix + held.matrices;
    if (elsewhere && !is_shared(adapter, factor)) return (Slice){0};
    if (factor.is_b) return (Slice){.first_row = held.first_row, .rows = held.rows, .cols = rank};
    return (Slice){.rows = rank, .first_col = held.first_col, .cols = held.cols};
}

// Moves between dense rows of host floats and a matrix on the device.
static void move_rows(Device *device, Direction direction, float *host, Tensor matrix) {
    size_t bytes = matrix.rows * matrix.row_stride * dtype_size(matrix.type);
    Tensor staged = matrix;
    staged.data = NEW(char, bytes);
    if (direction == TO_HOST) RUN(device, download, staged.data, matrix.data, bytes);
    for (int row = 0; row < matrix.rows; row++, host += matrix.cols) {
        void *stored = tensor_at(staged, row, 0, 0);
        uint16_t *halves = stored;
        if (matrix.type == DTYPE_F32)
            memcpy(direction == TO_HOST ? host : stored, direction == TO_HOST ? stored : host,
                   matrix.cols * sizeof *host);
        else if (direction == TO_HOST)
            for (int i = 0; i < matrix.cols; i++) host[i] = bf16_decode(halves[i]);
        else
            for (int i = 0; i < matrix.cols; i++) halves[i] = bf16_encode(host[i]);
    }
    if (direction == TO_DEVICE) RUN(device, upload, matrix.data, staged.data, bytes);
    free(staged.data);
}

// Matrix `index` of a factor's stack, which starts at `offset` in the buffer.
static Tensor factor_matrix(const Adapter *adapter, BufferKind kind, Weight stack, size_t offset,
                            size_t index) {
    DType type = buffer_type(adapter, kind);
    offset += index * stack.rows * stack.cols;
    return tensor_matrix((char *)adapter->buffers[kind] + offset * dtype_size(type), type, stack.rows,
                         stack.cols);
}

void move_factor(const Adapter *adapter, BufferKind kind, Direction direction, Factor factor, float *host) {
    Device *device = &adapter->model->device;
    const Module *module = factor.module;
    int rank = adapter_lora(adapter, module)->rank;
    size_t matrix = is_shared(adapter, factor) ? 0 : factor.matrix - module->held.first_matrix;
    if (!factor.is_b) {
        int id = module->parts[0].id;
        Tensor a = factor_matrix(adapter, kind, adapter->loras[id].a, adapter->offsets[id].a, matrix);
        move_rows(device, direction, host, tensor_rows(a, 0, rank));
        return;
    }
    for (const Linear *linear = module->parts; linear < module->parts + module->part_count; linear++) {
        for (int i = 0; i < linear_slices(linear); i++) {
            Tensor b = factor_matrix(adapter, kind, adapter->loras[linear->id].b,
                                     adapter->offsets[linear->id].b, matrix * linear_slices(linear) + i);
            size_t first_row = linear->first_row + (size_t)i * linear->row_step;
            move_rows(device, direction, host + first_row * rank, tensor_cols(b, 0, rank));
        }
    }
}

// The block that a rank sends: the one it holds, if it is the first of its holders.
static Slice sent_block(const Adapter *adapter, Factor factor, const Mesh *mesh) {
    bool first = mesh->groups[factor_holders(adapter, factor.module, factor.is_b)].place.index == 0;
    return first ? held_block(adapter, factor, module_slice(factor.module, mesh)) : (Slice){0};
}

float *gather_factor(const Adapter *adapter, BufferKind kind, Factor factor) {
    const Mesh *mesh = &adapter->model->mesh;
    Slice block = sent_block(adapter, factor, mesh), size = whole_factor(adapter, factor);
    float *own = NEW(float, (size_t)block.rows *block.cols),
          *whole = NEW(float, (size_t)size.rows *size.cols);
    if (block.rows) move_factor(adapter, kind, TO_HOST, factor, own);
    float *blocks = world_gather(own, sizeof(float) * block.rows * block.cols, NULL), *next = blocks;
    for (int rank = 0; rank < world_size(); rank++) {
        Mesh other = mesh_place(mesh->sizes, rank);
        block = sent_block(adapter, factor, &other);
        for (size_t row = block.first_row; row < (size_t)block.first_row + block.rows;
             row++, next += block.cols)
            memcpy(whole + row * size.cols + block.first_col, next, block.cols * sizeof *next);
    }
    free(own);
    free(blocks);
    return whole;
}
