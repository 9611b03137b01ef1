// The multiplying warps of a chain. As in tile_matmul, a tile is the transposed matmul. A warp has 16 columns
// of each panel, and all its rows, which are at most EIGHTS x 8.
#pragma once

#include "kernels/cuda/hopper/chain_writer.cuh"
#include "kernels/cuda/hopper/wgmma.cuh"
#include "kernels/cuda/portable/mma.cuh"

namespace chained {

// A warp's operands for one step of an NVFP4 term.
template <int EIGHTS, int PANELS>
struct Nvfp4Step {
    tiled::Nvfp4Blocks<false, 1> weights[PANELS];
    uint32_t input[2][EIGHTS][4]; // for each half of the step

    __device__ void multiply(float (&sums)[PANELS][4 * EIGHTS]) const {
#pragma unroll
        for (int slice = 0; slice < SLICES; slice++) {
#pragma unroll
            for (int p = 0; p < PANELS; p++) {
                uint32_t a[4];
                weights[p].fragment(a, 0, slice);
#pragma unroll
                for (int j = 0; j < EIGHTS; j++) {
                    const uint32_t *pair = &input[slice / 2][j][slice % 2 * 2];
                    portable::mma_eight(sums[p] + 4 * j, a, pair[0], pair[1]);
                }
            }
        }
    }
};

// Decoding takes most of the time. Unlike wgmma, which rounds alike, mma.sync lets it run between the sums.
// The last step that is read lies past the slot, and isn't used.
template <int EIGHTS, int PANELS>
__device__ __forceinline__ void add_nvfp4_slot(float (&sums)[PANELS][4 * EIGHTS], const Tile &tile,
                                               const Term &term, const Slot &slot, int steps, Thread thread) {
    int lane = thread.lane;
    auto *weights = static_cast<const uint8_t *>(__cvta_shared_to_generic(slot.weights));
    uint32_t row = slot.input + lane % 8 * ROW_BYTES;
    auto read_step = [&] {
        Nvfp4Step<EIGHTS, PANELS> step;
#pragma unroll
        for (int p = 0; p < PANELS; p++) {
            step.weights[p].lane = lane, step.weights[p].first_block = thread.warp;
            step.weights[p].read(weights + p * term.slot_steps * nvfp4::TILE_BYTES);
        }
#pragma unroll
        for (int i = 0; i < 2 * EIGHTS; i++)
            load_matrices(step.input[i % 2][i / 2],
                          swizzled_in(row, i % 2 * 4 + lane / 8) + i / 2 * ALIGNMENT);
        weights += nvfp4::TILE_BYTES, row += tile.step_rows * ROW_BYTES;
        return step;
    };
    if constexpr (EIGHTS * PANELS > 4) { // there are no registers to read ahead into
#pragma unroll 1
        while (steps--) read_step().multiply(sums);
        return;
    }
    auto even = read_step();
#pragma unroll 1
    for (; steps >= 2; steps -= 2) {
        auto odd = read_step();
        even.multiply(sums);
        even = read_step();
        odd.multiply(sums);
    }
    if (steps) even.multiply(sums);
}

template <Major major, int EIGHTS, int PANELS>
__device__ __forceinline__ void add_bf16_slot(float (&sums)[PANELS][4 * EIGHTS], const Tile &tile, int width,
                                              const Slot &slot, int steps) {
    constexpr int SLICE_BYTES = major == Major::K ? 32 : 16 * ROW_BYTES;
    uint64_t a = wgmma_descriptor(slot.weights), b = wgmma_descriptor(slot.input);
    uint64_t a_pitch = unsigned(width) * ROW_BYTES / 16, b_pitch = unsigned(tile.step_rows) * ROW_BYTES / 16;
    auto take_steps = [&](int count) {
        if (steps < count) return;
        for (auto &panel : sums) wgmma_pin(panel);
#pragma unroll 1
        do {
            wgmma_fence();
#pragma unroll
            for (int i = 0; i < count; i++, a += a_pitch, b += b_pitch)
#pragma unroll
                for (int slice = 0; slice < SLICES; slice++)
#pragma unroll
                    for (int p = 0; p < PANELS; p++)
                        Wgmma<8 * EIGHTS>::template multiply<major>(
                            sums[p], a + (p * PANEL * ROW_BYTES + slice * SLICE_BYTES) / 16,
                            b + slice * 32 / 16);
            wgmma_commit();
        } while ((steps -= count) >= count);
        wgmma_wait<0>();
        for (auto &panel : sums) wgmma_pin(panel);
    };
    // A short wgmma takes less time than the loop around it.
    if (EIGHTS <= 4 && PANELS == 1 && major == Major::K) take_steps(UNROLLED_STEPS);
    take_steps(1);
}

template <int EIGHTS, int PANELS>
__device__ __forceinline__ void sum_tile(Results &results, Cursor &cursor, const Link &link, const Tile &tile,
                                         Thread thread) {
    float tensor_scale = cursor.tables.headers[cursor.index].tensor_scale;
    float sums[PANELS][4 * EIGHTS] = {}, scale = 1; // which is still to multiply them
    int width = warp_uniform(link.width);
#pragma unroll 1
    for (int t = MAIN; t <= LOW; t++) {
        Term term = link.terms[t];
        if (term.steps == 0) break;
        for (int *size : {&term.steps, &term.slot_steps, &term.weight_bytes}) *size = warp_uniform(*size);
#pragma unroll
        for (int i = 0; i < PANELS * 4 * EIGHTS; i++) sums[i % PANELS][i / PANELS] *= scale;
        scale = t == LOW ? 1 : term.tiles ? link.scale * (tensor_scale * nvfp4::SHORTFALL) : link.scale;
        auto take_slots = [&](auto add) {
            int left = term.steps;
#pragma unroll 1
            do {
                Slot slot = cursor.take(tile, term);
                int steps = min(left, term.slot_steps);
                mbarrier_wait(slot.filled, slot.lap);
                add(slot, steps);
                mbarrier_arrive(slot.emptied);
            } while ((left -= term.slot_steps) > 0);
        };
        if (8 * EIGHTS <= MAX_NVFP4_ROWS && warp_uniform(term.tiles != nullptr))
            take_slots(
                [&](Slot slot, int steps) { add_nvfp4_slot<EIGHTS>(sums, tile, term, slot, steps, thread); });
        else if (PANELS == 1 && warp_uniform(link.transposed))
            take_slots([&](Slot slot, int steps) {
                add_bf16_slot<Major::MN, EIGHTS>(sums, tile, width, slot, steps);
            });
        else
            take_slots([&](Slot slot, int steps) {
                add_bf16_slot<Major::K, EIGHTS>(sums, tile, width, slot, steps);
            });
    }
#pragma unroll
    for (float &result : results) result = 0;
#pragma unroll
    for (int i = 0; i < PANELS * 4 * EIGHTS; i++)
        results[i % PANELS * PATCH_SUMS + i / PANELS] = __fmul_rn(sums[i % PANELS][i / PANELS], scale);
}

template <int PANELS, int EIGHTS = 1>
__device__ __forceinline__ void sum_any_tile(Results &results, Cursor &cursor, const Link &link,
                                             const Tile &tile, Thread thread) {
    if constexpr (8 * EIGHTS < (PANELS == 1 ? MAX_ROWS : MAX_NVFP4_ROWS))
        if (tile.rows > 8 * EIGHTS)
            return sum_any_tile<PANELS, 2 * EIGHTS>(results, cursor, link, tile, thread);
    sum_tile<EIGHTS, PANELS>(results, cursor, link, tile, thread);
}

// A count may rise only once the tile's stores have reached L2. That takes microseconds while the memory is
// busy, so a warp of its own waits for it.
__device__ inline void send_signals(const Tables &tables) {
    for (int turn = 0;; turn ^= 1) {
        sync_threads(TILE_WRITTEN, WARPGROUP + WARP);
        Signal signal = tables.signals[turn];
        if (!signal.count) return;
        if (threadIdx.x % WARP == 0) add_release(signal.count, signal.rows);
        __syncwarp();
    }
}

__device__ __forceinline__ void multiply_tiles(Cursor cursor) {
    Thread thread = {warp_uniform(threadIdx.x / WARP), int(fresh_lane() % unsigned(WARP))};
    const Schedule &schedule = cursor.tables.schedule;
    int turn = 0;
    auto signal = [&](unsigned *count, int rows) {
        if (thread.warp + thread.lane == 0) cursor.tables.signals[turn] = {count, rows};
        turn ^= 1;
        __syncwarp();
        sync_threads(TILE_WRITTEN, WARPGROUP + WARP);
    };
    // The first tile is empty. Writing it fetches that code while there is nothing else to do.
    Tile tile = {};
    Results results = {};
    float row_weight = 1;
    for (;;) {
        const Link *link = &schedule.links[tile.link];
        write_tile(results, cursor, *link, tile, thread, row_weight);
        if (tile.rows && link->is_awaited) signal(schedule.done(tile.link, tile.group), tile.rows);
        mbarrier_wait(cursor.next().filled, cursor.lap);
        const Header &header = cursor.tables.headers[cursor.index];
        tile = header.tile;
        for (int *field : {&tile.link, &tile.rows, &tile.step_rows}) *field = warp_uniform(*field);
        if (tile.rows == 0) return signal(nullptr, 0);
        link = &schedule.links[tile.link];
        row_weight = link->row_weights ? header.row_weights[thread.lane] : 1;
        if (warp_uniform(link->width == MAX_WIDTH))
            sum_any_tile<2>(results, cursor, *link, tile, thread);
        else
            sum_any_tile<1>(results, cursor, *link, tile, thread);
    }
}

} // namespace chained
