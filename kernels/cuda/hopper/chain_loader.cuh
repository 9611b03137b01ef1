// The loading warp of a chain: it claims tiles, waits for the tiles that they read, and fills the ring.
#pragma once

#include "kernels/cuda/hopper/chain_plan.cuh"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/threshold.cuh"

namespace chained {

class Loader {
    const Plan &plan;
    Tables &tables;
    const Schedule &schedule;
    Cursor cursor;
    int lane = threadIdx.x % WARP;
    bool has_waited = false; // for earlier kernels
    int band_count = 0;      // of the groups
    int link = 0, tiles_before = 0;
    Tile tile;
    int group_rows;

    // Each lane cuts a run of groups into bands.
    __device__ void list_bands() {
        int run = ceil_div(schedule.groups, WARP), first = lane * run,
            end = min(first + run, schedule.groups);
        RowStarts starts = schedule.row_starts;
        int bands = 0;
#pragma unroll 4
        for (int g = first; g < end; g++) bands += ceil_div(starts[g + 1] - starts[g], MAX_NVFP4_ROWS);
        int running = warp_running_sum(bands), at = running - bands;
        band_count = __shfl_sync(ALL_LANES, running, WARP - 1);
#pragma unroll 1
        for (int g = first; at < running; g++) {
            int start = starts[g], rows = starts[g + 1] - start;
#pragma unroll 1
            for (int row = 0; row < rows; row += MAX_NVFP4_ROWS)
                tables.bands[at++] = {uint16_t(g), uint16_t(start + row),
                                      uint16_t(min(rows - row, MAX_NVFP4_ROWS)), uint16_t(rows)};
        }
        __syncwarp();
    }

    __device__ void wait_for_kernels() {
        if (has_waited) return;
        wait_for_earlier_kernels();
        if (schedule.row_starts) list_bands();
        has_waited = true;
    }

    __device__ SlotLayout lay_out(const Link &l, const Term &term) const {
        int input_bytes = (tile.rows + 7) / 8 * 8 * ROW_BYTES;
        int weight_bytes = term.tiles ? nvfp4::TILE_BYTES : l.width * ROW_BYTES;
        return {cursor.slot_bytes / (input_bytes + weight_bytes), input_bytes, weight_bytes};
    }

    // Tiles are numbered by link, then by band, then by column. False past the last.
    __device__ bool find(int number) {
        for (;; link++) {
            if (link == schedule.count) return false;
            const Link &l = schedule.links[link];
            if (l.grouped) wait_for_kernels();
            int tiles = l.across * (l.grouped ? band_count : l.bands * l.out.heads);
            if (number < tiles_before + tiles) break;
            tiles_before += tiles;
        }
        const Link &l = schedule.links[link];
        int band = (number - tiles_before) / l.across;
        tile.link = link;
        tile.first_col = (number - tiles_before - band * l.across) * l.width;
        if (l.grouped) {
            Band b = tables.bands[band];
            tile.group = b.group, tile.first_row = b.first_row, tile.rows = b.rows, group_rows = b.group_rows;
        } else {
            tile.group = band / l.bands, tile.first_row = band % l.bands * l.band_rows;
            tile.rows = min(l.band_rows, l.out.rows - tile.first_row);
        }
        for (int t = 0; t < 2; t++) tile.layouts[t] = lay_out(l, l.terms[t]);
        return true;
    }

    // Whether another link has written the rows that this tile reads.
    __device__ bool has_finished(int other) const {
        if (other == NO_LINK) return true;
        const Link &l = schedule.links[other];
        return load_acquire(schedule.done(other, tile.group)) ==
               l.across * (l.grouped ? group_rows : l.out.rows * l.out.heads);
    }

    __device__ void load_weights(Cursor &at, int t, const SlotLayout &layout, int step) const {
        const Link &l = schedule.links[link];
        const Term &term = l.terms[t];
        int steps = min(layout.steps, term.steps - step), matrix = term.shared ? 0 : tile.group;
        uint32_t to = shared_address(at.memory()) + layout.weights_offset();
        mbarrier_wait(at.emptied(), at.lap ^ 1);
        if (elect_one()) {
            if (t == 0 && step == 0) tables.tiles[at.slot] = tile;
            mbarrier_expect(at.filled(), steps * layout.weight_bytes);
            if (term.tiles) {
                int64_t first = (int64_t(matrix) * l.across + tile.first_col / PANEL) * term.steps + step;
                bulk_load(to, term.tiles + first * nvfp4::TILE_BYTES, steps * nvfp4::TILE_BYTES, at.filled());
            } else {
#pragma unroll 1
                for (int summed = step * STEP; steps > 0; steps--, summed += STEP, to += layout.weight_bytes)
                    tma_load(to, plan.weights[link][t], l.transposed ? tile.first_col : summed,
                             l.transposed ? summed : tile.first_col, matrix, at.filled());
            }
        }
        __syncwarp();
        at.advance();
    }

