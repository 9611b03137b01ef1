// Upper bounds on what the kernels in kernels/cuda lay out in attention's scratch space.
#include "kernels/attention.h"

#define MIB ((size_t)1 << 20)

static size_t least(size_t a, size_t b) {
    return a < b ? a : b;
}

// The kernels take keys, columns and heads 64 at a time.
static size_t padded(size_t count) {
    return (count + 63) / 64 * 64;
}

int attention_score_blocks(const Attention *a) {
    size_t keys = a->layout.max_keys, ring = 64;
    if (a->selection.count) keys = least(keys, a->selection.count);
    if (!a->window) return (int)(padded(keys) / 64);
    while (ring < least(keys, (size_t)a->window + 63 + 63)) ring *= 2;
    return (int)(ring / 64);
}

// A row's scores in fp32, or its probabilities and their gradient in bf16, if it has a tile to itself.
static size_t tile_score_bytes(const Attention *a) {
    size_t keys = (size_t)64 * attention_score_blocks(a);
    return a->keys.heads * padded(a->queries.heads / a->keys.heads) * keys * sizeof(float);
}

// Only decoding without a window needs scratch space, to spread its few rows over the GPU.
size_t attention_scratch_bytes(const Attention *a) {
    if (a->queries.type == DTYPE_F32 || !a->layout.page_shift || a->window) return 0;
    size_t rows = a->queries.rows, chunks = (a->layout.max_keys + ATTENTION_CHUNK - 1) / ATTENTION_CHUNK;
    size_t chunk_results = rows * a->queries.heads * chunks * (padded(a->keys.cols) + 2) * sizeof(float);
    size_t scores = 2 * least(rows, 64) * tile_score_bytes(a);
    return least(a->keys.cols <= 128 ? chunk_results : scores, 256 * MIB);
}

// The keys' gradient in fp32, and what a pass over some rows hands to the kernels that sum it.
size_t attention_backward_scratch_bytes(const Attention *a) {
    if (a->queries.type == DTYPE_F32) return 0;
    size_t rows = a->queries.rows, key_rows = a->keys.rows, band_bytes = tile_score_bytes(a);
    if (a->selection.count && a->selection.count < a->layout.max_keys) {
        size_t terms = a->selection.count * padded(a->keys.cols) + key_rows;
        band_bytes += padded(a->queries.heads) / 64 * terms * sizeof(uint16_t);
        return key_rows * a->keys.cols * sizeof(float) + least(rows * band_bytes, 1536 * MIB + band_bytes);
    }
    size_t key_bytes = a->keys.heads * (padded(a->keys.cols) + padded(a->values.cols)) * sizeof(float);
    size_t span_bytes = (a->layout.max_keys + least(rows, 4096)) * key_bytes; // for each 64 bands
    size_t bands = (rows * (a->queries.heads / a->keys.heads) + 63) / 64;
    band_bytes += span_bytes / 64;
    return key_rows * key_bytes + span_bytes + least(bands * band_bytes, 640 * MIB + band_bytes);
}

size_t select_keys_scratch_bytes(Tensor queries, const Layout *layout) {
    size_t row_bytes = padded(layout->max_keys) * sizeof(float);
    return queries.type == DTYPE_F32 ? 0 : least(queries.rows * row_bytes, 256 * MIB);
}
