// Gated DeltaNet: the steps around its recurrence. A thread takes eight columns of one head of one row.
#include "kernels/cuda/delta_net/walk.cuh"
#include "kernels/cuda/lines.cuh"
#include "kernels/cuda/swiglu.cuh"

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
        float sum = 0;
        for (int i = 0; i < 8; i++) sum += a[i] * b[i];
        return line.sum(sum);
    }
};

template <typename Body>
void for_heads(Backend *backend, const char *name, int rows, int heads, const DeltaNet &d, Body body) {
    for_lines<8>(backend, name, {nullptr, DTYPE_BF16, rows, heads, std::max(d.key_cols, d.out.cols)}, body);
}

__device__ Float8 silu(Float8 x) {
    for (int i = 0; i < 8; i++) x[i] *= sigmoid(x[i]);
    return x;
}

__device__ float silu_derivative(float x) {
    float s = sigmoid(x);
    return s * (1 + x * (1 - s));
}

__device__ float scalar_at(const Tensor &t, int row, int col) {
    return __bfloat162float(*element(t, row, 0, col));
}

// Before SiLU.
__device__ inline Float8 convolve(const DeltaNet &d, Eight at, DeltaHead head) {
    Float8 sum = {};
    DeltaWindow window = {at.line.row};
    for (int tap = d.taps - 1; tap >= 0; tap--) {
        auto *row = static_cast<const bf16 *>(delta_window_next(&window, &d, head));
        if (!row) break;
        Float8 x = at.load(row), filter = at.load(delta_filter(&d, head, tap));
        for (int i = 0; i < 8; i++) sum[i] = __fmaf_rn(filter[i], x[i], sum[i]);
    }
    return sum;
}

void mix(Backend *backend, const DeltaNet &d) {
    for_heads(backend, "delta_net: mix", d.out.rows, delta_head_count(&d), d, [=] __device__(Line line) {
        DeltaHead head = delta_head(&d, line.head);
        Eight at(line, head.cols);
        Float8 x = silu(convolve(d, at, head));
        float factor = head.scale * rsqrtf(at.dot(x, x) + L2_EPSILON);
        for (int i = 0; i < 8; i++) x[i] *= head.value_head < 0 ? factor : 1;
        at.store(element(d.mixed, line.row, 0, head.own_first), x);
        if (head.value_head < 0 || line.member) return;
        int whole = d.part * d.out.heads + head.value_head;
        d.gates[int64_t(line.row) * d.out.heads + head.value_head] = {
            expf(delta_log_decay(&d, whole, scalar_at(d.a, line.row, whole))),
            sigmoid(scalar_at(d.b, line.row, whole))};
    });
}

// The last run goes first, since the first may overwrite the tail that they all read.
void keep_tails(Backend *backend, const DeltaNet &d) {
    for_heads(
        backend, "delta_net: tails", d.scan.run_count, delta_head_count(&d), d, [=] __device__(Line line) {
            DeltaHead head = delta_head(&d, line.head);
            int col = 8 * line.member;
            for (int i = d.scan.runs[line.row].chained - 1; i >= 0 && col < head.cols; i--) {
                ScanRun run = d.scan.runs[line.row + i];
                if (run.to == NO_STATE) continue;
                DeltaWindow window = {run.first_row + run.rows - 1};
                uint4 rows[MAX_TAPS - 1] = {};
#pragma unroll
                for (int age = 0; age < MAX_TAPS - 1; age++) {
                    const void *row = age < d.taps - 1 ? delta_window_next(&window, &d, head) : nullptr;
                    if (row) rows[age] = static_cast<const uint4 *>(row)[line.member];
                }
#pragma unroll
                for (int age = 0; age < MAX_TAPS - 1; age++)
                    if (age < d.taps - 1)
                        *reinterpret_cast<uint4 *>(element(d.tails, run.to, age, head.own_first + col)) =
                            rows[age];
            }
        });
}

void gated_norm(Backend *backend, const DeltaNet &d) {
    for_heads(backend, "delta_net: norm", d.out.rows, d.out.heads, d, [=] __device__(Line line) {
        Eight at(line, d.out.cols);
        Float8 x = at.load(line.at<float>(d.read, 0)), gate = silu(at.load(line.at(d.z, 0))),
               gain = at.load(d.gain);
        float scale = rsqrtf(at.dot(x, x) / float(d.out.cols) + d.epsilon);
        for (int i = 0; i < 8; i++) x[i] *= scale * gain[i] * gate[i];
        at.store(line.at(d.out, 0), x);
    });
}

void delta_net(Backend *backend, const DeltaNet *d) {
    if (std::max(d->key_cols, d->out.cols) > MAX_GPU_DELTA_COLS)
        return cuda(backend).fail("delta_net: keys of %d columns and values of %d are too wide (at most %d)",
                                  d->key_cols, d->out.cols, MAX_GPU_DELTA_COLS);
    mix(backend, *d);
    if (tensor_present(d->tails)) keep_tails(backend, *d);
    launch_walk<Pass::ADVANCE>(cuda(backend), *d, {}, d->errors, d->read);
    gated_norm(backend, *d);
}