    // Eight lanes copy a row's step. `starts` has this lane's rows, in chunks of 16 bytes from the term's
    // input.
    __device__ void load_rows(const Term &term, const SlotLayout &layout, const int (&starts)[MAX_ROWS / 4],
                              int step) const {
        int own = fresh_lane(), rows = tile.rows - own / 8;
        uint32_t to = shared_address(cursor.memory()) + swizzled(own / 8, own % 8);
        int end = min((step + layout.steps), term.steps) * STEP, cols = term.cols;
        const bf16 *in = term.in;
#pragma unroll 1
        for (int col = step * STEP + own % 8 * 8; col < end; col += STEP, to += layout.input_bytes) {
            const uint4 *from = reinterpret_cast<const uint4 *>(in + col);
#pragma unroll
            for (int i = 0; i < MAX_ROWS / 4; i++) {
                if ((i == 1 || i == 2 || i % 4 == 0) && 4 * i >= tile.rows) break;
                // Four rows on, the swizzle swaps a row's halves.
                if (4 * i < rows)
                    copy_async((to ^ i % 2 * 64) + 4 * i * ROW_BYTES, from + starts[i], col < cols);
            }
        }
        mbarrier_arrive_after_copies(cursor.filled());
    }

    __device__ void load_term(int t, const SlotLayout layout) {
        const Link &l = schedule.links[link];
        const Term &term = l.terms[t];
        int steps = term.steps, loaded = 0; // of the weights, which run ahead while the rows aren't ready
        Cursor ahead = cursor;
        for (bool is_ready = false; !is_ready; is_ready = has_waited && has_finished(term.awaited)) {
            if (loaded < min(steps, cursor.slots * layout.steps)) {
                load_weights(ahead, t, layout, loaded);
                loaded += layout.steps;
            } else {
                wait_for_kernels();
            }
        }

        int starts[MAX_ROWS / 4], first = tile.first_row + fresh_lane() / 8, end = tile.first_row + tile.rows;
        const int32_t *source_rows = term.source_rows;
#pragma unroll
        for (int i = 0; i < MAX_ROWS / 4; i++)
            starts[i] = source_rows && first + 4 * i < end ? source_rows[first + 4 * i] : first + 4 * i;
        int head_start = l.grouped ? 0 : tile.group * (term.head_stride / 8),
            row_chunks = term.row_stride / 8;
#pragma unroll
        for (int &start : starts) start = start * row_chunks + head_start;

        bool is_last_term = t == 1 || l.terms[1].steps == 0;
#pragma unroll 1
        for (int step = 0; step < steps; step += layout.steps, cursor.advance()) {
            if (step >= loaded) load_weights(ahead, t, layout, step);
            load_rows(term, layout, starts, step);
            if (is_last_term && step + layout.steps >= steps)
                while (!has_finished(l.awaited_gate)) {
                }
            if (elect_one()) mbarrier_arrive(cursor.filled());
        }
    }

    __device__ void announce_end() {
        mbarrier_wait(cursor.emptied(), cursor.lap ^ 1);
        if (lane == 0) {
            tables.tiles[cursor.slot].rows = 0;
            mbarrier_arrive(cursor.filled());
        }
        mbarrier_arrive(cursor.filled());
    }

    // Every count is awaited by some loader, so none changes after the last loader has finished.
    __device__ void clear_counters(Counters::Claims &claims) const {
        bool is_last = lane == 0 && atomicInc(&claims.finished, gridDim.x - 1) == gridDim.x - 1;
        if (!__any_sync(ALL_LANES, is_last)) return;
        claims.taken = 0;
        for (int i = lane; i < schedule.count * schedule.groups; i += WARP) schedule.finished_rows[i] = 0;
    }

  public:
    __device__ Loader(const Plan &plan, Cursor cursor)
        : plan(plan), tables(*cursor.tables), schedule(tables.schedule), cursor(cursor) {}

    // The first tile's number is in lane 0.
    __device__ void run(int number) {
        Counters::Claims &claims = *schedule.claims;
        while (find(__shfl_sync(ALL_LANES, number, 0))) {
#pragma unroll 1
            for (int t = 0; t < 2 && schedule.links[link].terms[t].steps; t++)
                load_term(t, t ? tile.layouts[1] : tile.layouts[0]);
            if (lane == 0) number = atomicAdd(&claims.taken, 1);
        }
        wait_for_kernels();
        announce_end();
        clear_counters(claims);
        copy_async_wait_all();
    }
};

} // namespace chained
