// Gated DeltaNet: the order of its kernels, and those in which a thread takes eight columns of one row.
#include "kernels/cuda/delta_net/mix.cuh"
#include "kernels/cuda/delta_net/walk.cuh"
#include "kernels/cuda/lines.cuh"

namespace delta {
namespace {

// A thread past the head's last column holds zeros, and joins in the sums.
struct Eight {
    Line line;
    int col;
    bool is_inside;

    __device__ Eight(Line line, int cols) : line(line), col(8 * line.member), is_inside(col < cols) {}

    template <typename T>
    __device__ Float8 load(const T *first) const {
        return is_inside ? load8(first + col) : Float8{};
    }
    __device__ void store(bf16 *first, const Float8 &x) const {
        if (is_inside) store8(first + col, x);
    }
    __device__ float dot(const Float8 &a, const Float8 &b) const {
        return line.sum(dot8(a, b));
    }
};

template <typename Body>
void for_heads(Backend *backend, const char *name, int rows, int heads, const DeltaNet &d, Body body) {
    for_lines<8>(backend, name, {nullptr, DTYPE_BF16, rows, heads, std::max(d.key_cols, d.out.cols)}, body);
}

__device__ inline void keep_tail(const DeltaNet &d, const ScanRun &run, DeltaHead head, int col) {
    DeltaWindow window = {run.first_row + run.rows - 1};
    uint4 rows[MAX_TAPS - 1] = {};
#pragma unroll
    for (int age = 0; age < MAX_TAPS - 1; age++) {
        const void *row = age < d.taps - 1 ? delta_window_next(&window, &d, head) : nullptr;
        if (row) rows[age] = static_cast<const uint4 *>(row)[col / 8];
    }
#pragma unroll
    for (int age = 0; age < MAX_TAPS - 1; age++)
        if (age < d.taps - 1)
            *reinterpret_cast<uint4 *>(element(d.tails, run.to, age, head.own_first + col)) = rows[age];
}

// The tokens of the run's last chunk, if that is unfinished.
__device__ inline void keep_pending(const DeltaNet &d, const ScanRun &run, DeltaHead head, int col) {
    Chunks chunks(run);
    int kept = -2 - run.to, channel = head.own_first + col;
    bool has_earlier = run.from == run.to && !chunks.finished();
    for (int slot = has_earlier ? run.offset : 0; slot < (run.offset + run.rows) % CHUNK; slot++) {
        int row = chunks.any_row(chunks.finished(), slot);
        *reinterpret_cast<uint4 *>(mixed_at(d, kept, slot, channel)) =
            *reinterpret_cast<const uint4 *>(mixed_at(d, row, slot, channel));
        if (head.value_head >= 0 && col == 0)
            gates_at(d, kept, slot, head.value_head) = gates_at(d, row, slot, head.value_head);
    }
}

// Each head has a line for its tail, and then one for its pending tokens. The last run goes first, since the
// first may overwrite the state that they all read.
__device__ inline void keep_rows(const DeltaNet &d, const ScanRun *chain, int line, int col) {
    int index = line % delta_head_count(&d);
    DeltaHead head = delta_head(&d, index);
    for (const ScanRun *run = chain + chain->chained; col < head.cols && run-- > chain;) {
        if (run->to == NO_STATE) continue;
        if (line == index)
            keep_tail(d, *run, head, col);
        else if (index >= d.key_heads)
            keep_pending(d, *run, head, col);
    }
}

__device__ inline void gated_norm(const DeltaNet &d, Line line) {
    Eight at(line, d.out.cols);
    Float8 x = at.load(line.at(d.read, 0)), gate = silu(at.load(line.at(d.z, 0))), gain = at.load(d.gain);
    float scale = rsqrtf(at.dot(x, x) / float(d.out.cols) + d.epsilon);
    for (int i = 0; i < 8; i++) x[i] *= scale * gain[i] * gate[i];
    at.store(line.at(d.out, 0), x);
}

// In sampling, further lines of the same launch keep the states' rows. No pass has more runs than rows.
void finish(Backend *backend, const DeltaNet &d) {
    int heads = d.out.heads + (tensor_present(d.tails) ? 2 * delta_head_count(&d) : 0);
    for_heads(backend, "delta_net: norm", d.out.rows, heads, d, [=] __device__(Line line) {
        if (line.head < d.out.heads)
            gated_norm(d, line);
        else if (line.row < d.scan.run_count)
            keep_rows(d, d.scan.runs + line.row, line.head - d.out.heads, 8 * line.member);
    });
}

// In sampling, a run mostly starts a chain. Both kernels give the same bits.
bool has_short_runs(const CudaBackend &gpu, const DeltaNet &d) {
    return d.scan.chunk_count == d.scan.run_count ||
           (tensor_present(d.tails) && d.scan.run_count * d.out.heads > gpu.multiprocessors);
}

void delta_net(Backend *backend, const DeltaNet *d) {
    CudaBackend &gpu = cuda(backend);
    if (std::max(d->key_cols, d->out.cols) > MAX_GPU_DELTA_COLS)
        return gpu.fail("delta_net: keys of %d columns and values of %d are too wide (at most %d)",
                        d->key_cols, d->out.cols, MAX_GPU_DELTA_COLS);
    launch_overlapped(gpu, "delta_net: mix", d->taps <= 4 ? mix<4> : mix<MAX_TAPS>, mix_grid(*d), MIX_THREADS,
                      0, *d);
    launch_overlapped(gpu, "delta_net: pairs", token_pairs, pair_blocks(*d), PAIR_WARPS * WARP, 0, *d, true);
    (has_short_runs(gpu, *d) ? launch_walk<ADVANCE, SHORT_RUNS> : launch_walk<ADVANCE>)(gpu, *d, {});
    finish(backend, *d);
}

// Replaces d_out with the gradient of `read`.
void gated_norm_backward(Backend *backend, const DeltaNetGradients &g, const DeltaNet &d) {
    for_heads(backend, "delta_net_backward: norm", d.out.rows, d.out.heads, d, [=] __device__(Line line) {
        Eight at(line, d.out.cols);
        Float8 x = at.load(line.at(d.read, 0)), z = at.load(line.at(d.z, 0)), gain = at.load(d.gain);
        Float8 dx = at.load(line.at(g.d_out, 0)), dz;
        float scale = rsqrtf(at.dot(x, x) / float(d.out.cols) + d.epsilon);
        for (int i = 0; i < 8; i++) {
            dx[i] *= gain[i] * scale;
            dz[i] = dx[i] * x[i] * silu_derivative(z[i]);
            dx[i] *= z[i] * sigmoid(z[i]);
        }
        float pull = at.dot(dx, x) * scale * scale / float(d.out.cols);
        for (int i = 0; i < 8; i++) dx[i] -= pull * x[i];
        at.store(line.at(g.d_out, 0), dx);
        at.store(line.at(g.d_z, 0), dz);
    });
}

void convolve_backward(Backend *backend, const DeltaNetGradients &g, const DeltaNet &d) {
    for_heads(backend, "delta_net_backward: convolution", d.out.rows, delta_head_count(&d), d,
              [=] __device__(Line line) {
                  DeltaHead head = delta_head(&d, line.head);
                  Eight at(line, head.cols);
                  Float8 dx = {};
                  for (int row = line.row, reader = row; reader < d.scan.viewers_end[row];
                       reader = delta_next_reader(&d, row, reader)) {
                      int tap = d.taps - 1 - (d.scan.positions[reader] - d.scan.positions[row]);
                      Float8 dy = at.load(element(d.mixed, reader, 0, head.own_first)),
                             filter = at.load(delta_filter(&d, head, tap));
                      for (int i = 0; i < 8; i++) dx[i] += filter[i] * dy[i];
                  }
                  at.store(element(g.d_qkv, line.row, 0, head.first), dx);
              });
}

void delta_net_backward(Backend *backend, const DeltaNetGradients *g, const DeltaNet *d) {
    CudaBackend &gpu = cuda(backend);
    gated_norm_backward(backend, *g, *d);
    launch_overlapped(gpu, "delta_net_backward: pairs", token_pairs, pair_blocks(*d), PAIR_WARPS * WARP, 0,
                      *d, false);
    launch_walk<RETREAT>(gpu, *d, *g);
    launch(gpu, "delta_net_backward: pairs", gradient_pairs, pair_blocks(*d), PAIR_WARPS * WARP, 0, *d, *g);
    launch_walk<ADVANCE_BY_KEYS>(gpu, *d, *g);
    launch(gpu, "delta_net_backward: decay", decay_backward, dim3(d->scan.chunk_count, d->out.heads),
           DECAY_THREADS, 0, *d, *g);
    launch_overlapped(gpu, "delta_net_backward: mix", d->taps <= 4 ? mix_backward<4> : mix_backward<MAX_TAPS>,
                      mix_grid(*d), MIX_THREADS, 0, *d, *g);
    convolve_backward(backend, *g, *d);
}

} // namespace
} // namespace delta

void cuda_add_delta_net_ops(BackendOps &ops) {
    ops.delta_net = delta::delta_net;
    ops.delta_net_backward = delta::delta_net_backward;
}
