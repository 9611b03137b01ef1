// The indexer: scores every earlier key of some rows on the tensor cores, then picks each row's best.
#include <algorithm>

#include "kernels/cuda/attention/tile.cuh"
#include "kernels/cuda/both/this_path.cuh"
#include "kernels/cuda/threshold.cuh"

namespace THIS_PATH {
namespace {

constexpr int THREADS = 8 * PANEL; // eight copy each key

struct Indexing {
    Selection selection;
    Tensor queries, weights, keys;
    Layout layout;

    Bands bands;   // each scoring warpgroup takes an equal part of a band
    float *scores; // [rows of the bands, score_stride]
    int64_t score_stride;
    int run_blocks; // blocks of keys for one thread block

    __device__ float *scores_of(int row) const {
        return scores + (row - bands.first_row) * score_stride;
    }
};

template <int PANELS>
struct Shared {
    static constexpr int FITTING = SHARED_BYTES / sizeof(Panel[PANELS]), STAGES = FITTING > 6 ? 3 : 2;
    static constexpr int WARPGROUPS = std::min(FITTING - STAGES, THREADS / WARPGROUP); // that score

    Panel queries[WARPGROUPS][PANELS];
    Panel keys[STAGES][PANELS];
};

// A warpgroup's lines, with each row's heads padded to HEADS. They are the columns of its matmul, so that
// most of the sum over heads stays within a thread.
template <int HEADS>
struct Lines {
    static constexpr int ROWS = PANEL / HEADS;
    float weights[8][2];
    float *scores; // of the first row
    int stride;
    uint32_t written = 0; // bit r: this thread writes the scores of row r

    template <int PANELS>
    __device__ void start(const Indexing &job, const Piece &piece, int first_row, Panel (&queries)[PANELS]) {
        stride = job.score_stride;
        auto line = [&](int index) -> Line {
            int row = first_row + index / HEADS, head = index % HEADS;
            return {row, head, row >= piece.first_row && row < piece.end_row && head < job.queries.heads};
        };
        RowPointers source;
#pragma unroll
        for (int i = 0; i < COPIED_ROWS; i++) line(copied_row(i)).point(source, i, job.queries);
        start_load(queries, source);
#pragma unroll
        for (int i = 0; i < 16; i++) {
            Line own = line(pair_col(i / 2 * 2) + i % 2);
            weights[i / 2][i % 2] = own.present ? *element<float>(job.weights, own.row, 0, own.head) : 0;
        }
        scores = job.scores_of(first_row);
#pragma unroll
        for (int r = 0; r < ROWS; r++) written |= (line(r * HEADS).present && threadIdx.x % 4 == 0) << r;
    }

