// The loading half of the tile product: one warp claims tiles and fills the ring with their operands.
#pragma once

#include "kernels/cuda/tile_plan.cuh"

namespace tiled {

// Finds tiles by number, in rising order: by group, then by rows, then by columns. It looks at 32 groups at a
// time, one in each lane. A group's rows are cut into the fewest bands that fit a tile, all about as tall.
// One matrix may be far larger than L2, so there several bands take each of its columns together.
class TileFinder {
    static constexpr int SHARING_BANDS = 8;
    const Plan &plan;
    int first_group = -WARP;
    int first_row = 0, rows = 0;
    int bands_end = 0; // of all groups up to and including this lane's

    __device__ int bands_in(int group_rows) const {
        return ceil_div(group_rows, plan.tile_strips * STRIP);
    }

    __device__ void look_further() {
        int lane = threadIdx.x % WARP, group = (first_group += WARP) + lane;
        first_row = rows = 0;
        if (group < plan.groups) {
            first_row = plan.row_starts ? plan.row_starts[group] : 0;
            rows = plan.row_starts ? plan.row_starts[group + 1] - first_row : plan.out.rows;
        }
        int bands = bands_in(rows);
        for (int step = 1; step < WARP; step *= 2) {
            int before = __shfl_up_sync(ALL_LANES, bands, step);
            if (lane >= step) bands += before;
        }
        bands_end = __shfl_sync(ALL_LANES, bands_end, WARP - 1) + bands;
    }

  public:
    __device__ explicit TileFinder(const Plan &plan) : plan(plan) {}

    __device__ Tile find(int number) {
        int width = plan.tile_panels * PANEL, across = ceil_div(plan.out.cols, width);
        int band = number / across, column = number % across;
        if (band < plan.bands) {
            int first = band - band % SHARING_BANDS, sharing = min(SHARING_BANDS, plan.bands - first);
            int within = number - first * across;
            band = first + within % sharing, column = within / sharing;
        }
        unsigned later;
        while (!(later = __ballot_sync(ALL_LANES, band < bands_end))) {
            if (first_group + WARP >= plan.groups) return {};
            look_further();
        }
        int owner = __ffs(later) - 1, group_rows = __shfl_sync(ALL_LANES, rows, owner);
        int bands = bands_in(group_rows), strips = ceil_div(group_rows, STRIP);
        band -= __shfl_sync(ALL_LANES, bands_end, owner) - bands;
        int height = strips / bands, taller = strips % bands;
        int skipped = (band * height + min(band, taller)) * STRIP;
        return {first_group + owner, __shfl_sync(ALL_LANES, first_row, owner) + skipped, column * width,
                min((height + (band < taller)) * STRIP, group_rows - skipped)};
    }
};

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
                              int64_t(tile.matrix(term)) * all_panels * term.steps * nvfp4::TILE_BYTES +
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
                 tile.matrix(term), cursor.filled());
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
            if (leader) number = gridDim.x + atomicAdd(&plan.counters[0], 1);
            number = __shfl_sync(ALL_LANES, number, 0);
        }
        if (leader && atomicInc(&plan.counters[1], gridDim.x - 1) == gridDim.x - 1) plan.counters[0] = 0;
    }
};

} // namespace tiled
