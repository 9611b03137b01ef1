// Moving and adding rows.
#include "kernels/cuda/lines.cuh"

namespace {

__device__ void accumulate(Float8 &sum, const Float8 &term, float weight = 1) {
    for (int i = 0; i < 8; i++) sum[i] += weight * term[i];
}

bool in_runs_of_8(const Tensor &t) {
    return (t.cols | t.row_stride | t.head_stride) % 8 == 0 && reinterpret_cast<uintptr_t>(t.data) % 16 == 0;
}

void copy(Backend *backend, Tensor out, Tensor in) {
    if (in_runs_of_8(out) && in_runs_of_8(in))
        for_weight_lines(backend, "copy", out, [=] __device__(Line line) {
            for (int col : line.columns(out.cols)) store_any8(out, line, col, load_any8(in, line, col));
        });
    else
        for_weight_lines(backend, "copy", out, [=] __device__(Line line) {
            for (int col : line.columns<1>(out.cols))
                write_element(out, line, col, read_element(in, line, col));
        });
}

void add(Backend *backend, Tensor out, Tensor a, Tensor b) {
    for_lines(backend, "add", out, [=] __device__(Line line) {
        for (int col : line.columns(out.cols)) {
            Float8 sum = load8(line.at(a, col));
            accumulate(sum, load8(line.at(b, col)));
            store8(line.at(out, col), sum);
        }
    });
}

// A warp moves a slice of a row. All the rows' first slices go first, so that a row which is gathered several
// times is still in L2.
template <bool gathers>
void move_rows(Backend *backend, Tensor out, Tensor in, const int32_t *rows) {
    constexpr int CHUNKS = 2; // of 16 bytes, for each thread
    const char *name = gathers ? "gather_rows" : "scatter_rows";
    int bytes = out.cols * dtype_size(out.type), chunks = bytes / sizeof(uint4);
    if (bytes % sizeof(uint4))
        return cuda(backend).fail("%s: rows of %d columns aren't a multiple of 16 bytes", name, out.cols);
    Tensor slices = {};
    slices.rows = ceil_div(chunks, CHUNKS * WARP), slices.heads = gathers ? out.rows : in.rows;
    slices.cols = WARP;
    for_lines<1>(backend, name, slices, [=] __device__(Line line) {
        int row = line.head, other = rows[row], first = line.row * CHUNKS * WARP + line.member;
        if (other < 0) return;
        auto *to = static_cast<uint4 *>(tensor_at(out, gathers ? row : other, 0, 0));
        auto *from = static_cast<const uint4 *>(tensor_at(in, gathers ? other : row, 0, 0));
        uint4 values[CHUNKS];
#pragma unroll
        for (int i = 0; i < CHUNKS; i++)
            if (first + i * WARP < chunks) values[i] = from[first + i * WARP];
#pragma unroll
        for (int i = 0; i < CHUNKS; i++)
            if (first + i * WARP < chunks) __stcs(to + first + i * WARP, values[i]);
    });
}

struct RowSums {
    Tensor out, in;
    const int32_t *rows, *starts;
    const float *weights;
    bool adds;
    int terms; // of each row, without `starts`
};

constexpr int SUMMING_WARPS = 4, RUN_COLS = 8 * WARP;

// A warp sums a slice of a row, in which a thread has RUNS runs of eight columns. Its lanes look up the
// terms, and it then loads those that are present, AT_ONCE at a time.
template <int RUNS, int AT_ONCE>
__global__ __launch_bounds__(SUMMING_WARPS *WARP) void sum_rows_kernel(const __grid_constant__ RowSums p) {
    overlap_launch();
    int slices = ceil_div(p.out.cols, RUNS * RUN_COLS), lane = threadIdx.x % WARP;
    unsigned warp = blockIdx.x * SUMMING_WARPS + threadIdx.x / WARP;
    int row = warp / slices, col = warp % slices * RUNS * RUN_COLS + 8 * lane;
    if (row >= p.out.rows) return;
    int first = p.starts ? p.starts[row] : row * p.terms,
        end = p.starts ? p.starts[row + 1] : first + p.terms;
    auto look_up = [&](int j) { return j >= end ? -1 : p.rows ? p.rows[j] : (j - first) * p.out.rows + row; };
    auto load = [&](uint4(&runs)[RUNS], const Tensor &t, int index, bool wanted) {
#pragma unroll
        for (int r = 0; r < RUNS; r++)
            runs[r] = wanted && col + r * RUN_COLS < t.cols
                          ? *reinterpret_cast<const uint4 *>(element(t, index, 0, col + r * RUN_COLS))
                          : uint4{};
    };
    int own = look_up(first + lane);
    if (p.adds && end - first <= WARP && __all_sync(ALL_LANES, own < 0)) return;
    uint4 values[AT_ONCE][RUNS], before[RUNS];
    load(before, p.out, row, p.adds);
    Float8 sums[RUNS];
#pragma unroll
    for (int r = 0; r < RUNS; r++) sums[r] = unpack8(before[r]);
    for (int next = first; next < end; own = look_up((next += WARP) + lane)) {
        float weight = p.weights && own >= 0 ? p.weights[own] : 1;
        for (unsigned left = __ballot_sync(ALL_LANES, own >= 0); left;) {
            unsigned loading = left;
#pragma unroll
            for (int k = 0; k < AT_ONCE; k++, loading &= loading - 1)
                load(values[k], p.in, __shfl_sync(ALL_LANES, own, __ffs(loading) - 1), loading);
#pragma unroll
            for (int k = 0; k < AT_ONCE && left; k++, left &= left - 1) {
                float factor = __shfl_sync(ALL_LANES, weight, __ffs(left) - 1);
#pragma unroll
                for (int r = 0; r < RUNS; r++) accumulate(sums[r], unpack8(values[k][r]), factor);
            }
        }
    }
#pragma unroll
    for (int r = 0; r < RUNS; r++)
        if (col + r * RUN_COLS < p.out.cols) store8(element(p.out, row, 0, col + r * RUN_COLS), sums[r]);
}

// Few rows finish soonest with all their terms in flight. Many may have few terms each, so they take more
// columns instead.
void sum_rows(Backend *backend, Tensor out, Tensor in, const int32_t *rows, const int32_t *starts,
              const float *weights, bool adds) {
    constexpr int MANY_ROWS = 256;
    int runs = out.rows > MANY_ROWS ? 2 : 1;
    int64_t warps = int64_t(out.rows) * ceil_div(out.cols, runs * RUN_COLS);
    launch_overlapped(cuda(backend), "sum_rows", runs == 2 ? sum_rows_kernel<2, 2> : sum_rows_kernel<1, 8>,
                      ceil_div<int64_t>(warps, SUMMING_WARPS), SUMMING_WARPS * WARP, 0,
                      RowSums{out, in, rows, starts, weights, adds, in.rows / out.rows});
}

void weigh_rows_backward(Backend *backend, Tensor d_rows, float *d_weights, Tensor rows,
                         const float *weights) {
    for_lines(backend, "weigh_rows_backward", rows, [=] __device__(Line line) {
        float weight = weights[line.row], d_weight = 0;
        if (weight < 0) return;
        for (int col : line.columns(rows.cols)) {
            Float8 d = load8(line.at(d_rows, col)), values = load8(line.at(rows, col));
            for (int i = 0; i < 8; i++) d_weight += d[i] * values[i], d[i] *= weight;
            store8(line.at(d_rows, col), d);
        }
        d_weight = line.sum(d_weight);
        if (line.member == 0) d_weights[line.row] = d_weight;
    });
}

} // namespace

void cuda_add_row_ops(BackendOps &ops) {
    ops.copy = copy;
    ops.add = add;
    ops.gather_rows = move_rows<true>;
    ops.scatter_rows = move_rows<false>;
    ops.sum_rows = sum_rows;
    ops.weigh_rows_backward = weigh_rows_backward;
}
