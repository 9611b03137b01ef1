// Norms, with what they are fused with: the residual's sum before one, and rotary positions after.
//
// With few rows their time is that of the loads, so a thread asks for all that it needs before it uses any.
#include "kernels/cuda/lines.cuh"

namespace {

constexpr int MOST_RUNS = 2; // of eight columns, that a thread of add_norm keeps in registers
constexpr int BLOCK_COLS = 8 * Teams::MOST_THREADS;

bool is_too_wide(Backend *backend, const Tensor &t, int runs) {
    int most = runs * BLOCK_COLS;
    if (t.cols > most) cuda(backend).fail("a norm over %d columns is too wide (at most %d)", t.cols, most);
    return t.cols > most;
}

struct AddNorm {
    Tensor normed, sum, residual;
    Terms terms;
    int term_count; // of each row; with none, the residual is normed as it is
    const float *gain;
    float epsilon;
};

// The ways to sum a row's terms, with AT_ONCE in flight, and the threads that this leaves registers for.

template <int AT_ONCE> // divides their number
struct Stacked {
    static constexpr int MOST_THREADS = Teams::MOST_THREADS, BLOCKS = 1;

    __device__ static void add(Float8 &sum, const AddNorm &p, int row, int col) {
        auto *term = reinterpret_cast<const uint4 *>(element(p.terms.in, row, 0, col));
        int64_t step = p.sum.rows * (p.terms.in.row_stride >> 3);
#pragma unroll 1
        for (int left = p.term_count; left > 0; left -= AT_ONCE) {
            uint4 values[AT_ONCE];
#pragma unroll
            for (int k = 0; k < AT_ONCE; k++, term += step) values[k] = *term;
#pragma unroll
            for (uint4 bits : values)
                for (int i = 0; i < 8; i++) sum[i] += unpack8(bits)[i];
        }
    }
};

struct Lean : Stacked<1> { // so that two wide rows share a multiprocessor
    static constexpr int MOST_THREADS = 768, BLOCKS = 2;
};

struct Picked {
    static constexpr int AT_ONCE = 8, MOST_THREADS = Teams::MOST_THREADS / 2, BLOCKS = 1;

