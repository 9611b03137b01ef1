// The first half of attention's backward pass: a thread block takes one tile through its keys again.
//
// One warpgroup recomputes the probabilities while the other finds their gradient. Each then sums its share
// of the columns of d_queries, and saves its 64 x 64 result for the keys' gradient.
#include "kernels/cuda/attention/launchers.cuh"

namespace {

constexpr int THREADS = 2 * WARPGROUP;
enum Barrier { EVERYONE = 1, PROBABILITIES_WRITTEN, FIRST_WARPGROUP, SECOND_WARPGROUP };

template <typename W>
struct Shared {
    Panel queries[W::KEY], d_out[W::VALUE];
    KeyBlock<W> block;
    Panel probabilities, d_scores;
};

// The first warpgroup's part: probabilities = exp(scale * queries keys^T - log_sum).
template <typename W>
struct Probabilities {
    static constexpr int FIRST_PANEL = 0, PANELS = (W::KEY + 1) / 2;
    static constexpr BackwardPass::Saved SAVED = BackwardPass::PROBABILITIES;
    static constexpr Barrier OWN_BARRIER = FIRST_WARPGROUP;
    float log_sum[2]; // in base 2
    int visible[2];

    __device__ Probabilities(const BackwardPass &pass, const Tile &tile, const KeyList &keys,
                             Shared<W> &shared) {
        const Attention &a = pass.attention;
        start_load(shared.queries, tile.lines_in(a.queries), a.queries.cols);
#pragma unroll
        for (int r = 0; r < 2; r++) {
            Line line = tile.line(thread_row(r));
            log_sum[r] =
                line.present ? a.log_sum[(int64_t)line.row * a.queries.heads + line.head] * LOG2_E : 0;
            visible[r] = tile.visible(line, keys);
        }
    }

    __device__ Panel &compute(Shared<W> &shared, int block, float scale) const {
        Sums scores;
        begin_products();
#pragma unroll
        for (int p = 0; p < W::KEY; p++)
            multiply_transposed(scores, shared.queries[p], shared.block.key(p), p > 0);
        finish_products(scores);
        hide_keys(scores, block, visible);
        Operand probabilities;
#pragma unroll
        for (int n = 0; n < PAIRS; n++)
            probabilities[n] = pack_bf16(fast_exp2(fmaf(scores[2 * n], scale * LOG2_E, -log_sum[n % 2])),
                                         fast_exp2(fmaf(scores[2 * n + 1], scale * LOG2_E, -log_sum[n % 2])));
        write_operand(shared.probabilities, probabilities);
        arrive_threads(PROBABILITIES_WRITTEN, THREADS);
        return shared.probabilities;
    }
};

// Over the four threads of a row.
template <int PANELS>
__device__ float dot_rows(const bf16 *a, const bf16 *b, int cols) {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < 2 * PANELS; i++) {
        int col = 32 * i + threadIdx.x % 4 * 8;
        uint4 a_bits = {}, b_bits = {};
        if (a && col < cols) {
            a_bits = *reinterpret_cast<const uint4 *>(a + col);
            b_bits = *reinterpret_cast<const uint4 *>(b + col);
        }
        Float8 x = unpack8(a_bits), y = unpack8(b_bits);
#pragma unroll
        for (int j = 0; j < 8; j++) sum = fmaf(x[j], y[j], sum);
    }
    return row_reduce(sum, Sum());
}

// The second's: d_scores = scale * probabilities * (d_out values^T - d_out . out).
template <typename W>
struct ScoreGradients {
    static constexpr int FIRST_PANEL = (W::KEY + 1) / 2, PANELS = W::KEY / 2;
    static constexpr BackwardPass::Saved SAVED = BackwardPass::D_SCORES;
    static constexpr Barrier OWN_BARRIER = SECOND_WARPGROUP;
    float mean[2]; // d_out . out

    __device__ ScoreGradients(const BackwardPass &pass, const Tile &tile, const KeyList &,
                              Shared<W> &shared) {
        start_load(shared.d_out, tile.lines_in(pass.d_out), pass.d_out.cols);
#pragma unroll
        for (int r = 0; r < 2; r++) {
            Line line = tile.line(thread_row(r));
            mean[r] = dot_rows<W::VALUE>(line.in(pass.d_out), line.in(pass.attention.out), pass.d_out.cols);
        }
    }

