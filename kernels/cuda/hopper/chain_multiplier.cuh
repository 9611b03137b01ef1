// The multiplying warps of a chain. As in tile_matmul, a tile is the transposed matmul. A warp has 16 columns
// of each panel, and EIGHTS x 8 of its rows: all of them, or in a narrow tile a part.
#pragma once

#include "kernels/cuda/hopper/chain_plan.cuh"
#include "kernels/cuda/hopper/wgmma.cuh"
#include "kernels/cuda/swiglu.cuh"

namespace chained {

// sums [16, 8] += a [16, 16] b [16, 8]
__device__ inline void mma_eight(float *sums, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32"
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// A warp's part of a tile, counting from the tile's corner.
struct Part {
    int block, first_row, rows; // its columns are block `block` of 16
};

// A warp's weights in one panel. `open` names the next step, `advance` moves to it, and `read` gives a
// slice's operand.

struct Nvfp4Weights {
    tiled::Nvfp4Blocks<false, 1> blocks, next;
    uint32_t units_offset, scales_offset;

    static __device__ int step_pitch(const Term &) {
        return nvfp4::TILE_BYTES;
    }
    static __device__ int panel_pitch(const SlotLayout &layout) {
        return layout.steps * nvfp4::TILE_BYTES;
    }

    __device__ Nvfp4Weights(const Link &, int block) : next{fresh_lane(), block} {
        units_offset = nvfp4::unit_row_offset(block, next.lane / 8, next.lane % 8);
        scales_offset = nvfp4::scale_word_offset(block, 0, next.lane / 8);
    }

    __device__ void open(const uint8_t *step) {
        load_matrices(next.units[0], shared_address(step) + units_offset);
        uint4 words = *reinterpret_cast<const uint4 *>(step + scales_offset);
        next.scales[0][0] = words.x, next.scales[0][1] = words.y, next.scales[0][2] = words.z,
        next.scales[0][3] = words.w;
    }
    __device__ void advance() {
        blocks = next;
    }
    __device__ void read(uint32_t (&a)[4], int slice) const {
        blocks.fragment(a, 0, slice);
    }
};

struct Bf16Weights {
    uint32_t offset, at, next;
    bool transposed;

    static __device__ int step_pitch(const Term &term) {
        return term.weight_bytes;
    }
    static __device__ int panel_pitch(const SlotLayout &) {
        return PANEL * ROW_BYTES;
    }

    __device__ Bf16Weights(const Link &link, int block) : transposed(link.transposed) {
        int lane = fresh_lane(), col = 2 * block + lane / 8 % 2, summed = lane / 16; // in eights
        offset = transposed ? swizzled(8 * summed + lane % 8, col) : swizzled(8 * col + lane % 8, summed);
    }

    __device__ void open(const uint8_t *step) {
        next = shared_address(step) + offset;
    }
    __device__ void advance() {
        at = next;
    }
    __device__ void read(uint32_t (&a)[4], int slice) const {
        transposed ? load_matrices<true>(a, at + swizzled(16 * slice, 0)) : load_matrices(a, at ^ 32 * slice);
    }
};

// Where a lane reads the input: for each half of a step, and from one eight rows to the next.
struct InputPlaces {
    uint32_t halves[2], eight_pitch;

    __device__ InputPlaces(const SlotLayout &layout, const Part &part) : eight_pitch(8 * layout.row_pitch) {
        int lane = fresh_lane(), swizzle = layout.row_pitch == ROW_BYTES ? lane % 8 : 0;
        for (int half = 0; half < 2; half++)
            halves[half] =
                (part.first_row + lane % 8) * layout.row_pitch + 16 * ((4 * half + lane / 8) ^ swizzle);
    }
};

// One step's operands. Each mma waits for the one before, so the next step's are read in between.
template <int EIGHTS, int PANELS, typename Weights>
struct Operands {
    Weights weights[2];
    InputPlaces places;
    int panel_pitch;
    uint32_t a[PANELS][SLICES][4], b[2][EIGHTS][4];

    __device__ void open(const uint8_t *step) {
        for (int p = 0; p < PANELS; p++) weights[p].open(step + p * panel_pitch);
    }

    __device__ void read(uint32_t input, int slice) {
        for (int p = 0; p < PANELS; p++) weights[p].read(a[p][slice], slice);
        if (slice % 2 == 0) return;
#pragma unroll
        for (int j = 0; j < EIGHTS; j++)
            load_matrices(b[slice / 2][j], input + places.halves[slice / 2] + j * places.eight_pitch);
    }

    // Past `cols` columns, the input in the slot is stale.
    __device__ void multiply(float (&sums)[PANELS][4 * EIGHTS], int slice, int cols = STEP) const {
#pragma unroll
        for (int j = 0; j < EIGHTS; j++) {
            const uint32_t *pair = &b[slice / 2][j][slice % 2 * 2];
            for (int p = 0; p < PANELS; p++)
                mma_eight(sums[p] + 4 * j, a[p][slice], 16 * slice < cols ? pair[0] : 0,
                          16 * slice + 8 < cols ? pair[1] : 0);
        }
    }
};

template <int EIGHTS, int PANELS, typename Weights>
__device__ __forceinline__ void add_term(float (&sums)[PANELS][4 * EIGHTS], Cursor &cursor, const Link &link,
                                         const Term &term, const SlotLayout layout, const Part &part) {
    Weights first(link, part.block);
    Operands<EIGHTS, PANELS, Weights> operands = {
        {first, first}, {layout, part}, Weights::panel_pitch(layout)};
    constexpr int UNROLLED_STEPS = 4; // for a lone sum, so that the next step is decoded between its mma
    int weight_pitch = Weights::step_pitch(term), cols = term.cols;
    bool is_first = true;
#pragma unroll 1
    for (int left = term.steps; left > 0; left -= layout.steps, cursor.advance()) {
        int steps = min(left, layout.steps);
        uint32_t input = shared_address(cursor.memory());
        const uint8_t *weights = cursor.memory() + layout.weights_offset;
        auto take_step = [&](bool multiplies) {
            for (Weights &panel : operands.weights) panel.advance();
            operands.open(weights += --steps ? weight_pitch : 0);
#pragma unroll
            for (int slice = 0; slice < SLICES; slice++) {
                if (multiplies) operands.multiply(sums, slice);
                operands.read(input, slice);
            }
            input += layout.step_pitch;
        };
        mbarrier_wait(cursor.filled(), cursor.lap);
        operands.open(weights);
        if (is_first) take_step(false);
        is_first = false;
#pragma unroll 1
        while (EIGHTS * PANELS == 1 && steps >= UNROLLED_STEPS) {
#pragma unroll
            for (int i = 0; i < UNROLLED_STEPS; i++) take_step(true);
        }
#pragma unroll 1
        while (steps > 0) take_step(true);
        mbarrier_arrive(cursor.emptied());
    }
#pragma unroll
    for (int slice = 0; slice < SLICES; slice++) operands.multiply(sums, slice, cols);
}

// For a tile of many rows, which is bound by the tensor cores' rate: the four warps multiply as one.
template <int N, Major major>
__device__ __forceinline__ void add_tall_term(float (&sums)[N / 2], Cursor &cursor, const Term &term,
                                              const SlotLayout layout) {
    constexpr int SLICE_BYTES = major == Major::K ? 32 : 16 * ROW_BYTES;
#pragma unroll 1
    for (int left = warp_uniform(term.steps); left > 0; cursor.advance()) {
        uint32_t input = shared_address(cursor.memory()), weights = input + layout.weights_offset;
        int steps = warp_uniform(min(left, layout.steps));
        left -= steps;
        mbarrier_wait(cursor.filled(), cursor.lap);
        wgmma_pin(sums);
#pragma unroll 1
        do {
            uint64_t a = wgmma_descriptor(warp_uniform(weights)), b = wgmma_descriptor(warp_uniform(input));
            wgmma_fence();
#pragma unroll
            for (int slice = 0; slice < SLICES; slice++)
                Wgmma<N>::template multiply<major>(sums, a + slice * SLICE_BYTES / 16, b + slice * 32 / 16);
            wgmma_commit();
            weights += PANEL * ROW_BYTES, input += layout.step_pitch;
        } while (--steps > 0);
        wgmma_wait<0>();
        wgmma_pin(sums);
        mbarrier_arrive(cursor.emptied());
    }
}

// Logits. Eight lanes write adjacent columns.
template <int EIGHTS>
__device__ __forceinline__ void write_f32(float (&sums)[4 * EIGHTS], const Link &link, const Tile &tile,
                                          const Part &part) {
    int lane = fresh_lane(), row = lane % 4 * 2, col = tile.first_col + 16 * part.block + lane / 4;
    int rows = part.rows - row, cols = link.out.cols - col, stride = link.out.row_stride;
    float *to =
        element<float>(link.out, tile.first_row + part.first_row + row, link.grouped ? 0 : tile.group, col);
    if (link.bias) {
        float bias[2];
        for (int h = 0; h < 2; h++) bias[h] = 8 * h < cols ? __bfloat162float(link.bias[col + 8 * h]) : 0;
#pragma unroll
        for (int i = 0; i < 4 * EIGHTS; i++) sums[i] = __fadd_rn(sums[i], bias[i / 2 % 2]);
    }
#pragma unroll
    for (int j = 0; j < EIGHTS; j++, to += 8 * stride)
#pragma unroll
        for (int i = 0; i < 4; i++)
            store_if((8 * j + i % 2 < rows) & (i / 2 * 8 < cols), to + i % 2 * stride + i / 2 * 8,
                     sums[4 * j + i]);
}

// Blocks of 8 x 8 are transposed, so that a lane has two pairs of adjacent columns in one row.
template <int EIGHTS>
__device__ __forceinline__ void write_bf16(const float (&sums)[4 * EIGHTS], const Link &link,
                                           const Tile &tile, const Part &part) {
    int lane = fresh_lane(), first_row = tile.first_row + part.first_row, end_row = first_row + part.rows;
    int col = tile.first_col + 16 * part.block + lane % 4 * 2, cols = link.out.cols - col;
    uint32_t pairs[2 * EIGHTS];
#pragma unroll
    for (int i = 0; i < 2 * EIGHTS; i++) pairs[i] = transpose_matrix(pack_bf16(sums[2 * i], sums[2 * i + 1]));
    if (cols <= 0) return;
    int second = cols > 8 ? 8 : 0; // if there is no second pair, the first is handled twice
    auto load = [&](const bf16 *from, int h) {
        return unpack_bf16(__ldcg(reinterpret_cast<const uint32_t *>(from + h * second)));
    };
    auto store = [&](bf16 *to, int h, uint32_t pair) {
        __stcg(reinterpret_cast<uint32_t *>(to + h * second), pair);
    };
    int row = first_row + lane / 4, stride = link.out.row_stride;
    bf16 *to = element(link.out, row, link.grouped ? 0 : tile.group, col);
    if (!link.bias && !link.hidden) {
#pragma unroll
        for (int j = 0; j < EIGHTS && row + 8 * j < end_row; j++, to += 8 * stride)
            store(to, 0, pairs[2 * j]), store(to, 1, second ? pairs[2 * j + 1] : pairs[2 * j]);
        return;
    }
#pragma unroll 1
    for (; row < end_row; row += 8, to += 8 * stride) {
        uint32_t own[2] = {pairs[0], second ? pairs[1] : pairs[0]};
#pragma unroll
        for (int i = 0; i + 2 < 2 * EIGHTS; i++) pairs[i] = pairs[i + 2];
        if (link.bias) {
            for (int h = 0; h < 2; h++) {
                float2 x = unpack_bf16(own[h]),
                       bias = load(link.bias + tile.group * link.bias_stride + col, h);
                own[h] = pack_bf16(x.x + bias.x, x.y + bias.y);
            }
        }
        for (int h = 0; h < 2; h++) store(to, h, own[h]);
        if (!link.hidden) continue;
        float weight = link.row_weights ? __ldcg(link.row_weights + row) : 1;
        auto activate = [&](float gate, float up) {
            return link.clamp.limit > 0 ? clamped_swiglu_value(gate, up, link.clamp)
                                        : swiglu_value(gate, up, weight);
        };
        float2 gates[2];
        for (int h = 0; h < 2; h++) gates[h] = load(link.gate + int64_t(row) * link.gate_stride + col, h);
        for (int h = 0; h < 2; h++) {
            float2 up = unpack_bf16(own[h]);
            store(link.hidden + int64_t(row) * link.hidden_stride + col, h,
                  pack_bf16(activate(gates[h].x, up.x), activate(gates[h].y, up.y)));
        }
    }
}

template <int EIGHTS, int PANELS = 1>
__device__ __forceinline__ void multiply_part(Cursor &cursor, const Link &link, const Tile &tile,
                                              const Part &part) {
    float sums[PANELS][4 * EIGHTS] = {};
#pragma unroll 1
    for (int t = 0; t < 2 && link.terms[t].steps; t++) {
        const Term &term = link.terms[t];
        SlotLayout layout = t ? tile.layouts[1] : tile.layouts[0];
        float scale = t ? 1 : link.scale;
        if constexpr (8 * EIGHTS > MAX_NVFP4_ROWS) {
            if (warp_uniform(link.transposed))
                add_tall_term<8 * EIGHTS, Major::MN>(sums[0], cursor, term, layout);
            else
                add_tall_term<8 * EIGHTS, Major::K>(sums[0], cursor, term, layout);
        } else if (!term.tiles) {
            add_term<EIGHTS, PANELS, Bf16Weights>(sums, cursor, link, term, layout, part);
        } else {
            float tensor_scale = __ldg(link.tensor_scales + (term.shared ? 0 : tile.group));
            add_term<EIGHTS, PANELS, Nvfp4Weights>(sums, cursor, link, term, layout, part);
            scale *= tensor_scale * nvfp4::SHORTFALL;
        }
#pragma unroll
        for (int i = 0; i < PANELS * 4 * EIGHTS; i++) sums[i / (4 * EIGHTS)][i % (4 * EIGHTS)] *= scale;
    }
    if (PANELS == 1 && link.out.type == DTYPE_F32) return write_f32<EIGHTS>(sums[0], link, tile, part);
#pragma unroll
    for (int p = 0; p < PANELS; p++)
        write_bf16<EIGHTS>(sums[p], link, tile, {part.block + p * PANEL / 16, part.first_row, part.rows});
}

// For a warp that has none of the tile's rows.
__device__ inline void skip_tile(Cursor &cursor, const Link &link, const Tile &tile) {
    for (int t = 0; t < 2; t++) {
        for (int left = link.terms[t].steps; left > 0; left -= tile.layouts[t].steps, cursor.advance()) {
            mbarrier_wait(cursor.filled(), cursor.lap);
            mbarrier_arrive(cursor.emptied());
        }
    }
}

// A count may rise only once the tile's stores have reached L2. That takes microseconds while the memory is
// busy, so a warp of its own waits for it.

__device__ inline void meet_signaller() {
    sync_threads(1, WARPGROUP + WARP);
}

__device__ inline void send_signals(const Tables &tables) {
    for (int turn = 0;; turn ^= 1) {
        meet_signaller();
        Signal signal = tables.signals[turn];
        if (!signal.count) return;
        if (threadIdx.x % WARP == 0) add_release(signal.count, signal.rows);
        __syncwarp();
    }
}

__device__ __forceinline__ void multiply_tiles(Cursor cursor, int warp) {
    const Schedule &schedule = cursor.tables->schedule;
    int turn = 0;
    auto signal = [&](unsigned *count, int rows) {
        if (threadIdx.x == 0) cursor.tables->signals[turn] = {count, rows};
        turn ^= 1;
        __syncwarp();
        meet_signaller();
    };
    for (;;) {
        mbarrier_wait(cursor.filled(), cursor.lap);
        const Tile tile = cursor.tables->tiles[cursor.slot];
        if (tile.rows == 0) return signal(nullptr, 0);
        const Link &link = schedule.links[tile.link];
        int log_blocks = min(link.width, PANEL) / 32; // of 1, 2 or 4
        int eights = ((ceil_div(tile.rows, 8) << log_blocks) + 3) / 4,
            first_row = 8 * eights * (warp >> log_blocks);
        Part part = {warp & ((1 << log_blocks) - 1), first_row, min(8 * eights, tile.rows - first_row)};
        eights = warp_uniform(eights);
        if (part.rows <= 0)
            skip_tile(cursor, link, tile);
        else if (warp_uniform(link.width == MAX_WIDTH))
            eights == 1   ? multiply_part<1, 2>(cursor, link, tile, part)
            : eights == 2 ? multiply_part<2, 2>(cursor, link, tile, part)
                          : multiply_part<4, 2>(cursor, link, tile, part);
        else if (eights == 1)
            multiply_part<1>(cursor, link, tile, part);
        else if (eights == 2)
            multiply_part<2>(cursor, link, tile, part);
        else if (eights <= 4)
            multiply_part<4>(cursor, link, tile, part);
        else if (eights <= 8)
            multiply_part<8>(cursor, link, tile, part);
        else
            multiply_part<MAX_ROWS / 8>(cursor, link, tile, part);
        if (link.is_awaited) signal(schedule.done(tile.link, tile.group), tile.rows);
    }
}

} // namespace chained
