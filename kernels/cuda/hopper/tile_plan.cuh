// What the two halves of the tile matmul agree on: its arguments and its ring of shared memory.
//
// wgmma takes only its left operand from registers, where NVFP4 is decoded. So a tile is the transposed
// matmul, with up to 256 output columns as M and up to 160 rows as N. N is any multiple of 16, chosen tile
// by tile, so that a thin or uneven group wastes little.
#pragma once

#include "kernels/cuda/hopper/wgmma.cuh"
#include "kernels/cuda/tiles.cuh"

namespace tiled {

constexpr int MAX_PANELS = 4, MAX_STRIPS = 10, TALL_STRIPS = 4;
constexpr int MULTIPLYING_WARPS = 2 * MAX_PANELS;
constexpr int STRIP_BYTES = STRIP * STEP * sizeof(bf16), BF16_PANEL_BYTES = PANEL * STEP * sizeof(bf16);

struct Term {
    CUtensorMap in[2];    // [rows, heads, cols], in strips and in boxes of TALL_STRIPS
    CUtensorMap weight;   // bf16: [count, rows, cols], in panels
    const uint8_t *tiles; // NVFP4, or else null
    const float *tensor_scales;
    float scale;
    int steps;
    bool shared; // every head meets matrix 0

    __device__ int matrix(const Tile &tile) const {
        return shared ? 0 : tile.group;
    }
};

// The sum of one or two matmuls. Their first terms come first, and then the LoRAs', which have no scale.
struct Plan : Tiles {
    Term terms[4];
    int matmuls, term_count;
    Counters::Claims *claims;
    bool accumulate;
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
    float2 factors[SLOTS];                      // and what multiplies its sums after each matmul's first term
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