    // Sums weight * relu(product) over each row's heads.
    __device__ void write_scores(const Sums &products, int block) const {
        float sums[ROWS][2] = {};
#pragma unroll
        for (int i = 0; i < 2 * PAIRS; i++) {
            float &sum = sums[i / 4 * 8 / HEADS][i / 2 % 2];
            sum = fmaf(weights[i / 4][i % 2], fmaxf(products[i], 0), sum);
        }
#pragma unroll
        for (int r = 0; r < ROWS; r++) {
            float first = row_reduce(sums[r][0], Sum()), second = row_reduce(sums[r][1], Sum());
            float *target = scores + (r * stride + block * PANEL + thread_row(0));
            if (written >> r & 1) target[0] = first, target[8] = second;
        }
    }
};

template <int PANELS, int HEADS>
__global__ __launch_bounds__(THREADS) void score_keys_kernel(const __grid_constant__ Indexing job) {
    overlap_launch();
    Piece piece = job.bands.piece(job.layout, blockIdx.x);
    KeyList keys(job.layout, {}, piece);
    int first_block = blockIdx.y * job.run_blocks,
        end_block = min(first_block + job.run_blocks, keys.blocks());
    if (piece.empty() || keys.count <= job.selection.count || first_block >= end_block) return;
    Shared<PANELS> &shared = shared_memory<Shared<PANELS>>();
    constexpr int STAGES = Shared<PANELS>::STAGES, WARPGROUPS = Shared<PANELS>::WARPGROUPS;
    int first_row =
        job.bands.first_row + piece.band * job.bands.band_rows + warpgroup_index() * Lines<HEADS>::ROWS;
    bool scoring = warp_uniform(warpgroup_index() < WARPGROUPS && first_row < piece.end_row &&
                                first_row + Lines<HEADS>::ROWS > piece.first_row);
    auto &queries = shared.queries[scoring ? warpgroup_index() : 0];
    Lines<HEADS> lines;
    if (scoring) lines.start(job, piece, first_row, queries);

    int copied_key = threadIdx.x / 8, chunk = threadIdx.x % 8;
    KeyCursor cursor(keys, first_block * PANEL + copied_key);
    auto start_key_load = [&](unsigned block) {
        const bf16 *key = element(job.keys, cursor.row(), 0, 8 * chunk);
#pragma unroll
        for (int p = 0; p < PANELS; p++)
            copy_async(shared.keys[block % STAGES][p].address(copied_key, chunk), key + p * PANEL,
                       block < end_block && p * PANEL + 8 * chunk < job.keys.cols);
        copy_async_commit();
        cursor.advance();
    };
    for (int i = 0; i < STAGES - 1; i++) start_key_load(first_block + i);

    for (unsigned block = first_block; block < end_block; block++) {
        finish_loads<STAGES - 2>();
        __syncthreads();
        if (!BACKGROUND_PRODUCTS || !scoring) start_key_load(block + STAGES - 1);
        if (!scoring) continue; // it only copies keys
        Sums products;
        begin_matmuls();
        multiply_transposed<PANELS>(products, shared.keys[block % STAGES], queries);
        commit_matmuls();
        if (BACKGROUND_PRODUCTS) start_key_load(block + STAGES - 1);
        await_matmuls(products);
        lines.write_scores(products, block);
    }
    copy_async_wait<0>();
}

// One block for each row. Each warp lists the picks in a stretch of positions.
__global__ __launch_bounds__(SEARCH_THREADS) void pick_keys_kernel(const __grid_constant__ Indexing job) {
    overlap_launch();
    int row = job.bands.first_row + blockIdx.x, keys = job.layout.positions[row] + 1;
    int32_t *picks = job.selection.positions + (int64_t)row * job.selection.count;
    if (keys <= job.selection.count) {
        for (int i = threadIdx.x; i < keys; i += SEARCH_THREADS) picks[i] = i;
        return;
    }
    const float *scores = job.scores_of(row);
    Threshold cut = find_threshold(job.selection.count, [&](auto visit) {
        for (int i = 4 * threadIdx.x; i < keys; i += 4 * SEARCH_THREADS) {
            float4 four = *reinterpret_cast<const float4 *>(scores + i);
            visit(rank_of(four.x), 1);
            visit(rank_of(four.y), i + 1 < keys);
            visit(rank_of(four.z), i + 2 < keys);
            visit(rank_of(four.w), i + 3 < keys);
        }
    });

    int stretch = ceil_div(keys, SEARCH_THREADS) * 32, lane = threadIdx.x % 32;
    int first = threadIdx.x / 32 * stretch + lane, end = min(first - lane + stretch, keys);
    uint32_t better = 0, tied = 0;
#pragma unroll 4
    for (int i = first; i < end; i += 32) {
        better += rank_of(scores[i]) > cut.rank;
        tied += rank_of(scores[i]) == cut.rank;
    }
    better = sum_of_earlier_warps(__reduce_add_sync(ALL_LANES, better));
    tied = sum_of_earlier_warps(__reduce_add_sync(ALL_LANES, tied));
    for (int i = first; i - lane < end; i += 32) {
        uint32_t rank = i < end ? rank_of(scores[i]) : 0, lower_lanes = (1u << lane) - 1;
        uint32_t better_lanes = __ballot_sync(ALL_LANES, rank > cut.rank);
        uint32_t tied_lanes = __ballot_sync(ALL_LANES, i < end && rank == cut.rank);
        uint32_t earlier_ties = tied + __popc(tied_lanes & lower_lanes);
        if (rank > cut.rank || (tied_lanes >> lane & 1 && earlier_ties < cut.missing))
            picks[better + __popc(better_lanes & lower_lanes) + min(earlier_ties, cut.missing)] = i;
        better += __popc(better_lanes);
        tied += __popc(tied_lanes);
    }
}

template <int PANELS>
void score_keys(CudaBackend &gpu, Indexing job, int padded_heads) {
    job.bands = {job.bands.first_row, job.bands.end_row, Shared<PANELS>::WARPGROUPS * PANEL / padded_heads};
    auto kernel = padded_heads == 8    ? score_keys_kernel<PANELS, 8>
                  : padded_heads == 16 ? score_keys_kernel<PANELS, 16>
                  : padded_heads == 32 ? score_keys_kernel<PANELS, 32>
                                       : score_keys_kernel<PANELS, 64>;
    // Few rows take short runs, so that each multiprocessor has two thread blocks' keys on their way.
    int blocks = ceil_div(job.layout.max_keys, PANEL),
        pieces = max(job.bands.count, job.layout.segment_count);
    job.run_blocks = std::clamp(ceil_div(blocks, max(2 * gpu.multiprocessors / pieces, 1)), 2, 32);
    dim3 grid(job.bands.pieces(job.layout), ceil_div(blocks, job.run_blocks));
    launch_overlapped(gpu, "select_keys' scores", kernel, grid, THREADS, sizeof(Shared<PANELS>), job);
}

} // namespace

void select_keys(CudaBackend &gpu, Selection selection, Tensor queries, Tensor weights, Tensor keys,
                 const Layout &layout, Scratch scratch) {
    if (queries.heads > PANEL || keys.cols > 4 * PANEL)
        return gpu.fail("select_keys: %d heads of %d columns are too many (at most %d of %d)", queries.heads,
                        keys.cols, PANEL, 4 * PANEL);
    Indexing job = {selection, queries, weights, keys, layout};
    int padded_heads = 8;
    while (padded_heads < queries.heads) padded_heads *= 2;

    bool scored = layout.max_keys > selection.count;
    int rows_at_once = queries.rows;
    if (scored) {
        job.score_stride = ceil_div(layout.max_keys, PANEL) * PANEL;
        size_t row_bytes = job.score_stride * sizeof(float);
        if (!check_scratch(gpu, "select_keys", scratch, row_bytes)) return;
        rows_at_once = (int)std::min<size_t>(scratch.bytes / row_bytes, queries.rows);
        job.scores = static_cast<float *>(scratch.memory);
    }
    for (int first = layout.first_query; first < queries.rows; first += rows_at_once) {
        int rows = std::min(rows_at_once, queries.rows - first);
        job.bands = {first, first + rows, 1};
        if (scored) (keys.cols <= 2 * PANEL ? score_keys<2> : score_keys<4>)(gpu, job, padded_heads);
        launch_overlapped(gpu, "select_keys", pick_keys_kernel, rows, SEARCH_THREADS, 0, job);
    }
}

} // namespace THIS_PATH