    __device__ Panel &compute(Shared<W> &shared, int, float scale) const {
        Sums d;
        begin_products();
#pragma unroll
        for (int p = 0; p < W::VALUE; p++)
            multiply_transposed(d, shared.d_out[p], shared.block.value(p), p > 0);
        finish_products(d);
        sync_threads(PROBABILITIES_WRITTEN, THREADS);
        Operand pairs;
        read_operand(pairs, shared.probabilities);
#pragma unroll
        for (int n = 0; n < PAIRS; n++) {
            float2 p = unpack_bf16(pairs[n]);
            pairs[n] =
                pack_bf16(p.x * scale * (d[2 * n] - mean[n % 2]), p.y * scale * (d[2 * n + 1] - mean[n % 2]));
        }
        write_operand(shared.d_scores, pairs);
        return shared.d_scores;
    }
};

// A warpgroup loads the key columns that it sums, so it can replace them without waiting for the other.
template <typename W, typename Role>
__device__ void start_block_load(KeyBlock<W> &block, const Attention &a, const KeyRows &rows) {
#pragma unroll
    for (int p = 0; p < Role::PANELS; p++) block.start_load(Role::FIRST_PANEL + p, a, rows);
    copy_async_commit();
}

template <typename W, typename Role>
__device__ void differentiate(const BackwardPass &pass, const Tile &tile) {
    const Attention &a = pass.attention;
    Shared<W> &shared = shared_memory<Shared<W>>();
    KeyList keys(a.layout, a.selection, tile.piece);
    start_block_load<W, Role>(shared.block, a, keys.block_rows(0));
    Role role(pass, tile, keys, shared);
    copy_async_commit();

    Sums d_queries[Role::PANELS ? Role::PANELS : 1] = {};
    for (int b = 0; b < keys.blocks(); b++) {
        KeyRows next_rows = keys.block_rows(b + 1);
        finish_loads();
        sync_threads(EVERYONE, THREADS);
        Panel &result = role.compute(shared, b, a.scale);
        sync_threads(EVERYONE, THREADS);

        Operand d_scores;
        read_operand(d_scores, shared.d_scores);
        begin_products(d_queries, d_scores);
        multiply<Role::PANELS>(d_queries, d_scores, &shared.block.key(Role::FIRST_PANEL));
        wgmma_commit();
        store(pass.saved_lines(tile, b, Role::SAVED), 0, PANEL, result);
        await_products(d_queries, d_scores);
        sync_threads(Role::OWN_BARRIER, WARPGROUP);
        if (b + 1 < keys.blocks()) start_block_load<W, Role>(shared.block, a, next_rows);
    }

    RowPointers target = tile.lines_in(pass.d_queries);
#pragma unroll
    for (int p = Role::FIRST_PANEL; p < Role::FIRST_PANEL + Role::PANELS; p++)
        store_sums(target, p * PANEL, a.queries.cols, d_queries[p - Role::FIRST_PANEL], {1, 1},
                   shared.queries[p]);
}

template <typename W>
__global__ __launch_bounds__(THREADS) void query_gradient_kernel(const __grid_constant__ BackwardPass pass) {
    Tile tile = find_tile(pass.attention.layout, pass.tiling, pass.bands);
    if (tile.piece.empty()) return;
    if (warpgroup_index() == 0)
        differentiate<W, Probabilities<W>>(pass, tile);
    else
        differentiate<W, ScoreGradients<W>>(pass, tile);
}

} // namespace

void launch_query_gradient(CudaBackend &gpu, const BackwardPass &pass) {
    const Attention &a = pass.attention;
    with_width(max(a.keys.cols, a.values.cols), [&](auto width) {
        using W = decltype(width);
        launch(gpu, "attention's query gradient", query_gradient_kernel<W>,
               tile_grid(a, pass.tiling, pass.bands), THREADS, sizeof(Shared<W>), pass);
    });
}
