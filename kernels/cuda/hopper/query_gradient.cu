// The first half of attention's backward pass: a thread block takes one tile through its keys again.
//
// One warpgroup recomputes the probabilities while the other finds their gradient. Each then sums its share
// of the columns of d_queries, and saves its 64 x 64 result for the keys' gradient. With a selection they
// save nothing, and go on to the tile's terms of that gradient while the next keys arrive.
//
// There is room for only one block of keys. So it is replaced in two halves, an early and a late one, each
// while the matmuls of the other are running.
//
// Without a selection and below the latent width, each warpgroup has the registers for a tile of its own.
#include "kernels/cuda/attention/backward.cuh"
#include "kernels/cuda/attention/softmax.cuh"
#include "kernels/cuda/both/this_path.cuh"
#include "kernels/cuda/hopper/key_block.cuh"
#include "kernels/cuda/hopper/ring.cuh"

namespace hopper {
namespace {

constexpr int THREADS = 2 * WARPGROUP;
enum Barrier { EVERYONE = 1, PROBABILITIES_WRITTEN, FIRST_WARPGROUP, SECOND_WARPGROUP };

template <typename W>
struct Shared {
    Panel queries[W::KEY], d_out[W::VALUE];
    KeyBlock<W> block;
    Panel probabilities, d_scores;
};

template <typename W>
constexpr int EARLY_PANELS = W::KEY / 2;

// Some panels of d_queries. The warpgroup that sums them also loads the same panels of the keys, so it can
// replace those without waiting for the other.
template <int FIRST, int END>
struct Share {
    static constexpr int COUNT = END - FIRST;
    Sums sums[COUNT ? COUNT : 1] = {};

    template <typename W>
    __device__ void start_load(KeyBlock<W> &block, const Attention &a, const KeyCursor &cursor) const {
        block.start_load(FIRST, COUNT, a, cursor);
    }

    template <typename W>
    __device__ void start_matmul(const Operand &d_scores, KeyBlock<W> &block) {
        multiply<COUNT>(sums, d_scores, &block.key(FIRST));
        wgmma_commit();
    }

    __device__ void store(const RowPointers &target, Panel *staging) const {
        store_sums<COUNT>(target, FIRST, sums, {1, 1}, staging);
    }
};

template <int FIRST, int END>
__device__ void pin(Share<FIRST, END> &share) {
    if (END > FIRST) hopper::pin(share.sums);
}

// Starts sums = lines block^T, as the halves of the block arrive.
template <typename W, int PANELS>
__device__ void start_scores(Sums &sums, const Panel (&lines)[PANELS], const Panel *block) {
    constexpr int EARLY = EARLY_PANELS<W>;
    if constexpr (EARLY > 0) {
        finish_loads<1>();
        sync_threads(EVERYONE, THREADS);
        begin_matmuls();
        multiply_transposed<EARLY>(sums, lines, block);
        wgmma_commit();
    }
    finish_loads();
    sync_threads(EVERYONE, THREADS);
    begin_matmuls();
    multiply_transposed<PANELS - EARLY>(sums, lines + EARLY, block + EARLY, EARLY > 0);
    wgmma_commit();
}

// The first warpgroup's part: probabilities = exp(scale * queries keys^T - log_sum).
template <typename W>
struct Probabilities {
    using Early = Share<0, EARLY_PANELS<W> / 2>;
    using Late = Share<EARLY_PANELS<W>, (EARLY_PANELS<W> + W::KEY + 1) / 2>;
    static constexpr BackwardPass::Saved SAVED = BackwardPass::PROBABILITIES;
    static constexpr Barrier OWN_BARRIER = FIRST_WARPGROUP;
    static constexpr int FIRST_TERM = 0, END_TERM = W::KEY / 2; // panels
    FinishedSoftmax softmax;

    static __device__ void start_line_load(const BackwardPass &pass, const Tile &tile, Shared<W> &shared) {
        start_load(shared.queries, tile.lines_in(pass.attention.queries));
    }

