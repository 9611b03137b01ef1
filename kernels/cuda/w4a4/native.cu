// W4A4 through cuBLASLt's block-scaled matmul. That has no groups, and wants its own layout, so the matrices
// take turns: each is laid out in scratch memory just before its rows meet it.
#include <algorithm>
#include <vector>

#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/lines.cuh"
#include "kernels/cuda/nvfp4_layout.cuh"
#include "kernels/cuda/w4a4/w4a4.cuh"

namespace {

// The inverse of weights.cu's store_tiles, with the same threads.
__global__ void unstore_tiles(PackedRows out, const uint8_t *tiles, int rows, int cols) {
    nvfp4::RowPair pair(cols);
    const uint8_t *tile = tiles + size_t(blockIdx.x) * nvfp4::TILE_BYTES;
    uint4 stored = *reinterpret_cast<const uint4 *>(tile + pair.units_offset());
    const uint32_t units[4] = {stored.x, stored.y, stored.z, stored.w};
    for (int h = 0; h < 2; h++) {
        int row = pair.first_row + 8 * h;
        if (row >= rows || pair.col >= cols) return;
        uint64_t codes = 0;
#pragma unroll
        for (int c = 0; c < NVFP4_BLOCK; c++)
            codes |= uint64_t(nvfp4::corner_code(c / 8 * 2 + h, units[c % 8 / 2] >> c % 2 * 16)) << 4 * c;
        *reinterpret_cast<uint64_t *>(out.codes + (int64_t(row) * cols + pair.col) / 2) = codes;
        out.scales[swizzled_scale_offset(row, pair.col, cols)] =
            nvfp4::scale_e4m3(tile[pair.scale_offset(h)]);
    }
}

__device__ void read_block(float *values, const PackedRows &packed, int row, int col, int cols) {
    nvfp4_decode_block(values, packed.codes + (int64_t(row) * cols + col) / 2,
                       packed.scales[swizzled_scale_offset(row, col, cols)], 1);
}

// What cuBLASLt is to compute, slowly, so that a GPU without FP4 can test everything around that call.
void simulated_matmul(CudaBackend &gpu, Tensor out, PackedRows in, PackedRows weight, int cols) {
    for_lines(&gpu, "the simulated FP4 matmul", out, [=] __device__(Line line) {
        for (int output : line.columns<1>(out.cols)) {
            float sum = 0, x[NVFP4_BLOCK], w[NVFP4_BLOCK];
            for (int col = 0; col < cols; col += NVFP4_BLOCK) {
                read_block(x, in, line.row, col, cols);
                read_block(w, weight, output, col, cols);
                for (int i = 0; i < NVFP4_BLOCK; i++) sum += x[i] * w[i];
            }
            write_element(out, line, output, sum);
        }
    });
}

void apply_tensor_scales(CudaBackend &gpu, Tensor out, const float *of_rows, const float *of_weight,
                         float scale) {
    for_lines(&gpu, "W4A4's tensor scales", out, [=] __device__(Line line) {
        float factor = of_rows[line.row] * *of_weight * scale;
        for (int col : line.columns(out.cols)) {
            Float8 x = load8(line.at(out, col));
            for (int i = 0; i < 8; i++) x[i] *= factor;
            store8(line.at(out, col), x);
        }
    });
}

// Takes room for the rows from `memory`, at the offset `used`.
PackedRows take_packed(uint8_t *memory, size_t &used, int rows, int cols) {
    auto take = [&](size_t bytes) {
        size_t start = used;
        used += ceil_div<size_t>(bytes, 256) * 256;
        return memory ? memory + start : nullptr;
    };
    return {take(size_t(rows) * cols / 2), take(swizzled_scale_bytes(rows, cols)),
            reinterpret_cast<float *>(take(rows * sizeof(float)))};
}

void add_low_term(CudaBackend &gpu, Tensor out, Tensor low, Weight stack, int matrix) {
    Matmul term = {out, low, stack};
    term.weight.count = 1;
    if (stack.count > 1)
        term.weight.data = static_cast<bf16 *>(stack.data) + int64_t(matrix) * stack.rows * stack.cols;
    term.scale = 1;
    term.accumulate = true;
    gpu.ops->matmul(&gpu, &term);
}

} // namespace

bool native_matmul(CudaBackend &gpu, const Matmul &p, const float *input_scales) {
    const Weight &w = p.weight;
    std::vector<int32_t> starts(w.count + 1, p.in.rows);
    starts[0] = 0;
    if (p.row_starts) gpu.ops->download(&gpu, starts.data(), p.row_starts, starts.size() * sizeof starts[0]);
    int most_rows = 0;
    for (int g = 0; g < w.count; g++) most_rows = std::max(most_rows, starts[g + 1] - starts[g]);

    size_t bytes = 0, used = 0, matrix_bytes = gpu.ops->nvfp4_bytes(w.rows, w.cols);
    for (int rows : {most_rows, w.rows}) take_packed(nullptr, bytes, rows, w.cols);
    auto *memory = static_cast<uint8_t *>(gpu.scratch(bytes));
    if (!memory || gpu.failed) return false;
    PackedRows in = take_packed(memory, used, most_rows, w.cols),
               weight = take_packed(memory, used, w.rows, w.cols);
    gpu.ops->zero(&gpu, weight.scales, swizzled_scale_bytes(w.rows, w.cols));

    for (int g = 0; g < w.count; g++) {
        int first = starts[g], rows = starts[g + 1] - first;
        if (!rows) continue;
        Tensor out = tensor_rows(p.out, first, rows);
        pack_inputs(&gpu, in, tensor_rows(p.in, first, rows), input_scales ? input_scales + g : nullptr);
        launch(gpu, "W4A4's weights", unstore_tiles, matrix_bytes / nvfp4::TILE_BYTES,
               nvfp4::RowPair::IN_TILE, 0, weight, static_cast<const uint8_t *>(w.data) + g * matrix_bytes,
               w.rows, w.cols);
        if (gpu.fp4 == Fp4::SIMULATED)
            simulated_matmul(gpu, out, in, weight, w.cols);
        else if (!cublas_fp4_matmul(gpu, out, in, weight, w.cols))
            return false;
        apply_tensor_scales(gpu, out, in.tensor_scales, w.tensor_scales + g, p.scale);
        if (tensor_present(p.low)) add_low_term(gpu, out, tensor_rows(p.low, first, rows), p.low_weight, g);
    }
    return true;
}