    __device__ static void add(Float8 &sum, const AddNorm &p, int row, int col) {
        const int32_t *picks = p.terms.rows + row * p.term_count;
#pragma unroll 1
        for (int left = p.term_count; left > 0; left -= AT_ONCE, picks += AT_ONCE) {
            int rows[AT_ONCE];
            uint4 values[AT_ONCE];
            float weights[AT_ONCE];
#pragma unroll
            for (int k = 0; k < AT_ONCE; k++) rows[k] = k < left ? picks[k] : -1;
#pragma unroll
            for (int k = 0; k < AT_ONCE; k++) {
                values[k] = rows[k] < 0
                                ? uint4{}
                                : *reinterpret_cast<const uint4 *>(element(p.terms.in, rows[k], 0, col));
                weights[k] = rows[k] < 0 || !p.terms.weights ? 1 : p.terms.weights[rows[k]];
            }
#pragma unroll
            for (int k = 0; k < AT_ONCE; k++)
                for (int i = 0; i < 8; i++) sum[i] += weights[k] * unpack8(values[k])[i];
        }
    }
};

// All forms give the same bits. The terms' sum is rounded, as if sum_rows had taken it.
template <typename Summing, int RUNS = 1>
__global__ __launch_bounds__(Summing::MOST_THREADS, Summing::BLOCKS) void add_norm_kernel(Teams teams,
                                                                                          AddNorm p) {
    Line line;
    bool has_line = teams.find(line, blockIdx.x);
    int cols[RUNS];
    Float8 gains[RUNS];
#pragma unroll
    for (int r = 0; r < RUNS; r++) {
        cols[r] = 8 * (line.member + r * line.team);
        if (cols[r] < p.normed.cols) gains[r] = load8(p.gain + cols[r]);
    }
    overlap_launch();
    if (!has_line) return;

    Float8 x[RUNS];
    float squares = 0;
#pragma unroll
    for (int r = 0; r < RUNS; r++) {
        if (cols[r] >= p.normed.cols) continue;
        uint4 bits = {};
        if (tensor_present(p.residual)) bits = *reinterpret_cast<const uint4 *>(line.at(p.residual, cols[r]));
        if (p.term_count) {
            Float8 sum = {};
            Summing::add(sum, p, line.row, cols[r]);
            sum = unpack8(pack8(sum));
            for (int i = 0; i < 8; i++) sum[i] += unpack8(bits)[i];
            bits = *reinterpret_cast<uint4 *>(line.at(p.sum, cols[r])) = pack8(sum);
        }
        x[r] = unpack8(bits);
        for (float value : x[r].values) squares += value * value;
    }
    float scale = rsqrtf(line.sum(squares) / p.normed.cols + p.epsilon);
#pragma unroll
    for (int r = 0; r < RUNS; r++) {
        if (cols[r] >= p.normed.cols) continue;
        for (int i = 0; i < 8; i++) x[r][i] = x[r][i] * scale * gains[r][i];
        store8(line.at(p.normed, cols[r]), x[r]);
    }
}

auto *stacked_kernel(int cols, int count) {
    if (cols > BLOCK_COLS) return add_norm_kernel<Stacked<1>, MOST_RUNS>;
    if (count && count % 8 == 0) return add_norm_kernel<Stacked<8>>;
    if (count && count % 2 == 0) return add_norm_kernel<Stacked<2>>;
    bool is_lean = cols > BLOCK_COLS / 2 && cols <= 8 * Lean::MOST_THREADS;
    return is_lean ? add_norm_kernel<Lean> : add_norm_kernel<Stacked<1>>;
}

void add_norm(Backend *backend, Tensor normed, Tensor sum, Tensor residual, Terms terms, const float *gain,
              float epsilon) {
    if (is_too_wide(backend, normed, MOST_RUNS)) return;
    Teams teams(normed, 8);
    if (terms.rows && teams.threads > Picked::MOST_THREADS) {
        backend->ops->sum_rows(backend, normed, terms.in, terms.rows, nullptr, terms.weights, false);
        terms = {normed};
    }
    int count = terms.in.rows / normed.rows;
    auto kernel = terms.rows ? add_norm_kernel<Picked> : stacked_kernel(normed.cols, count);
    launch_overlapped(cuda(backend), "add_norm", kernel, teams.blocks(), teams.threads, 0, teams,
                      AddNorm{normed, sum, residual, terms, count, gain, epsilon});
}

void rms_norm(Backend *backend, Tensor out, Tensor in, const float *gain, float epsilon) {
    add_norm(backend, out, {}, in, {}, gain, epsilon);
}

// With g = gain * dy and s the inverse RMS, dx = s * (g - x * s^2 * mean(g * x)).
void rms_norm_backward(Backend *backend, Tensor d_in, Tensor d_out, Tensor in, const float *gain,
                       float epsilon, bool accumulate) {
    for_lines(backend, "rms_norm_backward", in, [=] __device__(Line line) {
        float squares = 0, dot = 0;
        for (int col : line.columns(in.cols)) {
            Float8 x = load8(line.at(in, col)), dy = load8(line.at(d_out, col)), g = load8(gain + col);
            for (int i = 0; i < 8; i++) squares += x[i] * x[i], dot += g[i] * dy[i] * x[i];
        }
        float scale = rsqrtf(line.sum(squares) / in.cols + epsilon),
              pull = line.sum(dot) * scale * scale / in.cols;
        for (int col : line.columns(in.cols)) {
            Float8 x = load8(line.at(in, col)), dy = load8(line.at(d_out, col)), g = load8(gain + col);
            Float8 dx = accumulate ? load8(line.at(d_in, col)) : Float8{};
            for (int i = 0; i < 8; i++) dx[i] += scale * (g[i] * dy[i] - pull * x[i]);
            store8(line.at(d_in, col), dx);
        }
    });
}

__device__ Float8 load_fours(const float *first, const float *second) {
    float4 a = *reinterpret_cast<const float4 *>(first), b = *reinterpret_cast<const float4 *>(second);
    return {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w};
}

// Eight columns in two runs of four, which hold four whole pairs where they rotate.
struct Runs {
    int first, second;
    int pair; // the first of them, or -1

    __device__ Runs(const NormRope &p, int col) : first(col), second(col + 4), pair(-1) {
        int within = col - p.first_rotated;
        if (within < 0 || within >= p.angles.cols) return;
        pair = within / 2;
        if (!p.interleaved) first = p.first_rotated + pair, second = first + p.angles.cols / 2;
    }

