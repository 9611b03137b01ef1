// How attention is tiled. A line is one head of one query row. A tile is up to 64 lines that read the same
// keys. It takes them in blocks of one size, counted from the start of the sequence or selection. So a line
// does the same arithmetic in any batch: a block that it can't see adds exact zeros.
#pragma once

#include "kernels/attention.h"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/panel.cuh"

inline bool check_scratch(CudaBackend &gpu, const char *name, Scratch scratch, size_t bytes) {
    if (scratch.bytes < bytes)
        gpu.fail("%s needs %zu bytes of scratch space, but got %zu", name, bytes, scratch.bytes);
    return scratch.bytes >= bytes;
}

inline bool values_view_keys(const Attention &a) {
    return a.values.data == a.keys.data && a.values.row_stride == a.keys.row_stride && a.keys.heads == 1 &&
           a.values.cols <= a.keys.cols;
}

// The first position that a row at `position` sees.
__device__ inline int window_start(int position, int window) {
    return window ? max(position + 1 - window, 0) : 0;
}

// The lines of one key head. A band is a run of rows, whose heads fill one tile, or several if over 64.
struct Tiling {
    int group;      // query heads per key head
    int heads;      // in a tile
    int rows;       // in a band
    int band_tiles; // tiles in a band
    int reciprocal; // of `heads`, in units of 2^-16

    Tiling(int group, bool rows_share_keys)
        : group(group), heads(min(group, PANEL)), rows(rows_share_keys ? PANEL / heads : 1),
          band_tiles(ceil_div(group, PANEL)), reciprocal(ceil_div(1 << 16, heads)) {}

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

// The rows from `first_row` on that the gradient of some keys takes in one go. With a window they end with
// their segment, so that those that see a key are still consecutive.
struct ViewerRun {
    int first_row, end_row;
    int reach; // a key at position p is in the window of the rows before p + reach

    __device__ ViewerRun(const Attention &a, int first_row, int last_end)
        : first_row(first_row), end_row(last_end), reach(a.queries.rows) {
        if (!a.window || first_row >= last_end) return;
        Segment segment = a.layout.segments[a.layout.segment_of_row[first_row]];
        end_row = min(segment.first_row + segment.rows, last_end);
        reach = segment.first_row - segment.first_position + a.window;
    }

    __device__ int end_for(int key_position, int viewers_end) const {
        return min(min(viewers_end, end_row), key_position + reach);
    }
};

// Rows [first_row, end_row) in bands of `band_rows`, cut again where segments start.
struct Bands {
    int first_row, end_row, band_rows, count;

    Bands() = default;
    Bands(int first_row, int end_row, int band_rows)
        : first_row(first_row), end_row(end_row), band_rows(band_rows),
          count(ceil_div(end_row - first_row, band_rows)) {}

    // A piece starts either a band or a segment, so no list is needed. Some are empty.
    __host__ __device__ int pieces(const Layout &layout) const {
        return count + (band_rows > 1 ? layout.segment_count : 0);
    }

    // Later bands have more keys, so they come first.
    __device__ Piece piece(const Layout &layout, int index) const {
        bool starts_band = index < count;
        int band = count - 1 - index, row = first_row + band * band_rows;
        Segment segment = layout.segments[starts_band ? layout.segment_of_row[row] : index - count];
        if (!starts_band) {
            row = segment.first_row;
            if (row < first_row || row >= end_row || (row - first_row) % band_rows == 0) return {};
            band = (row - first_row) / band_rows;
        }
        int end = min(min(first_row + (band + 1) * band_rows, end_row), segment.first_row + segment.rows);
        return {band, row, end, segment.first_page, segment.first_position - segment.first_row};
    }
};

inline Bands query_bands(const Attention &a, int band_rows) {
    return {a.layout.first_query, a.queries.rows, band_rows};
}

// The keys that a piece reads, by slot: the position, or the place in the selection.
struct KeyList {
    const int32_t *pages, *selected;
    int page_shift, first, count; // it reads slots [first, count)

    __device__ KeyList(const Layout &layout, const Selection &selection, const Piece &piece, int window = 0)
        : pages(layout.pages + piece.first_page), selected(nullptr), page_shift(layout.page_shift),
          first(window_start(piece.position_offset + piece.first_row, window)),
          count(piece.position_offset + piece.end_row) {
        if (!selection.count) return;
        selected = selection.positions + (int64_t)piece.first_row * selection.count;
        count = min(count, selection.count);
    }

