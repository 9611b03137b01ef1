// Quantizing a matmul's input.
#include "kernels/cuda/lines.cuh"
#include "kernels/cuda/w4a4/w4a4.cuh"
#include "kernels/numbers.h"

namespace {

__device__ float tensor_scale_of(const Tensor &in, Line line, const float *given) {
    if (given) return *given;
    float largest = 0;
    for (int col : line.columns(in.cols)) {
        Float8 x = load8(line.at(in, col));
        for (int i = 0; i < 8; i++) largest = fmaxf(largest, fabsf(x[i]));
    }
    return nvfp4_tensor_scale(line.reduce(largest, Max()));
}

// The row's group, or `groups` if it is in none.
__device__ int group_of(int row, RowStarts starts, int groups) {
    int first = 0;
    for (int last = starts ? groups : 0; first < last;) {
        int middle = (first + last) / 2;
        row < starts[middle + 1] ? last = middle : first = middle + 1;
    }
    return first;
}

} // namespace

void round_inputs(CudaBackend &gpu, Tensor out, const Matmul &p, const float *input_scales) {
    for_lines(&gpu, "W4A4's rounding", out, [=] __device__(Line line) {
        int group = group_of(line.row, p.row_starts, p.weight.count);
        if (group == p.weight.count) return;
        float tensor_scale = tensor_scale_of(p.in, line, input_scales ? input_scales + group : nullptr);
        for (int col : line.columns<NVFP4_BLOCK>(out.cols)) {
            float values[NVFP4_BLOCK];
            load_any16(values, p.in, line, col);
            nvfp4_round_block(values, values, tensor_scale);
            for (int half = 0; half < NVFP4_BLOCK; half += 8) {
                Float8 x;
                for (int i = 0; i < 8; i++) x[i] = values[half + i];
                store8(line.at(out, col + half), x);
            }
        }
    });
}

void pack_inputs(Backend *backend, PackedRows out, Tensor in, const float *input_scale) {
    backend->ops->zero(backend, out.scales, swizzled_scale_bytes(in.rows, in.cols));
    for_lines(backend, "nvfp4_pack", in, [=] __device__(Line line) {
        float tensor_scale = tensor_scale_of(in, line, input_scale);
        if (line.member == 0) out.tensor_scales[line.row] = tensor_scale;
        for (int col : line.columns<NVFP4_BLOCK>(in.cols)) {
            float values[NVFP4_BLOCK];
            alignas(8) uint8_t codes[NVFP4_BLOCK / 2];
            load_any16(values, in, line, col);
            out.scales[swizzled_scale_offset(line.row, col, in.cols)] =
                nvfp4_encode_block(codes, values, tensor_scale);
            memcpy(__builtin_assume_aligned(out.codes + (int64_t(line.row) * in.cols + col) / 2, 8), codes,
                   sizeof codes);
        }
    });
}