    __device__ Probabilities(const BackwardPass &pass, const Tile &tile, const KeyList &keys, Shared<W> &)
        : softmax(pass.attention, tile, keys) {}

    __device__ void start(Sums &scores, Shared<W> &shared) const {
        start_scores<W>(scores, shared.queries, &shared.block.key(0));
    }

    __device__ Panel &finish(Sums &scores, Shared<W> &shared, int block, float scale) const {
        hide_keys(scores, block, softmax.visible);
        Operand probabilities;
#pragma unroll
        for (int n = 0; n < PAIRS; n++)
            probabilities[n] = pack_bf16(softmax.probability(scores[2 * n], n % 2, scale),
                                         softmax.probability(scores[2 * n + 1], n % 2, scale));
        write_operand(shared.probabilities, probabilities);
        arrive_threads(PROBABILITIES_WRITTEN, THREADS);
        return shared.probabilities;
    }
};

// The dot products of a thread's two rows, between a matrix in global memory and one that the thread's third
// last group of copies brings.
template <int PANELS>
__device__ void dot_rows(float (&dots)[2], const RowPointers &a, Panel (&b)[PANELS]) {
    uint4 chunks[PANELS][COPIED_ROWS] = {};
#pragma unroll
    for (int p = 0; p < PANELS; p++)
#pragma unroll
        for (int i = 0; i < COPIED_ROWS; i++)
            if (p * PANEL < a.cols_left[i])
                chunks[p][i] = __ldcs(reinterpret_cast<uint4 *>(a.chunks[i] + p * PANEL));
    // Without the barrier, the assembler delays those loads until after the wait.
    sync_threads(FIRST_WARPGROUP + warpgroup_index(), WARPGROUP);
    copy_async_wait<2>();
    float sums[COPIED_ROWS] = {};
#pragma unroll
    for (int p = 0; p < PANELS; p++)
#pragma unroll
        for (int i = 0; i < COPIED_ROWS; i++) {
            Float8 x = unpack8(chunks[p][i]), y = unpack8(*b[p].at(copied_row(i), threadIdx.x % 8));
#pragma unroll
            for (int j = 0; j < 8; j++) sums[i] = fmaf(x[j], y[j], sums[i]);
        }
    int lane = threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < COPIED_ROWS; i++) { // from the threads that copy a row to those that hold its sums
        float dot = __shfl_sync(ALL_LANES, warp_reduce<8>(sums[i], Sum()), lane / 4 % 4 * 8);
        if (i % 2 == 0 || lane >= 16) dots[i / 2] = dot;
    }
}

// The second's: d_scores = scale * probabilities * (d_out values^T - d_out . out).
template <typename W>
struct ScoreGradients {
    using Early = Share<EARLY_PANELS<W> / 2, EARLY_PANELS<W>>;
    using Late = Share<(EARLY_PANELS<W> + W::KEY + 1) / 2, W::KEY>;
    static constexpr BackwardPass::Saved SAVED = BackwardPass::D_SCORES;
    static constexpr Barrier OWN_BARRIER = SECOND_WARPGROUP;
    static constexpr int FIRST_TERM = W::KEY / 2, END_TERM = W::KEY;
    float mean[2]; // d_out . out

    static __device__ void start_line_load(const BackwardPass &pass, const Tile &tile, Shared<W> &shared) {
        start_load(shared.d_out, tile.lines_in(pass.d_out));
    }

    __device__ ScoreGradients(const BackwardPass &pass, const Tile &tile, const KeyList &,
                              Shared<W> &shared) {
        dot_rows(mean, tile.lines_in(pass.attention.out), shared.d_out);
    }

    __device__ void start(Sums &d, Shared<W> &shared) const {
        start_scores<W>(d, shared.d_out, &shared.block.value(0));
    }

