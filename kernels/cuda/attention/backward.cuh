// What the kernels of attention's backward pass hand to each other. attention.cu plans it.
#pragma once

#include "kernels/cuda/attention/key_terms.cuh"
#include "kernels/cuda/attention/tile.cuh"

// Without a selection, the keys' gradient is summed within spans of this many bands, then over the spans.
constexpr int SPAN_BANDS = 64;

// The backward pass over some rows. The queries' kernel leaves each block's probabilities and score gradients
// in bf16, and the keys' gradient is a plain matmul over those.
struct BackwardPass {
    Attention attention;
    Tensor d_queries, d_keys, d_values, d_out;
    Tiling tiling;
    int blocks; // attention_score_blocks
    Bands bands, spans;
    bf16 *saved; // [bands, band_tiles, key_heads, blocks, 2, lines, 64]

    enum Saved { D_SCORES, PROBABILITIES };

    __device__ int saved_block_stride() const {
        return 2 * tiling.lines() * PANEL;
    }

    // Where a block of keys is among the saved ones.
    __device__ int saved_block(int block) const {
        return attention.window ? block & (blocks - 1) : block;
    }

    // A tile's line in block 0.
    __device__ bf16 *saved_line(const Tile &tile, Saved which, int line) const {
        int64_t index =
            ((int64_t)tile.piece.band * tiling.band_tiles + tile.tile_in_band) * gridDim.y + blockIdx.y;
        return saved + index * blocks * saved_block_stride() + which * tiling.lines() * PANEL + line * PANEL;
    }
};

// A tile's part of BackwardPass::saved.
struct SavedLines {
    bf16 *first; // the thread's first row of block 0
    int block_stride;
    uint32_t present = 0; // bit i: its row i

    __device__ SavedLines(const BackwardPass &pass, const Tile &tile, BackwardPass::Saved which)
        : first(pass.saved_line(tile, which, copied_row(0))), block_stride(pass.saved_block_stride()) {
#pragma unroll
        for (int i = 0; i < COPIED_ROWS; i++) present |= tile.line(copied_row(i)).present << i;
    }

    __device__ RowPointers block(int index) const {
        RowPointers pointers;
#pragma unroll
        for (int i = 0; i < COPIED_ROWS; i++)
            pointers.set(i, first + (int64_t)index * block_stride + 4 * i * PANEL,
                         present >> i & 1 ? PANEL : 0);
        return pointers;
    }
};

// Gradients of keys in fp32. Each is [key_heads, cols]: a key's columns, then any of the value's own.
struct KeySums {
    int cols;
    float *totals; // [key_rows]
    // [spans, span_keys]: the keys before a span, by position, then its own, by row.
    float *partial;
    int span_keys;
};
