#include "host/adapter/factors.h"

#include "kernels/numbers.h"

static bool is_shared(const Adapter *adapter, Factor factor) {
    return factor_is_shared(adapter, factor.module, factor.is_b);
}

Slice held_block(const Adapter *adapter, Factor factor, Slice held) {
    int rank = adapter_lora(adapter, factor.module)->rank;
    bool elsewhere = factor.matrix < held.first_matrix || factor.matrix >= held.first_matrix + held.matrices;
    if (elsewhere && !is_shared(adapter, factor)) return (Slice){0};
    if (factor.is_b) return (Slice){.first_row = held.first_row, .rows = held.rows, .cols = rank};
    return (Slice){.rows = rank, .first_col = held.first_col, .cols = held.cols};
}

int factor_part_count(Factor factor) {
    int count = 0;
    for (int i = 0; i < factor.module->part_count; i++) count += linear_slices(&factor.module->parts[i]);
    return factor.is_b ? count : 1;
}

FactorPart factor_part(const Adapter *adapter, Factor factor, int index) {
    const Linear *linear = factor.module->parts;
    for (; index >= linear_slices(linear); linear++) index -= linear_slices(linear);
    const Lora *lora = &adapter->loras[linear->id];
    FactorOffsets start = adapter->offsets[linear->id];
    size_t matrix = is_shared(adapter, factor) ? 0 : factor.matrix - factor.module->held.first_matrix;
    Weight a = lora->a, b = lora->b;
    if (!factor.is_b) return (FactorPart){start.a + matrix * a.rows * a.cols, a.cols, 0, lora->rank, a.cols};
    return (FactorPart){start.b + (matrix * linear_slices(linear) + index) * b.rows * b.cols, b.cols,
                        linear->first_row + index * linear->row_step, b.rows, lora->rank};
}

static void convert_row(void *out, DType out_type, const void *in, DType in_type, size_t count, float gain) {
    const float *in_full = in;
    const uint16_t *in_half = in;
    float *out_full = out;
    uint16_t *out_half = out;
    if (out_type == in_type && gain == 1) {
        memcpy(out, in, count * dtype_size(in_type));
    } else if (out_type == DTYPE_F32) {
#pragma omp simd
        for (size_t i = 0; i < count; i++)
            out_full[i] = gain * (in_type == DTYPE_F32 ? in_full[i] : bf16_decode(in_half[i]));
    } else {
#pragma omp simd
        for (size_t i = 0; i < count; i++)
            out_half[i] = bf16_encode(gain * (in_type == DTYPE_F32 ? in_full[i] : bf16_decode(in_half[i])));
    }
}

void convert_rows(Tensor out, Tensor in, float gain) {
    for (int row = 0; row < in.rows; row++)
        convert_row(tensor_at(out, row, 0, 0), out.type, tensor_at(in, row, 0, 0), in.type, in.cols, gain);
}

void move_factor(const Adapter *adapter, BufferKind kind, Direction direction, Factor factor, float *host) {
    Device *device = &adapter->model->device;
    DType type = buffer_type(adapter, kind);
    for (int i = 0; i < factor_part_count(factor); i++) {
        FactorPart part = factor_part(adapter, factor, i);
        size_t bytes = dtype_size(type) * part.rows * part.pitch;
        char *held = (char *)adapter->buffers[kind] + part.offset * dtype_size(type);
        Tensor staged =
            tensor_cols(tensor_matrix(NEW(char, bytes), type, part.rows, part.pitch), 0, part.cols);
        Tensor dense =
            tensor_matrix(host + (size_t)part.first_row * part.cols, DTYPE_F32, part.rows, part.cols);
        if (direction == TO_HOST) {
            RUN(device, download, staged.data, held, bytes);
            convert_rows(dense, staged, 1);
        } else {
            convert_rows(staged, dense, 1);
            RUN(device, upload, held, staged.data, bytes);
        }
        free(staged.data);
    }
}
