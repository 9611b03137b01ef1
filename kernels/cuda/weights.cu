// Making weights: seeded noise, quantizing to NVFP4, and storing it in the GPU's layout.
#include "kernels/cuda/lines.cuh"
#include "kernels/cuda/nvfp4_layout.cuh"

namespace {

void fill_noise(Backend *backend, Tensor out, uint64_t seed, float deviation) {
    for_weight_lines(backend, "fill_noise", out, [=] __device__(Line line) {
        for (int col : line.columns<1>(out.cols))
            write_element(out, line, col, deviation * noise_bell(seed, uint64_t(line.row) * out.cols + col));
    });
}

void nvfp4_quantize(Backend *backend, uint8_t *codes, uint8_t *scales, Tensor in, float tensor_scale) {
    for_weight_lines(backend, "nvfp4_quantize", in, [=] __device__(Line line) {
        for (int col : line.columns<NVFP4_BLOCK>(in.cols)) {
            float values[NVFP4_BLOCK];
            load_any16(values, in, line, col);
            int64_t at = int64_t(line.row) * in.cols + col;
            scales[at / NVFP4_BLOCK] = nvfp4_encode_block(codes + at / 2, values, tensor_scale);
        }
    });
}

size_t nvfp4_bytes(int rows, int cols) {
    return size_t(ceil_div(rows, nvfp4::TILE)) * ceil_div(cols, nvfp4::TILE) * nvfp4::TILE_BYTES;
}

__global__ void store_tiles(uint8_t *tiles, const uint8_t *codes, const uint8_t *scales, int rows, int cols) {
    nvfp4::RowPair pair(cols);
    uint8_t *tile = tiles + size_t(blockIdx.x) * nvfp4::TILE_BYTES;

    uint32_t units[4] = {}; // two in each
    for (int h = 0; h < 2; h++) {
        int row = pair.first_row + 8 * h;
        int64_t at = int64_t(row) * cols + pair.col;
        uint8_t scale = row < rows && pair.col < cols ? scales[at / NVFP4_BLOCK] : 0;
        tile[pair.scale_offset(h)] = nvfp4::encode_scale(scale);
        if (scale == 0) continue;
#pragma unroll
        for (int c = 0; c < NVFP4_BLOCK; c++) {
            uint32_t code = codes[at / 2 + c / 2] >> c % 2 * 4 & 15;
            units[c % 8 / 2] |= nvfp4::encode_corner(c / 8 * 2 + h, code) << c % 2 * 16;
        }
    }
    *reinterpret_cast<uint4 *>(tile + pair.units_offset()) = {units[0], units[1], units[2], units[3]};
}

void nvfp4_store(Backend *backend, Weight weight, int index, const uint8_t *codes, const uint8_t *scales) {
    CudaBackend &gpu = cuda(backend);
    size_t bytes = nvfp4_bytes(weight.rows, weight.cols);
    uint8_t *tiles = static_cast<uint8_t *>(weight.data) + index * bytes;
    store_tiles<<<bytes / nvfp4::TILE_BYTES, nvfp4::RowPair::IN_TILE, 0, gpu.stream>>>(
        tiles, codes, scales, weight.rows, weight.cols);
    gpu.check_launch("nvfp4_store");
}

} // namespace

void cuda_add_weight_ops(BackendOps &ops) {
    ops.fill_noise = fill_noise;
    ops.nvfp4_quantize = nvfp4_quantize;
    ops.nvfp4_bytes = nvfp4_bytes;
    ops.nvfp4_store = nvfp4_store;
}
