// A chain of matmuls over few rows, as one launch: what its loader and its multipliers agree on.
//
// Such matmuls are bound by reading their weights, or by the latency of one tile's sum. So tiles are narrow,
// two small blocks share a multiprocessor, and all but the tallest use mma.sync, which
// rounds just as wgmma does: the sums are tile_matmul's, bit for bit.
// Blocks claim tiles in order, and a tile waits only for earlier ones.
#pragma once

#include "kernels/cuda/hopper/ptx.cuh"
#include "kernels/cuda/tiles.cuh"

namespace chained {

using tiled::PANEL, tiled::SLICES, tiled::STEP;

constexpr int MAX_LINKS = MAX_CHAIN_LINKS, MAX_MAPS = 30, MAX_BANDS = 400, SLOTS = 3;
constexpr int MAX_WIDTH = 2 * PANEL, MAX_ROWS = 128; // of a tile
constexpr int MAX_NVFP4_ROWS = 32;                   // and of a group's band
constexpr int ROW_BYTES = STEP * sizeof(bf16);       // of the input or of bf16 weights, in one step
constexpr int NO_LINK = -1;

// A term's width is a multiple of STEP, or less than one.
struct Term {
    const bf16 *in;             // a grouped link copies it row by row,
    const int32_t *source_rows; // and these rows of it if there are any
    const uint8_t *tiles;       // NVFP4, or else null
    int row_stride, cols;
    int steps;              // 0 if the term is absent
    int in_map, weight_map; // of Plan::maps, for an input that isn't grouped and for bf16 weights
    int box_steps;          // that one copy through those brings
    int weight_bytes;       // of a step
    bool shared;            // every head or group meets matrix 0
};

enum { INPUT, LOW_INPUT, GATE, AWAITED_KINDS };

struct alignas(16) Link {
    Term terms[2];
    Tensor out;
    const bf16 *bias, *gate;
    bf16 *hidden;
    const float *row_weights, *tensor_scales;
    int bias_stride, gate_stride, hidden_stride; // the first from group to group
    float scale;
    Clamp clamp;
    int awaited[AWAITED_KINDS]; // the links that write them
    int width, across;          // a tile's columns, and the tiles in a band
    int run, runs;              // tiles that are claimed together, and such runs in a band
    int band_rows, bands;       // of each head, unless grouped
    bool grouped, transposed, is_awaited;
};

struct alignas(16) Schedule {
    RowStarts row_starts;
    Counters::Claims *claims;
    unsigned *finished_rows;
    int count, groups, maps;
    int slot_bytes;
    bool claims_once; // there is a block for each run
    Link links[MAX_LINKS];

    __device__ unsigned *done(int link, int group) const {
        return &finished_rows[link * groups + (links[link].grouped ? group : 0)];
    }
};

struct Plan {
    Schedule schedule;
    CUtensorMap maps[MAX_MAPS]; // [heads or matrices, steps, rows, STEP]
};

// A slot of the ring holds `steps` steps of one term: their input, and then their weights. A group's input is
// whole rows, padded to spare bank conflicts. Any other is swizzled, step after step. NVFP4 comes panel by
// panel.
struct SlotLayout {
    int steps, row_pitch, step_pitch, weights_offset;
};

struct alignas(16) Tile {
    int link, group, first_row, first_col; // the group may be a head
    int rows;                              // 0 once there are no more tiles
    alignas(16) SlotLayout layouts[2];
};

struct Band {
    uint16_t group, first_row, rows, group_rows;
};

// A finished tile that another link waits for.
struct Signal {
    unsigned *count; // null once there are no more
    int rows;
};

// It follows the ring.
struct Tables {
    Schedule schedule;
    Tile tiles[SLOTS];                      // the tile that starts in this slot, if one does
    Signal signals[2];                      // taken in turn
    uint64_t filled[SLOTS], emptied[SLOTS]; // barriers
    Band bands[];
};

// A place in the ring of slots.
struct Cursor {
    uint8_t *ring;
    Tables *tables;
    int slot_bytes, slot = 0;
    uint32_t lap = 0; // its parity

    __device__ void advance() {
        bool last = slot == SLOTS - 1;
        slot = last ? 0 : slot + 1;
        lap ^= last;
    }
    __device__ uint8_t *memory() const {
        return ring + slot * slot_bytes;
    }
    __device__ uint32_t filled() const {
        return shared_address(&tables->filled[slot]);
    }
    __device__ uint32_t emptied() const {
        return shared_address(&tables->emptied[slot]);
    }
};

} // namespace chained
