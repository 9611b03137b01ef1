// Attention's forward pass: a thread block takes one tile through its keys, with a running softmax.
//
// One warpgroup does it all, except at the latent width, whose output needs the registers of two. There the
// first scores the keys and the second loads them, and each sums half of the value columns.
#include "kernels/cuda/attention/softmax.cuh"
#include "kernels/cuda/both/this_path.cuh"
#include "kernels/cuda/hopper/gqa.cuh"
#include "kernels/cuda/hopper/key_block.cuh"

namespace hopper {
namespace {

enum Barrier { BLOCK_LOADED = 1, BLOCK_SCORED };

template <typename W>
constexpr int THREADS = W::LATENT ? 2 * WARPGROUP : WARPGROUP;

template <typename W>
struct Shared {
    Panel queries[W::KEY];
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
template <typename W, bool SCORES>
__device__ void hand_over(float (&factors)[2], float (&by_line)[PANEL]) {
    if (SCORES && threadIdx.x % 4 == 0)
        for (int r = 0; r < 2; r++) by_line[thread_row(r)] = factors[r];
    sync_threads(BLOCK_SCORED, THREADS<W>);
    if (!SCORES)
        for (int r = 0; r < 2; r++) factors[r] = by_line[thread_row(r)];
}

template <typename W, bool SCORES, bool LOADS>
__device__ void attend(const Attention &a, const Tile &tile) {
    constexpr int PANELS = W::LATENT ? W::VALUE / 2 : W::VALUE, FIRST_PANEL = SCORES ? 0 : PANELS;
    Shared<W> &shared = shared_memory<Shared<W>>();
    if (SCORES) start_load(shared.queries, tile.lines_in(a.queries));
    KeyList keys(a.layout, a.selection, tile.piece);
    KeyCursor cursor(keys);
    auto start_block_load = [&](int b) {
        if (!LOADS || b * PANEL >= keys.count) return;
        shared.blocks[b % 2].start_load(0, W::KEY, a, cursor);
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
        sync_threads(BLOCK_LOADED, THREADS<W>);
        Sums scores;
        if (SCORES) {
            begin_matmuls();
            multiply_transposed<W::KEY>(scores, shared.queries, &shared.blocks[b % 2].key(0));
            wgmma_commit();
        }
        start_block_load(b + 1);
        Operand weights;
        if (SCORES) {
            await_matmuls(scores);
            hide_keys(scores, b, visible);
            softmax.add(weights, factors, scores, a.scale * LOG2_E);
            if (W::LATENT) write_operand(shared.weights, weights);
        }
        if (W::LATENT) hand_over<W, SCORES>(factors, shared.block_factors);
        if (!SCORES) read_operand(weights, shared.weights);
        add_values(out, factors, weights, shared.blocks[b % 2], FIRST_PANEL);
    }

    sync_threads(BLOCK_LOADED, THREADS<W>); // frees the queries' panels
    if (SCORES) softmax.finish(factors, a, tile);
    if (W::LATENT) hand_over<W, SCORES>(factors, shared.final_factors);
    store_sums<PANELS>(tile.lines_in(a.out), FIRST_PANEL, out, factors, shared.queries);
}

template <typename W>
__global__ __launch_bounds__(THREADS<W>) void attention_kernel(const __grid_constant__ Attention a,
                                                               const __grid_constant__ Tiling tiling,
                                                               Bands bands) {
    let_next_kernel_start();
    Tile tile = find_tile(a.layout, tiling, bands);
    if (tile.piece.empty()) return;
    wait_for_earlier_kernels();
    if constexpr (!W::LATENT)
        attend<W, true, true>(a, tile);
    else if (warpgroup_index() == 0)
        attend<W, true, false>(a, tile);
    else
        attend<W, false, true>(a, tile);
}

} // namespace

void attention(CudaBackend &gpu, const Attention &a, const Tiling &tiling) {
    if (has_ordinary_heads(a)) return gqa_forward(gpu, a);
    if (spread_attention(gpu, a, tiling)) return;
    Bands bands = query_bands(a, tiling.rows);
    with_width(max(a.keys.cols, a.values.cols), [&](auto width) {
        using W = decltype(width);
        launch_overlapped(gpu, "attention", attention_kernel<W>, tile_grid(a, tiling, bands), THREADS<W>,
                          sizeof(Shared<W>), a, tiling, bands);
    });
}

} // namespace hopper
