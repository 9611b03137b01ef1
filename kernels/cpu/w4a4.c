// Matmuls whose input is quantized to NVFP4 too.
#include "kernels/cpu/context.h"
#include "kernels/numbers.h"

static float tensor_scale_of(const float *values, int count, const float *given) {
    if (given) return *given;
    float most = 0;
    for (int i = 0; i < count; i++) most = fmaxf(most, fabsf(values[i]));
    return nvfp4_tensor_scale(most);
}

static void round_rows(Tensor out, Tensor in, int first, int end, const float *input_scale) {
    PARALLEL_FOR(8L * (end - first) * in.cols)
    for (int row = first; row < end; row++) {
        const float *values = floats_at(in, row, 0);
        float tensor_scale = tensor_scale_of(values, in.cols, input_scale);
        for (int col = 0; col < in.cols; col += NVFP4_BLOCK)
            nvfp4_round_block(floats_at(out, row, 0) + col, values + col, tensor_scale);
    }
}

static void w4a4_matmul(Backend *backend, const Matmul *p, const float *input_scales, Tensor room) {
    for (int g = 0; g < p->weight.count; g++)
        round_rows(room, p->in, p->row_starts ? p->row_starts[g] : 0,
                   p->row_starts ? p->row_starts[g + 1] : p->in.rows, input_scales ? input_scales + g : NULL);
    Matmul rounded = *p;
    rounded.in = room;
    backend->ops->matmul(backend, &rounded);
}

static void nvfp4_pack(Backend *backend, PackedRows out, Tensor in, const float *input_scale) {
    (void)backend;
    memset(out.scales, 0, swizzled_scale_bytes(in.rows, in.cols));
    for (int row = 0; row < in.rows; row++) {
        const float *values = floats_at(in, row, 0);
        out.tensor_scales[row] = tensor_scale_of(values, in.cols, input_scale);
        for (int col = 0; col < in.cols; col += NVFP4_BLOCK)
            out.scales[swizzled_scale_offset(row, col, in.cols)] = nvfp4_encode_block(
                out.codes + ((size_t)row * in.cols + col) / 2, values + col, out.tensor_scales[row]);
    }
}

void cpu_add_w4a4_ops(BackendOps *ops) {
    ops->w4a4_matmul = w4a4_matmul;
    ops->nvfp4_pack = nvfp4_pack;
}
