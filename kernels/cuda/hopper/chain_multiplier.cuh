// The multiplying warpgroup of a chain. As in tile_matmul, a tile is the transposed matmul: each warp has 16
// of its columns, and its rows are wgmma's N.
#pragma once

#include "kernels/cuda/hopper/chain_plan.cuh"
#include "kernels/cuda/swiglu.cuh"

namespace chained {

using Nvfp4Block = tiled::Nvfp4Blocks<false, 1>;

// Calls multiply(rows, weights, steps) on each slot of a term.
template <typename Multiply>
__device__ __forceinline__ void for_each_slot(Cursor &cursor, const SlotLayout &layout, int steps,
                                              Multiply multiply) {
#pragma unroll 1
    for (; steps > 0; steps -= layout.steps, cursor.advance()) {
        mbarrier_wait(cursor.filled(), cursor.lap);
        multiply(shared_address(cursor.memory()), cursor.memory() + layout.weights_offset(),
                 min(steps, layout.steps));
        mbarrier_arrive(cursor.emptied());
    }
}

template <int N, Major major>
__device__ __forceinline__ void add_bf16(float (&sums)[N / 2], Cursor &cursor, const SlotLayout &layout,
                                         int all_steps) {
    constexpr int SLICE_BYTES = major == Major::K ? 32 : 16 * ROW_BYTES;
    for_each_slot(cursor, layout, all_steps, [&](uint32_t rows, const uint8_t *weights, int steps) {
        uint32_t at = shared_address(weights);
        fence_async_proxy();
        wgmma_pin(sums);
#pragma unroll 1
        do {
            uint64_t a = wgmma_descriptor(warp_uniform(at)), b = wgmma_descriptor(warp_uniform(rows));
            wgmma_fence();
#pragma unroll
            for (int slice = 0; slice < SLICES; slice++)
                Wgmma<N>::template multiply<major>(sums, a + slice * SLICE_BYTES / 16, b + slice * 32 / 16);
            wgmma_commit();
            at += layout.weight_bytes, rows += layout.input_bytes;
        } while (--steps > 0);
        wgmma_wait<0>();
        wgmma_pin(sums);
    });
}

template <int N>
__device__ __forceinline__ void multiply_step(float (&sums)[N / 2], uint32_t (&a)[SLICES][4],
                                              const Nvfp4Block &block, uint32_t at) {
    uint64_t rows = wgmma_descriptor(warp_uniform(at));
#pragma unroll
    for (int slice = 0; slice < SLICES; slice++) block.fragment(a[slice], 0, slice);
#pragma unroll
    for (auto &slice : a) wgmma_pin(slice);
    wgmma_fence();
#pragma unroll
    for (int slice = 0; slice < SLICES; slice++) Wgmma<N>::multiply(sums, a[slice], rows + slice * 32 / 16);
    wgmma_commit();
    wgmma_wait<1>();
}

template <int N>
__device__ __forceinline__ void add_nvfp4_wgmma(float (&sums)[N / 2], Cursor &cursor,
                                                const SlotLayout &layout, int all_steps) {
    Nvfp4Block even = {fresh_lane(), int(threadIdx.x / WARP)}, odd = even;
    for_each_slot(cursor, layout, all_steps, [&](uint32_t rows, const uint8_t *weights, int steps) {
        uint32_t a[SLICES][4], more[SLICES][4];
        uint32_t b = rows;
        int b_step = layout.input_bytes;
        even.read(weights);
        fence_async_proxy();
        wgmma_pin(sums);
#pragma unroll 1
        for (;; b += 2 * b_step) {
            odd.read(weights += steps > 1 ? nvfp4::TILE_BYTES : 0);
            multiply_step<N>(sums, a, even, b);
            if (--steps == 0) break;
            even.read(weights += steps > 1 ? nvfp4::TILE_BYTES : 0);
            multiply_step<N>(sums, more, odd, b + b_step);
            if (--steps == 0) break;
        }
        wgmma_wait<0>();
        wgmma_pin(sums);
    });
}

// sums [16, 8] += a [16, 16] b [16, 8], which rounds as wgmma does.
__device__ inline void mma_eight(float *sums, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32"
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

template <int N>
__device__ __forceinline__ void add_nvfp4(float *sums, Cursor &cursor, const SlotLayout &layout,
                                          int all_steps) {
    int lane = fresh_lane();
    Nvfp4Block even = {lane, int(threadIdx.x / WARP)}, odd = even;
    uint32_t chunks[2] = {swizzled(lane % 8, lane / 8), swizzled(lane % 8, 4 + lane / 8)};
    auto multiply = [&](const Nvfp4Block &block, uint32_t rows) {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            uint32_t b[N / 8][4];
#pragma unroll
            for (int j = 0; j < N / 8; j++) load_matrices(b[j], rows + chunks[half] + swizzled(8 * j, 0));
#pragma unroll
            for (int i = 0; i < 2; i++) {
                uint32_t a[4];
                block.fragment(a, 0, 2 * half + i);
#pragma unroll
                for (int j = 0; j < N / 8; j++) mma_eight(sums + 4 * j, a, b[j][2 * i], b[j][2 * i + 1]);
            }
        }
    };
    for_each_slot(cursor, layout, all_steps, [&](uint32_t rows, const uint8_t *weights, int steps) {
        even.read(weights);
#pragma unroll 1
        for (; steps > 1; steps -= 2, rows += 2 * layout.input_bytes) {
            odd.read(weights += nvfp4::TILE_BYTES);
            multiply(even, rows);
            even.read(weights += steps > 2 ? nvfp4::TILE_BYTES : 0);
            multiply(odd, rows + layout.input_bytes);
        }
        if (steps) multiply(even, rows);
    });
}

// Logits. Eight lanes write adjacent columns.
template <int N>
__device__ __forceinline__ void write_f32(const float (&sums)[N / 2], const Link &link, const Tile &tile) {
    int lane = fresh_lane(), row = lane % 4 * 2, col = threadIdx.x / WARP * 16 + lane / 4;
    int rows = tile.rows - row, cols = min(link.width, link.out.cols - tile.first_col) - col;
    int stride = link.out.row_stride;
    float *to =
        element<float>(link.out, tile.first_row + row, link.grouped ? 0 : tile.group, tile.first_col + col);
#pragma unroll
    for (int j = 0; j < N / 8; j++, to += 8 * stride)
#pragma unroll
        for (int i = 0; i < 4; i++)
            store_if((8 * j + i % 2 < rows) & (i / 2 * 8 < cols), to + i % 2 * stride + i / 2 * 8,
                     sums[4 * j + i]);
}

// Blocks of 8 x 8 are transposed, so that a lane has two pairs of adjacent columns in one row.
template <int N>
__device__ __forceinline__ void write_bf16(const float (&sums)[N / 2], const Link &link, const Tile &tile) {
    int lane = fresh_lane(), row = tile.first_row + lane / 4, end_row = tile.first_row + tile.rows;
    int col = tile.first_col + threadIdx.x / WARP * 16 + lane % 4 * 2;
    int cols = min(tile.first_col + link.width, link.out.cols) - col;
    uint32_t pairs[N / 4];
#pragma unroll
    for (int i = 0; i < N / 4; i++) pairs[i] = transpose_matrix(pack_bf16(sums[2 * i], sums[2 * i + 1]));
    if (cols <= 0) return;
    int second = cols > 8 ? 8 : 0; // if there is no second pair, the first is handled twice
    auto load = [&](const bf16 *from, int h) {
        return unpack_bf16(__ldcg(reinterpret_cast<const uint32_t *>(from + h * second)));
    };
    auto store = [&](bf16 *to, int h, uint32_t pair) {
        *reinterpret_cast<uint32_t *>(to + h * second) = pair;
    };
#pragma unroll 1
    for (; row < end_row; row += 8) {
        uint32_t own[2] = {pairs[0], second ? pairs[1] : pairs[0]};
#pragma unroll
        for (int i = 0; i + 2 < N / 4; i++) pairs[i] = pairs[i + 2];
        if (link.bias) {
            for (int h = 0; h < 2; h++) {
                float2 x = unpack_bf16(own[h]), bias = load(link.bias + col, h);
                own[h] = pack_bf16(x.x + bias.x, x.y + bias.y);
            }
        }
        for (int h = 0; h < 2; h++)
            store(element(link.out, row, link.grouped ? 0 : tile.group, col), h, own[h]);
        if (!link.hidden) continue;
        float weight = link.row_weights ? __ldcg(link.row_weights + row) : 1;
        float2 gates[2];
        for (int h = 0; h < 2; h++) gates[h] = load(link.gate + int64_t(row) * link.gate_stride + col, h);
        for (int h = 0; h < 2; h++) {
            float2 up = unpack_bf16(own[h]);
            store(link.hidden + int64_t(row) * link.hidden_stride + col, h,
                  pack_bf16(swiglu_value(gates[h].x, up.x, weight), swiglu_value(gates[h].y, up.y, weight)));
        }
    }
}

template <int N>
__device__ __forceinline__ void multiply_tile(const Schedule &schedule, const Tile &tile, Cursor &cursor) {
    const Link &link = schedule.links[tile.link];
    float sums[N / 2] = {};
#pragma unroll 1
    for (int t = 0; t < 2; t++) {
        const Term &term = link.terms[t];
        SlotLayout layout = t ? tile.layouts[1] : tile.layouts[0];
        int steps = warp_uniform(term.steps);
        float scale = t ? 1 : link.scale;
        if (warp_uniform(term.tiles != nullptr)) {
            if constexpr (N <= MAX_NVFP4_ROWS) {
                float tensor_scale = link.tensor_scales[term.shared ? 0 : tile.group];
                if (warp_uniform(schedule.variant) & 1)
                    add_nvfp4_wgmma<N>(sums, cursor, layout, steps);
                else if (N == 16 && tile.rows <= 8)
                    add_nvfp4<8>(sums, cursor, layout, steps);
                else
                    add_nvfp4<N>(sums, cursor, layout, steps);
                scale *= tensor_scale * nvfp4::SHORTFALL;
            }
        } else if (warp_uniform(link.transposed)) {
            add_bf16<N, Major::MN>(sums, cursor, layout, steps);
        } else {
            add_bf16<N, Major::K>(sums, cursor, layout, steps);
        }
#pragma unroll
        for (float &sum : sums) sum *= scale;
    }
    link.out.type == DTYPE_F32 ? write_f32<N>(sums, link, tile) : write_bf16<N>(sums, link, tile);
    if (!link.is_awaited) return;
    sync_threads(1, WARPGROUP);
    if (threadIdx.x == 0) add_release(schedule.done(tile.link, tile.group), tile.rows);
}

__device__ __forceinline__ void multiply_tiles(Cursor cursor) {
    const Schedule &schedule = cursor.tables->schedule;
    for (;;) {
        mbarrier_wait(cursor.filled(), cursor.lap);
        Tile tile = cursor.tables->tiles[cursor.slot];
        tile.rows = warp_uniform(tile.rows);
        for (SlotLayout &layout : tile.layouts)
            layout = {warp_uniform(layout.steps), warp_uniform(layout.input_bytes),
                      warp_uniform(layout.weight_bytes)};
        if (tile.rows == 0) return;
        if (tile.rows <= 16)
            multiply_tile<16>(schedule, tile, cursor);
        else if (tile.rows <= 32)
            multiply_tile<32>(schedule, tile, cursor);
        else
            multiply_tile<MAX_ROWS>(schedule, tile, cursor);
    }
}

} // namespace chained
