// A chain of matmuls over few rows, as one launch: what its loader and its multipliers agree on.
//
// Such matmuls are bound by reading their weights, or by the latency of one tile's sum, so tiles are narrow,
// and several small blocks share a multiprocessor. Blocks claim tiles in order, and a tile waits only for
// earlier ones. The sums are tile_matmul's, bit for bit.
#pragma once

#include "kernels/cuda/hopper/wgmma.cuh"
#include "kernels/cuda/tiles.cuh"

namespace chained {

using tiled::PANEL, tiled::SLICES, tiled::STEP;

constexpr int MAX_LINKS = MAX_CHAIN_LINKS, MAX_BANDS = 320, MAX_SLOTS = 8;
constexpr int MAX_ROWS = 64, MAX_NVFP4_ROWS = 32; // of a tile; bands of a group have at most the latter
constexpr int ROW_BYTES = STEP * sizeof(bf16);    // of the input or of bf16 weights, in one step
constexpr int NO_LINK = -1;

struct Term {
    const bf16 *in;
    const int32_t *source_rows; // if `in` is to be gathered
    const uint8_t *tiles;       // NVFP4, or else null
    int row_stride, head_stride, cols;
    int steps;   // 0 if the term is absent
    int awaited; // the link that writes `in`
    bool shared; // every head or group meets matrix 0
};

struct alignas(16) Link {
    Term terms[2];
    Tensor out;
    const bf16 *bias, *gate;
    bf16 *hidden;
    const float *row_weights, *tensor_scales;
    int gate_stride, hidden_stride, awaited_gate;
    float scale;
    int width, across;    // a tile's columns, and the tiles in a band
    int band_rows, bands; // of each head, unless grouped
    bool grouped, transposed, is_awaited;
};

struct alignas(16) Schedule {
    RowStarts row_starts;
    Counters::Claims *claims;
    unsigned *finished_rows;
    int count, groups;
    int slots, slot_bytes, variant;
    Link links[MAX_LINKS];

    __device__ unsigned *done(int link, int group) const {
        return &finished_rows[link * groups + (links[link].grouped ? group : 0)];
    }
};

struct Plan {
    Schedule schedule;
    CUtensorMap weights[MAX_LINKS][2]; // of each bf16 term: [count, rows, cols]
};

// A slot of the ring holds `steps` steps of one term: their input rows, swizzled, and then their weights.
struct SlotLayout {
    int steps, input_bytes, weight_bytes; // the bytes are one step's

    __device__ int weights_offset() const {
        return steps * input_bytes;
    }
};

struct Tile {
    int link, group, first_row, first_col; // the group may be a head
    int rows;                              // 0 once there are no more tiles
    SlotLayout layouts[2];
};

struct Band {
    uint16_t group, first_row, rows, group_rows;
};

// It follows the ring. wgmma always reads 64 rows of weights, so for a narrow tile it reads on into here.
struct Tables {
    Schedule schedule;
    Band bands[MAX_BANDS];
    Tile tiles[MAX_SLOTS];                          // the tile that starts in this slot, if one does
    uint64_t filled[MAX_SLOTS], emptied[MAX_SLOTS]; // barriers
};
constexpr int TABLE_BYTES = 7 << 10;
static_assert(sizeof(Tables) <= TABLE_BYTES && (PANEL - 8) * ROW_BYTES <= TABLE_BYTES);

// A place in the ring of slots.
struct Cursor {
    uint8_t *ring;
    Tables *tables;
    int slots, slot_bytes, slot = 0;
    uint32_t lap = 0; // its parity

    __device__ void advance() {
        bool last = slot == slots - 1;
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
