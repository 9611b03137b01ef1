// The backward pass for ordinary heads. After the queries' gradient, a thread block takes 128 key rows
// through the lines that see them:
//   d_values = probabilities^T d_out and d_keys = scale * d_scores^T queries.
// It works the scores out once more. That is 7 matmuls where 5 would do, but no two thread blocks add to one
// sum, so the result repeats and nothing large goes through memory.
#include <algorithm>

#include "kernels/cuda/hopper/gqa.cuh"
#include "kernels/cuda/hopper/ring.cuh"

namespace hopper {
namespace {

constexpr int KEYS = READERS * PANEL;

// Far more queries see a shared prompt's keys than the others. Their queries are cut into parts, which a
// second kernel adds up.
struct Parts {
    int count, tiles; // at most, for a block of keys and in a part
    float *sums;      // [count, key rows, key_heads, 2, columns in whole panels]
    int wave;         // thread blocks that run at once
};

// The lines of a run, numbered as in LineTerms, that see a key.
struct Viewers {
    int first, end;

    __device__ Viewers(const BackwardPass &pass, const ViewerRun &run, int key_row) {
        const Attention &a = pass.attention;
        int end_row = key_row < a.keys.rows
                          ? run.end_for(a.layout.positions[key_row], a.layout.viewers_end[key_row])
                          : 0;
        first = (max(key_row, run.first_row) - a.layout.first_query) * pass.tiling.group;
        end = max(end_row - a.layout.first_query, 0) * pass.tiling.group;
    }
};

// A thread block's keys, and its tiles of 64 lines. With a window, it has one part and several runs.
struct Job {
    int key_head, first_key, part, parts, first_tile, tiles;
    int end_row; // of the rows that come after one of its keys
    ViewerRun run;

    __device__ Job(const BackwardPass &pass, const Parts &plan, int index)
        : key_head(index % pass.d_keys.heads), first_key(index / pass.d_keys.heads / plan.count * KEYS),
          part(index / pass.d_keys.heads % plan.count), end_row(find_end_row(pass.attention)),
          run(pass.attention, max(first_key, pass.attention.layout.first_query), end_row) {
        find_tiles(pass, plan);
    }

    template <typename Of>
    __device__ int largest(Of of_key) const {
        int most = 0;
#pragma unroll
        for (int i = 0; i < KEYS; i += WARP) most = max(most, of_key(first_key + i + threadIdx.x % WARP));
        return __reduce_max_sync(ALL_LANES, most);
    }

    __device__ int find_end_row(const Attention &a) const {
        return min(largest([&](int key) { return key < a.keys.rows ? a.layout.viewers_end[key] : 0; }),
                   a.queries.rows);
    }

    __device__ void find_tiles(const BackwardPass &pass, const Parts &plan) {
        int first = warp_uniform(Viewers(pass, run, first_key).first),
            end = largest([&](int key) { return Viewers(pass, run, key).end; });
        int all_tiles = first < end ? ceil_div(end, PANEL) - first / PANEL : 0;
        parts = max(ceil_div(all_tiles, plan.tiles), 1);
        int each = ceil_div(all_tiles, parts);
        first_tile = first / PANEL + part * each;
        tiles = max(min(each, all_tiles - part * each), 0);
    }

    // Past a run's last tile, it moves to step 0 of the next run that has any.
    __device__ bool has_tile(const BackwardPass &pass, const Parts &plan, int &step) {
        for (; step == tiles; step = 0) {
            if (warp_uniform(run.end_row >= end_row)) return false;
            run = {pass.attention, run.end_row, end_row};
            find_tiles(pass, plan);
        }
        return true;
    }

    // Thread blocks that run together should read the same lines at the same time. In a long sequence one
    // wave starts together, and can end apart; the next starts apart, and can end together.
    __device__ int first_line(const Parts &plan, int step) const {
        return PANEL * (first_tile + (blockIdx.x / plan.wave % 2 ? step : tiles - 1 - step));
    }

