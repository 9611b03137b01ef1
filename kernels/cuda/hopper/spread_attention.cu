// The forward pass for few, full tiles of wide heads, as when a row has all of MLA's 64 heads. A tile takes
// many multiprocessors.
//
// Merging chunks of keys would need a second set of sums in training, for which there are no registers. So
// the running softmax stays as it is. One kernel scores the blocks of keys, which don't depend on each other.
// In a second, each thread block takes a few of the value columns through all the blocks. Every element then
// sees the arithmetic of attention.cu.
#include <algorithm>

#include "kernels/cuda/hopper/ring.cuh"

namespace hopper {
namespace {

constexpr int THREADS = 2 * WARPGROUP; // a reader and a loader

// A block's scores, as the threads hold them.
using BlockScores = float4[PAIRS / 2][WARPGROUP];

struct Spread {
    Attention attention;
    Tiling tiling;
    Bands bands;
    int blocks;          // of the longest key list
    BlockScores *scores; // [band_tiles, key_heads, pieces, blocks]
};

// A tile is shared by `parts` thread blocks.
struct Share {
    Tile tile;
    KeyList keys;
    int part;
    float4 *scores; // the thread's first of block 0
    bool has_lines;

    __device__ Share(const Spread &job, int parts)
        : tile(find_tile(job.attention.layout, job.tiling, job.bands, blockIdx.x / parts)),
          keys(job.attention.layout, job.attention.selection, tile.piece), part(blockIdx.x % parts),
          has_lines(tile.line(thread_row(0)).present || tile.line(thread_row(1)).present) {
        int64_t index = ((blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x) / parts;
        scores = &job.scores[index * job.blocks][0][threadIdx.x % WARPGROUP];
    }

    __device__ float4 *scores_at(int block, int i) const {
        return scores + (block * PAIRS / 2 + i) * WARPGROUP;
    }

    // Pages can be looked up before the earlier kernels end, but a selection is their work.
    __device__ KeyCursor await_keys(int first_block, int step) const {
        if (keys.selected) wait_for_earlier_kernels();
        KeyCursor cursor(keys, first_block * PANEL + KeyCursor::copied_slot(), step * PANEL);
        wait_for_earlier_kernels();
        return cursor;
    }
};

template <int PANELS>
struct ScoreMemory {
    using Keys = Ring<Panel[PANELS], 2>;
    Panel queries[PANELS];
    Keys ring;
};

template <int PANELS>
__global__ __launch_bounds__(THREADS) void score_blocks_kernel(const __grid_constant__ Spread job,
                                                               int parts) {
    let_next_kernel_start();
    const Attention &a = job.attention;
    Share share(job, parts);
    if (share.tile.piece.empty() || share.part >= share.keys.blocks()) return;
    auto &shared = shared_memory<ScoreMemory<PANELS>>();
    shared.ring.init(1);
    __syncthreads();
    typename ScoreMemory<PANELS>::Keys::Cursor stages{shared.ring};

    if (warpgroup_index() == 1) {
        KeyCursor cursor = share.await_keys(share.part, parts);
        for (int block = share.part; block < share.keys.blocks(); block += parts, cursor.advance())
            stages.fill([&](auto &stage) { start_load(stage, cursor.rows_in(a.keys)); });
        return stages.finish_filling();
    }

    const Tile &tile = share.tile;
    int visible[2] = {tile.visible(tile.line(thread_row(0)), share.keys),
                      tile.visible(tile.line(thread_row(1)), share.keys)};
    RowPointers queries = tile.lines_in(a.queries);
    wait_for_earlier_kernels();
    start_load(shared.queries, queries);
    copy_async_commit();
    finish_loads();
    sync_threads(1, WARPGROUP);
    for (int block = share.part; block < share.keys.blocks(); block += parts) {
        int taken = stages.take();
        Sums scores;
        begin_matmuls();
        multiply_transposed<PANELS>(scores, shared.queries, stages[taken]);
        finish_matmuls(scores);
        stages.free(taken);
        hide_keys(scores, block, visible);
#pragma unroll
        for (int i = 0; i < PAIRS / 2; i++)
            if (share.has_lines)
                *share.scores_at(block, i) = {scores[4 * i], scores[4 * i + 1], scores[4 * i + 2],
                                              scores[4 * i + 3]};
    }
}

template <int PANELS>
struct ValueStage {
    Panel values[PANELS];
    BlockScores scores;
};

template <int PANELS>
using ValueRing = Ring<ValueStage<PANELS>, (SHARED_BYTES - 1024) / sizeof(ValueStage<PANELS>)>;

template <int PANELS>
__global__ __launch_bounds__(THREADS) void sum_values_kernel(const __grid_constant__ Spread job, int parts) {
    let_next_kernel_start();
    const Attention &a = job.attention;
    Share share(job, parts);
    if (share.tile.piece.empty()) return;
    auto &ring = shared_memory<ValueRing<PANELS>>();
    ring.init(1);
    __syncthreads();
    typename ValueRing<PANELS>::Cursor stages{ring};
    int first_col = share.part * PANELS * PANEL, thread = threadIdx.x % WARPGROUP;

    if (warpgroup_index() == 1) {
        Tensor values = tensor_cols(a.values, first_col, a.values.cols - first_col);
        KeyCursor cursor = share.await_keys(0, 1);
        for (int block = 0; block < share.keys.blocks(); block++, cursor.advance())
            stages.fill([&](ValueStage<PANELS> &stage) {
#pragma unroll
                for (int i = 0; i < PAIRS / 2; i++)
                    copy_async(shared_address(&stage.scores[i][thread]), share.scores_at(block, i),
                               share.has_lines);
                start_load(stage.values, cursor.rows_in(values));
            });
        return stages.finish_filling();
    }

    RunningSoftmax softmax;
    Sums out[PANELS] = {}, scores;
    Operand weights;
    float factors[2];
    auto take_block = [&] {
        int taken = stages.take();
#pragma unroll
        for (int i = 0; i < PAIRS / 2; i++) {
            float4 four = stages[taken].scores[i][thread];
            scores[4 * i] = four.x, scores[4 * i + 1] = four.y, scores[4 * i + 2] = four.z,
                       scores[4 * i + 3] = four.w;
        }
        softmax.add(factors, scores, a.scale * LOG2_E);
        finish_first(softmax.sum[0] + softmax.sum[1]);
        return taken;
    };
    auto start_values = [&](int taken) {
        rescale(out, factors);
        round_to(weights, scores);
        begin_matmuls(out, weights);
        multiply<PANELS>(out, weights, stages[taken].values);
        commit_matmuls();
    };
    wait_for_earlier_kernels();
    int current = take_block();
    for (int left = warp_uniform(share.keys.blocks()) - 1; left > 0; left--) {
        start_values(current);
        int next = take_block();
        await_matmuls(out, weights);
        stages.free(current);
        current = next;
    }
    start_values(current);
    await_matmuls(out, weights);

    softmax.finish(factors, a, share.tile);
    rescale(out, factors);
    Line line = share.tile.line(stored_row());
    store_row(element(a.out, line.row, line.head, first_col), line.present ? a.out.cols - first_col : 0, out);
}

} // namespace

bool spread_attention(CudaBackend &gpu, const Attention &a, const Tiling &tiling) {
    int cols = max(a.keys.cols, a.values.cols);
    Spread job = {a, tiling, query_bands(a, tiling.rows),
                  ceil_div(a.selection.count ? a.selection.count : a.layout.max_keys, PANEL)};
    dim3 grid = tile_grid(a, tiling, job.bands);
    // Only about so many of the pieces have rows.
    int tiles = std::min<int>(grid.x, max(job.bands.count, a.layout.segment_count)) * grid.y * grid.z;
    int room = gpu.multiprocessors / tiles, value_panels = ceil_div(a.values.cols, PANEL);
    size_t bytes = sizeof(BlockScores) * grid.x * grid.y * grid.z * job.blocks;
    if (cols <= 2 * PANEL || 2 * room < value_panels || job.blocks < 3 || bytes > a.scratch.bytes)
        return false;
    job.scores = static_cast<BlockScores *>(a.scratch.memory);

    auto run = [&](const char *name, auto kernel, int parts, size_t shared_bytes) {
        launch_overlapped(gpu, name, kernel, dim3(grid.x * parts, grid.y, grid.z), THREADS, shared_bytes, job,
                          parts);
    };
    auto score_blocks = [&](auto panels) {
        run("attention's scores", score_blocks_kernel<panels>, min(room, job.blocks),
            sizeof(ScoreMemory<panels>));
    };
    auto sum_values = [&](auto panels) {
        run("attention's sum of values", sum_values_kernel<panels>, ceil_div<int>(value_panels, panels),
            sizeof(ValueRing<panels>));
    };
    using std::integral_constant;
    cols <= MAX_PLAIN_PANELS *PANEL ? score_blocks(integral_constant<int, MAX_PLAIN_PANELS>())
                                    : score_blocks(integral_constant<int, LATENT_KEY_PANELS>());
    value_panels <= room ? sum_values(integral_constant<int, 1>()) : sum_values(integral_constant<int, 2>());
    return true;
}

} // namespace hopper