// Replaces d_out with the gradient of `read`.
void gated_norm_backward(Backend *backend, const DeltaNetGradients &g, const DeltaNet &d) {
    for_heads(backend, "delta_net_backward: norm", d.out.rows, d.out.heads, d, [=] __device__(Line line) {
        Eight at(line, d.out.cols);
        Float8 x = at.load(line.at<float>(d.read, 0)), z = at.load(line.at(d.z, 0)), gain = at.load(d.gain);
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

// `sums` has the gradient of what each row writes. This replaces v with its gradient, and gives b's and the
// decay's terms. Those nearly cancel in their sum, so they are taken before anything is rounded.
void values_backward(Backend *backend, const DeltaNetGradients &g, const DeltaNet &d) {
    Tensor values = delta_values(&d);
    for_heads(backend, "delta_net_backward: values", d.out.rows, d.out.heads, d, [=] __device__(Line line) {
        Eight at(line, d.out.cols);
        float beta = d.gates[int64_t(line.row) * d.out.heads + line.head].beta;
        Float8 dv = at.load(line.at<float>(g.sums, 0));
        for (int i = 0; i < 8; i++) dv[i] *= beta;
        float d_b = at.dot(dv, at.load(line.at(d.errors, 0))) * (1 - beta);
        float read = at.dot(at.load(line.at(g.d_out, 0)), at.load(line.at<float>(d.read, 0)));
        float written = at.dot(dv, at.load(line.at(values, 0)));
        at.store(line.at(values, 0), dv);
        if (line.member) return;
        *element(g.d_b, line.row, 0, d.part * d.out.heads + line.head) = __float2bfloat16(d_b);
        g.decay_terms[int64_t(line.head) * (d.out.rows + 1) + line.row] = double(read) - written;
    });
}

constexpr int DECAY_THREADS = 256;

// A block takes a head. A row's descendants are a range, so their sum is a difference of two suffix sums.
__global__ void decay_backward(DeltaNetGradients g, DeltaNet d) {
    __shared__ double of_thread[DECAY_THREADS];
    int rows = d.out.rows, thread = threadIdx.x, each = ceil_div(rows, DECAY_THREADS);
    int first = min(thread * each, rows), end = min(first + each, rows),
        whole = d.part * d.out.heads + blockIdx.x;
    double *terms = g.decay_terms + int64_t(blockIdx.x) * (rows + 1), sum = 0;
    for (int row = first; row < end; row++) sum += terms[row];
    of_thread[thread] = sum;
    __syncthreads();
    sum = 0;
    for (int later = DECAY_THREADS - 1; later > thread; later--) sum += of_thread[later];
    for (int row = end - 1; row >= first; row--) terms[row] = sum += terms[row];
    if (thread == 0) terms[rows] = 0;
    __syncthreads();
    for (int row = thread; row < rows; row += DECAY_THREADS)
        *element(g.d_a, row, 0, whole) =
            __float2bfloat16(float(terms[row] - terms[d.scan.viewers_end[row]]) *
                             delta_log_decay_derivative(&d, whole, scalar_at(d.a, row, whole)));
}

// The gradient of a head of q or k, from the value heads that read it.
__device__ inline Float8 sum_over_group(const DeltaNetGradients &g, const DeltaNet &d, Eight at) {
    int row = at.line.row, group = d.out.heads / d.key_heads, first = at.line.head % d.key_heads * group;
    bool is_query = at.line.head < d.key_heads;
    Float8 sum = {};
    for (int head = first; head < first + group; head++) {
        Float8 a = at.load(is_query ? element(g.d_queries, row, head) : element(g.d_written_keys, row, head));
        Float8 b = is_query ? Float8{} : at.load(element<float>(g.sums, row, head));
        for (int i = 0; i < 8; i++) sum[i] += a[i] + b[i];
    }
    return sum;
}

// Leaves the gradient of the convolution's result in `mixed`.
void mix_backward(Backend *backend, const DeltaNetGradients &g, const DeltaNet &d) {
    for_heads(backend, "delta_net_backward: mix", d.out.rows, delta_head_count(&d), d,
              [=] __device__(Line line) {
                  DeltaHead head = delta_head(&d, line.head);
                  Eight at(line, head.cols);
                  bf16 *mixed = element(d.mixed, line.row, 0, head.own_first);
                  Float8 sum = convolve(d, at, head),
                         dx = head.value_head < 0 ? sum_over_group(g, d, at) : at.load(mixed);
                  if (head.value_head < 0) {
                      Float8 x = silu(sum);
                      float squares = at.dot(x, x) + L2_EPSILON, pull = at.dot(dx, x) / squares;
                      for (int i = 0; i < 8; i++)
                          dx[i] = (dx[i] - pull * x[i]) * head.scale * rsqrtf(squares);
                  }
                  for (int i = 0; i < 8; i++) dx[i] *= silu_derivative(sum[i]);
                  at.store(mixed, dx);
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
    launch_walk<Pass::RETREAT>(gpu, *d, g->d_out, g->sums);
    values_backward(backend, *g, *d);
    launch(gpu, "delta_net_backward: decay", decay_backward, d->out.heads, DECAY_THREADS, 0, *g, *d);
    launch_walk<Pass::ADVANCE_BY_KEYS>(gpu, *d, g->d_out, g->sums, g->d_queries);
    launch_walk<Pass::RETREAT_BY_KEYS>(gpu, *d, g->d_out, g->d_written_keys);
    mix_backward(backend, *g, *d);
    convolve_backward(backend, *g, *d);
}

} // namespace

void cuda_add_delta_net_ops(BackendOps &ops) {
    ops.delta_net = delta_net;
    ops.delta_net_backward = delta_net_backward;
}