    template <int PANELS>
    __device__ float *part_sums(const BackwardPass &pass, const Parts &plan, int which, int key_row) const {
        int64_t key = ((int64_t)which * pass.d_keys.rows + key_row) * pass.d_keys.heads + key_head;
        return plan.sums + key * 2 * PANELS * PANEL;
    }
};

template <int PANELS>
struct Stage {
    Panel queries[PANELS], d_out[PANELS];
    float2 log_sums[PANEL / 2], means[PANEL / 2];
};

template <int PANELS>
struct Shared {
    using Lines = Ring<Stage<PANELS>, 4, true>;
    Panel keys[READERS][PANELS], values[READERS][PANELS];
    Lines ring;
};

template <int PANELS>
__device__ void load_lines(const BackwardPass &pass, const LineTerms &terms, const Parts &plan, Job job) {
    const Attention &a = pass.attention;
    typename Shared<PANELS>::Lines::Cursor stages{shared_memory<Shared<PANELS>>().ring};
    unsigned group = pass.tiling.group;
    int lines = (a.queries.rows - a.layout.first_query) * group, thread = threadIdx.x % WARPGROUP;
    for (int step = 0; job.has_tile(pass, plan, step); step++) {
        int first = job.first_line(plan, step);
        stages.fill([&](Stage<PANELS> &stage) {
            RowPointers queries, d_out;
#pragma unroll
            for (int i = 0; i < COPIED_ROWS; i++) {
                unsigned index = first + copied_row(i);
                Line line = {a.layout.first_query + int(index / group),
                             int(job.key_head * group + index % group), int(index) < lines};
                line.point(queries, i, a.queries);
                line.point(d_out, i, pass.d_out);
                start_row_load(stage.queries, queries, i);
                start_row_load(stage.d_out, d_out, i);
            }
            if (thread >= WARP) return;
            int line = first + thread % 16 * 4;
            const float *from =
                (thread < 16 ? terms.log_sums : terms.means) + (int64_t)job.key_head * terms.stride;
            copy_async_part(shared_address(stage.log_sums) + 16 * thread, from + line,
                            4 * min(max(lines - line, 0), 4));
        });
    }
    stages.finish_filling();
}

// The scores are transposed here: the thread has two keys, and some lines of each.
__device__ void hide_lines(Sums &scores, int first_line, const Viewers (&viewers)[2]) {
    if (max(viewers[0].first, viewers[1].first) <= first_line &&
        first_line + PANEL <= min(viewers[0].end, viewers[1].end))
        return;
#pragma unroll
    for (int r = 0; r < 2; r++) {
        int first = viewers[r].first - first_line - pair_col(0),
            end = viewers[r].end - first_line - pair_col(0);
#pragma unroll
        for (int i = 0; i < PAIRS; i++) {
            int line = i / 2 * 8 + i % 2;
            if (line < first || line >= end) scores[i / 2 * 4 + 2 * r + i % 2] = -INFINITY;
        }
    }
}

template <int PANELS>
__device__ void sum_over_lines(const BackwardPass &pass, const Parts &plan, Job job) {
    const Attention &a = pass.attention;
    Shared<PANELS> &shared = shared_memory<Shared<PANELS>>();
    int own = warpgroup_index(), first_key = job.first_key + own * PANEL;
    auto start_key_load = [&](Panel(&panels)[PANELS], const Tensor &t) {
        RowPointers rows;
#pragma unroll
        for (int i = 0; i < COPIED_ROWS; i++)
            Line{first_key + copied_row(i), job.key_head, first_key + copied_row(i) < t.rows}.point(rows, i,
                                                                                                    t);
        start_load(panels, rows);
    };
    start_key_load(shared.keys[own], a.keys);
    start_key_load(shared.values[own], a.values);
    copy_async_commit();
    auto viewers_of = [&](int r) { return Viewers(pass, job.run, first_key + thread_row(r)); };
    Viewers viewers[2] = {viewers_of(0), viewers_of(1)};
    finish_loads();
    sync_threads(1 + own, WARPGROUP);

    typename Shared<PANELS>::Lines::Cursor stages{shared.ring};
    Sums d_keys[PANELS] = {}, d_values[PANELS] = {};
    float scale = a.scale * LOG2_E;
    for (int step = 0; job.has_tile(pass, plan, step); step++) {
        if (a.window && step == 0) viewers[0] = viewers_of(0), viewers[1] = viewers_of(1);
        int taken = stages.take();
        Stage<PANELS> &stage = stages[taken];
        Sums scores, d;
        begin_matmuls();
        multiply_transposed<PANELS>(scores, shared.keys[own], stage.queries);
        commit_matmuls();
        multiply_transposed<PANELS>(d, shared.values[own], stage.d_out);
        commit_matmuls();
        await_matmuls<1>(scores);
        hide_lines(scores, job.first_line(plan, step), viewers);
#pragma unroll
        for (int n = 0; n < PAIRS; n++) {
            float2 log_sum = stage.log_sums[pair_col(n) / 2];
            scores[2 * n] = fast_exp2(fmaf(scores[2 * n], scale, -log_sum.x));
            scores[2 * n + 1] = fast_exp2(fmaf(scores[2 * n + 1], scale, -log_sum.y));
        }
        pin(scores);
        await_matmuls(d);
#pragma unroll
        for (int n = 0; n < PAIRS; n++) {
            float2 mean = stage.means[pair_col(n) / 2];
            d[2 * n] = scores[2 * n] * (d[2 * n] - mean.x);
            d[2 * n + 1] = scores[2 * n + 1] * (d[2 * n + 1] - mean.y);
        }
        Operand probabilities, d_scores;
        round_to(probabilities, scores);
        round_to(d_scores, d);
        begin_matmuls(d_keys, d_values, probabilities, d_scores);
        multiply<PANELS>(d_values, probabilities, stage.d_out);
        multiply<PANELS>(d_keys, d_scores, stage.queries);
        finish_matmuls(d_keys, d_values, probabilities, d_scores);
        stages.free(taken);
    }

    rescale(d_keys, {a.scale, a.scale});
    if (job.parts == 1) {
        int row = first_key + stored_row();
        store_row(element(pass.d_keys, row, job.key_head), row < a.keys.rows ? a.keys.cols : 0, d_keys);
        store_row(element(pass.d_values, row, job.key_head), row < a.keys.rows ? a.values.cols : 0, d_values);
        return;
    }
#pragma unroll
    for (int r = 0; r < 2; r++) {
        if (first_key + thread_row(r) >= a.keys.rows) continue;
        float *sums = job.part_sums<PANELS>(pass, plan, job.part, first_key + thread_row(r));
        store_row_pairs(sums, r, d_keys);
        store_row_pairs(sums + PANELS * PANEL, r, d_values);
    }
}

template <int PANELS>
__global__ __launch_bounds__(RING_THREADS,
                             1) void gqa_key_gradient_kernel(const __grid_constant__ BackwardPass pass,
                                                             LineTerms terms, Parts plan) {
    Job job(pass, plan, blockIdx.x);
    if (job.part >= job.parts) return;
    shared_memory<Shared<PANELS>>().ring.init(READERS);
    __syncthreads();
    if (warpgroup_index() == READERS) {
        shrink_registers<LOADER_REGISTERS>();
        load_lines<PANELS>(pass, terms, plan, job);
    } else {
        grow_registers<READER_REGISTERS>();
        sum_over_lines<PANELS>(pass, plan, job);
    }
}

constexpr int ADD_THREADS = 256;

// It has the first kernel's grid. The thread blocks of a block of keys take turns at its rows.
template <int PANELS>
__global__ __launch_bounds__(ADD_THREADS) void add_parts_kernel(const __grid_constant__ BackwardPass pass,
                                                                Parts plan) {
    constexpr int COLS = PANELS * PANEL, LANES = 2 * COLS / 8, ROWS = ADD_THREADS / LANES;
    Job job(pass, plan, blockIdx.x);
    int place = threadIdx.x % LANES * 8, end = min(job.first_key + KEYS, pass.d_keys.rows);
    const Tensor &target = place < COLS ? pass.d_keys : pass.d_values;
    if (job.parts == 1 || place % COLS >= target.cols) return;
    for (int row = job.first_key + job.part * ROWS + threadIdx.x / LANES; row < end;
         row += plan.count * ROWS) {
        const float *first = job.part_sums<PANELS>(pass, plan, 0, row);
        Float8 total = sum8(first + place, job.parts, job.part_sums<PANELS>(pass, plan, 1, row) - first);
        store8(element(target, row, job.key_head, place % COLS), total);
    }
}

template <int PANELS>
void backward(CudaBackend &gpu, const BackwardPass &pass) {
    constexpr int MAX_PARTS = 8, MIN_TILES = 16;
    const Attention &a = pass.attention;
    int tiles = ceil_div((a.queries.rows - a.layout.first_query) * pass.tiling.group, PANEL);
    LineTerms terms = {nullptr, nullptr, tiles * PANEL};
    size_t term_floats = (size_t)a.keys.heads * terms.stride;
    size_t part_floats = (size_t)a.keys.rows * a.keys.heads * 2 * PANELS * PANEL;
    if (!check_scratch(gpu, "attention_backward", a.scratch, 2 * term_floats * sizeof(float))) return;

    // A line meets about max_keys / 2 keys. No part should be over half of a multiprocessor's work.
    int wanted = a.window ? 1 : ceil_div(4 * gpu.multiprocessors * KEYS, a.layout.max_keys * a.keys.heads);
    int fitting =
        int(std::min<size_t>((a.scratch.bytes / sizeof(float) - 2 * term_floats) / part_floats, MAX_PARTS));
    Parts plan = {std::max(std::min({wanted, fitting, tiles / MIN_TILES}), 1)};
    plan.tiles = ceil_div(tiles, plan.count);
    plan.wave = gpu.multiprocessors;

    terms.log_sums = static_cast<float *>(a.scratch.memory);
    terms.means = terms.log_sums + term_floats;
    plan.sums = terms.means + term_floats;

    gqa_query_gradient(gpu, pass, terms);
    int jobs = ceil_div(a.keys.rows, KEYS) * plan.count * a.keys.heads;
    launch(gpu, "attention's key gradient", gqa_key_gradient_kernel<PANELS>, jobs, RING_THREADS,
           sizeof(Shared<PANELS>), pass, terms, plan);
    if (plan.count > 1)
        launch(gpu, "attention's sum of key gradients", add_parts_kernel<PANELS>, jobs, ADD_THREADS, 0, pass,
               plan);
}

} // namespace

bool gqa_backward(CudaBackend &gpu, const BackwardPass &pass) {
    const Attention &a = pass.attention;
    if (!has_ordinary_heads(a)) return false;
    (max(a.keys.cols, a.values.cols) <= PANEL ? backward<1> : backward<2>)(gpu, pass);
    return true;
}

} // namespace hopper
