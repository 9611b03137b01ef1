// The multiplying half of the tile matmul: two warpgroups empty the ring into the tensor cores.
#pragma once

#include "kernels/cuda/hopper/tile_plan.cuh"
#include "kernels/cuda/lines.cuh"

namespace tiled {

// The sources of weights. `begin` waits for a step, and `fragment` then gives wgmma's operand A.

template <bool transposed>
struct Nvfp4Source : Nvfp4Blocks<transposed> {
    int panel;

    __device__ int slots_per_step() const {
        return 1;
    }

    __device__ void begin(Cursor &cursor) {
        mbarrier_wait(cursor.filled(), cursor.lap);
        this->read(shared().slots[cursor.slot] + PANELS_OFFSET + panel * nvfp4::TILE_BYTES);
        cursor.advance();
    }
};

template <bool transposed>
struct Bf16Source {
    int lane, panel, first_block, panels;
    uint32_t weights;

    __device__ int slots_per_step() const {
        return panels > 1 ? 2 : 1;
    }

    __device__ void begin(Cursor &cursor) {
        mbarrier_wait(cursor.filled(), cursor.lap);
        weights = cursor.memory() + PANELS_OFFSET;
        cursor.advance();
        if (panels == 1) return;
        mbarrier_wait(cursor.filled(), cursor.lap);
        if (panel > 0) weights = cursor.memory() + (panel - 1) * BF16_PANEL_BYTES;
        cursor.advance();
    }

    __device__ void fragment(uint32_t (&a)[4], int b, int slice) const {
        // In eights, along the output columns and along the sum
        int col = 2 * (first_block + b) + lane / 8 % 2, summed = 2 * slice + lane / 16;
        load_matrices<transposed>(a, weights + (transposed ? swizzled(8 * summed + lane % 8, col)
                                                           : swizzled(8 * col + lane % 8, summed)));
    }
};

// Every thread arrives. That is no slower than one for each warp, and racecheck can follow it.
__device__ inline void release_slots(Cursor &held, int count) {
    __syncwarp();
    mbarrier_arrive(held.emptied());
    held.advance();
    if (count == 1) return;
    mbarrier_arrive(held.emptied());
    held.advance();
}

// The weights of half a step, which go to the tensor cores together.
template <int first_slice>
struct HalfStep {
    uint32_t a[SLICES / 2][BLOCKS][4];

    template <typename Source>
    __device__ void prepare(const Source &source) {
        for (int i = 0; i < SLICES / 2; i++)
            for (int b = 0; b < BLOCKS; b++) source.fragment(a[i][b], b, first_slice + i);
        for (auto &slice : a)
            for (auto &block : slice) wgmma_pin(block);
    }

