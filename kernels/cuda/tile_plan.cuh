// What the two halves of the tile product agree on: its arguments, its tiles and its ring of shared memory.
//
// wgmma takes only its left operand from registers, where NVFP4 is decoded. So a tile is the transposed
// product, with up to 256 output columns as M and up to 160 rows as N. N is any multiple of 16, chosen tile
// by tile, so that a thin or uneven group wastes little.
#pragma once

#include "kernels/cuda/nvfp4_layout.cuh"
#include "kernels/cuda/vector.cuh"
#include "kernels/cuda/wgmma.cuh"

namespace tiled {

constexpr int STEP = 64;  // columns of the input that are summed at a time
constexpr int PANEL = 64; // output columns that one copy of weights serves
constexpr int STRIP = 16; // rows that one copy of the input serves
constexpr int MAX_PANELS = 4, MAX_STRIPS = 10;
constexpr int MULTIPLYING_WARPS = 2 * MAX_PANELS;
constexpr int STRIP_BYTES = STRIP * STEP * sizeof(bf16), BF16_PANEL_BYTES = PANEL * STEP * sizeof(bf16);
static_assert(STEP == nvfp4::TILE && PANEL == nvfp4::TILE);

struct Term {
    CUtensorMap in;       // [rows, heads, cols], in strips
    CUtensorMap weight;   // bf16: [count, rows, cols], in panels
    const uint8_t *tiles; // NVFP4, or else null
    int steps;            // 0 if the term is absent
    bool shared;          // every head meets matrix 0
};

struct Plan {
    Term first, low;
    Tensor out;
    RowStarts row_starts;
    const float *tensor_scales;
    unsigned *counters;           // tiles taken and blocks finished; both are 0 between launches
    int groups;                   // or heads
    int tile_strips, tile_panels; // at most
    int bands;                    // of rows, in a product with one matrix and one head; or else 0
    float scale;
    bool accumulate;
};

struct alignas(16) Tile {
    int group, first_row, first_col;
    int rows; // 0 once there are no more tiles

    __device__ int strips() const {
        return ceil_div(rows, STRIP);
    }
    __device__ int panels(const Plan &plan) const {
        return min(ceil_div(plan.out.cols - first_col, PANEL), plan.tile_panels);
    }
    __device__ int end_col(const Plan &plan) const {
        return min(first_col + plan.tile_panels * PANEL, plan.out.cols);
    }
    __device__ int head(const Plan &plan) const {
        return plan.row_starts ? 0 : group;
    }
    __device__ int matrix(const Term &term) const {
        return term.shared ? 0 : group;
    }
};

// A slot holds one step: the input's strips, then the NVFP4 panels. bf16 panels are larger: the first lies
// there too, and any others fill the next slot.
constexpr int PANELS_OFFSET = MAX_STRIPS * STRIP_BYTES;
constexpr int SLOT_BYTES = PANELS_OFFSET + MAX_PANELS * nvfp4::TILE_BYTES;
constexpr int SLOTS = 7;
static_assert(SLOT_BYTES % 1024 == 0 && PANELS_OFFSET + BF16_PANEL_BYTES <= SLOT_BYTES &&
              (MAX_PANELS - 1) * BF16_PANEL_BYTES <= SLOT_BYTES);

struct Shared {
    uint8_t slots[SLOTS][SLOT_BYTES];
    uint4 outgoing[MULTIPLYING_WARPS][2][WARP]; // results on their way to global memory
    Tile tiles[SLOTS];                          // the tile that starts in this slot, if one does
    uint64_t filled[SLOTS], emptied[SLOTS];     // barriers
};

__device__ inline Shared &shared() {
    extern __shared__ __align__(1024) uint8_t tile_memory[];
    return *reinterpret_cast<Shared *>(tile_memory);
}

// A place in the ring of slots.
struct Cursor {
    int slot = 0;
    uint32_t lap = 0; // its parity

    __device__ void advance() {
        bool last = slot == SLOTS - 1;
        slot = last ? 0 : slot + 1;
        lap ^= last;
    }
    __device__ uint32_t memory() const {
        return shared_address(shared().slots[slot]);
    }
    __device__ uint32_t filled() const {
        return shared_address(&shared().filled[slot]);
    }
    __device__ uint32_t emptied() const {
        return shared_address(&shared().emptied[slot]);
    }
};

} // namespace tiled
