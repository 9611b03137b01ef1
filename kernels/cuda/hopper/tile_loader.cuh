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
        int strip = 0;
        auto load = [&](const CUtensorMap &map) {
            tma_load(cursor.memory() + strip * STRIP_BYTES, map, step * STEP, tile.head(plan),
                     tile.first_row + strip * STRIP, cursor.filled());
        };
#pragma unroll 1
        for (; strip + TALL_STRIPS <= tile.strips(); strip += TALL_STRIPS) load(term.in[1]);
#pragma unroll 1
        for (; strip < tile.strips(); strip++) load(term.in[0]);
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
            int together = transposed ? panels : 1; // those that are adjacent
#pragma unroll 1
            for (int panel = 0; panel < panels; panel += together)
                bulk_load(cursor.memory() + PANELS_OFFSET + panel * nvfp4::TILE_BYTES,
                          from + panel * panel_stride, together * nvfp4::TILE_BYTES, cursor.filled());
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

    static __device__ float scale_of(const Term &term, const Tile &tile) {
        return term.scale * (term.tiles ? term.tensor_scales[term.matrix(tile)] * nvfp4::SHORTFALL : 1);
    }

    // The tensor cores scale nothing, so the first of two matmuls is left in the units of the second. A scale
    // of zero there becomes a negligible one.
    __device__ float2 factors_of(const Tile &tile) const {
        float first = scale_of(plan.terms[0], tile);
        if (plan.matmuls == 1) return {first};
        float second = scale_of(plan.terms[1], tile);
        if (second == 0) second = 0x1p-64f;
        return {__fdividef(first, second), second};
    }

    // The arrival that fills the slot publishes the tile.
    __device__ void announce(const Tile &tile) const {
        float2 factors = factors_of(tile);
        wait_for_slot();
        if (!elect_one()) return;
        shared().tiles[cursor.slot] = tile;
        shared().factors[cursor.slot] = factors;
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
#pragma unroll 1
            for (int t = 0; t < plan.term_count; t++)
                plan.terms[t].tiles ? load_nvfp4(plan.terms[t], tile) : load_bf16(plan.terms[t], tile);
            if (leader) number = gridDim.x + atomicAdd(&plan.claims->taken, 1);
            number = __shfl_sync(ALL_LANES, number, 0);
        }
        if (leader && atomicInc(&plan.claims->finished, gridDim.x - 1) == gridDim.x - 1)
            plan.claims->taken = 0;
    }
};

} // namespace tiled
