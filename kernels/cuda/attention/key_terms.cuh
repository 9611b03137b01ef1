// With a selection, every row has keys of its own. Each tile leaves its term of each key's gradient in
// memory, and the terms are then summed in the tiles' order, so that the result repeats exactly.
#pragma once

#include "kernels/cuda/context.cuh"

struct KeyTerms {
    int tiles, slots; // in a pass; in a selection
    int chunks;       // of eight columns, in whole panels of 64
    // [tiles, slots, chunks] of bf16, in the order that the tensor cores' sums come in.
    uint4 *terms;
    int32_t *slots_of_key; // [key_rows, tiles]: one more than the key's slot in that tile, or 0

    __device__ uint4 *term(int tile, int slot) const {
        return terms + (int64_t(tile) * slots + slot) * chunks;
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
