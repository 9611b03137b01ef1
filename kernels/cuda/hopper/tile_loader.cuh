// The loading half of the tile matmul: one warp claims tiles and fills the ring with their operands.
#pragma once

#include "kernels/cuda/hopper/tile_plan.cuh"

namespace tiled {

// The whole warp runs it in step, and one lane issues the copies.
template <bool transposed>
class Loader {
    const Plan &plan;
    Cursor cursor;

    __device__ void wait_for_slot() const {
        mbarrier_wait(cursor.emptied(), cursor.lap ^ 1);
    }

    __device__ void load_strips(const Term &term, const Tile &tile, int step, int panel_bytes) const {
        mbarrier_arrive_expecting(cursor.filled(), tile.strips() * STRIP_BYTES + panel_bytes);
#pragma unroll
        for (int strip = 0; strip < MAX_STRIPS && strip < tile.strips(); strip++)
            tma_load(cursor.memory() + strip * STRIP_BYTES, term.in, step * STEP, tile.head(plan),
                     tile.first_row + strip * STRIP, cursor.filled());
    }

    __device__ void load_nvfp4(const Term &term, const Tile &tile) {
        int all_panels = ceil_div(plan.out.cols, PANEL), panels = tile.panels(plan);
        int64_t panel_stride = (transposed ? 1 : term.steps) * nvfp4::TILE_BYTES;
        int64_t step_stride = (transposed ? all_panels : 1) * nvfp4::TILE_BYTES;
        const uint8_t *from = term.tiles +
                              int64_t(term.matrix(tile)) * all_panels * term.steps * nvfp4::TILE_BYTES +
                              tile.first_col / PANEL * panel_stride;
        for (int step = 0; step < term.steps; step++, from += step_stride, cursor.advance()) {
            wait_for_slot();
            if (!elect_one()) continue;
            load_strips(term, tile, step, panels * nvfp4::TILE_BYTES);
#pragma unroll
            for (int panel = 0; panel < MAX_PANELS && panel < panels; panel++)
                bulk_load(cursor.memory() + PANELS_OFFSET + panel * nvfp4::TILE_BYTES,
                          from + panel * panel_stride, nvfp4::TILE_BYTES, cursor.filled());
        }
    }

    __device__ void load_panel(int offset, const Term &term, const Tile &tile, int step, int panel) const {
        int summed = step * STEP, col = tile.first_col + panel * PANEL;
        tma_load(cursor.memory() + offset, term.weight, transposed ? col : summed, transposed ? summed : col,
                 term.matrix(tile), cursor.filled());
    }

    __device__ void load_bf16(const Term &term, const Tile &tile) {
        int panels = tile.panels(plan);
        for (int step = 0; step < term.steps; step++) {
            wait_for_slot();
            if (elect_one()) {
                load_strips(term, tile, step, BF16_PANEL_BYTES);
                load_panel(PANELS_OFFSET, term, tile, step, 0);
            }
            cursor.advance();
            if (panels == 1) continue;
            wait_for_slot();
            if (elect_one()) {
                mbarrier_arrive_expecting(cursor.filled(), (panels - 1) * BF16_PANEL_BYTES);
#pragma unroll 1
                for (int panel = 1; panel < panels; panel++)
                    load_panel((panel - 1) * BF16_PANEL_BYTES, term, tile, step, panel);
            }
            cursor.advance();
        }
    }

    // The arrival that fills the slot publishes the tile.
    __device__ void announce(const Tile &tile) const {
        wait_for_slot();
        if (!elect_one()) return;
        shared().tiles[cursor.slot] = tile;
        if (tile.rows == 0) mbarrier_arrive(cursor.filled());
    }

  public:
    __device__ explicit Loader(const Plan &plan) : plan(plan) {}

    // Tiles differ in cost, so blocks claim them as they go. No result depends on which block took it.
    __device__ void run() {
        TileFinder finder(plan);
        bool leader = threadIdx.x % WARP == 0;
        for (int number = blockIdx.x;;) {
            Tile tile = finder.find(number);
            announce(tile);
            if (tile.rows == 0) break;
            plan.first.tiles ? load_nvfp4(plan.first, tile) : load_bf16(plan.first, tile);
            load_bf16(plan.low, tile);
            if (leader) number = gridDim.x + atomicAdd(&plan.claims->taken, 1);
            number = __shfl_sync(ALL_LANES, number, 0);
        }
        if (leader && atomicInc(&plan.claims->finished, gridDim.x - 1) == gridDim.x - 1)
            plan.claims->taken = 0;
    }
};

} // namespace tiled
