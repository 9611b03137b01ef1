// The second half of attention's backward pass, without a selection:
// d_keys = d_scores^T queries and d_values = probabilities^T d_out, in a fixed order.
//
// A thread block sums some columns of 192 keys over one span of rows. Blocks then take equally long, so those
// that read the same rows stay in step and share them in L2. A second kernel adds the spans up.
#include <algorithm>

#include "kernels/cuda/attention/backward.cuh"
#include "kernels/cuda/both/this_path.cuh"

namespace THIS_PATH {
namespace {

constexpr int WARPGROUPS = 3, KEYS = WARPGROUPS * PANEL;

template <int PANELS>
struct Stage {
    Panel saved[WARPGROUPS]; // [lines, keys]
    Panel lines[PANELS];     // of the queries or d_out
};

template <int PANELS>
constexpr int STAGE_COUNT = std::min<int>(SHARED_BYTES / sizeof(Stage<PANELS>), 4);

// How many runs of 192 positions a piece may touch.
__host__ __device__ int key_runs(const BackwardPass &pass, bool starts_span) {
    const Layout &layout = pass.attention.layout;
    return starts_span ? ceil_div(layout.max_keys, KEYS)
                       : ceil_div(min(layout.max_rows, pass.spans.band_rows) - 1, KEYS) + 1;
}

// A piece that starts a span also takes the keys before it, which all belong to its sequence.
struct Job {
    Piece piece;
    int span_row, span_end;
    int run_position, first_position, end_position; // the keys to sum are in [first_position, end_position)

    __device__ Job(const BackwardPass &pass, int index) {
        const Bands &spans = pass.spans;
        int span_jobs = spans.count * key_runs(pass, true);
        bool starts_span = index < span_jobs;
        int runs = key_runs(pass, starts_span);
        if (!starts_span) index += spans.count * runs - span_jobs;
        piece = spans.piece(pass.attention.layout, index / runs);
        span_row = spans.first_row + piece.band * spans.band_rows;
        span_end = min(span_row + spans.band_rows, spans.end_row);
        first_position = starts_span ? 0 : piece.position_offset + piece.first_row;
        run_position = (first_position / KEYS + index % runs) * KEYS;
        first_position = max(first_position, run_position);
        end_position = min(piece.position_offset + piece.end_row, run_position + KEYS);
    }
};

// A key, and the query rows [row, viewers_end) that see it.
struct Key {
    int position, row, viewers_end;
    bool present;

    __device__ Key(const Layout &layout, const Job &job, int position)
        : position(position), row(0), viewers_end(0),
          present(position >= job.first_position && position < job.end_position) {
        if (!present) return;
        row = layout_key_row(&layout, job.piece.first_page, position);
        viewers_end = layout.viewers_end[row];
    }

    // With only the viewers in the run.
    __device__ Key within(const ViewerRun &run) const {
        Key key = *this;
        key.row = max(row, run.first_row), key.viewers_end = run.end_for(position, viewers_end);
        return key;
    }
};

// Zeroes the lines that don't see a key: what they saved at its position is another key's, or is unwritten.
__device__ void hide_lines(Operand &saved, const Key (&keys)[2], const Tiling &tiling, int band_row) {
    int band_end = band_row + tiling.rows;
    auto all_see = [&](const Key &key) {
        return !key.present | ((key.row <= band_row) & (key.viewers_end >= band_end));
    };
    if (all_see(keys[0]) & all_see(keys[1])) return;
#pragma unroll
    for (int r = 0; r < 2; r++) {
        // Bit i: line pair_col(0) + i sees the key.
        auto lines_before = [&](int row) {
            int count = min(max(row - band_row, 0), tiling.rows) * tiling.heads;
            return count == PANEL ? ~0ull : (1ull << count) - 1;
        };
        uint64_t viewers = (lines_before(keys[r].viewers_end) & ~lines_before(keys[r].row)) >> pair_col(0);
#pragma unroll
        for (int n = r; n < PAIRS; n += 2)
            saved[n] &= (viewers >> n / 2 * 8 & 1 ? 0xFFFF : 0) | (viewers >> n / 2 * 8 & 2 ? 0xFFFF0000 : 0);
    }
}

// The columns that a thread block sums. When values are a view of keys, they get both matmuls.
struct Slice {
    int first_col, cols, sum_col;
    int first_term, terms; // BackwardPass::Saved

