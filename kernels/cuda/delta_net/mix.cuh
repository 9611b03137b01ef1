// What comes before the walks: the convolution, SiLU, the norms of q and k, and the gates. Sixteen threads
// take one head through one chunk's rows, with eight columns each.
#pragma once

#include "kernels/cuda/delta_net/chunk.cuh"
#include "kernels/cuda/swiglu.cuh"

namespace delta {

constexpr int TEAM = MAX_GPU_DELTA_COLS / 8, MIX_THREADS = 128;

__device__ inline Float8 silu(Float8 x) {
    for (int i = 0; i < 8; i++) x[i] = __fmul_rn(x[i], sigmoid(x[i]));
    return x;
}

__device__ inline float silu_derivative(float x) {
    float s = sigmoid(x);
    return s * (1 + x * (1 - s));
}

__device__ inline float dot8(const Float8 &a, const Float8 &b) {
    float sum = 0;
    for (int i = 0; i < 8; i++) sum = __fmaf_rn(a[i], b[i], sum);
    return sum;
}

// A thread's columns and rows. One past its head's last column holds zeros, and joins in the sums.
struct Strip {
    int index, col, first_row, end_row;
    DeltaHead head;
    bool is_inside;

    __device__ explicit Strip(const DeltaNet &d)
        : index(blockIdx.y * (MIX_THREADS / TEAM) + threadIdx.x / TEAM), col(threadIdx.x % TEAM * 8),
          head(delta_head(&d, index)), is_inside(index < delta_head_count(&d) && col < head.cols) {
        Chunks chunks(d.scan.runs[d.scan.run_of_chunk[blockIdx.x]]);
        int base = chunks.base + (blockIdx.x - chunks.first) * CHUNK;
        first_row = max(base, chunks.first_row), end_row = min(base + CHUNK, chunks.end_row);
    }

    __device__ uint4 load(const void *first) const {
        return portable::load_chunk(static_cast<const bf16 *>(first) + col, is_inside && first);
    }

    __device__ void store(bf16 *first, const Float8 &x) const {
        if (is_inside) store8(first + col, x);
    }

    // The team brings its head of every row into L2, a row each, since the loop reads one at a time.
    __device__ void prefetch_rows(const Tensor &t, int head_in_tensor, int first_col = 0) const {
        int row = first_row + col / 8;
        for (int c = 0; row < end_row && c < head.cols; c += 64)
            prefetch(element(t, row, head_in_tensor, first_col + c));
    }
};

// TAPS is at least DeltaNet.taps, and the oldest of them may be zeros.
template <int TAPS>
struct Convolution {
    Float8 filters[TAPS];       // by the age of the row that they weigh
    Float8 sums[TAPS - 1] = {}; // so far, of the next rows

    __device__ Convolution(const DeltaNet &d, const Strip &at) {
#pragma unroll
        for (int age = 0; age < TAPS; age++)
            filters[age] = at.is_inside && age < d.taps
                               ? load8(delta_filter(&d, at.head, d.taps - 1 - age) + at.col)
                               : Float8{};
    }

