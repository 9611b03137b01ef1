// Matmuls with NVFP4 weights, groups, or both: a thread block for each tile. The rows are mma's left
// operand, and the weights, decoded in registers, its right one. Every element is summed in the order of its
// columns, whatever the batch and whichever size of tile.
#include <algorithm>

#include "kernels/cuda/both/this_path.cuh"
#include "kernels/cuda/lines.cuh"
#include "kernels/cuda/portable/tile_operands.cuh"

namespace portable {
namespace {

using tiled::SLICES, tiled::STRIP, tiled::Tile;

constexpr int PANELS = 2, THREADS = PANELS * PANEL_THREADS;

// The sizes of tile. The first STEADY strips are multiplied even if a tile lacks them: with no branch between
// them, their matmuls hide the decoding. RESIDENT blocks should fit the registers of a multiprocessor.
struct Tall {
    static constexpr int STRIPS = 10, STEADY = 6, RESIDENT = 2;
    using Memory = uint8_t[76 << 10];
};

struct Short {
    static constexpr int STRIPS = 4, STEADY = 1, RESIDENT = 3;
    using Memory = uint8_t[72 << 10];
};

template <typename Size>
using TileSums = float[Size::STRIPS][BLOCKS][8];

struct Term {
    Tensor in;
    Weight weight;

