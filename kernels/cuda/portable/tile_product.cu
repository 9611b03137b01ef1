// Products with NVFP4 weights, groups, or both: a thread block for each tile. The rows are mma's left
// operand, and the weights, decoded in registers, its right one. Every element is summed in the order of its
// columns, whatever the batch and whichever size of tile.
#include <algorithm>

#include "kernels/cuda/both/this_path.cuh"
#include "kernels/cuda/tiles.cuh"

namespace portable {
namespace {

using tiled::BLOCKS, tiled::SLICES, tiled::STEP, tiled::STRIP, tiled::Tile;

constexpr int PANEL_THREADS = 2 * WARP; // that load and multiply one panel of weights

// A tile's first STEADY strips are multiplied even if it lacks them: without branches between them, their
// products hide the decoding.
template <int MAX_STRIPS, int STEADY_STRIPS, int KIB, int MAX_PANELS = 2, int RESIDENT_ = 2>
struct Size {
    static constexpr int STRIPS = MAX_STRIPS, STEADY = STEADY_STRIPS, PANELS = MAX_PANELS,
                         RESIDENT = RESIDENT_;
    static constexpr int THREADS = PANELS * PANEL_THREADS, ROW_BYTES = STRIPS * STRIP * STEP * sizeof(bf16);
    using Memory = uint8_t[KIB << 10];
    using Sums = float[STRIPS][BLOCKS][8];
};

struct Term {
    Tensor in;
    Weight weight;

    __device__ int steps() const {
        return ceil_div(in.cols, STEP);
    }
    __device__ int64_t matrix(const Tile &tile) const {
        return weight.count == 1 ? 0 : tile.group;
    }
};

struct Plan : tiled::Tiles {
    Term terms[2]; // the second may be absent
    float scale;
    bool accumulate;
};

// THREADS threads copy ROWS x 64 values of a matrix. What lies past its `rows` or `cols` becomes zero.
template <int ROWS, int THREADS>
__device__ void start_copy(uint8_t *to, const bf16 *from, int64_t stride, int rows, int cols) {
    constexpr int AT_ONCE = THREADS / 8;
    int row = threadIdx.x % THREADS / 8, chunk = threadIdx.x % 8;
    int bytes = min(max(cols - 8 * chunk, 0), 8) * sizeof(bf16);
    uint32_t first = shared_address(to) + swizzled(row, chunk);
    from += row * stride + 8 * chunk;
#pragma unroll
    for (int r = 0; r < ROWS; r += AT_ONCE, from += AT_ONCE * stride)
        copy_async_part(first + swizzled(r, 0), from, r < rows - row ? bytes : 0);
}

__device__ int first_block() {
    return threadIdx.x / WARP % 2 * BLOCKS;
}

// The panel of weights from output column `col`. `read` takes a step, and `block` then gives right operands.

template <bool transposed>
struct Nvfp4Panel {
    static constexpr int BYTES = nvfp4::TILE_BYTES;
    const uint8_t *tiles;
    int step_stride;
    tiled::Nvfp4Blocks<transposed> blocks = {int(threadIdx.x % WARP), first_block()};

    __device__ Nvfp4Panel(const Term &term, const Tile &tile, int col) {
        int down = ceil_div(term.weight.rows, PANEL), across = ceil_div(term.weight.cols, PANEL);
        int64_t first = term.matrix(tile) * down * across + col / PANEL * (transposed ? 1 : across);
        tiles = static_cast<const uint8_t *>(term.weight.data) + first * BYTES;
        step_stride = (transposed ? across : 1) * BYTES;
    }

    __device__ void start_load(uint8_t *to, int step) const {
        int own = threadIdx.x % PANEL_THREADS * 16;
        const uint8_t *from = tiles + int64_t(step) * step_stride + own;
#pragma unroll
        for (int at = 0; at < BYTES; at += PANEL_THREADS * 16)
            if (at + own < BYTES) copy_async(shared_address(to) + own + at, from + at);
    }

    __device__ void read(const uint8_t *memory) {
        blocks.read(memory);
    }

    __device__ void block(Block &right, int b, int slice) const {
        Block left;
        blocks.fragment(left, b, slice);
        right[0] = left[0], right[1] = left[2], right[2] = left[1], right[3] = left[3];
    }
};

template <bool transposed>
struct Bf16Panel {
    static constexpr int BYTES = PANEL * STEP * sizeof(bf16);
    const Weight &weight;
    const bf16 *matrix;
    int col;
    uint32_t memory;