    __device__ Panel &finish(Sums &d, Shared<W> &shared, int, float scale) const {
#pragma unroll
        for (int i = 0; i < 2 * PAIRS; i++) d[i] = scale * (d[i] - mean[i / 2 % 2]);
        wgmma_pin(d);
        sync_threads(PROBABILITIES_WRITTEN, THREADS);
        Operand pairs;
        read_operand(pairs, shared.probabilities);
#pragma unroll
        for (int n = 0; n < PAIRS; n++) {
            float2 p = unpack_bf16(pairs[n]);
            pairs[n] = pack_bf16(p.x * d[2 * n], p.y * d[2 * n + 1]);
        }
        write_operand(shared.d_scores, pairs);
        return shared.d_scores;
    }
};

// The warpgroup's panels of d_scores^T queries + probabilities^T d_out.
template <typename W, typename Role, typename Write>
__device__ void find_key_terms(Shared<W> &shared, Write write) {
    Operand d_scores, probabilities;
    read_transposed(d_scores, shared.d_scores);
    read_transposed(probabilities, shared.probabilities);
#pragma unroll
    for (int p = Role::FIRST_TERM; p < Role::END_TERM; p++) {
        Sums sums;
        begin_matmuls(d_scores, probabilities);
        multiply<1>(&sums, d_scores, &shared.queries[p], false);
        if (p < W::VALUE) multiply<1>(&sums, probabilities, &shared.d_out[p]);
        finish_matmuls(sums, d_scores, probabilities);
        write(p, sums);
    }
}

template <typename W, typename Role, bool SELECTED>
__device__ void differentiate(const BackwardPass &pass, const KeyTerms &terms, const Tile &tile) {
    const Attention &a = pass.attention;
    Shared<W> &shared = shared_memory<Shared<W>>();
    KeyList keys(a.layout, a.selection, tile.piece);
    KeyCursor cursor(keys);
    Role::start_line_load(pass, tile, shared);
    copy_async_commit();
    typename Role::Early early;
    typename Role::Late late;
    early.start_load(shared.block, a, cursor);
    late.start_load(shared.block, a, cursor);
    Role role(pass, tile, keys, shared);
    SavedLines saved(pass, tile, Role::SAVED);
    int tile_in_pass = tile.piece.band * pass.tiling.band_tiles + tile.tile_in_band;

    for (int b = 0; b < keys.blocks(); b++) {
        Sums scores;
        role.start(scores, shared);
        int slot = b * PANEL + KeyCursor::copied_slot();
        if (SELECTED && Role::OWN_BARRIER == SECOND_WARPGROUP && threadIdx.x % WARP < 16 && slot < keys.count)
            terms.announce(tile_in_pass, slot, cursor.row());
        cursor.advance();
        await_matmuls(scores);
        Panel &result = role.finish(scores, shared, b, a.scale);
        sync_threads(EVERYONE, THREADS);

        Operand d_scores;
        read_operand(d_scores, shared.d_scores);
        begin_matmuls(early, late, d_scores);
        early.start_matmul(d_scores, shared.block);
        late.start_matmul(d_scores, shared.block);
        bool more = b + 1 < keys.blocks();
        wgmma_wait<1>();
        sync_threads(Role::OWN_BARRIER, WARPGROUP);
        if (more) early.start_load(shared.block, a, cursor);
        if (!SELECTED) store(saved.block(b), 0, result);
        await_matmuls(early, late, d_scores);
        sync_threads(Role::OWN_BARRIER, WARPGROUP);
        if (more) late.start_load(shared.block, a, cursor);
        if (SELECTED)
            find_key_terms<W, Role>(
                shared, [&](int p, const Sums &sums) { terms.write(tile_in_pass, b, keys.count, p, sums); });
    }

    if (SELECTED) sync_threads(EVERYONE, THREADS); // frees the queries' panels
    RowPointers target = tile.lines_in(pass.d_queries);
    early.store(target, shared.queries);
    late.store(target, shared.queries);
}

template <typename W, bool SELECTED>
__global__ __launch_bounds__(THREADS) void query_gradient_kernel(const __grid_constant__ BackwardPass pass,
                                                                 const __grid_constant__ KeyTerms terms) {
    Tile tile = find_tile(pass.attention.layout, pass.tiling, pass.bands);
    if (tile.piece.empty()) return;
    if (warpgroup_index() == 0)
        differentiate<W, Probabilities<W>, SELECTED>(pass, terms, tile);
    else
        differentiate<W, ScoreGradients<W>, SELECTED>(pass, terms, tile);
}

template <int PANELS>
struct PairShared {
    Panel queries[2][PANELS], d_out[2][PANELS]; // by warpgroup
    Panel keys[2][PANELS], values[PANELS];
};

// The longer the sequence, the fewer rows a pass has. Their keys are then cut into parts, to fill the GPU.
struct KeyParts {
    int count;
    float *sums; // [rows of the pass, heads, count, columns in whole panels]