    __device__ Slice(const BackwardPass &pass, int index, int width) {
        int key_slices = ceil_div(pass.d_keys.cols, width);
        bool of_values = index >= key_slices;
        first_col = (of_values ? index - key_slices : index) * width;
        cols = of_values ? pass.d_values.cols : pass.d_keys.cols;
        sum_col = of_values ? pass.d_keys.cols : 0;
        first_term = of_values ? BackwardPass::PROBABILITIES : BackwardPass::D_SCORES;
        terms = tensor_present(pass.d_values) ? 1 : 2;
    }
};

// Loads a warpgroup's part of one term's tiles, band by band: its block of keys and one panel of lines.
template <int PANELS>
struct BandLoader {
    static_assert(PANELS <= WARPGROUPS);
    SavedLines saved;
    RowPointers lines;
    int64_t saved_step, line_step;
    int rows_left[COPIED_ROWS]; // a line is present while this is above 0
    int band_rows;

    // The tile's piece reaches over all the bands.
    __device__ BandLoader(const BackwardPass &pass, const Tile &tile, BackwardPass::Saved term, int block,
                          int first_col)
        : saved(pass, tile, term), band_rows(pass.tiling.rows) {
        block = pass.saved_block(block);
        saved.first += (int64_t)block * saved.block_stride;
        saved_step = (int64_t)pass.tiling.band_tiles * gridDim.y * pass.blocks * saved.block_stride;
        if (block >= pass.blocks) saved.present = 0;
        Tensor source = term == BackwardPass::D_SCORES ? pass.attention.queries : pass.d_out;
        first_col += warpgroup_index() * PANEL;
        lines = tile.lines_in(tensor_cols(source, first_col, source.cols - first_col));
        line_step = band_rows * source.row_stride;
#pragma unroll
        for (int i = 0; i < COPIED_ROWS; i++) {
            int index = copied_row(i);
            rows_left[i] = index < pass.tiling.lines() ? tile.piece.end_row - tile.line(index).row : 0;
        }
    }

