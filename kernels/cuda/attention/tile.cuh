// How attention is cut up. A line is one head of one query row. A tile is up to 64 lines that read the same
// keys, and it meets them in blocks of 64, counted from the start of the sequence or selection. So a line
// does the same arithmetic in any batch: a block that it can't see adds exact zeros.
#pragma once

#include "kernels/cuda/attention/panel.cuh"
#include "kernels/cuda/launch.cuh"

constexpr float LOG2_E = 1.44269504f;

__device__ inline float fast_exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

// Counts towards another warpgroup's sync_threads, without waiting.
__device__ inline void arrive_threads(int barrier, int threads) {
    asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// The lines of one key head. Rows are cut into bands, and a band's heads into one tile, or several if there
// are more than 64.
struct Tiling {
    int group;      // query heads per key head
    int heads;      // in a tile
    int rows;       // in a band
    int band_tiles; // tiles in a band

    Tiling(int group, bool rows_share_keys)
        : group(group), heads(min(group, PANEL)), rows(rows_share_keys ? PANEL / heads : 1),
          band_tiles(ceil_div(group, PANEL)) {}

    __host__ __device__ int lines() const {
        return rows * heads;
    }
};

// The rows of one band that are in one segment.
struct Piece {
    int band, first_row, end_row;
    int first_page;
    int position_offset; // a row's position, less its index

    __device__ bool empty() const {
        return first_row >= end_row;
    }
};

// Rows [first_row, end_row) in bands of `band_rows`, cut again where segments start.
struct Bands {
    int first_row, end_row, band_rows;

    __host__ __device__ int count() const {
        return ceil_div(end_row - first_row, band_rows);
    }

    // A piece starts either a band or a segment, so no list is needed. Some are empty.
    __host__ __device__ int pieces(const Layout &layout) const {
        return count() + (band_rows > 1 ? layout.segment_count : 0);
    }

    // Later bands have more keys, so they come first.
    __device__ Piece piece(const Layout &layout, int index) const {
        bool starts_band = index < count();
        int row = first_row + (count() - 1 - index) * band_rows;
        Segment segment = layout.segments[starts_band ? layout.segment_of_row[row] : index - count()];
        if (!starts_band) {
            row = segment.first_row;
            if (row < first_row || row >= end_row || (row - first_row) % band_rows == 0) return {};
        }
        int band = (row - first_row) / band_rows;
        int end = min(min(first_row + (band + 1) * band_rows, end_row), segment.first_row + segment.rows);
        return {band, row, end, segment.first_page, segment.first_position - segment.first_row};
    }
};

// The rows of `keys` that a thread copies for one block, or -1.
struct KeyRows {
    int rows[COPIED_ROWS];

    __device__ RowPointers in(const Tensor &keys, int head) const {
        RowPointers pointers;
#pragma unroll
        for (int i = 0; i < COPIED_ROWS; i++)
            pointers.rows[i] = rows[i] < 0 ? nullptr : element(keys, rows[i], head);
        return pointers;
    }
};

// The keys that a piece reads, by slot: the position, or the place in the selection.
struct KeyList {
    const Layout &layout;
    const int32_t *selected;
    int first_page, count;

    __device__ KeyList(const Layout &layout, const Selection &selection, const Piece &piece)
        : layout(layout), selected(nullptr), first_page(piece.first_page),
          count(piece.position_offset + piece.end_row) {
        if (!selection.count) return;
        selected = selection.positions + (int64_t)piece.first_row * selection.count;
        count = min(count, selection.count);
    }

    __device__ int blocks() const {
        return ceil_div(count, PANEL);
    }

    __device__ int row(int slot) const {
        return slot < count ? layout_key_row(&layout, first_page, selected ? selected[slot] : slot) : -1;
    }

    __device__ KeyRows block_rows(int block) const {
        KeyRows found;
#pragma unroll
        for (int i = 0; i < COPIED_ROWS; i++) found.rows[i] = row(block * PANEL + copied_row(i));
        return found;
    }
};

struct Line {
    int row, head;
    bool present;

    __device__ bf16 *in(const Tensor &t) const {
        return present ? element(t, row, head) : nullptr;
    }
};

// Lines keep their place in the band, so those outside the piece are absent. The grid's y is the key head.
struct Tile {
    const Tiling &tiling;
    Piece piece;
    int band_row, tile_in_band;

    __device__ Line line(int index) const {
        int row = band_row + index / tiling.heads, head = tile_in_band * PANEL + index % tiling.heads;
        bool present = row >= piece.first_row && row < piece.end_row && head < tiling.group;
        return {row, (int)blockIdx.y * tiling.group + head, present};
    }

    __device__ RowPointers lines_in(const Tensor &t) const {
        RowPointers pointers;
#pragma unroll
        for (int i = 0; i < COPIED_ROWS; i++) pointers.rows[i] = line(copied_row(i)).in(t);
        return pointers;
    }

    // How many of the first keys a line sees. An absent line sees them all, which keeps its sums finite.
    __device__ int visible(const Line &line, const KeyList &keys) const {
        return line.present ? min(piece.position_offset + line.row + 1, keys.count) : keys.count;
    }
};

inline dim3 tile_grid(const Attention &a, const Tiling &tiling, const Bands &bands) {
    return dim3(bands.pieces(a.layout) * tiling.band_tiles, a.keys.heads);
}

__device__ inline Tile find_tile(const Layout &layout, const Tiling &tiling, const Bands &bands) {
    Piece piece = bands.piece(layout, blockIdx.x / tiling.band_tiles);
    return {tiling, piece, bands.first_row + piece.band * tiling.rows, (int)blockIdx.x % tiling.band_tiles};
}

// Sets the scores of the keys that a line doesn't see to -infinity.
__device__ inline void hide_keys(Sums &scores, int block, const int (&visible)[2]) {
    if ((block + 1) * PANEL <= min(visible[0], visible[1])) return;
#pragma unroll
    for (int i = 0; i < 2 * PAIRS; i++)
        if (block * PANEL + pair_col(i / 2) + i % 2 >= visible[i / 2 % 2]) scores[i] = -INFINITY;
}

// Kernels are compiled for keys of 1, 2, 4 and 9 panels. The widest read values from the keys' own panels.
constexpr int MAX_PLAIN_PANELS = 4, LATENT_KEY_PANELS = 9, LATENT_VALUE_PANELS = 8;

template <int PANELS>
struct Width {
    static constexpr bool LATENT = PANELS == LATENT_KEY_PANELS;
    static constexpr int KEY = PANELS, VALUE = LATENT ? LATENT_VALUE_PANELS : PANELS;
};

template <typename Launch>
void with_width(int cols, Launch launch) {
    if (cols <= PANEL) return launch(Width<1>());
    if (cols <= 2 * PANEL) return launch(Width<2>());
    if (cols <= MAX_PLAIN_PANELS * PANEL) return launch(Width<MAX_PLAIN_PANELS>());
    launch(Width<LATENT_KEY_PANELS>());
}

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

    // Columns [64 p, 64 p + 64) of both.
    __device__ void start_load(int p, const Attention &a, const KeyRows &rows) {
        ::start_load(key(p), rows.in(a.keys, blockIdx.y), p * PANEL, a.keys.cols);
        if (!W::LATENT) ::start_load(value(p), rows.in(a.values, blockIdx.y), p * PANEL, a.values.cols);
    }
};