    __device__ Float8 take(uint4 row) {
        Float8 x = unpack8(row), result;
#pragma unroll
        for (int i = 0; i < 8 * TAPS; i++) {
            int age = i / 8, c = i % 8;
            (age ? sums[age - 1] : result)[c] =
                __fmaf_rn(filters[age][c], x[c], age < TAPS - 1 ? sums[age][c] : 0);
        }
        return result;
    }
};

// Calls start(), and then use(row, its convolution before SiLU) for each row.
template <int TAPS, typename Start, typename Use>
__device__ inline void convolve(const DeltaNet &d, const Strip &at, Start start, Use use) {
    Convolution<TAPS> convolution(d, at);
    DeltaWindow window = {at.first_row};
    const void *addresses[TAPS];
#pragma unroll
    for (int age = 0; age < TAPS; age++)
        addresses[age] = age < d.taps ? delta_window_next(&window, &d, at.head) : nullptr;
    wait_for_earlier_kernels();
    uint4 rows[TAPS];
#pragma unroll
    for (int age = 0; age < TAPS; age++) rows[age] = at.load(addresses[age]);
    if (at.index < delta_head_count(&d)) {
        at.prefetch_rows(d.qkv, 0, at.head.first);
        start();
    }
#pragma unroll
    for (int age = TAPS - 1; age > 0; age--) convolution.take(rows[age]);
#pragma unroll 1
    for (int row = at.first_row; row < at.end_row; row++) {
        Float8 sum = convolution.take(rows[0]);
        if (row + 1 < at.end_row) rows[0] = at.load(element(d.qkv, row + 1, 0, at.head.first));
        use(row, sum);
    }
}

template <int TAPS>
__global__ __launch_bounds__(MIX_THREADS) void mix(const __grid_constant__ DeltaNet d) {
    let_next_kernel_start();
    Strip at(d);
    DeltaHead head = at.head;
    auto write_gates = [&] {
        int row = at.first_row + at.col / 8, whole = d.part * d.out.heads + head.value_head;
        if (head.value_head < 0 || row >= at.end_row) return;
        gates_at(d, row, 0, head.value_head) = {delta_log_decay(&d, whole, scalar_at(d.a, row, whole)),
                                                sigmoid(scalar_at(d.b, row, whole))};
    };
    convolve<TAPS>(d, at, write_gates, [&](int row, const Float8 &sum) {
        Float8 x = silu(sum);
        float factor = head.scale * rsqrtf(warp_reduce<TEAM>(dot8(x, x), Sum()) + L2_EPSILON);
        for (int i = 0; i < 8; i++) x[i] *= head.value_head < 0 ? factor : 1;
        at.store(element(d.mixed, row, 0, head.own_first), x);
    });
}

// Leaves the gradient of the convolution's result in `mixed`.
template <int TAPS>
__global__ __launch_bounds__(MIX_THREADS) void mix_backward(const __grid_constant__ DeltaNet d,
                                                            const __grid_constant__ DeltaNetGradients g) {
    let_next_kernel_start();
    Strip at(d);
    // The gradient of a head of q or k is a sum over the value heads that read it.
    bool is_value = at.head.value_head >= 0, is_key = !is_value && at.index >= d.key_heads;
    int group = d.out.heads / d.key_heads,
        first = is_value ? at.head.value_head : at.index % d.key_heads * group,
        end = first + (is_value ? 1 : group);
    Tensor terms = is_value ? delta_values(&d) : is_key ? g.d_written_keys : g.d_queries;
    auto prefetch_terms = [&] {
        for (int head = first; head < end; head++) {
            at.prefetch_rows(terms, head);
            if (is_key) at.prefetch_rows(g.d_read_keys, head);
        }
    };
    convolve<TAPS>(d, at, prefetch_terms, [&](int row, const Float8 &sum) {
        Float8 dx = {}, x = silu(sum);
#pragma unroll 1
        for (int head = first; head < end; head++) {
            Float8 a = unpack8(at.load(element(terms, row, head))),
                   b = unpack8(at.load(is_key ? element(g.d_read_keys, row, head) : nullptr));
            for (int i = 0; i < 8; i++) dx[i] += a[i] + b[i];
        }
        float squares = warp_reduce<TEAM>(dot8(x, x), Sum()) + L2_EPSILON,
              along = warp_reduce<TEAM>(dot8(dx, x), Sum());
        float pull = is_value ? 0 : __fdividef(along, squares),
              factor = is_value ? 1 : at.head.scale * rsqrtf(squares);
        for (int i = 0; i < 8; i++) dx[i] = (dx[i] - pull * x[i]) * factor * silu_derivative(sum[i]);
        at.store(element(d.mixed, row, 0, at.head.own_first), dx);
    });
}

inline dim3 mix_grid(const DeltaNet &d) {
    return dim3(d.scan.chunk_count, ceil_div(delta_head_count(&d), MIX_THREADS / TEAM));
}

} // namespace delta
