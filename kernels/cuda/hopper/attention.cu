// Attention's forward pass: a thread block takes its lines through their keys, with a running softmax.
//
// Each of its two warpgroups has a tile, except at the latent width, whose output needs the registers of
// both. There the first scores the keys and the second loads them, and each sums half of the value columns.
#include "kernels/cuda/attention/softmax.cuh"
#include "kernels/cuda/both/this_path.cuh"
#include "kernels/cuda/hopper/gqa.cuh"
#include "kernels/cuda/hopper/key_block.cuh"

namespace hopper {
namespace {

enum Barrier { BLOCK_LOADED = 1, BLOCK_SCORED };

constexpr int THREADS = 2 * WARPGROUP;

template <typename W>
struct Shared {
    Panel queries[W::LATENT ? 1 : 2][W::KEY];
    KeyBlock<W> blocks[2];
    // From the first warpgroup to the second
    Panel weights;
    float block_factors[PANEL], final_factors[PANEL];
};

template <typename W, int PANELS>
__device__ void add_values(Sums (&out)[PANELS], const float (&factors)[2], Operand &weights,
                           KeyBlock<W> &block, int first_panel) {
    if (__any_sync(ALL_LANES, factors[0] != 1 || factors[1] != 1)) {
#pragma unroll
        for (int i = 0; i < PANELS * 2 * PAIRS; i++)
            out[i / (2 * PAIRS)][i % (2 * PAIRS)] *= factors[i / 2 % 2];
    }
    begin_matmuls(out, weights);
    multiply<PANELS>(out, weights, &block.value(first_panel));
    finish_matmuls(out, weights);
}

// Passes the factors, and whatever the first warpgroup has written, to the second.
template <bool SCORES>
__device__ void hand_over(float (&factors)[2], float (&by_line)[PANEL]) {
    if (SCORES && threadIdx.x % 4 == 0)
        for (int r = 0; r < 2; r++) by_line[thread_row(r)] = factors[r];
    sync_threads(BLOCK_SCORED, THREADS);
    if (!SCORES)
        for (int r = 0; r < 2; r++) factors[r] = by_line[thread_row(r)];
}

// Unless the width is latent, a warpgroup that doesn't score has no lines, and only loads its half.
template <typename W, bool SCORES>
__device__ void attend(const Attention &a, const Tile &tile, const Piece &piece) {
    constexpr bool LOADS = !W::LATENT || !SCORES, SUMS = W::LATENT || SCORES;
    constexpr int PANELS = W::LATENT ? W::VALUE / 2 : W::VALUE, FIRST_PANEL = SCORES ? 0 : PANELS;
    Shared<W> &shared = shared_memory<Shared<W>>();
    int group = warpgroup_index();
    auto &queries = shared.queries[W::LATENT ? 0 : group];
    if (SCORES) start_load(queries, tile.lines_in(a.queries));
    KeyList keys(a.layout, a.selection, piece);
    KeyCursor cursor(keys);
    auto start_block_load = [&](int b) {
        if (!LOADS || b * PANEL >= keys.count) return;
        RowPointers rows = cursor.rows_in(group && !W::LATENT ? a.values : a.keys);
        Panel *panels = group ? &shared.blocks[b % 2].value(0) : &shared.blocks[b % 2].key(0);
#pragma unroll
        for (int p = 0; p < W::KEY; p++) start_load(panels[p], rows, p);
        copy_async_commit();
        cursor.advance();
    };
    copy_async_commit();
    start_block_load(0);

    int visible[2] = {tile.visible(tile.line(thread_row(0)), keys),
                      tile.visible(tile.line(thread_row(1)), keys)};
    RunningSoftmax softmax;
    Sums out[PANELS] = {};
    float factors[2];
    for (int b = 0; b < keys.blocks(); b++) {
        if (LOADS || b == 0) finish_loads();
        sync_threads(BLOCK_LOADED, THREADS);
        Sums scores;
        if (SCORES) {
            begin_matmuls();
            multiply_transposed<W::KEY>(scores, queries, &shared.blocks[b % 2].key(0));
            wgmma_commit();
        }
        start_block_load(b + 1);
        if (!SUMS) continue;
        Operand weights;
        if (SCORES) {
            await_matmuls(scores);
            hide_keys(scores, b, visible);
            softmax.add(weights, factors, scores, a.scale * LOG2_E);
            if (W::LATENT) write_operand(shared.weights, weights);
        }
        if (W::LATENT) hand_over<SCORES>(factors, shared.block_factors);
        if (!SCORES) read_operand(weights, shared.weights);
        add_values(out, factors, weights, shared.blocks[b % 2], FIRST_PANEL);
    }

    sync_threads(BLOCK_LOADED, THREADS); // frees the queries' panels
    if (SCORES) softmax.finish(factors, a, tile);
    if (W::LATENT) hand_over<SCORES>(factors, shared.final_factors);
    if (SUMS) store_sums<PANELS>(tile.lines_in(a.out), FIRST_PANEL, out, factors, queries);
}

template <typename W>
__global__ __launch_bounds__(THREADS) void attention_kernel(const __grid_constant__ Attention a,
                                                            const __grid_constant__ Tiling tiling,
                                                            Bands bands) {
    let_next_kernel_start();
    TilePair pair(a.layout, tiling, bands, blockIdx.x);
    Tile tile = W::LATENT ? find_tile(a.layout, tiling, bands) : pair.own;
    if (pair.both.empty()) return;
    wait_for_earlier_kernels();
    if (W::LATENT ? warpgroup_index() == 0 : warp_uniform(!tile.piece.empty()))
        attend<W, true>(a, tile, pair.both);
    else
        attend<W, false>(a, tile, pair.both);
}

} // namespace

void attention(CudaBackend &gpu, const Attention &a, const Tiling &tiling) {
    if (decode_attention(gpu, a)) return;
    if (has_ordinary_heads(a)) return gqa_forward(gpu, a);
    if (spread_attention(gpu, a, tiling)) return;
    with_width(max(a.keys.cols, a.values.cols), [&](auto width) {
        using W = decltype(width);
        Bands bands = query_bands(a, (W::LATENT || a.selection.count ? 1 : 2) * tiling.rows);
        launch_overlapped(gpu, "attention", attention_kernel<W>, tile_grid(a, tiling, bands), THREADS,
                          sizeof(Shared<W>), a, tiling, bands);
    });
}

} // namespace hopper
