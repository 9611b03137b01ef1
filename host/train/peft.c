#include "host/train/peft.h"

#include "host/dist/world.h"
#include "host/io/safetensors_writer.h"
#include "host/model/shard.h"
#include "kernels/numbers.h"

// One tensor of the file: A [rank, module cols] or B [module rows, rank].
typedef struct {
    const Module *module;
    int matrix;
    bool is_b, is_shared; // a shared factor is in the file once for each expert
    int rows, cols;
} Factor;

typedef ARRAY(Factor) Factors;

static Name factor_key(Factor factor) {
    return module_name(factor.module, factor.matrix, "base_model.model.",
                       factor.is_b ? ".lora_B.weight" : ".lora_A.weight");
}

static Factors list_factors(const Adapter *adapter) {
    Factors factors = {0};
    for (size_t i = 0; i < adapter->model->modules.count; i++) {
        const Module *module = adapter->model->modules.items[i];
        for (int matrix = 0; adapter_targets(adapter, module) && matrix < module->matrices; matrix++) {
            ARRAY_PUSH(factors, (Factor){module, matrix, false, factor_is_shared(adapter, module, false),
                                         adapter->shape.rank, module->cols});
            ARRAY_PUSH(factors, (Factor){module, matrix, true, factor_is_shared(adapter, module, true),
                                         module->rows, adapter->shape.rank});
        }
    }
    return factors;
}

// The block of a factor that a rank holds. It has no rows if the expert is another rank's.
static Slice held_block(Factor factor, Slice held) {
    bool elsewhere = factor.matrix < held.first_matrix || factor.matrix >= held.first_matrix + held.matrices;
    if (elsewhere && !factor.is_shared) return (Slice){0};
    if (factor.is_b) return (Slice){.first_row = held.first_row, .rows = held.rows, .cols = factor.cols};
    return (Slice){.rows = factor.rows, .first_col = held.first_col, .cols = held.cols};
}

typedef enum { TO_DEVICE, TO_HOST } Direction;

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

// `host` is the held block.
static void move_factor(const Adapter *adapter, BufferKind kind, Direction direction, Factor factor,
                        float *host) {
    Device *device = &adapter->model->device;
    const Module *module = factor.module;
    size_t matrix = factor.is_shared ? 0 : factor.matrix - module->held.first_matrix;
    if (!factor.is_b) {
        int id = module->parts[0].id;
        Tensor a = factor_matrix(adapter, kind, adapter->loras[id].a, adapter->offsets[id].a, matrix);
        move_rows(device, direction, host, tensor_rows(a, 0, factor.rows));
        return;
    }
    for (const Linear *linear = module->parts; linear < module->parts + module->part_count; linear++) {
        for (int i = 0; i < linear_slices(linear); i++) {
            Tensor b = factor_matrix(adapter, kind, adapter->loras[linear->id].b,
                                     adapter->offsets[linear->id].b, matrix * linear_slices(linear) + i);
            size_t first_row = linear->first_row + (size_t)i * linear->row_step;
            move_rows(device, direction, host + first_row * factor.cols, tensor_cols(b, 0, factor.cols));
        }
    }
}

bool peft_find_targets(bool *targeted, const Model *model, const char *path, Error *error) {
    TensorFiles *files = tensor_files_open(path, error);
    if (!files) return world_agree(false, error);
    bool any = false;
    for (size_t i = 0; i < model->modules.count; i++) {
        const Module *module = model->modules.items[i];
        for (int matrix = 0; role_takes_adapter(module->role) && matrix < module->matrices; matrix++)
            targeted[i] |= tensor_files_find(files, factor_key((Factor){module, matrix}).text) != NULL;
        any |= targeted[i];
    }
    if (!any)
        error_set(error, "%s has no key that matches this model; its first is %s", path,
                  files->tensors.count ? files->tensors.items[0].name : "missing");
    tensor_files_close(files);
    return world_agree(any, error);
}

typedef enum { CHECK, STORE, AUDIT } Reading;

// Whether the device holds these values for the factor, to within its buffer's rounding.
static bool device_holds(const Adapter *adapter, BufferKind kind, Factor factor, const float *values,
                         size_t count) {
    float *held = NEW(float, count);
    move_factor(adapter, kind, TO_HOST, factor, held);
    bool equal = true, rounded = buffer_type(adapter, kind) == DTYPE_BF16;
    for (size_t i = 0; i < count; i++)
        equal &= held[i] == (rounded ? bf16_decode(bf16_encode(values[i])) : values[i]);
    free(held);
    return equal;
}