    template <int N>
    __device__ void multiply(float (&sums)[BLOCKS][N / 2], uint64_t rows) const {
        wgmma_fence();
#pragma unroll
        for (int i = 0; i < SLICES / 2; i++)
            for (int b = 0; b < BLOCKS; b++)
                Wgmma<N>::multiply(sums[b], a[i][b], rows + (first_slice + i) * 32 / 16);
        wgmma_commit();
    }
};

// Prepares one half while the tensor cores work on the other. Two limits of ptxas shape the loop:
// - A step ends with nothing in flight, or those registers would be reserved throughout the kernel. The
//   other warpgroup fills the gap.
// - Each half keeps its own variable. Given a copy, ptxas merges the two, and overwrites registers that
//   are in flight.
template <int N, typename Source>
__device__ __forceinline__ void add_term(float (&sums)[BLOCKS][N / 2], Cursor &cursor, Source source,
                                         int steps) {
    HalfStep<0> first;
    HalfStep<SLICES / 2> second;
    Cursor held = cursor;
    source.begin(cursor);
    first.prepare(source);
    for (auto &block : sums) wgmma_pin(block);
#pragma unroll 1
    do {
        uint64_t rows = wgmma_descriptor(warp_uniform(held.memory()));
        first.multiply<N>(sums, rows);
        second.prepare(source);
        second.multiply<N>(sums, rows);
        wgmma_wait<1>();
        if (--steps > 0) {
            source.begin(cursor);
            first.prepare(source);
        }
        wgmma_wait<0>();
        release_slots(held, source.slots_per_step());
    } while (steps > 0);
    for (auto &block : sums) wgmma_pin(block);
}

// Each element has one writer, so this is an ordinary sum that doesn't wait for the old value.
__device__ inline void add_in_memory(bf16 *to, uint4 pairs) {
    asm volatile("red.global.add.noftz.v4.bf16x2 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(pairs.x),
                 "r"(pairs.y), "r"(pairs.z), "r"(pairs.w)
                 : "memory");
}

// Transposes eight rows at a time through shared memory, so that each lane writes eight adjacent columns.
template <int N>
__device__ __forceinline__ void write_bf16(const float (&sums)[BLOCKS][N / 2], const Plan &plan,
                                           const Tile &tile, int warp) {
    auto place = [](int row, int eighth) { return 4 * row + (eighth ^ row / 2); }; // free of bank conflicts
    int lane = fresh_lane(), row = lane / 4, col = tile.first_col + 32 * warp + lane % 4 * 8;
    int rows = col < tile.end_col(plan) ? tile.rows - row : 0;
    bf16 *to = element(plan.out, tile.first_row + row, tile.head(plan), col);
#pragma unroll
    for (int j = 0; j < N / 8; j++, to += 8 * plan.out.row_stride) {
        uint4 *outgoing = shared().outgoing[warp][j % 2];
        uint32_t pairs[4];
        for (int i = 0; i < 4; i++)
            pairs[i] = pack_bf16(sums[i / 2][4 * j + i % 2 * 2], sums[i / 2][4 * j + i % 2 * 2 + 1]);
        store_matrices<true>(shared_address(outgoing + place(lane % 8, lane / 8)), pairs);
        __syncwarp();
        uint4 values = outgoing[place(row, lane % 4)];
        if (8 * j < rows && plan.accumulate) add_in_memory(to, values);
        if (8 * j < rows && !plan.accumulate) *reinterpret_cast<uint4 *>(to) = values;
    }
}

// Logits. Eight lanes write adjacent columns.
template <int N>
__device__ __forceinline__ void write_f32(const float (&sums)[BLOCKS][N / 2], const Plan &plan,
                                          const Tile &tile, int warp) {
    int lane = fresh_lane(), row = lane % 4 * 2, col = tile.first_col + 32 * warp + lane / 4;
    int rows = tile.rows - row, cols = tile.end_col(plan) - col;
    float *to = element<float>(plan.out, tile.first_row + row, tile.head(plan), col);
#pragma unroll
    for (int j = 0; j < N / 8; j++, to += 8 * plan.out.row_stride)
#pragma unroll
        for (int i = 0; i < 8; i++)
            store_if((8 * j + i / 4 < rows) & (i % 4 * 8 < cols),
                     to + i / 4 * plan.out.row_stride + i % 4 * 8,
                     sums[i / 2 % 2][4 * j + i % 2 * 2 + i / 4]);
}

// Any other output.
// A rare case, so it goes through local memory: unrolled, its branches take ptxas minutes.
template <int N>
__device__ __forceinline__ void write_singly(const float (&sums)[BLOCKS][N / 2], const Plan &plan,
                                             const Tile &tile, int warp) {
    float copies[N];
#pragma unroll
    for (int i = 0; i < N; i++) copies[i] = sums[i / 4 % BLOCKS][i / 8 * 4 + i % 4];
    int lane = fresh_lane(), end_col = tile.end_col(plan);
#pragma unroll 1
    for (int i = 0; i < N; i++) {
        int row = i / 8 * 8 + lane % 4 * 2 + i % 2,
            col = tile.first_col + 32 * warp + i / 2 % 4 * 8 + lane / 4;
        if (row >= tile.rows || col >= end_col) continue;
        Line line = {tile.first_row + row, tile.head(plan)};
        write_element(plan.out, line, col,
                      plan.accumulate ? read_element(plan.out, line, col) + copies[i] : copies[i]);
    }
}

template <bool transposed, int N>
__device__ __forceinline__ void multiply_tile(const Plan &plan, const Tile &tile, Cursor &cursor, int warp) {
    // A warp past the last panel repeats that one, since wgmma needs its whole warpgroup.
    int panels = tile.panels(plan), panel = min(warp / 2, panels - 1), first_block = warp % 2 * BLOCKS;
    float2 factors = shared().factors[cursor.slot];
    float sums[BLOCKS][N / 2] = {};
#pragma unroll 1
    for (int t = 0; t < plan.term_count; t++) {
        if (plan.terms[t].tiles)
            add_term<N>(sums, cursor, Nvfp4Source<transposed>{{fresh_lane(), first_block}, panel},
                        plan.terms[t].steps);
        else
            add_term<N>(sums, cursor, Bf16Source<transposed>{fresh_lane(), panel, first_block, panels},
                        plan.terms[t].steps);
        if (t >= plan.matmuls) continue;
#pragma unroll
        for (int i = 0; i < N; i++) sums[i % BLOCKS][i / BLOCKS] *= factors.x;
        factors.x = factors.y;
    }
    if (plan.out.type == DTYPE_BF16 && plan.out.cols % 8 == 0)
        write_bf16<N>(sums, plan, tile, warp);
    else if (!transposed && plan.out.type == DTYPE_F32 && !plan.accumulate)
        write_f32<N>(sums, plan, tile, warp);
    else
        write_singly<N>(sums, plan, tile, warp);
}

template <bool transposed, int strips = 1>
__device__ __forceinline__ void multiply_any_tile(const Plan &plan, const Tile &tile, Cursor &cursor,
                                                  int warp) {
    if constexpr (strips < MAX_STRIPS)
        if (tile.rows > strips * STRIP)
            return multiply_any_tile<transposed, strips + 1>(plan, tile, cursor, warp);
    multiply_tile<transposed, strips * STRIP>(plan, tile, cursor, warp);
}

// For a warpgroup that has none of the tile's columns.
__device__ inline void skip_tile(const Plan &plan, const Tile &tile, Cursor &cursor) {
    int bf16_slots = tile.panels(plan) > 1 ? 2 : 1, slots = 0;
    for (int t = 0; t < plan.term_count; t++)
        slots += plan.terms[t].steps * (plan.terms[t].tiles ? 1 : bf16_slots);
#pragma unroll 1
    for (; slots > 0; slots--) {
        mbarrier_wait(cursor.filled(), cursor.lap);
        release_slots(cursor, 1);
    }
}

template <bool transposed>
__device__ __forceinline__ void multiply_tiles(const Plan &plan, int warp) {
    for (Cursor cursor;;) {
        mbarrier_wait(cursor.filled(), cursor.lap);
        Tile tile = shared().tiles[cursor.slot];
        tile.rows = warp_uniform(tile.rows);
        tile.first_col = warp_uniform(tile.first_col);
        if (tile.rows == 0) return;
        if (warp / 4 * 2 >= tile.panels(plan))
            skip_tile(plan, tile, cursor);
        else
            multiply_any_tile<transposed>(plan, tile, cursor, warp);
    }
}

} // namespace tiled
