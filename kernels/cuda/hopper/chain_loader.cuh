// The two loading warps of a chain. One claims tiles, waits for the tiles that they read, and copies their
// input. The other copies their weights, and runs ahead unless the input is gathered.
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

__device__ inline void copy_float_async(float *to, const float *from) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(to)), "l"(from) : "memory");
}

// Orders the stores to global memory that this thread has seen before its bulk copies.
__device__ inline void fence_global_async_proxy() {
    asm volatile("fence.proxy.async.global;" ::: "memory");
}

// What both warps do.
struct Loader {
    const Plan &plan;
    Cursor cursor;
    Tables &tables = cursor.tables;
    const Schedule &schedule = tables.schedule;
    int lane = threadIdx.x % WARP;
    uint32_t start = 0, end = 0; // of what slot `lane` last held

    // Takes the next slot, once the multipliers have left its barriers and its memory.
    __device__ Slot reserve(const Tile &tile, const Term &term) {
        int index = cursor.index;
        Slot slot = cursor.take(tile, term);
        if (lane == index || (start < slot.end && slot.input < end))
            mbarrier_wait(shared_address(&tables.emptied[lane]), slot.lap ^ (lane >= index));
        if (lane == index) start = slot.input, end = slot.end;
        __syncwarp();
        return slot;
    }

    // A multiprocessor's loads queue up, so gathered rows would be late behind later slots' weights.
    __device__ void keep_abreast(const Link &link, int t) const {
        if (t == MAIN && link.source_rows) sync_threads(LOADERS, 2 * WARP);
    }
};

class WeightLoader : Loader {
    __device__ void load(const Tile &tile, const Link &link, const Term &term, const Slot &slot,
                         int step) const {
        int matrix = term.shared ? 0 : tile.group;
        if (term.tiles) {
            // A tile's second panel may lie past the matrix. Its sums are then never written.
            int panels = ceil_div(link.out.cols, PANEL), first = tile.first_col / PANEL;
            int count = min(link.width / PANEL, panels - first);
            int bytes = min(term.slot_steps, term.steps - step) * nvfp4::TILE_BYTES;
            mbarrier_arrive_expecting(slot.filled, count * bytes);
#pragma unroll 1
            for (int p = 0; p < count; p++) {
                int64_t index = (int64_t(matrix) * panels + first + p) * term.steps + step;
                bulk_load_once(slot.weights + p * term.slot_steps * nvfp4::TILE_BYTES,
                               term.tiles + index * nvfp4::TILE_BYTES, bytes, slot.filled);
            }
            return;
        }
        mbarrier_arrive_expecting(slot.filled, term.weight_bytes);
        if (term.weight_bytes)
            tma_load(slot.weights, plan.maps[term.weight_map], link.transposed ? tile.first_col : 0,
                     link.transposed ? 0 : tile.first_col, step, matrix, slot.filled,
                     link.grouped && !term.shared);
    }

  public:
    __device__ WeightLoader(const Plan &plan, Cursor cursor) : Loader{plan, cursor} {}

    __device__ void run() {
        for (;;) {
            sync_threads(LOADERS, 2 * WARP);
            const Tile tile = tables.headers[cursor.index].tile;
            if (tile.rows == 0) break;
            const Link &link = schedule.links[tile.link];
#pragma unroll 1
            for (int t = 0; t < TERMS; t++) {
                const Term term = link.terms[t];
#pragma unroll 1
                for (int step = 0; step < term.steps; step += term.slot_steps) {
                    Slot slot = reserve(tile, term);
                    if (elect_one()) load(tile, link, term, slot, step);
                    keep_abreast(link, t);
                }
            }
        }
        if (elect_one()) mbarrier_arrive(cursor.next().filled);
    }
};

constexpr int UNCLAIMED = -1;

// The compiler would share an atomicAdd among the warp, and wait for it at once.
__device__ inline int claim(const Schedule &schedule) {
    return atomicInc(&schedule.claims->taken, INT_MAX);
}

// Of the two blocks on a multiprocessor, one claims nothing until earlier kernels have ended. So the first
// tiles, which may be all the long ones, each get a multiprocessor to themselves.
__device__ inline int claim_early(const Schedule &schedule) {
    unsigned multiprocessor;
    asm("mov.u32 %0, %%smid;" : "=r"(multiprocessor));
    if (schedule.arrivals && atomicAdd(&schedule.arrivals[multiprocessor % Counters::MULTIPROCESSORS], 1) % 2)
        return UNCLAIMED;
    return claim(schedule);
}

class InputLoader : Loader {
    int band_count = -1;  // of the groups, once earlier kernels have ended
    int tiles_before = 0; // those of the links before the tile's
    Tile tile = {};
    int group_rows, own_row; // the latter is the input's row for the tile's row `lane`

