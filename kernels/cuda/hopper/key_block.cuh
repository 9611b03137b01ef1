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

// The two warpgroups of a thread block take adjacent bands through the same keys, which halves the traffic
// from L2 that limits wide heads. `pairs` has bands of twice the tiling's rows, or else the second tile is
// empty.
struct TilePair {
    Piece both;
    Tile own;

    __device__ TilePair(const Layout &layout, const Tiling &tiling, const Bands &pairs, int index)
        : both(pairs.piece(layout, index)), own{tiling, both, 0, int(blockIdx.z)} {
        own.piece.band = both.band * (pairs.band_rows / tiling.rows) + warpgroup_index();
        own.band_row = pairs.first_row + own.piece.band * tiling.rows;
        own.piece.first_row = max(both.first_row, own.band_row);
        own.piece.end_row = min(both.end_row, own.band_row + tiling.rows);
    }
};