    __device__ Bf16Panel(const Term &term, const Tile &tile, int col)
        : weight(term.weight),
          matrix(static_cast<const bf16 *>(weight.data) + term.matrix(tile) * weight.rows * weight.cols),
          col(col) {}

    __device__ void start_load(uint8_t *to, int step) const {
        int first_row = transposed ? step * STEP : col, first_col = transposed ? col : step * STEP;
        start_copy<PANEL, PANEL_THREADS>(to, matrix + int64_t(first_row) * weight.cols + first_col,
                                         weight.cols, weight.rows - first_row, weight.cols - first_col);
    }

    __device__ void read(const uint8_t *from) {
        memory = shared_address(from);
    }

    __device__ void block(Block &right, int b, int slice) const {
        b += first_block();
        read_right<!transposed>(right, transposed ? swizzled_block(memory, slice, b)
                                                  : swizzled_block(memory, b, slice));
    }
};

template <typename S, typename Weights>
__device__ __forceinline__ void multiply_step(typename S::Sums &sums, uint32_t rows, const Weights &weights,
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
        for (int strip = 0; strip < S::STEADY; strip++) multiply(strip, slice);
    }
#pragma unroll
    for (int strip = S::STEADY; strip < S::STRIPS; strip++) {
        if (strip >= strips) break;
#pragma unroll
        for (int slice = 0; slice < SLICES; slice++) multiply(strip, slice);
    }
}

// A stage holds one step: the rows, then the panels. Warps past the output's last panel only copy rows.
template <typename S, typename Weights>
__device__ __forceinline__ void add_term(typename S::Sums &sums, const Plan &plan, const Term &term,
                                         const Tile &tile) {
    constexpr int STAGE_BYTES = S::ROW_BYTES + S::PANELS * Weights::BYTES;
    constexpr int STAGES = sizeof(typename S::Memory) / STAGE_BYTES;
    static_assert(STAGES >= 2 && STAGE_BYTES % 128 == 0);
    uint8_t *memory = shared_memory<typename S::Memory>();
    int panel = warp_uniform(threadIdx.x / PANEL_THREADS),
        panel_offset = S::ROW_BYTES + panel * Weights::BYTES;
    bool has_panel = panel < tile.panels(plan);
    Weights weights(term, tile, tile.first_col + panel * PANEL);
    const bf16 *rows = element(term.in, tile.first_row, tile.head(plan));

    int steps = term.steps();
    auto start_load = [&](unsigned step) {
        uint8_t *stage = memory + step % STAGES * STAGE_BYTES;
        if (step < steps) {
            start_copy<S::STRIPS * STRIP, S::THREADS>(stage, rows + step * STEP, term.in.row_stride,
                                                      tile.rows, term.in.cols - step * STEP);
            if (has_panel) weights.start_load(stage + panel_offset, step);
        }
        copy_async_commit();
    };
#pragma unroll 1
    for (int step = 0; step < STAGES - 1; step++) start_load(step);
#pragma unroll 1
    for (unsigned step = 0; step < steps; step++) {
        copy_async_wait<STAGES - 2>();
        __syncthreads();
        const uint8_t *stage = memory + step % STAGES * STAGE_BYTES;
        if (has_panel) weights.read(stage + panel_offset);
        start_load(step + STAGES - 1);
        if (has_panel) multiply_step<S>(sums, shared_address(stage), weights, tile.strips());
    }
    __syncthreads();
}

template <typename S>
__device__ __forceinline__ void write_chunks(typename S::Sums &sums, const Plan &plan, const Tile &tile) {
    int col = tile.first_col + threadIdx.x / WARP * 32 + chunk_col();
    bf16 *first = element(plan.out, tile.first_row + chunk_row(), tile.head(plan), col);
    auto place = [&](int i) { return first + i / BLOCKS * STRIP * plan.out.row_stride + i % BLOCKS * 16; };
    auto valid = [&](int i) {
        return (i / BLOCKS * STRIP + chunk_row() < tile.rows) & (col + i % BLOCKS * 16 < plan.out.cols);
    };
    if (plan.accumulate) {
#pragma unroll
        for (int i = 0; i < S::STRIPS * BLOCKS; i++) {
            Block old;
            chunk_to_left(old, load_chunk(place(i), valid(i)));
            Float8 values = unpack8({old[0], old[1], old[2], old[3]});
#pragma unroll
            for (int j = 0; j < 8; j++) sums[i / BLOCKS][i % BLOCKS][j] += values[j];
        }
    }
#pragma unroll
    for (int i = 0; i < S::STRIPS * BLOCKS; i++)
        store_chunk(place(i), valid(i), sums[i / BLOCKS][i % BLOCKS]);
}

// For F32 and odd widths. They are rare, so the sums go through local memory, and the loop stays short.
template <typename S>
__device__ __forceinline__ void write_elements(const typename S::Sums &sums, const Plan &plan,
                                               const Tile &tile) {
    float copies[S::STRIPS * BLOCKS * 8];
#pragma unroll
    for (int i = 0; i < S::STRIPS * BLOCKS * 8; i++) copies[i] = sums[i / 16][i / 8 % 2][i % 8];
#pragma unroll 1
    for (int i = 0; i < tile.strips() * BLOCKS * 8; i++) {
        int row = i / 16 * STRIP + i / 2 % 2 * 8 + threadIdx.x % WARP / 4;
        int col = tile.first_col + threadIdx.x / WARP * 32 + pair_col(i % 16 / 2) + i % 2;
        if (row >= tile.rows || col >= plan.out.cols) continue;
        void *to = tensor_at(plan.out, tile.first_row + row, tile.head(plan), col);
        auto write = [&](auto &out) { out = plan.accumulate ? float(out) + copies[i] : copies[i]; };
        plan.out.type == DTYPE_F32 ? write(*static_cast<float *>(to)) : write(*static_cast<bf16 *>(to));
    }
}

template <typename S, bool transposed>
__global__ __launch_bounds__(S::THREADS,
                             S::RESIDENT) void tile_product_kernel(const __grid_constant__ Plan plan) {
    Tile tile = tiled::TileFinder(plan).find(blockIdx.x);
    if (tile.rows == 0) return;
    typename S::Sums sums = {};
#pragma unroll 1
    for (int t = 0; t < 2 && tensor_present(plan.terms[t].in); t++) {
        const Term &term = plan.terms[t];
        float scale = t == 0 ? plan.scale : 1;
        if (term.weight.type == DTYPE_NVFP4) {
            scale *= term.weight.tensor_scales[term.matrix(tile)] * nvfp4::SHORTFALL;
            add_term<S, Nvfp4Panel<transposed>>(sums, plan, term, tile);
        } else {
            add_term<S, Bf16Panel<transposed>>(sums, plan, term, tile);
        }
#pragma unroll
        for (int i = 0; i < S::STRIPS * BLOCKS * 8; i++) sums[i / 16][i / 8 % 2][i % 8] *= scale;
    }
    if (plan.out.type == DTYPE_BF16 && plan.out.cols % 8 == 0)
        write_chunks<S>(sums, plan, tile);
    else
        write_elements<S>(sums, plan, tile);
}

template <typename S>
void launch_tiles(CudaBackend &gpu, const Product &p) {
    Plan plan = {{p.out, p.row_starts}, {{p.in, p.weight}, {p.low, p.low_weight}}, p.scale, p.accumulate};
    plan.groups = p.row_starts ? p.weight.count : p.out.heads;
    plan.tile_strips = S::STRIPS;
    plan.tile_panels = S::PANELS;
    int bands = ceil_div(p.out.rows, S::STRIPS * STRIP);
    if (!p.row_starts && plan.groups == 1) plan.bands = bands;
    int most_bands = p.row_starts ? std::min(bands + plan.groups - 1, p.out.rows) : bands * plan.groups;
    launch(gpu, "product", p.transposed ? tile_product_kernel<S, true> : tile_product_kernel<S, false>,
           most_bands * ceil_div(p.out.cols, S::PANELS * PANEL), S::THREADS, sizeof(typename S::Memory),
           plan);
}

} // namespace

void tile_product(CudaBackend &gpu, const Product &p) {
    using Tall = Size<10, 6, 76>;
    using Short = Size<2, 1, 60, 2, 3>;
    // Short tiles suit thin groups, and let a small product reach more multiprocessors.
    int group_rows = p.row_starts ? p.out.rows / p.weight.count : p.out.rows;
    int64_t tall_tiles = int64_t(ceil_div(p.out.rows, Tall::STRIPS * STRIP)) * p.out.heads *
                         ceil_div(p.out.cols, Tall::PANELS * PANEL);
    bool is_short = group_rows <= Short::STRIPS * STRIP || 2 * tall_tiles < gpu.multiprocessors;
    is_short ? launch_tiles<Short>(gpu, p) : launch_tiles<Tall>(gpu, p);
}

} // namespace portable
