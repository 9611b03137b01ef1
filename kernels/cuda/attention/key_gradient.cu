// The second half of attention's backward pass, without a selection:
// d_keys = d_scores^T queries and d_values = probabilities^T d_out, in a fixed order.
//
// A thread block sums some columns of 192 keys over one span of rows. Blocks then take equally long, so those
// that read the same rows stay in step and share them in L2. A second kernel adds the spans up.
#include "kernels/cuda/attention/launchers.cuh"

namespace {

constexpr int WARPGROUPS = 3, KEYS = WARPGROUPS * PANEL, STAGES = 4;

template <int PANELS>
struct Stage {
    Panel saved[WARPGROUPS]; // [lines, keys]
    Panel lines[PANELS];     // of the queries or d_out
};

// The pieces of spans. One that starts a span also takes the keys before it, which all belong to its
// sequence.
__host__ __device__ Bands spans_of(const BackwardPass &pass) {
    return {pass.bands.first_row, pass.bands.end_row, SPAN_BANDS * pass.tiling.rows};
}

// How many runs of 192 positions a piece may touch.
__host__ __device__ int key_runs(const BackwardPass &pass, bool starts_span) {
    const Layout &layout = pass.attention.layout;
    return starts_span ? ceil_div(layout.max_keys, KEYS)
                       : ceil_div(min(layout.max_rows, spans_of(pass).band_rows) - 1, KEYS) + 1;
}

struct Job {
    Piece piece;
    int span_row, span_end;
    int run_position, first_position, end_position; // the keys to sum are in [first_position, end_position)

    __device__ Job(const BackwardPass &pass, int index) {
        Bands spans = spans_of(pass);
        int span_jobs = spans.count() * key_runs(pass, true);
        bool starts_span = index < span_jobs;
        int runs = key_runs(pass, starts_span);
        if (!starts_span) index += spans.count() * runs - span_jobs;
        piece = spans.piece(pass.attention.layout, index / runs);
        span_row = spans.first_row + piece.band * spans.band_rows;
        span_end = min(span_row + spans.band_rows, spans.end_row);
        first_position = starts_span ? 0 : piece.position_offset + piece.first_row;
        run_position = (first_position / KEYS + index % runs) * KEYS;
        first_position = max(first_position, run_position);
        end_position = piece.position_offset + piece.end_row;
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
};

// What other lines saved at a key's position is another key's, or was never written.
__device__ void hide_lines(Operand &saved, const Key (&keys)[2], const Tile &tile) {
#pragma unroll
    for (int r = 0; r < 2; r++) {
        int first = (keys[r].row - tile.band_row) * tile.tiling.heads;
        int end = (keys[r].viewers_end - tile.band_row) * tile.tiling.heads;
        if (!keys[r].present || (first <= 0 && end >= tile.tiling.lines())) continue;
#pragma unroll
        for (int n = r; n < PAIRS; n += 2) {
            int line = pair_col(n);
            saved[n] &= (line >= first && line < end ? 0xFFFF : 0) |
                        (line + 1 >= first && line + 1 < end ? 0xFFFF0000 : 0);
        }
    }
}

// The columns that a thread block sums. When values are a view of keys, they get both products.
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

// Counts through the terms of the tiles of the bands.
struct Step {
    int band, tile_in_band, term;

    __device__ void advance(const Tiling &tiling, const Slice &slice) {
        if (++term < slice.terms) return;
        term = 0;
        if (++tile_in_band < tiling.band_tiles) return;
        tile_in_band = 0;
        band++;
    }