    __device__ void load_next(Stage<PANELS> &stage, int group) {
        RowPointers keys = saved.block(0), cols = lines;
        saved.first += saved_step;
#pragma unroll
        for (int i = 0; i < COPIED_ROWS; i++) {
            if (rows_left[i] <= 0) keys.cols_left[i] = cols.cols_left[i] = 0;
            rows_left[i] -= band_rows;
            lines.chunks[i] += line_step;
        }
        start_load(stage.saved[group], keys);
        if (group < PANELS) start_load(stage.lines[group], cols);
        copy_async_commit();
    }
};

// Adds the matmuls of the bands that the tile's piece reaches over.
template <int PANELS>
__device__ void add_bands(Sums (&gradient)[PANELS], BandLoader<PANELS> loader, const Tile &tile,
                          const Key (&keys)[2]) {
    constexpr int STAGES = STAGE_COUNT<PANELS>;
    auto &stages = shared_memory<Stage<PANELS>[STAGES]>();
    int group = warpgroup_index();
    for (int stage = 0; stage < STAGES - 1; stage++) loader.load_next(stages[stage], group);
    finish_loads<STAGES - 2>();
    unsigned stage = 0;
    for (int row = tile.band_row; row < tile.piece.end_row;
         row += tile.tiling.rows, stage = (stage + 1) % STAGES) {
        auto load_ahead = [&] { loader.load_next(stages[(stage + STAGES - 1) % STAGES], group); };
        __syncthreads();
        if (!BACKGROUND_PRODUCTS) load_ahead();
        Operand saved;
        read_transposed(saved, stages[stage].saved[group]);
        hide_lines(saved, keys, tile.tiling, row);
        begin_matmuls(gradient, saved);
        multiply<PANELS>(gradient, saved, stages[stage].lines);
        commit_matmuls();
        if (BACKGROUND_PRODUCTS) load_ahead();
        finish_loads<STAGES - 2>();
        await_matmuls(gradient, saved);
    }
    finish_loads();
    __syncthreads();
}

__device__ float *partial_sum(const BackwardPass &pass, const KeySums &sums, int span, int row,
                              int position) {
    const Bands &spans = pass.spans;
    int span_row = spans.first_row + span * spans.band_rows;
    int index = row < span_row ? position : pass.attention.layout.max_keys + row - span_row;
    return sums.partial + (((int64_t)span * sums.span_keys + index) * gridDim.y + blockIdx.y) * sums.cols;
}

template <int PANELS>
__global__
__launch_bounds__(WARPGROUPS *WARPGROUP) void sum_span_kernel(const __grid_constant__ BackwardPass pass,
                                                              KeySums sums, int slices) {
    const Layout &layout = pass.attention.layout;
    Job job(pass, blockIdx.x / slices);
    if (job.piece.empty() || job.first_position >= job.end_position) return;
    Slice slice(pass, blockIdx.x % slices, PANELS * PANEL);
    int block = job.run_position / PANEL + warpgroup_index();
    Key keys[2] = {{layout, job, block * PANEL + thread_row(0)},
                   {layout, job, block * PANEL + thread_row(1)}};

    // A query that sees a key also sees those before it.
    Key earliest(layout, job, job.first_position);
    int end_row = min(earliest.viewers_end, job.span_end);
    Sums gradient[PANELS] = {};
    for (int row = max(earliest.row, job.span_row); row < end_row;) {
        ViewerRun run(pass.attention, row, end_row);
        int band = (row - pass.bands.first_row) / pass.tiling.rows;
        int band_row = pass.bands.first_row + band * pass.tiling.rows;
        Piece viewers = {band, band_row, run.end_for(job.end_position - 1, end_row)};
        for (int sweep = 0; row < viewers.end_row && sweep < slice.terms * pass.tiling.band_tiles; sweep++) {
            Tile tile = {pass.tiling, viewers, band_row, sweep / slice.terms};
            auto term = static_cast<BackwardPass::Saved>(slice.first_term + sweep % slice.terms);
            add_bands(gradient, BandLoader<PANELS>(pass, tile, term, block, slice.first_col), tile,
                      {keys[0].within(run), keys[1].within(run)});
        }
        row = run.end_row;
    }

#pragma unroll
    for (int r = 0; r < 2; r++) {
        if (!keys[r].present) continue;
        float *target =
            partial_sum(pass, sums, job.piece.band, keys[r].row, keys[r].position) + slice.sum_col;
#pragma unroll
        for (int n = r; n < PANELS * PAIRS; n += 2) {
            const float *pair = &gradient[n / PAIRS][n % PAIRS * 2];
            int col = slice.first_col + pair_col(n);
            if (col < slice.cols) *reinterpret_cast<float2 *>(target + col) = {pair[0], pair[1]};
        }
    }
}

// One block for each head of each key, and a thread for every four columns. The first pass also writes zeros
// for the keys that it doesn't reach.
__global__ void add_spans_kernel(const __grid_constant__ BackwardPass pass, KeySums sums) {
    const Layout &layout = pass.attention.layout;
    const Bands &spans = pass.spans;
    int row = blockIdx.x, col = 4 * threadIdx.x,
        viewers_end = min(layout.viewers_end[row], pass.attention.queries.rows);
    bool first_pass = spans.first_row == layout.first_query;
    if (row >= spans.end_row || viewers_end <= spans.first_row) { // none of these rows sees the key
        if (!first_pass) return;
        viewers_end = spans.first_row;
    }
    int first_span = max(row - spans.first_row, 0) / spans.band_rows;
    int end_span = ceil_div(min(viewers_end, spans.end_row) - spans.first_row, spans.band_rows);

    auto *total =
        reinterpret_cast<float4 *>(sums.totals + ((int64_t)row * gridDim.y + blockIdx.y) * sums.cols + col);
    float4 sum = row < spans.first_row && !first_pass ? *total : float4{};
    int position = layout.positions[row];
#pragma unroll 4
    for (int span = first_span; span < end_span; span++) {
        float4 part = *reinterpret_cast<float4 *>(partial_sum(pass, sums, span, row, position) + col);
        sum = {sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w};
    }
    if (viewers_end > spans.end_row) {
        *total = sum;
        return;
    }
    void *target = col < pass.d_keys.cols ? tensor_at(pass.d_keys, row, blockIdx.y, col)
                                          : tensor_at(pass.d_values, row, blockIdx.y, col - pass.d_keys.cols);
    *static_cast<uint2 *>(target) = {pack_bf16(sum.x, sum.y), pack_bf16(sum.z, sum.w)};
}

template <int PANELS>
void sum_spans(CudaBackend &gpu, const BackwardPass &pass, const KeySums &sums) {
    const Attention &a = pass.attention;
    int slices = ceil_div(pass.d_keys.cols, PANELS * PANEL) + ceil_div(pass.d_values.cols, PANELS * PANEL);
    int jobs = pass.spans.count * key_runs(pass, true) + a.layout.segment_count * key_runs(pass, false);
    launch(gpu, "attention's key gradient", sum_span_kernel<PANELS>, dim3(jobs * slices, a.keys.heads),
           WARPGROUPS * WARPGROUP, STAGE_COUNT<PANELS> * sizeof(Stage<PANELS>), pass, sums, slices);
}

} // namespace

void key_gradient(CudaBackend &gpu, const BackwardPass &pass, const KeySums &sums) {
    int cols = pass.d_keys.cols;
    (cols <= PANEL                      ? sum_spans<1>
     : cols <= MAX_PLAIN_PANELS * PANEL ? sum_spans<2>
                                        : sum_spans<3>)(gpu, pass, sums);
    launch(gpu, "attention's sum over spans", add_spans_kernel, dim3(pass.d_keys.rows, pass.d_keys.heads),
           sums.cols / 4, 0, pass, sums);
}

} // namespace THIS_PATH
