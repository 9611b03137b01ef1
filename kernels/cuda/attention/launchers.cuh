// The steps of attention, which attention.cu checks and puts in order.
#pragma once

#include "kernels/cuda/attention/tile.cuh"

// The backward pass over some rows. The queries' kernel leaves each block's probabilities and score gradients
// in bf16, and the keys' gradient is a plain product over those.
struct BackwardPass {
    Attention attention;
    Tensor d_queries, d_keys, d_values, d_out;
    Tiling tiling;
    Bands bands;
    int blocks;  // of the longest key list
    bf16 *saved; // [bands, band_tiles, key_heads, blocks, 2, lines, 64]

    enum Saved { D_SCORES, PROBABILITIES };

    __device__ RowPointers saved_lines(const Tile &tile, int block, Saved which) const {
        int64_t index = (int64_t)tile.piece.band * tiling.band_tiles + tile.tile_in_band;
        index = ((index * gridDim.y + blockIdx.y) * blocks + block) * 2 + which;
        RowPointers pointers;
#pragma unroll
        for (int i = 0; i < COPIED_ROWS; i++) {
            bool present = block < blocks && tile.line(copied_row(i)).present;
            pointers.rows[i] = present ? saved + (index * tiling.lines() + copied_row(i)) * PANEL : nullptr;
        }
        return pointers;
    }
};

// Without a selection, the keys' gradient is summed within spans of this many bands, then over the spans.
constexpr int SPAN_BANDS = 64;

// Gradients of keys in fp32. Each is [key_heads, cols]: a key's columns, then any of the value's own.
struct KeySums {
    int cols;
    float *totals; // [key_rows]
    // [spans, span_keys]: the keys before a span, by position, then its own, by row.
    float *partial;
    int span_keys;
};

void launch_attention(CudaBackend &, const Attention &, const Tiling &);
void launch_query_gradient(CudaBackend &, const BackwardPass &);
// Writes d_keys and d_values for the keys that no later row sees, and keeps the others in `totals`.
void launch_key_gradient(CudaBackend &, const BackwardPass &, const KeySums &);
// Adds to `totals`, in no fixed order.
void launch_selected_key_gradient(CudaBackend &, const BackwardPass &, float *totals);

void cuda_select_keys(Backend *, Selection, Tensor queries, Tensor weights, Tensor keys, const Layout *);
