#pragma once

#include "kernels/cuda/attention/tile.cuh"

// One block of keys and values.
template <typename W>
struct KeyBlock {
    Panel panels[W::LATENT ? W::KEY : W::KEY + W::VALUE];

    __device__ Panel &key(int p) {
        return panels[p];
    }

    __device__ Panel &value(int p) {
        return panels[W::LATENT ? p : W::KEY + p];
    }

    // Panels [first, first + count) of both, as one group of copies.
    __device__ void start_load(int first, int count, const Attention &a, const KeyCursor &cursor) {
        RowPointers keys = cursor.rows_in(a.keys), values = W::LATENT ? keys : cursor.rows_in(a.values);
#pragma unroll
        for (int p = first; p < first + count; p++) {
            ::start_load(key(p), keys, p);
            if (!W::LATENT) ::start_load(value(p), values, p);
        }
        copy_async_commit();
    }
};
