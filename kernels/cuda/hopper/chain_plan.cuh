// A chain of matmuls over few rows, as one launch: what its loaders and its multipliers agree on.
//
// Such matmuls are bound by reading their weights, or by the latency of one tile's sum. So tiles are narrow,
// and two small blocks may share a multiprocessor. The sums are tile_matmul's, bit for bit.
// Blocks claim tiles in order, and a tile waits only for earlier ones.
#pragma once

#include "kernels/cuda/hopper/ptx.cuh"
#include "kernels/cuda/tiles.cuh"

namespace chained {

using tiled::PANEL, tiled::SLICES, tiled::STEP;

constexpr int MAX_LINKS = MAX_CHAIN_LINKS, MAX_MAPS = 30, MAX_BANDS = 400, SLOTS = 8;
constexpr int MAX_WIDTH = 2 * PANEL, MAX_ROWS = 128; // of a tile
constexpr int MAX_NVFP4_ROWS = 32;                   // and of a group's band
constexpr int ROW_BYTES = STEP * sizeof(bf16);       // of the input or of bf16 weights, in one step
constexpr int ALIGNMENT = 8 * ROW_BYTES;             // of what is swizzled
constexpr int UNROLLED_STEPS = 4;                    // of a short bf16 tile
constexpr int NO_LINK = -1;

enum Warp { INPUT_WARP = WARPGROUP / WARP, WEIGHT_WARP, SIGNALLING_WARP, WARPS }; // the others multiply
enum Barrier { LOADERS = 1, TILE_WRITTEN };

// A tile reads up to three operands. The last has no weights: it is the tile's own part of SwiGLU's gate.
enum { MAIN, LOW, GATE, TERMS };

// A term's width is a multiple of STEP, or less than one.
struct Term {
    const bf16 *in;       // a grouped link copies it row by row
    const uint8_t *tiles; // NVFP4, or else null
    int row_stride, cols;
    int steps, slot_steps;  // in all, which is 0 if the term is absent, and in a slot
    int weight_bytes;       // of a slot
    int in_map, weight_map; // of Plan::maps, for an input that isn't grouped and for bf16 weights
    int awaited;            // the link that writes the input
    bool shared;            // every head or group meets matrix 0
};

struct alignas(16) Link {
    Term terms[TERMS];
    Tensor out;
    const int32_t *source_rows; // of the main term's input, or null
    const bf16 *bias;
    bf16 *hidden;
    const float *row_weights, *tensor_scales;
    int bias_stride, hidden_stride; // the first from group to group
    float scale;
    Clamp clamp;
    int width, across;    // a tile's columns, and the tiles in a band
    int band_rows, bands; // of each head, unless grouped
    bool grouped, transposed, is_awaited;
};

struct alignas(16) Schedule {
    RowStarts row_starts;
    Counters::Claims *claims;
    unsigned *finished_rows, *arrivals; // the latter is null if a multiprocessor has one block
    int count, groups, maps;
    int ring_bytes;
    bool claims_once; // there is a block for each tile
    Link links[MAX_LINKS];

    __device__ unsigned *done(int link, int group) const {
        return &finished_rows[link * groups + (links[link].grouped ? group : 0)];
    }
};

struct Plan {
    Schedule schedule;
    CUtensorMap maps[MAX_MAPS]; // [heads or matrices, steps, rows, STEP]
};

struct alignas(16) Tile {
    int link, group, first_row, first_col; // the group may be a head
    int rows;                              // 0 once there are no more tiles
    int step_rows;                         // from one step's input to the next's, in a slot
};

// It comes with a tile's first slot, so that the multipliers never wait for global memory.
struct Header {
    Tile tile;
    float tensor_scale, row_weights[MAX_NVFP4_ROWS];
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
    Header headers[SLOTS];                  // of the tile that starts in this slot, if one does
    Signal signals[2];                      // taken in turn
    uint64_t filled[SLOTS], emptied[SLOTS]; // barriers
    Band bands[];
};

// A slot holds some steps of one term: their input, swizzled, step after step, and then their weights. NVFP4
// comes panel by panel. The tensor cores read past a short or narrow operand, into sums that aren't written.
struct Slot {
    uint32_t input, weights, end; // addresses
    uint32_t filled, emptied;     // barriers
    uint32_t lap;                 // its parity
};

// The address of a 16-byte chunk of the input's row at address `row`.
__device__ inline uint32_t swizzled_in(uint32_t row, int chunk) {
    return row + 16 * (chunk ^ row / ROW_BYTES % 8);
}

// A place in the ring. Slots differ in size, and every warp works out the same addresses for them.
struct Cursor {
    Tables &tables;
    uint32_t ring, free = ring;
    uint32_t index = 0, lap = 0;

    // The next slot, without its addresses.
    __device__ Slot next() const {
        return {0, 0, 0, shared_address(&tables.filled[index]), shared_address(&tables.emptied[index]), lap};
    }

    __device__ Slot take(const Tile &tile, const Term &term) {
        int input_bytes = (term.slot_steps * tile.step_rows * ROW_BYTES + ALIGNMENT - 1) & -ALIGNMENT;
        int bytes = input_bytes + term.weight_bytes;
        if (free + bytes > shared_address(&tables)) free = ring;
        Slot slot = next();
        slot.input = free, slot.weights = free + input_bytes, slot.end = free += bytes;
        index = (index + 1) % SLOTS;
        lap ^= index == 0;
        return slot;
    }
};

} // namespace chained
