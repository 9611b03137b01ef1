// Attention's forward pass: a thread block takes one tile through its keys, with a running softmax.
#include "kernels/cuda/attention/softmax.cuh"
#include "kernels/cuda/portable/key_stream.cuh"

namespace portable {
namespace {

template <typename W>
__device__ void score_block(Scores &scores, const Block (&queries)[Slices<W>::KEY],
                            const KeyStream<W> &stream, Exchange<W> &exchange) {
#pragma unroll
    for (int i = 0; i < 2 * Slices<W>::KEY; i++) {
        Block key;
        read_right<true>(key, stream.key(i % 2, i / 2));
        mma(scores + i % 2 * 8, queries[i / 2], key);
    }
    if constexpr (W::LATENT) { // both warps get the same bits, and so the same softmax
        Scores others;
        memcpy(others, scores, sizeof others);
        exchange.trade(others);
#pragma unroll
        for (int i = 0; i < KEYS / 2; i++) scores[i] += others[i];
    }
}

template <int COUNT>
__device__ void rescale(float (&sums)[COUNT][8], const float (&factors)[2]) {
#pragma unroll
    for (int i = 0; i < 8 * COUNT; i++) sums[i / 8][i % 8] *= factors[i / 2 % 2];
}

template <typename W>
__global__ __launch_bounds__(Slices<W>::THREADS) void attention_kernel(const __grid_constant__ Attention a,
                                                                       const __grid_constant__ Tiling tiling,
                                                                       Bands bands) {
    Tile tile = find_tile(a.layout, tiling, bands);
    if (tile.piece.empty()) return;
    auto &shared = shared_memory<StreamMemory<W>>();
    KeyList keys(a.layout, a.selection, tile.piece, window_of<W>(a));
    KeyStream<W> stream(shared.stages, a, keys);
    Block queries[Slices<W>::KEY];
    WarpLines<W>(tile, a.queries).load(queries);
    int visible[2] = {tile.visible(tile.line(thread_row(0)), keys),
                      tile.visible(tile.line(thread_row(1)), keys)};

    RunningSoftmax softmax;
    float out[Slices<W>::VALUE][8] = {}, factors[2];
    for (int block = stream.first_block(); block < stream.end_block(); block++) {
        stream.begin(block);
        Scores scores = {};
        score_block(scores, queries, stream, shared.exchange);
        hide_keys(scores, block, visible, window_of<W>(a));
        OperandOf<KEYS> weights;
        softmax.add(weights, factors, scores, a.scale * LOG2_E);
        if (__any_sync(ALL_LANES, factors[0] != 1 || factors[1] != 1)) rescale(out, factors);
#pragma unroll
        for (int half = 0; half < 2; half++)
#pragma unroll
            for (int s = 0; s < Slices<W>::VALUE; s++) {
                Block value;
                read_right(value, stream.value(half, s));
                mma(out[s], weights.steps[half], value);
            }
    }
    softmax.finish(factors, a, tile);
    rescale(out, factors);
    WarpLines<W>(tile, a.out).store(out);
}

} // namespace

void attention(CudaBackend &gpu, const Attention &a, const Tiling &tiling) {
    Bands bands = query_bands(a, tiling.rows);
    with_width(max(a.keys.cols, a.values.cols), [&](auto width) {
        using W = decltype(width);
        launch(gpu, "attention", attention_kernel<W>, tile_grid(a, tiling, bands), Slices<W>::THREADS,
               sizeof(StreamMemory<W>), a, tiling, bands);
    });
}

} // namespace portable
