// How a multiplying warp of a chain writes its sums, with a bias and SwiGLU.
//
// Tiles of every shape share this code, since a block that has to fetch new code waits for a microsecond.
#pragma once

#include "kernels/cuda/hopper/chain_plan.cuh"
#include "kernels/cuda/swiglu.cuh"

namespace chained {

// A patch is 32 rows by the warp's 16 columns. A tile has one in each panel, or several one below another.
constexpr int PATCH_ROWS = MAX_NVFP4_ROWS, PATCH_SUMS = PATCH_ROWS / 2;
using Results = float[MAX_ROWS / PATCH_ROWS * PATCH_SUMS];

struct Thread {
    int warp, lane;
};

struct Patch {
    int lane;
    int first_row, first_col; // in the tile
    int rows, cols;           // that the tile has from there on
};

// Logits. Eight lanes write adjacent columns.
__device__ __forceinline__ void write_f32(Results &sums, const Link &link, const Tile &tile,
                                          const Patch &patch) {
    int lane = patch.lane, row = lane % 4 * 2, col = tile.first_col + patch.first_col + lane / 4;
    int rows = patch.rows - row, cols = patch.cols - lane / 4, stride = link.out.row_stride;
    float *to =
        element<float>(link.out, tile.first_row + patch.first_row + row, link.grouped ? 0 : tile.group, col);
    if (link.bias) {
        float bias[2];
        for (int h = 0; h < 2; h++) bias[h] = 8 * h < cols ? __bfloat162float(link.bias[col + 8 * h]) : 0;
#pragma unroll
        for (int i = 0; i < PATCH_SUMS; i++) sums[i] = __fadd_rn(sums[i], bias[i / 2 % 2]);
    }
#pragma unroll
    for (int j = 0; j < PATCH_ROWS / 8; j++, to += 8 * stride)
#pragma unroll
        for (int i = 0; i < 4; i++)
            store_if((8 * j + i % 2 < rows) & (i / 2 * 8 < cols), to + i % 2 * stride + i / 2 * 8,
                     sums[4 * j + i]);
}

// A patch in bf16. Lane l has, in words[2 j + h], rows 8 j + 2 (l % 4) and the next of column 8 h + l / 4.
struct Rounded {
    uint32_t words[PATCH_SUMS / 2];

    // Blocks of 8 x 8 are transposed, so that a lane has two pairs of adjacent columns in one row.
    __device__ void store(bf16 *corner, int stride, const Patch &patch) const {
        int lane = patch.lane, rows = patch.rows - lane / 4;
        bf16 *to = corner + lane / 4 * stride + lane % 4 * 2;
#pragma unroll
        for (int i = 0; i < PATCH_SUMS / 2; i++) {
            if (i == 2 && patch.rows <= 8) return;
            uint32_t pair = transpose_matrix(words[i]);
            if ((i / 2 * 8 < rows) & (i % 2 * 8 < patch.cols))
                __stcg(reinterpret_cast<uint32_t *>(to + i / 2 * 8 * stride + i % 2 * 8), pair);
        }
    }

    __device__ void add_bias(const bf16 *biases, const Patch &patch) {
        for (int h = 0; h < 2; h++) {
            float bias = 8 * h < patch.cols ? __bfloat162float(biases[8 * h + patch.lane / 4]) : 0;
#pragma unroll
            for (int i = h; i < PATCH_SUMS / 2; i += 2)
                words[i] = pack_bf16(unpack_bf16(words[i]).x + bias, unpack_bf16(words[i]).y + bias);
        }
    }

    // SwiGLU, of which these are the ups. Their gates start at `col` of the slot's row at `gate_row`, and
    // lane r has row r's weight.
    template <typename Swiglu>
    __device__ void activate(uint32_t gate_row, int col, const Patch &patch, float row_weight,
                             Swiglu swiglu) {
        int lane = patch.lane;
        gate_row += (lane / 16 * 8 + lane % 8) * ROW_BYTES;
        uint32_t gates[4];
#pragma unroll
        for (int j = 0; j < PATCH_ROWS / 8 && 8 * j < patch.rows; j++) {
            if (j % 2 == 0)
                load_matrices<true>(gates, swizzled_in(gate_row + j * ALIGNMENT, col / 8 + lane / 8 % 2));
            float weights[2];
            for (int i = 0; i < 2; i++)
                weights[i] = __shfl_sync(ALL_LANES, row_weight, 8 * j + lane % 4 * 2 + i);
            for (int h = 0; h < 2; h++) {
                float2 gate = unpack_bf16(gates[j % 2 * 2 + h]), up = unpack_bf16(words[2 * j + h]);
                words[2 * j + h] =
                    pack_bf16(swiglu(gate.x, up.x, weights[0]), swiglu(gate.y, up.y, weights[1]));
            }
        }
    }
};

__device__ __forceinline__ void write_tile(Results &sums, Cursor &cursor, const Link &link, const Tile &tile,
                                           Thread thread, float row_weight) {
    const Tensor out = link.out;
    const bf16 *bias = link.bias;
    bf16 *hidden = tile.rows ? link.hidden : nullptr;
    int head = link.grouped ? 0 : tile.group, width = link.width;
    Patch patch = {thread.lane, 0, 16 * thread.warp, tile.rows,
                   min(width, out.cols - tile.first_col) - 16 * thread.warp};
    Slot gates = {};
    if (hidden) {
        gates = cursor.take(tile, link.terms[GATE]);
        mbarrier_wait(gates.filled, gates.lap);
    }
#pragma unroll 1
    while (patch.cols > 0) {
        int row = tile.first_row + patch.first_row, col = tile.first_col + patch.first_col;
        if (out.type == DTYPE_F32) {
            write_f32(sums, link, tile, patch);
        } else {
            Rounded rounded;
#pragma unroll
            for (int i = 0; i < PATCH_SUMS / 2; i++)
                rounded.words[i] = pack_bf16(sums[2 * i], sums[2 * i + 1]);
            if (bias) rounded.add_bias(bias + tile.group * link.bias_stride + col, patch);
            rounded.store(element(out, row, head, col), out.row_stride, patch);
            if (hidden) {
                int gate_row = patch.first_col / STEP * tile.step_rows + patch.first_row;
                auto activate = [&](auto swiglu) {
                    rounded.activate(gates.input + gate_row * ROW_BYTES, col % STEP, patch, row_weight,
                                     swiglu);
                };
                if (Clamp clamp = link.clamp; clamp.limit > 0)
                    activate(
                        [=](float gate, float up, float) { return clamped_swiglu_value(gate, up, clamp); });
                else
                    activate(
                        [](float gate, float up, float weight) { return swiglu_value(gate, up, weight); });
                rounded.store(hidden + int64_t(row) * link.hidden_stride + col, link.hidden_stride, patch);
            }
        }
        if (width == MAX_WIDTH)
            patch.first_col += PANEL, patch.cols -= PANEL;
        else
            patch.first_row += PATCH_ROWS, patch.rows -= PATCH_ROWS;
        if (patch.cols <= 0 || patch.rows <= 0) break;
#pragma unroll
        for (int i = PATCH_SUMS; i < MAX_ROWS / 2; i++) sums[i - PATCH_SUMS] = sums[i];
    }
    if (hidden) mbarrier_arrive(gates.emptied);
}

} // namespace chained