    __device__ uint4 load(const bf16 *line) const {
        uint2 a = *reinterpret_cast<const uint2 *>(line + first),
              b = *reinterpret_cast<const uint2 *>(line + second);
        return {a.x, a.y, b.x, b.y};
    }

    __device__ Float8 load(const float *line) const {
        return load_fours(line + first, line + second);
    }

    __device__ void store(bf16 *line, const Float8 &x) const {
        uint4 bits = pack8(x);
        *reinterpret_cast<uint2 *>(line + first) = {bits.x, bits.y};
        *reinterpret_cast<uint2 *>(line + second) = {bits.z, bits.w};
    }
};

// `angles` has four cosines and then their sines.
template <bool interleaved>
__device__ void rotate(Float8 &x, const Float8 &angles, float sign) {
#pragma unroll
    for (int i = 0; i < 4; i++) {
        int left = interleaved ? 2 * i : i, right = left + (interleaved ? 1 : 4);
        float a = x[left], b = x[right], cosine = angles[i], sine = sign * angles[4 + i];
        x[left] = a * cosine - b * sine;
        x[right] = a * sine + b * cosine;
    }
}

struct NormRopes {
    NormRope parts[MAX_NORM_ROPES];
    Teams teams[MAX_NORM_ROPES];
    unsigned first_blocks[MAX_NORM_ROPES + 1];
};

// A thread has eight columns of a line.
__global__
__launch_bounds__(Teams::MOST_THREADS) void norm_rope_kernel(const __grid_constant__ NormRopes all) {
    int index = 0;
    while (blockIdx.x >= all.first_blocks[index + 1]) index++;
    const NormRope p = all.parts[index];
    Line line;
    bool has_line = all.teams[index].find(line, blockIdx.x - all.first_blocks[index]);
    bool has_cols = 8 * line.member < p.in.cols;
    Runs runs(p, 8 * line.member);
    Float8 gain = has_cols && p.gain ? runs.load(p.gain) : Float8{},
           bias = has_cols && p.bias ? runs.load(p.bias) : Float8{}, angles;
    overlap_launch();
    if (!has_line) return;

    uint4 bits = has_cols ? runs.load(line.at(p.in, 0)) : uint4{};
    int to = p.out_rows ? p.out_rows[line.row] : line.row;
    if (runs.pair >= 0) {
        const float *cosines = element<float>(p.angles, line.row, 0, runs.pair);
        angles = load_fours(cosines, cosines + p.angles.cols / 2);
    }
    Float8 x = unpack8(bits);
    auto average = [&](auto term) {
        float sum = 0;
        for (float value : x.values) sum += term(value);
        return line.sum(has_cols ? sum : 0) / p.in.cols;
    };
    if (p.gain) {
        float mean = p.bias ? average([](float value) { return value; }) : 0;
        for (float &value : x.values) value -= mean;
        float scale = rsqrtf(average([](float value) { return value * value; }) + p.epsilon);
        for (int i = 0; i < 8; i++) x[i] = x[i] * scale * gain[i] + bias[i];
    }
    float sign = p.inverse ? -1 : 1;
    if (runs.pair >= 0) p.interleaved ? rotate<true>(x, angles, sign) : rotate<false>(x, angles, sign);
    if (has_cols && to >= 0) runs.store(element(p.out, to, line.head), x);
}

void norm_rope(Backend *backend, const NormRope *parts, int count) {
    NormRopes all = {};
    unsigned threads = Teams::SHARED_BLOCK;
    for (int i = 0; i < count; i++) {
        if (is_too_wide(backend, parts[i].in, 1)) return;
        all.parts[i] = parts[i];
        all.teams[i] = Teams(parts[i].in, 8);
        threads = std::max(threads, all.teams[i].threads);
    }
    for (int i = 0; i < count; i++) { // the parts share a size of block; idle threads add only zeros
        Teams &teams = all.teams[i];
        teams.threads = threads;
        if (teams.team > WARP) teams.team = threads;
        all.first_blocks[i + 1] = all.first_blocks[i] + teams.blocks();
    }
    launch_overlapped(cuda(backend), "norm_rope", norm_rope_kernel, all.first_blocks[count], threads, 0, all);
}

} // namespace

void cuda_add_norm_ops(BackendOps &ops) {
    ops.rms_norm = rms_norm;
    ops.add_norm = add_norm;
    ops.norm_rope = norm_rope;
    ops.rms_norm_backward = rms_norm_backward;
}
