// The first half of attention's backward pass. Registers can't hold a tile's queries, d_out and d_queries
// together, so it takes two kernels. One saves the probabilities and their scores' gradients, which the keys'
// gradient needs anyway. The other sums d_queries = d_scores keys.
#include "kernels/cuda/attention/backward.cuh"
#include "kernels/cuda/attention/softmax.cuh"
#include "kernels/cuda/portable/key_stream.cuh"

namespace portable {
namespace {

// This lane's chunks of BackwardPass::saved.
struct SavedChunks {
    const BackwardPass &pass;
    bf16 *first;
    bool present;

    __device__ SavedChunks(const BackwardPass &pass, const Tile &tile, BackwardPass::Saved which)
        : pass(pass), first(pass.saved_line(tile, which, chunk_line()) + chunk_col()),
          present(tile.line(chunk_line()).present) {}

    // Of keys [16 index, 16 index + 16).
    __device__ bf16 *at(unsigned index) const {
        return first + int64_t(pass.saved_block(index / 4)) * pass.saved_block_stride() + index % 4 * 16;
    }
};

// d_out . out for the thread's two lines, over the warp's slices.
template <typename W>
__device__ void dot_lines(float (&dots)[2], const Block (&d_out)[Slices<W>::VALUE], WarpLines<W> lines) {
    Block out[Slices<W>::VALUE];
    lines.load(out);
    dots[0] = dots[1] = 0;
#pragma unroll
    for (int i = 0; i < 4 * Slices<W>::VALUE; i++) {
        float2 x = unpack_bf16(d_out[i / 4][i % 4]), y = unpack_bf16(out[i / 4][i % 4]);
        dots[i % 2] = fmaf(x.x, y.x, fmaf(x.y, y.y, dots[i % 2]));
    }
    for (float &dot : dots) dot = row_reduce(dot, Sum());
}

// A warp's 16 lines against 16 keys.
struct Meeting {
    float scores[8], d_weights[8]; // queries keys^T; d_out values^T - d_out . out
};

// Each of two warps finishes the scores for one half of the block's keys.
template <typename W>
__device__ Meeting add_partner(const Meeting (&partial)[2], Exchange<W> &exchange) {
    bool second = Slices<W>::group();
    Meeting whole;
    Scores traded;
#pragma unroll
    for (int i = 0; i < 8; i++) {
        traded[i] = second ? partial[0].scores[i] : partial[1].scores[i];
        traded[8 + i] = second ? partial[0].d_weights[i] : partial[1].d_weights[i];
    }
    exchange.trade(traded);
#pragma unroll
    for (int i = 0; i < 8; i++) {
        whole.scores[i] = traded[i] + (second ? partial[1].scores[i] : partial[0].scores[i]);
        whole.d_weights[i] = traded[8 + i] + (second ? partial[1].d_weights[i] : partial[0].d_weights[i]);
    }
    return whole;
}

template <typename W>
__global__
__launch_bounds__(Slices<W>::THREADS) void save_scores_kernel(const __grid_constant__ BackwardPass pass) {
    const Attention &a = pass.attention;
    Tile tile = find_tile(a.layout, pass.tiling, pass.bands);
    if (tile.piece.empty()) return;
    auto &shared = shared_memory<StreamMemory<W>>();
    KeyList keys(a.layout, a.selection, tile.piece, window_of<W>(a));
    KeyStream<W> stream(shared.stages, a, keys);
    Block queries[Slices<W>::KEY], d_out[Slices<W>::VALUE];
    WarpLines<W>(tile, a.queries).load(queries);
    WarpLines<W>(tile, pass.d_out).load(d_out);
    float mean[2];
    dot_lines(mean, d_out, WarpLines<W>(tile, a.out));

    FinishedSoftmax softmax(a, tile, keys);
    SavedChunks probabilities(pass, tile, BackwardPass::PROBABILITIES),
        d_scores(pass, tile, BackwardPass::D_SCORES);
    auto save = [&](Meeting m, int index) {
        hide_keys(m.scores, index, softmax.visible, window_of<W>(a));
#pragma unroll
        for (int i = 0; i < 8; i++) {
            m.scores[i] = softmax.probability(m.scores[i], i / 2 % 2, a.scale);
            m.d_weights[i] *= a.scale * m.scores[i];
        }
        store_chunk(probabilities.at(index), probabilities.present, m.scores);
        store_chunk(d_scores.at(index), d_scores.present, m.d_weights);
    };

    for (int block = stream.first_block(); block < stream.end_block(); block++) {
        stream.begin(block);
        Meeting meetings[2] = {};
#pragma unroll
        for (int i = 0; i < 16; i++) meetings[i / 8].d_weights[i % 8] = -mean[i / 2 % 2];
#pragma unroll
        for (int i = 0; i < 2 * Slices<W>::KEY; i++) {
            int half = i % 2, s = i / 2;
            Block right;
            read_right<true>(right, stream.key(half, s));
            mma(meetings[half].scores, queries[s], right);
            if (!W::LATENT) read_right<true>(right, stream.value(half, s));
            if (s < Slices<W>::VALUE) mma(meetings[half].d_weights, d_out[s], right);
        }
        if constexpr (W::LATENT) {
            save(add_partner(meetings, shared.exchange), 2 * block + Slices<W>::group());
        } else {
            save(meetings[0], 2 * block);
            save(meetings[1], 2 * block + 1);
        }
    }
}

template <typename W>
__global__
__launch_bounds__(Slices<W>::THREADS) void query_gradient_kernel(const __grid_constant__ BackwardPass pass) {
    const Attention &a = pass.attention;
    Tile tile = find_tile(a.layout, pass.tiling, pass.bands);
    if (tile.piece.empty()) return;
    KeyList keys(a.layout, a.selection, tile.piece, window_of<W>(a));
    KeyStream<W, false> stream(shared_memory<typename KeyStream<W, false>::Stages>(), a, keys);
    SavedChunks saved(pass, tile, BackwardPass::D_SCORES);
    uint4 ahead[2];
    auto load_ahead = [&](int block) {
        for (int half = 0; half < 2; half++)
            ahead[half] = load_chunk(saved.at(2 * block + half), saved.present && block < stream.end_block());
    };
    load_ahead(stream.first_block());

    float sums[Slices<W>::KEY][8] = {};
    for (int block = stream.first_block(); block < stream.end_block(); block++) {
        Block d_scores[2];
        for (int half = 0; half < 2; half++) chunk_to_left(d_scores[half], ahead[half]);
        load_ahead(block + 1);
        stream.begin(block);
#pragma unroll
        for (int half = 0; half < 2; half++)
#pragma unroll
            for (int s = 0; s < Slices<W>::KEY; s++) {
                Block key;
                read_right(key, stream.key(half, s));
                mma(sums[s], d_scores[half], key);
            }
    }
    WarpLines<W>(tile, pass.d_queries).store(sums);
}

} // namespace

void query_gradient(CudaBackend &gpu, const BackwardPass &pass) {
    const Attention &a = pass.attention;
    dim3 grid = tile_grid(a, pass.tiling, pass.bands);
    with_width(max(a.keys.cols, a.values.cols), [&](auto width) {
        using W = decltype(width);
        launch(gpu, "attention's score gradient", save_scores_kernel<W>, grid, Slices<W>::THREADS,
               sizeof(StreamMemory<W>), pass);
        launch(gpu, "attention's query gradient", query_gradient_kernel<W>, grid, Slices<W>::THREADS,
               sizeof(typename KeyStream<W, false>::Stages), pass);
    });
}

} // namespace portable
