// The loading warp of a chain: it claims tiles, waits for the tiles that they read, and fills the ring.
#pragma once

#include <climits>

#include "kernels/cuda/hopper/chain_plan.cuh"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/threshold.cuh"

namespace chained {

// Experts are read once, so they leave L2 first, and don't push out the activations.
__device__ inline uint64_t evict_first() {
    uint64_t policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
    return policy;
}

__device__ inline void bulk_load_once(uint32_t to, const void *from, uint32_t bytes, uint32_t barrier) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
                 " [%0], [%1], %2, [%3], %4;" ::"r"(to),
                 "l"(from), "r"(bytes), "r"(barrier), "l"(evict_first())
                 : "memory");
}

// One box of a four-dimensional tensor map.
__device__ inline void tma_load(uint32_t to, const CUtensorMap &map, int x, int y, int z, int w,
                                uint32_t barrier, bool is_read_once = false) {
    if (is_read_once)
        asm volatile(
            "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
            " [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(to),
            "l"(&map), "r"(x), "r"(y), "r"(z), "r"(w), "r"(barrier), "l"(evict_first())
            : "memory");
    else
        asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
                     " [%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(to),
                     "l"(&map), "r"(x), "r"(y), "r"(z), "r"(w), "r"(barrier)
                     : "memory");
}

// Orders the stores to global memory that this thread has seen before its bulk copies.
__device__ inline void fence_global_async_proxy() {
    asm volatile("fence.proxy.async.global;" ::: "memory");
}