    template <int PANELS>
    __device__ float *of_line(const BackwardPass &pass, int row, int head) const {
        return sums +
               (int64_t(row - pass.bands.first_row) * pass.d_queries.heads + head) * count * PANELS * PANEL;
    }
};

// The first warpgroup loads the keys and the second the values, which are used first and so need one buffer.
template <int PANELS>
__global__
__launch_bounds__(THREADS) void paired_query_gradient_kernel(const __grid_constant__ BackwardPass pass,
                                                             Bands pairs, KeyParts parts) {
    const Attention &a = pass.attention;
    TilePair pair(a.layout, pass.tiling, pairs, blockIdx.x / parts.count);
    if (pair.both.empty()) return;
    const Tile &tile = pair.own;
    auto &shared = shared_memory<PairShared<PANELS>>();
    int group = warpgroup_index();
    KeyList keys(a.layout, {}, pair.both);
    int part = blockIdx.x % parts.count, first_block = warp_uniform(keys.blocks() * part / parts.count),
        end_block = warp_uniform(keys.blocks() * (part + 1) / parts.count);
    KeyCursor cursor(keys, first_block * PANEL + KeyCursor::copied_slot());
    auto start_block_load = [&](int b) {
        if (b < end_block)
            start_load(group ? shared.values : shared.keys[b % 2], cursor.rows_in(group ? a.values : a.keys));
        copy_async_commit();
        cursor.advance();
    };
    start_load(shared.d_out[group], tile.lines_in(pass.d_out));
    copy_async_commit();
    start_load(shared.queries[group], tile.lines_in(a.queries));
    copy_async_commit();
    start_block_load(first_block);
    float mean[2];
    dot_rows(mean, tile.lines_in(a.out), shared.d_out[group]);
    FinishedSoftmax softmax(a, tile, keys);
    bf16 *saved = pass.saved_line(tile, BackwardPass::D_SCORES, stored_row()) +
                  int64_t(first_block) * pass.saved_block_stride();
    int saved_cols = tile.line(stored_row()).present ? PANEL : 0;

    Sums gradient[PANELS] = {};
    for (int b = first_block; b < end_block; b++, saved += pass.saved_block_stride()) {
        finish_loads();
        sync_threads(EVERYONE, THREADS);
        Sums d[1], scores[1];
        begin_matmuls();
        multiply_transposed<PANELS>(d[0], shared.d_out[group], shared.values);
        commit_matmuls();
        multiply_transposed<PANELS>(scores[0], shared.queries[group], shared.keys[b % 2]);
        commit_matmuls();
        await_matmuls<1>(d);
        sync_threads(EVERYONE, THREADS);
        start_block_load(b + 1);
        await_matmuls(scores);
        hide_keys(scores[0], b, softmax.visible);
#pragma unroll
        for (int i = 0; i < 2 * PAIRS; i++) {
            scores[0][i] = softmax.probability(scores[0][i], i / 2 % 2, a.scale);
            d[0][i] = a.scale * scores[0][i] * (d[0][i] - mean[i / 2 % 2]);
        }
        Operand d_scores;
        round_to(d_scores, d[0]);
        begin_matmuls(gradient, d_scores);
        multiply<PANELS>(gradient, d_scores, shared.keys[b % 2]);
        commit_matmuls();
        store_row(saved + pass.tiling.lines() * PANEL, saved_cols, scores);
        store_row(saved, saved_cols, d);
        await_matmuls(gradient, d_scores);
    }
    finish_loads(); // an empty part has not waited for its lines

    if (parts.count == 1) {
        Line line = tile.line(stored_row());
        return store_row(element(pass.d_queries, line.row, line.head), line.present ? pass.d_queries.cols : 0,
                         gradient);
    }
#pragma unroll
    for (int r = 0; r < 2; r++)
        if (Line line = tile.line(thread_row(r)); line.present)
            store_row_pairs(parts.of_line<PANELS>(pass, line.row, line.head) + part * PANELS * PANEL, r,
                            gradient);
}

// The grid is [rows of the pass, heads], with a thread for every eight columns.
template <int PANELS>
__global__ void add_key_parts_kernel(const __grid_constant__ BackwardPass pass, KeyParts parts) {
    int row = pass.bands.first_row + blockIdx.x, col = 8 * threadIdx.x;
    Float8 total = sum8(parts.of_line<PANELS>(pass, row, blockIdx.y) + col, parts.count, PANELS * PANEL);
    store8(element(pass.d_queries, row, blockIdx.y, col), total);
}

template <int PANELS>
void launch_paired(CudaBackend &gpu, const BackwardPass &pass) {
    constexpr int MIN_PART_BLOCKS = 4;
    Bands pairs(pass.bands.first_row, pass.bands.end_row, 2 * pass.tiling.rows);
    dim3 grid = tile_grid(pass.attention, pass.tiling, pairs),
         lines(pairs.end_row - pairs.first_row, pass.d_queries.heads);
    int room = gpu.multiprocessors / int(pairs.count * grid.y * grid.z);
    KeyParts parts = {max(min(room, pass.blocks / MIN_PART_BLOCKS), 1)};
    if (parts.count > 1) {
        parts.sums = static_cast<float *>(
            gpu.scratch(sizeof(float) * lines.x * lines.y * parts.count * PANELS * PANEL));
        if (!parts.sums) return;
    }
    grid.x *= parts.count;
    launch(gpu, "attention's query gradient", paired_query_gradient_kernel<PANELS>, grid, THREADS,
           sizeof(PairShared<PANELS>), pass, pairs, parts);
    if (parts.count > 1)
        launch(gpu, "attention's sum of query gradients", add_key_parts_kernel<PANELS>, lines,
               pass.d_queries.cols / 8, 0, pass, parts);
}

template <bool SELECTED>
void launch_gradient(CudaBackend &gpu, const BackwardPass &pass, const KeyTerms &terms) {
    const Attention &a = pass.attention;
    with_width(max(a.keys.cols, a.values.cols), [&](auto width) {
        using W = decltype(width);
        if constexpr (SELECTED || W::LATENT)
            launch(gpu, "attention's query gradient", query_gradient_kernel<W, SELECTED>,
                   tile_grid(a, pass.tiling, pass.bands), THREADS, sizeof(Shared<W>), pass, terms);
        else
            launch_paired<W::KEY>(gpu, pass);
    });
}

} // namespace

void query_gradient(CudaBackend &gpu, const BackwardPass &pass) {
    launch_gradient<false>(gpu, pass, {});
}

void selected_gradients(CudaBackend &gpu, const BackwardPass &pass, const KeyTerms &terms) {
    launch_gradient<true>(gpu, pass, terms);
}

} // namespace hopper