    __device__ int blocks() const {
        return ceil_div(count, PANEL);
    }

    // Other slots repeat the nearest key, since an unused row of a cache may hold NaN, or its page be freed.
    __device__ int position(int slot) const {
        slot = max(min(slot, count - 1), first);
        return selected ? selected[slot] : slot;
    }
};

// Follows one slot of each block to its row of the keys. What `advance` reads is not used until the next call
// of `row` or `advance`, so nothing waits for it.
struct KeyCursor {
    const KeyList &keys;
    int block_keys, next_slot, next_position, position, page;

    __device__ KeyCursor(const KeyList &keys, int slot, int block_keys = PANEL)
        : keys(keys), block_keys(block_keys), next_slot(slot), next_position(keys.position(slot)) {
        advance();
    }

    // Lanes follow the 16 rows that their warp copies.
    static __device__ int copied_slot() {
        return threadIdx.x % WARPGROUP / 32 * 16 + threadIdx.x % 16;
    }

    __device__ explicit KeyCursor(const KeyList &keys) : KeyCursor(keys, copied_slot()) {}

    __device__ void advance() {
        position = next_position;
        page = keys.pages[position >> keys.page_shift];
        next_slot += block_keys;
        next_position = keys.position(next_slot);
    }

    __device__ int row() const {
        return page << keys.page_shift | (position & ((1 << keys.page_shift) - 1));
    }

    __device__ RowPointers rows_in(const Tensor &t, int key_head = blockIdx.y) const {
        RowPointers pointers;
        auto *first = reinterpret_cast<char *>(element(t, 0, key_head, RowPointers::col()));
        uint32_t row_bytes = t.row_stride * sizeof(bf16);
#pragma unroll
        for (int i = 0; i < COPIED_ROWS; i++) {
            uint32_t key_row = __shfl_sync(ALL_LANES, row(), threadIdx.x % WARP / 8 + 4 * i);
            pointers.chunks[i] = reinterpret_cast<bf16 *>(first + (uint64_t)key_row * row_bytes);
            pointers.cols_left[i] = t.cols - RowPointers::col();
        }
        return pointers;
    }
};

struct Line {
    int row, head;
    bool present;

    __device__ void point(RowPointers &pointers, int i, const Tensor &t) const {
        int64_t offset = (int64_t)row * (int)t.row_stride + head * t.head_stride;
        pointers.set(i, static_cast<bf16 *>(t.data) + offset, present ? t.cols : 0);
    }
};

// Lines keep their place in the band, so those outside the piece are absent.
struct Tile {
    const Tiling &tiling;
    Piece piece;
    int band_row, tile_in_band;

    __device__ Line line(int index) const {
        int row_in_band = index * tiling.reciprocal >> 16, row = band_row + row_in_band;
        int head = tile_in_band * PANEL + index - row_in_band * tiling.heads;
        bool present = (row >= piece.first_row) & (row < piece.end_row) & (head < tiling.group);
        return {row, (int)blockIdx.y * tiling.group + head, present};
    }

    __device__ RowPointers lines_in(const Tensor &t) const {
        RowPointers pointers;
#pragma unroll
        for (int i = 0; i < COPIED_ROWS; i++) line(copied_row(i)).point(pointers, i, t);
        return pointers;
    }

    // How many of the first keys a line sees. An absent line sees them all, which keeps its sums finite.
    __device__ int visible(const Line &line, const KeyList &keys) const {
        return line.present ? min(piece.position_offset + line.row + 1, keys.count) : keys.count;
    }
};

inline dim3 tile_grid(const Attention &a, const Tiling &tiling, const Bands &bands) {
    return dim3(bands.pieces(a.layout), a.keys.heads, tiling.band_tiles);
}

__device__ inline Tile find_tile(const Layout &layout, const Tiling &tiling, const Bands &bands,
                                 int index = blockIdx.x) {
    Piece piece = bands.piece(layout, index);
    return {tiling, piece, bands.first_row + piece.band * tiling.rows, (int)blockIdx.z};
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