class Loader {
    const Plan &plan;
    Tables &tables;
    const Schedule &schedule;
    Cursor cursor;
    int lane = threadIdx.x % WARP;
    bool has_waited = false; // for earlier kernels
    int band_count = 0;      // of the groups
    int link = 0, runs_before = 0;
    Tile tile;
    int end_col;      // of the run of tiles
    int source_row;   // for the tile's row `lane`, if it is grouped
    unsigned wanted;  // lane k < AWAITED_KINDS: the count that it waits for,
    unsigned *count;  // and where, or null
    unsigned missing; // bit k: it isn't known to be there yet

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
        if (!l.grouped) {
            int step_pitch = l.band_rows * ROW_BYTES;
            return {term.box_steps, ROW_BYTES, step_pitch, term.box_steps * step_pitch};
        }
        constexpr int PADDING = 16;
        int alignment = term.tiles ? 128 : 1024; // bf16 weights are swizzled
        int box_bytes = term.box_steps * (tile.rows * ROW_BYTES + term.weight_bytes);
        int boxes = __fdividef(cursor.slot_bytes - alignment - tile.rows * PADDING + 0.5f, box_bytes);
        int steps = boxes * term.box_steps, row_pitch = steps * ROW_BYTES + PADDING;
        return {steps, row_pitch, ROW_BYTES, (tile.rows * row_pitch + alignment - 1) & -alignment};
    }

    // Runs of tiles are numbered by link, then by band, then by column. False past the last.
    __device__ bool find(int number) {
        for (;; link++) {
            if (link == schedule.count) return false;
            const Link &l = schedule.links[link];
            if (l.grouped) wait_for_kernels();
            int runs = l.runs * (l.grouped ? band_count : l.bands * l.out.heads);
            if (number < runs_before + runs) break;
            runs_before += runs;
        }
        const Link &l = schedule.links[link];
        int band = unsigned(number - runs_before) / l.runs, group_rows = l.out.rows * l.out.heads;
        tile.link = link;
        tile.first_col = (number - runs_before - band * l.runs) * l.run * l.width;
        end_col = min(tile.first_col + l.run * l.width, l.out.cols);
        if (l.grouped) {
            Band b = tables.bands[band];
            tile.group = b.group, tile.first_row = b.first_row, tile.rows = b.rows, group_rows = b.group_rows;
            source_row = tile.first_row + lane;
            if (l.terms[0].source_rows && lane < tile.rows) source_row = l.terms[0].source_rows[source_row];
        } else {
            tile.group = unsigned(band) / l.bands;
            tile.first_row = (band - tile.group * l.bands) * l.band_rows;
            tile.rows = min(l.band_rows, l.out.rows - tile.first_row);
        }
        for (int t = 0; t < 2; t++) tile.layouts[t] = lay_out(l, l.terms[t]);

        int awaited = lane < AWAITED_KINDS ? l.awaited[lane] : NO_LINK;
        count = nullptr;
        if (awaited != NO_LINK) {
            const Link &other = schedule.links[awaited];
            count = schedule.done(awaited, tile.group);
            wanted = other.across * (l.grouped ? group_rows : other.out.rows * other.out.heads);
        }
        missing = __ballot_sync(ALL_LANES, count != nullptr);
        return true;
    }

    // Whether another link has written what the tile reads as `kind`. One look serves all the kinds.
    __device__ bool is_written(int kind) {
        if (!has_waited) return false;
        if (!(missing >> kind & 1)) return true;
        unsigned before = missing;
        missing = __ballot_sync(ALL_LANES, count && load_acquire(count) != wanted);
        if (missing != before) fence_global_async_proxy();
        return !(missing >> kind & 1);
    }

    __device__ void load_weights(const Cursor &at, const Term &term, const SlotLayout &layout, int step,
                                 bool starts_tile) const {
        const Link &l = schedule.links[link];
        int steps = min(layout.steps, term.steps - step), matrix = term.shared ? 0 : tile.group;
        uint32_t to = shared_address(at.memory()) + layout.weights_offset;
        mbarrier_wait(at.emptied(), at.lap ^ 1);
        if (!elect_one()) return;
        if (starts_tile) tables.tiles[at.slot] = tile;
        if (term.tiles) {
            // A tile's second panel may lie past the matrix. Its sums are then never written.
            int panels = ceil_div(l.out.cols, PANEL), first = tile.first_col / PANEL;
#pragma unroll 1
            for (int p = first; p < min(first + l.width / PANEL, panels);
                 p++, to += layout.steps * nvfp4::TILE_BYTES) {
                int64_t index = (int64_t(matrix) * panels + p) * term.steps + step;
                mbarrier_expect(at.filled(), steps * nvfp4::TILE_BYTES);
                bulk_load_once(to, term.tiles + index * nvfp4::TILE_BYTES, steps * nvfp4::TILE_BYTES,
                               at.filled());
            }
            return;
        }
        int box_bytes = term.box_steps * term.weight_bytes;
#pragma unroll 1
        for (int end = step + steps; step < end; step += term.box_steps, to += box_bytes) {
            mbarrier_expect(at.filled(), box_bytes);
            tma_load(to, plan.maps[term.weight_map], l.transposed ? tile.first_col : 0,
                     l.transposed ? 0 : tile.first_col, step, matrix, at.filled(), l.grouped && !term.shared);
        }
    }

    // Returns the bytes that the slot's barrier must expect.
    __device__ int load_input(const Term &term, const SlotLayout &layout, int row, int step) const {
        uint32_t to = shared_address(cursor.memory());
        if (!schedule.links[link].grouped) {
            if (elect_one())
                tma_load(to, plan.maps[term.in_map], 0, tile.first_row, step, tile.group, cursor.filled());
            return layout.weights_offset;
        }
        int bytes = min(layout.steps * STEP, term.cols - step * STEP) * sizeof(bf16);
        if (lane < tile.rows)
            bulk_load(to + lane * layout.row_pitch, term.in + int64_t(row) * term.row_stride + step * STEP,
                      bytes, cursor.filled());
        return tile.rows * bytes;
    }

    // The weights run ahead while the input isn't ready. Near the end of a run, the next is claimed.
    __device__ void load_term(int t, const SlotLayout layout, int &next_number) {
        const Link &l = schedule.links[link];
        const Term term = l.terms[t];
        Cursor ahead = cursor;
        bool is_ready = false, is_last_term = t == 1 || l.terms[1].steps == 0;
        bool claims = !schedule.claims_once && t == 0 && tile.first_col + l.width >= end_col;
#pragma unroll 1
        for (int step = 0, loaded = 0; step < term.steps;) {
            if (loaded < min(term.steps, step + (is_ready ? 1 : SLOTS * layout.steps))) {
                load_weights(ahead, term, layout, loaded, t == 0 && loaded == 0);
                ahead.advance();
                loaded += layout.steps;
            } else if (!is_ready) {
                wait_for_kernels();
            }
            if (!is_ready && !(is_ready = is_written(t))) continue;
            int bytes = load_input(term, layout, t ? tile.first_row + lane : source_row, step);
            step += layout.steps;
            if (claims && step >= term.steps && lane == 0)
                next_number = atomicAdd(&schedule.claims->taken, 1);
            if (is_last_term && step >= term.steps)
                while (!is_written(GATE)) {
                }
            __syncwarp();
            if (elect_one()) mbarrier_arrive_expecting(cursor.filled(), bytes);
            cursor.advance();
        }
    }

    __device__ void announce_end() {
        mbarrier_wait(cursor.emptied(), cursor.lap ^ 1);
        if (!elect_one()) return;
        tables.tiles[cursor.slot].rows = 0;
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

    // The first run's number is in lane 0.
    __device__ void run(int number) {
        while (find(__shfl_sync(ALL_LANES, number, 0))) {
            const Link &l = schedule.links[link];
            number = INT_MAX;
#pragma unroll 1
            for (; tile.first_col < end_col; tile.first_col += l.width)
#pragma unroll 1
                for (int t = 0; t < 2 && l.terms[t].steps; t++)
                    load_term(t, t ? tile.layouts[1] : tile.layouts[0], number);
        }
        wait_for_kernels();
        announce_end();
        clear_counters(*schedule.claims);
    }
};

} // namespace chained