    // Each lane cuts a run of groups into bands.
    __device__ void list_bands() {
        wait_for_earlier_kernels();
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

    // Tiles are numbered by link, then by band, then by column. Past the last, the tile has no rows.
    __device__ void find(int number) {
        for (tile.rows = 0;; tile.link++) {
            if (tile.link == schedule.count) return;
            const Link &link = schedule.links[tile.link];
            if (link.grouped && band_count < 0) list_bands();
            int tiles = link.across * (link.grouped ? band_count : link.bands * link.out.heads);
            if (number < tiles_before + tiles) break;
            tiles_before += tiles;
        }
        const Link &link = schedule.links[tile.link];
        int band = unsigned(number - tiles_before) / link.across;
        tile.first_col = (number - tiles_before - band * link.across) * link.width;
        if (link.grouped) {
            Band b = tables.bands[band];
            tile.group = b.group, tile.first_row = b.first_row, tile.rows = tile.step_rows = b.rows;
            group_rows = b.group_rows;
            own_row = tile.first_row + lane;
            if (link.source_rows && lane < tile.rows) own_row = link.source_rows[own_row];
        } else {
            tile.group = unsigned(band) / link.bands;
            tile.first_row = (band - tile.group * link.bands) * link.band_rows;
            tile.rows = min(tile.step_rows = link.band_rows, link.out.rows - tile.first_row);
        }
    }

    __device__ void announce() {
        mbarrier_wait(cursor.next().emptied, cursor.lap ^ 1);
        if (elect_one()) tables.headers[cursor.index].tile = tile;
        sync_threads(LOADERS, 2 * WARP);
    }

    // Eight lanes copy a row.
    __device__ void copy_rows(const Term &term, const Slot &slot, int first_step) const {
        constexpr int AT_ONCE = 3;
        int steps = min(term.slot_steps, ceil_div(term.cols, STEP) - first_step);
        bool is_inside = lane % 8 * 8 < term.cols;
        int first_col = first_step * STEP + (is_inside ? lane % 8 * 8 : 0), pitch = tile.rows * ROW_BYTES;
#pragma unroll 1
        for (int top = 0; top < tile.rows; top += 4) {
            int row = top + lane / 8;
            auto *from = reinterpret_cast<const char *>(term.in + first_col) +
                         int64_t(__shfl_sync(ALL_LANES, own_row, row)) * int(term.row_stride * sizeof(bf16));
            uint32_t to = slot.input + row * ROW_BYTES;
#pragma unroll 1
            for (int left = row < tile.rows ? steps : 0; left > 0;
                 left -= AT_ONCE, from += AT_ONCE * ROW_BYTES)
#pragma unroll
                for (int i = 0; i < AT_ONCE; i++, to += pitch)
                    if (i < left) copy_async(swizzled_in(to, lane % 8), from + i * ROW_BYTES, is_inside);
        }
    }

    // Returns the next tile's number in lane 0. It is claimed only once this one can start, since a block
    // that waits would otherwise take the tiles of blocks that are still busy.
    __device__ int load_tile() {
        const Link &link = schedule.links[tile.link];
        int next_number = INT_MAX;
        Header &header = tables.headers[cursor.index];
        if (link.row_weights && lane < tile.rows)
            copy_float_async(&header.row_weights[lane], link.row_weights + tile.first_row + lane);
        if (link.terms[MAIN].tiles && lane == 0)
            copy_float_async(&header.tensor_scale,
                             link.tensor_scales + (link.terms[MAIN].shared ? 0 : tile.group));

        // Lane t watches term t's input, so that one look serves all the terms.
        int awaited = lane < TERMS ? link.terms[lane].awaited : NO_LINK;
        const unsigned *count = nullptr;
        unsigned wanted;
        if (awaited != NO_LINK) {
            const Link &other = schedule.links[awaited];
            count = schedule.done(awaited, tile.group);
            wanted = other.across * (link.grouped ? group_rows : other.out.rows * other.out.heads);
        }
        auto look = [&] { return __ballot_sync(ALL_LANES, count && load_acquire(count) != wanted); };
        unsigned missing = band_count >= 0 ? look() : __ballot_sync(ALL_LANES, count != nullptr);
#pragma unroll 1
        for (int t = 0; t < TERMS; t++, own_row = tile.first_row + lane) {
            const Term term = link.terms[t];
            int first_step = t == GATE ? tile.first_col / STEP : 0;
#pragma unroll 1
            for (int step = 0; step < term.steps; step += term.slot_steps) {
                Slot slot = reserve(tile, term);
                wait_for_earlier_kernels();
                while (missing >> t & 1) missing = look();
                if (link.grouped) {
                    copy_rows(term, slot, first_step + step);
                } else if (elect_one()) {
                    if (step == 0 && term.awaited != NO_LINK) fence_global_async_proxy();
                    mbarrier_expect(slot.filled, term.slot_steps * tile.step_rows * ROW_BYTES);
                    tma_load(slot.input, plan.maps[term.in_map], 0, tile.first_row, first_step + step,
                             tile.group, slot.filled);
                }
                mbarrier_arrive_after_copies(slot.filled);
                keep_abreast(link, t);
            }
            if (t == MAIN && !schedule.claims_once && lane == 0) next_number = claim(schedule);
        }
        return next_number;
    }

    // Every count is awaited by some loader, so none changes after the last loader has finished.
    __device__ void clear_counters(Counters::Claims &claims) const {
        bool is_last = lane == 0 && atomicInc(&claims.finished, gridDim.x - 1) == gridDim.x - 1;
        if (!__any_sync(ALL_LANES, is_last)) return;
        claims.taken = 0;
        for (int i = lane; i < schedule.count * schedule.groups; i += WARP) schedule.finished_rows[i] = 0;
    }

  public:
    __device__ InputLoader(const Plan &plan, Cursor cursor) : Loader{plan, cursor} {}

    // The first tile's number is in lane 0.
    __device__ void run(int number) {
        if (__shfl_sync(ALL_LANES, number, 0) == UNCLAIMED) {
            wait_for_earlier_kernels();
            if (lane == 0) number = claim(schedule);
        }
        for (;; number = load_tile()) {
            find(__shfl_sync(ALL_LANES, number, 0));
            announce();
            if (tile.rows == 0) break;
        }
        mbarrier_arrive_after_copies(cursor.next().filled);
        wait_for_earlier_kernels();
        clear_counters(*schedule.claims);
        copy_async_commit();
        copy_async_wait<0>(); // a loader must outlive its copies
    }
};

} // namespace chained
