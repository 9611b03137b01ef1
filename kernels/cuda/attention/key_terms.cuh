// With a selection, every row has keys of its own. Each tile leaves its term of each key's gradient in
// memory, and the terms are then summed in the tiles' order, so that the result repeats exactly.
#pragma once

#include "kernels/cuda/panel.cuh"

struct KeyTerms {
    static constexpr int MAX_TILES = 1024, MAX_SLOTS = UINT16_MAX;

    int tiles, slots; // in a pass; in a selection
    int chunks;       // of eight columns, in whole panels of 64
    // [tiles, slots, chunks] of bf16, in the order that the tensor cores' sums come in.
    uint4 *terms;
    uint16_t *slots_of_key; // [key_rows, tiles]: one more than the key's slot in that tile, or 0

    // One panel of the terms of a block of keys, of which the tile has `keys` in all.
    __device__ void write(int tile, int block, int keys, int panel, const Sums &sums) const {
        if (8 * panel >= chunks) return;
#pragma unroll
        for (int i = 0; i < 4; i++) {
            int r = i % 2, half = i / 2, slot = block * PANEL + thread_row(r);
            const float *from = sums + 16 * half + 2 * r;
            auto pair = [&](int j) { return pack_bf16(from[4 * j], from[4 * j + 1]); };
            uint4 *term = terms + int64_t(tile * slots + slot) * chunks + threadIdx.x % 4;
            if (slot < keys) __stcs(term + 8 * panel + 4 * half, {pair(0), pair(1), pair(2), pair(3)});
        }
    }

    __device__ void announce(int tile, int slot, int key_row) const {
        slots_of_key[int64_t(key_row) * tiles + tile] = slot + 1;
    }

    // A chunk holds four pairs of columns.
    __device__ static int pair_col(int chunk, int pair) {
        return chunk / 4 * 32 + pair * 8 + chunk % 4 * 2;
    }
};

// Adds the terms to the first `key_rows` of `totals`, which is F32.
void launch_key_term_sums(CudaBackend &, Tensor totals, int key_rows, const KeyTerms &);
