// The indexer: scores every earlier key of some rows on the tensor cores, then picks each row's best.
#include <algorithm>

#include "kernels/cuda/attention/launchers.cuh"
#include "kernels/cuda/threshold.cuh"

namespace {

constexpr size_t SCORE_BYTES = 256 << 20; // rows are taken as many at a time as have scores that fit
constexpr int WARPGROUPS = 4, STAGES = 3;
constexpr int RUN_BLOCKS = 32; // blocks of keys for one thread block

struct Indexing {
    Selection selection;
    Tensor queries, weights, keys;
    Layout layout;
    int padded_heads; // 8, 16, 32 or 64
    Bands bands;      // each warpgroup takes 64 / padded_heads rows of a band
    float *scores;    // [rows of the bands, score_stride]
    int64_t score_stride;

    __device__ float *scores_of(int row) const {
        return scores + (row - bands.first_row) * score_stride;
    }
};

template <int PANELS>
struct Shared {
    Panel queries[WARPGROUPS][PANELS];
    Panel keys[STAGES][PANELS];
};

// A warpgroup's lines. They are the columns of its product, so that most of the sum over heads stays within
// a thread.
struct Lines {
    const Indexing &job;
    const Piece &piece;
    int first_row;

    __device__ Line operator[](int index) const {
        int row = first_row + index / job.padded_heads, head = index % job.padded_heads;
        return {row, head, row >= piece.first_row && row < piece.end_row && head < job.queries.heads};
    }

    __device__ float weight(int index) const {
        Line line = (*this)[index];
        return line.present ? *element<float>(job.weights, line.row, 0, line.head) : 0;
    }
};

// Sums weight * relu(product) over each row's heads, for one of the thread's two keys.
__device__ void write_scores(const Lines &lines, const Sums &products, const float2 (&weights)[8], int which,
                             int position) {
    int groups = lines.job.padded_heads / 8; // in a row
    float sum = 0;
#pragma unroll
    for (int g = 0, row = lines.first_row; g < 8; g++) {
        sum = fmaf(weights[g].x, fmaxf(products[4 * g + 2 * which], 0), sum);
        sum = fmaf(weights[g].y, fmaxf(products[4 * g + 2 * which + 1], 0), sum);
        if ((g + 1) & (groups - 1)) continue;
        sum = row_reduce(sum, Sum());
        if (threadIdx.x % 4 == 0 && row >= lines.piece.first_row && row < lines.piece.end_row)
            lines.job.scores_of(row)[position] = sum;
        sum = 0;
        row++;
    }
}

template <int PANELS>
__global__
__launch_bounds__(WARPGROUPS *WARPGROUP) void score_keys_kernel(const __grid_constant__ Indexing job) {
    Piece piece = job.bands.piece(job.layout, blockIdx.x);
    KeyList keys(job.layout, {}, piece);
    int first_block = blockIdx.y * RUN_BLOCKS, end_block = min(first_block + RUN_BLOCKS, keys.blocks());
    if (piece.empty() || keys.count <= job.selection.count || first_block >= end_block) return;

    Shared<PANELS> &shared = shared_memory<Shared<PANELS>>();
    int group = warpgroup_index(), band_row = job.bands.first_row + piece.band * job.bands.band_rows;
    Lines lines = {job, piece, band_row + group * (PANEL / job.padded_heads)};
    RowPointers queries;
    for (int i = 0; i < COPIED_ROWS; i++) queries.rows[i] = lines[copied_row(i)].in(job.queries);
    start_load(shared.queries[group], queries, job.queries.cols);
    float2 weights[8];
#pragma unroll
    for (int g = 0; g < 8; g++)
        weights[g] = {lines.weight(pair_col(2 * g)), lines.weight(pair_col(2 * g) + 1)};

    // Eight threads copy each key, and look its row up one block ahead.
    int copied_key = threadIdx.x / 8, chunk = threadIdx.x % 8,
        next_row = keys.row(first_block * PANEL + copied_key);
    auto start_key_load = [&](int block) {
        const bf16 *key = element(job.keys, next_row);
        if (block < end_block)
            for (int p = 0, col = 8 * chunk; p < PANELS; p++, col += PANEL)
                copy_async(shared.keys[block % STAGES][p].address(copied_key, chunk), key + col,
                           next_row >= 0 && col < job.keys.cols);
        copy_async_commit();
        next_row = keys.row((block + 1) * PANEL + copied_key);
    };
    for (int i = 0; i < STAGES - 1; i++) start_key_load(first_block + i);

    for (int block = first_block; block < end_block; block++) {
        finish_loads<STAGES - 2>();
        __syncthreads();
        start_key_load(block + STAGES - 1);
        Sums products;
        begin_products();
#pragma unroll
        for (int p = 0; p < PANELS; p++)
            multiply_transposed(products, shared.keys[block % STAGES][p], shared.queries[group][p], p > 0);
        finish_products(products);
#pragma unroll
        for (int r = 0; r < 2; r++) write_scores(lines, products, weights, r, block * PANEL + thread_row(r));
    }
}

// One block for each row. Each warp lists the picks in a stretch of positions.
__global__ __launch_bounds__(SEARCH_THREADS) void pick_keys_kernel(const __grid_constant__ Indexing job) {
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
void score_keys(CudaBackend &gpu, const Indexing &job) {
    dim3 grid(job.bands.pieces(job.layout), ceil_div(job.layout.max_keys, RUN_BLOCKS * PANEL));
    launch(gpu, "select_keys' scores", score_keys_kernel<PANELS>, grid, WARPGROUPS * WARPGROUP,
           sizeof(Shared<PANELS>), job);
}

} // namespace

void cuda_select_keys(Backend *backend, Selection selection, Tensor queries, Tensor weights, Tensor keys,
                      const Layout *layout) {
    CudaBackend &gpu = cuda(backend);
    if (queries.heads > PANEL || keys.cols > 4 * PANEL)
        return gpu.fail("select_keys: %d heads of %d columns are too many (at most %d of %d)", queries.heads,
                        keys.cols, PANEL, 4 * PANEL);
    Indexing job = {selection, queries, weights, keys, *layout, 8};
    while (job.padded_heads < queries.heads) job.padded_heads *= 2;

    bool scored = layout->max_keys > selection.count;
    int rows_at_once = queries.rows;
    if (scored) {
        job.score_stride = ceil_div(layout->max_keys, PANEL) * PANEL;
        size_t row_bytes = job.score_stride * sizeof(float);
        rows_at_once = (int)std::clamp<size_t>(SCORE_BYTES / row_bytes, 1, queries.rows);
        job.scores = static_cast<float *>(gpu.scratch(rows_at_once * row_bytes));
        if (!job.scores) return;
    }
    for (int first = 0; first < queries.rows; first += rows_at_once) {
        int rows = std::min(rows_at_once, queries.rows - first);
        job.bands = {first, first + rows, WARPGROUPS * PANEL / job.padded_heads};
        if (scored) (keys.cols <= 2 * PANEL ? score_keys<2> : score_keys<4>)(gpu, job);
        launch(gpu, "select_keys", pick_keys_kernel, rows, SEARCH_THREADS, 0, job);
    }
}