static bool read_factor(const Adapter *adapter, BufferKind kind, Reading reading, TensorFiles *files,
                        Factor factor, Error *error) {
    const StoredTensor *tensor =
        tensor_files_take(files, factor_key(factor).text, factor.rows, factor.cols, error);
    Slice held = held_block(factor, factor.module->held);
    if (!tensor || !held.rows) return tensor != NULL;
    StoredTensor block = stored_block(tensor, held.first_row, held.rows, held.first_col, held.cols);
    float *values = tensor_files_read_floats(files, &block, error);
    if (!values) return false;
    if (reading == STORE) move_factor(adapter, kind, TO_DEVICE, factor, values);
    bool sound = reading != AUDIT ||
                 device_holds(adapter, kind, factor, values, (size_t)held.rows * held.cols) ||
                 FAIL(error, "load audit: %s in device memory isn't that of %s", tensor->name, files->path);
    free(values);
    return sound;
}

static bool read_factors(const Adapter *adapter, BufferKind kind, Reading reading, const char *path,
                         Error *error) {
    TensorFiles *files = tensor_files_open(path, error);
    if (!files) return false;
    Factors factors = list_factors(adapter);
    bool read = true;
    for (size_t i = 0; read && i < factors.count; i++)
        read = read_factor(adapter, kind, reading, files, factors.items[i], error);
    for (size_t i = 0; read && i < files->tensors.count; i++)
        read = files->tensors.items[i].used ||
               FAIL(error, "%s: the key %s matches no attention or MLP module of the adapter", path,
                    files->tensors.items[i].name);
    free(factors.items);
    tensor_files_close(files);
    return read;
}

bool peft_check(const Adapter *adapter, const char *path, Error *error) {
    return world_agree(read_factors(adapter, MASTERS, CHECK, path, error), error);
}

// The audit comes after every store, so it sees a factor that another overwrote.
bool peft_read(Adapter *adapter, BufferKind kind, const char *path, Error *error) {
    if (!adapter_require(adapter, kind, error)) return false;
    bool read =
        read_factors(adapter, kind, STORE, path, error) && read_factors(adapter, kind, AUDIT, path, error);
    if (kind == MASTERS) adapter_round_masters(adapter);
    return world_agree(read && device_wait(&adapter->model->device, error), error);
}

// The block that a rank sends: the one it holds, if it is the first of its holders.
static Slice sent_block(const Adapter *adapter, Factor factor, const Mesh *mesh) {
    bool first = mesh->groups[factor_holders(adapter, factor.module, factor.is_b)].place.index == 0;
    return first ? held_block(factor, module_slice(factor.module, mesh)) : (Slice){0};
}

// The whole factor, to be freed.
static float *gather_factor(const Adapter *adapter, BufferKind kind, Factor factor) {
    const Mesh *mesh = &adapter->model->mesh;
    Slice block = sent_block(adapter, factor, mesh);
    float *own = NEW(float, (size_t)block.rows *block.cols),
          *whole = NEW(float, (size_t)factor.rows *factor.cols);
    if (block.rows) move_factor(adapter, kind, TO_HOST, factor, own);
    float *blocks = world_gather(own, sizeof(float) * block.rows * block.cols, NULL), *next = blocks;
    for (int rank = 0; rank < world_size(); rank++) {
        Mesh other = mesh_place(mesh->sizes, rank);
        block = sent_block(adapter, factor, &other);
        for (size_t row = block.first_row; row < (size_t)block.first_row + block.rows;
             row++, next += block.cols)
            memcpy(whole + row * factor.cols + block.first_col, next, block.cols * sizeof *next);
    }
    free(own);
    free(blocks);
    return whole;
}

static bool write_factor(TensorWriter *writer, const Adapter *adapter, BufferKind kind, Factor factor,
                         DType type, Error *error) {
    size_t count = (size_t)factor.rows * factor.cols;
    float *values = gather_factor(adapter, kind, factor);
    uint16_t *halves = NEW(uint16_t, count);
    for (size_t i = 0; type == DTYPE_BF16 && i < count; i++) halves[i] = bf16_encode(values[i]);
    bool written =
        world_agree(device_wait(&adapter->model->device, error), error) &&
        world_agree(world_rank() > 0 ||
                        tensor_writer_append(writer, type == DTYPE_BF16 ? (void *)halves : values, error),
                    error);
    free(values);
    free(halves);
    return written;
}

bool peft_write(const Adapter *adapter, BufferKind kind, const char *path, DType type, Error *error) {
    TensorWriter writer = {.path = path};
    Factors factors = list_factors(adapter);
    for (size_t i = 0; i < factors.count; i++) {
        Factor factor = factors.items[i];
        tensor_writer_declare(&writer, factor_key(factor).text, type == DTYPE_BF16 ? "BF16" : "F32", 2,
                              (int64_t[]){factor.rows, factor.cols});
    }
    bool written = true;
    for (size_t i = 0; written && i < factors.count; i++)
        written = write_factor(&writer, adapter, kind, factors.items[i], type, error);
    free(factors.items);
    tensor_writer_free(&writer);
    return written;
}