    __device__ int64_t matrix(const Tile &tile) const {
        return weight.count == 1 ? 0 : tile.group;
    }
};

struct Plan : tiled::Tiles {
    Term terms[2]; // the second may be absent
    float scale;
    bool accumulate;
};

template <typename Size, typename Weights>
__device__ __forceinline__ void multiply_step(TileSums<Size> &sums, uint32_t rows, const Weights &weights,
                                              int strips) {
    Block right[SLICES][BLOCKS];
    auto multiply = [&](int strip, int slice) {
        Block left;
        read_left(left, swizzled_block(rows, strip, slice));
#pragma unroll
        for (int b = 0; b < BLOCKS; b++) mma(sums[strip][b], left, right[slice][b]);
    };
#pragma unroll
    for (int slice = 0; slice < SLICES; slice++) {
#pragma unroll
        for (int b = 0; b < BLOCKS; b++) weights.block(right[slice][b], b, slice);
#pragma unroll
        for (int strip = 0; strip < Size::STEADY; strip++) multiply(strip, slice);
    }
#pragma unroll
    for (int strip = Size::STEADY; strip < Size::STRIPS; strip++) {
        if (strip >= strips) break;
#pragma unroll
        for (int slice = 0; slice < SLICES; slice++) multiply(strip, slice);
    }
}

// A stage holds one step: the rows, then the panels. Warps past the output's last panel only copy rows.
template <typename Size, typename Weights>
__device__ __forceinline__ void add_term(TileSums<Size> &sums, const Plan &plan, const Term &term,
                                         const Tile &tile) {
    constexpr int ROW_BYTES = Size::STRIPS * STRIP * STEP * sizeof(bf16);
    constexpr int STAGE_BYTES = ROW_BYTES + PANELS * Weights::BYTES;
    constexpr int STAGES = sizeof(typename Size::Memory) / STAGE_BYTES;
    static_assert(STAGES >= 2 && STAGE_BYTES % 128 == 0);
    uint8_t *memory = shared_memory<typename Size::Memory>();
    int panel = warp_uniform(threadIdx.x / PANEL_THREADS), panel_offset = ROW_BYTES + panel * Weights::BYTES;
    bool has_panel = panel < tile.panels(plan);
    Weights weights(term.weight, term.matrix(tile), tile.first_col + panel * PANEL);
    Copier<Size::STRIPS * STRIP, THREADS> rows(element(term.in, tile.first_row, tile.head(plan)),
                                               term.in.row_stride, tile.rows, term.in.cols);

    int unloaded = term.in.cols; // of the sum
    auto start_load = [&](int stage) {
        if (unloaded > 0) {
            rows.start_next(shared_address(memory) + stage, unloaded < STEP);
            if (has_panel) weights.start_next(shared_address(memory) + stage + panel_offset, unloaded < STEP);
        }
        copy_async_commit();
        unloaded -= STEP;
    };
    constexpr int LAST_STAGE = (STAGES - 1) * STAGE_BYTES;
#pragma unroll 1
    for (int stage = 0; stage < LAST_STAGE; stage += STAGE_BYTES) start_load(stage);
#pragma unroll 1
    for (int stage = 0, freed = LAST_STAGE; unloaded + (STAGES - 1) * STEP > 0;) {
        copy_async_wait<STAGES - 2>();
        __syncthreads();
        weights.read(memory + stage + panel_offset);
        start_load(freed);
        if (has_panel) multiply_step<Size>(sums, shared_address(memory) + stage, weights, tile.strips());
        freed = stage;
        stage = stage == LAST_STAGE ? 0 : stage + STAGE_BYTES;
    }
    __syncthreads();
}

template <typename Size>
__device__ __forceinline__ void write_chunks(TileSums<Size> &sums, const Plan &plan, const Tile &tile) {
    int col = tile.first_col + threadIdx.x / WARP * 32 + chunk_col();
    bf16 *first = element(plan.out, tile.first_row + chunk_row(), tile.head(plan), col);
    auto place = [&](int i) { return first + i / BLOCKS * STRIP * plan.out.row_stride + i % BLOCKS * 16; };
    auto valid = [&](int i) {
        return (i / BLOCKS * STRIP + chunk_row() < tile.rows) & (col + i % BLOCKS * 16 < plan.out.cols);
    };
    if (plan.accumulate) {
#pragma unroll
        for (int i = 0; i < Size::STRIPS * BLOCKS; i++) {
            Block old;
            chunk_to_left(old, load_chunk(place(i), valid(i)));
            Float8 values = unpack8({old[0], old[1], old[2], old[3]});
#pragma unroll
            for (int j = 0; j < 8; j++) sums[i / BLOCKS][i % BLOCKS][j] += values[j];
        }
    }
#pragma unroll
    for (int i = 0; i < Size::STRIPS * BLOCKS; i++)
        store_chunk(place(i), valid(i), sums[i / BLOCKS][i % BLOCKS]);
}

// For F32 and odd widths. They are rare, so the sums go through local memory, and the loop stays short.
template <typename Size>
__device__ __forceinline__ void write_elements(const TileSums<Size> &sums, const Plan &plan,
                                               const Tile &tile) {
    float copies[Size::STRIPS * BLOCKS * 8];
#pragma unroll
    for (int i = 0; i < Size::STRIPS * BLOCKS * 8; i++) copies[i] = sums[i / 16][i / 8 % 2][i % 8];
#pragma unroll 1
    for (int i = 0; i < tile.strips() * BLOCKS * 8; i++) {
        int row = i / 16 * STRIP + i / 2 % 2 * 8 + threadIdx.x % WARP / 4;
        int col = tile.first_col + threadIdx.x / WARP * 32 + pair_col(i % 16 / 2) + i % 2;
        if (row >= tile.rows || col >= plan.out.cols) continue;
        Line line = {tile.first_row + row, tile.head(plan)};
        write_element(plan.out, line, col,
                      plan.accumulate ? read_element(plan.out, line, col) + copies[i] : copies[i]);
    }
}

template <typename Size, bool transposed>
__global__ __launch_bounds__(THREADS,
                             Size::RESIDENT) void tile_matmul_kernel(const __grid_constant__ Plan plan) {
    Tile tile = tiled::TileFinder(plan).find(blockIdx.x);
    if (tile.rows == 0) return;
    TileSums<Size> sums = {};
#pragma unroll 1
    for (int t = 0; t < 2 && tensor_present(plan.terms[t].in); t++) {
        const Term &term = plan.terms[t];
        float scale = t == 0 ? plan.scale : 1;
        if (term.weight.type == DTYPE_NVFP4) {
            scale *= term.weight.tensor_scales[term.matrix(tile)] * nvfp4::SHORTFALL;
            add_term<Size, Nvfp4Panel<transposed>>(sums, plan, term, tile);
        } else {
            add_term<Size, Bf16Panel<transposed>>(sums, plan, term, tile);
        }
#pragma unroll
        for (int i = 0; i < Size::STRIPS * BLOCKS * 8; i++) sums[i / 16][i / 8 % 2][i % 8] *= scale;
    }
    if (plan.out.type == DTYPE_BF16 && plan.out.cols % 8 == 0)
        write_chunks<Size>(sums, plan, tile);
    else
        write_elements<Size>(sums, plan, tile);
}

template <typename Size>
void launch_tiles(CudaBackend &gpu, const Matmul &p) {
    Plan plan = {{p.out, p.row_starts}, {{p.in, p.weight}, {p.low, p.low_weight}}, p.scale, p.accumulate};
    plan.groups = p.row_starts ? p.weight.count : p.out.heads;
    plan.tile_strips = Size::STRIPS;
    plan.tile_panels = PANELS;
    int bands = ceil_div(p.out.rows, Size::STRIPS * STRIP);
    if (!p.row_starts && plan.groups == 1) plan.bands = bands;
    int most_bands = p.row_starts ? std::min(bands + plan.groups - 1, p.out.rows) : bands * plan.groups;
    launch(gpu, "matmul", p.transposed ? tile_matmul_kernel<Size, true> : tile_matmul_kernel<Size, false>,
           most_bands * ceil_div(p.out.cols, PANELS * PANEL), THREADS, sizeof(typename Size::Memory), plan);
}

} // namespace

void tile_matmul(CudaBackend &gpu, const Matmul &p) {
    // Short tiles suit thin groups, and let a small matmul reach more multiprocessors.
    int group_rows = p.row_starts ? p.out.rows / p.weight.count : p.out.rows;
    int64_t tall_tiles = int64_t(ceil_div(p.out.rows, Tall::STRIPS * STRIP)) * p.out.heads *
                         ceil_div(p.out.cols, PANELS * PANEL);
    bool is_short = group_rows <= Short::STRIPS * STRIP || 2 * tall_tiles < gpu.multiprocessors;
    is_short ? launch_tiles<Short>(gpu, p) : launch_tiles<Tall>(gpu, p);
}

// Here a chain's links always run one by one.
bool fused_chain(CudaBackend &, const MatmulChain &) {
    return false;
}

} // namespace portable