    __device__ Tile tile(const BackwardPass &pass) const {
        int row = pass.bands.first_row + band * pass.tiling.rows;
        return {pass.tiling, {band, row, min(row + pass.tiling.rows, pass.bands.end_row)}, row, tile_in_band};
    }
};

template <int PANELS>
__device__ void start_stage_load(Stage<PANELS> &stage, const BackwardPass &pass, const Slice &slice,
                                 const Step &step, int block) {
    static_assert(PANELS <= WARPGROUPS);
    int group = warpgroup_index();
    Tile tile = step.tile(pass);
    auto term = static_cast<BackwardPass::Saved>(slice.first_term + step.term);
    start_load(stage.saved[group], pass.saved_lines(tile, block, term), 0, PANEL);
    const Tensor &source = term == BackwardPass::D_SCORES ? pass.attention.queries : pass.d_out;
    if (group < PANELS)
        start_load(stage.lines[group], tile.lines_in(source), slice.first_col + group * PANEL, source.cols);
}

__device__ float *partial_sum(const BackwardPass &pass, const KeySums &sums, int span, int row,
                              int position) {
    Bands spans = spans_of(pass);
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

    // Whoever sees a key sees those before it.
    Key earliest(layout, job, job.first_position);
    int first_band = (max(earliest.row, job.span_row) - pass.bands.first_row) / pass.tiling.rows;
    int end_band = ceil_div(min(earliest.viewers_end, job.span_end) - pass.bands.first_row, pass.tiling.rows);

    auto &stages = shared_memory<Stage<PANELS>[STAGES]>();
    Step loading = {first_band}, summing = {first_band};
    auto load_next = [&](int stage) {
        if (loading.band < end_band) start_stage_load(stages[stage], pass, slice, loading, block);
        copy_async_commit();
        loading.advance(pass.tiling, slice);
    };
    for (int stage = 0; stage < STAGES - 1; stage++) load_next(stage);

    Sums gradient[PANELS] = {};
    for (int stage = 0; summing.band < end_band; stage = (stage + 1) % STAGES) {
        finish_loads<STAGES - 2>();
        __syncthreads();
        Operand saved;
        read_transposed(saved, stages[stage].saved[warpgroup_index()]);
        hide_lines(saved, keys, summing.tile(pass));
        begin_products(gradient, saved);
        multiply<PANELS>(gradient, saved, stages[stage].lines);
        wgmma_commit();
        load_next((stage + STAGES - 1) % STAGES);
        await_products(gradient, saved);
        summing.advance(pass.tiling, slice);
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

// One block for each head of each key, and a thread for every four columns.
__global__ void add_spans_kernel(const __grid_constant__ BackwardPass pass, KeySums sums) {
    const Layout &layout = pass.attention.layout;
    Bands spans = spans_of(pass);
    int row = blockIdx.x, col = 4 * threadIdx.x, viewers_end = layout.viewers_end[row];
    if (viewers_end <= spans.first_row) return;
    int first_span = max(row - spans.first_row, 0) / spans.band_rows;
    int end_span = ceil_div(min(viewers_end, spans.end_row) - spans.first_row, spans.band_rows);

    auto *total =
        reinterpret_cast<float4 *>(sums.totals + ((int64_t)row * gridDim.y + blockIdx.y) * sums.cols + col);
    float4 sum = row < spans.first_row ? *total : float4{};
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
    int jobs = spans_of(pass).count() * key_runs(pass, true) + a.layout.segment_count * key_runs(pass, false);
    launch(gpu, "attention's key gradient", sum_span_kernel<PANELS>, dim3(jobs * slices, a.keys.heads),
           WARPGROUPS * WARPGROUP, STAGES * sizeof(Stage<PANELS>), pass, sums, slices);
}

} // namespace

void launch_key_gradient(CudaBackend &gpu, const BackwardPass &pass, const KeySums &sums) {
    int cols = pass.d_keys.cols;
    (cols <= PANEL                      ? sum_spans<1>
     : cols <= MAX_PLAIN_PANELS * PANEL ? sum_spans<2>
                                        : sum_spans<3>)(gpu, pass, sums);
    launch(gpu, "attention's sum over spans", add_spans_kernel, dim3(pass.bands.end_row, pass.d_keys.heads),
           sums.cols / 4, 0, pass, sums);
}
