// Norms, with what they are fused with: the residual's sum before one, and rotary positions after.
#include "kernels/cuda/lines.cuh"
#include "kernels/cuda/ptx.cuh"

namespace {

constexpr int MOST_RUNS = 2; // of eight columns, that a thread of add_norm keeps in registers

struct AddNorm {
    Tensor normed, sum, residual, terms; // without terms, the residual is normed as it is
    const float *gain;
    float epsilon;
};

// Rounded, so that it makes no difference whether sum_rows has added the terms already.
template <int AT_ONCE>
__device__ Float8 sum_terms(const Tensor &terms, int first_row, int row_step, int col) {
    Float8 sum = {};
#pragma unroll(AT_ONCE > 1 ? 2 : 1)
    for (int row = first_row; row < terms.rows; row += AT_ONCE * row_step) {
        uint4 values[AT_ONCE] = {};
#pragma unroll
        for (int k = 0; k < AT_ONCE; k++)
            if (row + k * row_step < terms.rows)
                values[k] = *reinterpret_cast<const uint4 *>(element(terms, row + k * row_step, 0, col));
#pragma unroll
        for (uint4 bits : values)
            for (int i = 0; i < 8; i++) sum[i] += unpack8(bits)[i];
    }
    return unpack8(pack8(sum));
}

template <int RUNS, int AT_ONCE>
__global__ __launch_bounds__(Teams::MOST_THREADS) void add_norm_kernel(Teams teams, AddNorm p) {
    Line line;
    bool has_line = teams.find(line, blockIdx.x);
    int cols[RUNS];
#pragma unroll
    for (int r = 0; r < RUNS; r++) {
        cols[r] = 8 * (line.member + r * line.team);
        if (cols[r] < p.normed.cols && blockIdx.x == 0) prefetch(p.gain + cols[r]);
    }
    overlap_launch();
    if (!has_line) return;

    Float8 x[RUNS] = {};
    float squares = 0;
#pragma unroll
    for (int r = 0; r < RUNS; r++) {
        if (cols[r] >= p.normed.cols) continue;
        if (tensor_present(p.residual)) x[r] = load8(line.at(p.residual, cols[r]));
        if (tensor_present(p.terms)) {
            Float8 change = sum_terms<AT_ONCE>(p.terms, line.row, p.sum.rows, cols[r]);
            for (int i = 0; i < 8; i++) x[r][i] += change[i];
            store8(line.at(p.sum, cols[r]), x[r]);
            x[r] = unpack8(pack8(x[r]));
        }
        for (float value : x[r].values) squares += value * value;
    }
    Float8 gains[RUNS];
#pragma unroll
    for (int r = 0; r < RUNS; r++)
        if (cols[r] < p.normed.cols) gains[r] = load8(p.gain + cols[r]);
    float scale = rsqrtf(line.sum(squares) / p.normed.cols + p.epsilon);
#pragma unroll
    for (int r = 0; r < RUNS; r++) {
        if (cols[r] >= p.normed.cols) continue;
        for (int i = 0; i < 8; i++) x[r][i] = x[r][i] * scale * gains[r][i];
        store8(line.at(p.normed, cols[r]), x[r]);
    }
}

void add_norm(Backend *backend, Tensor normed, Tensor sum, Tensor residual, Tensor terms, const float *gain,
              float epsilon) {
    constexpr int MOST_COLS = 8 * MOST_RUNS * Teams::MOST_THREADS;
    if (normed.cols > MOST_COLS)
        return cuda(backend).fail("a norm over %d columns is too wide (at most %d)", normed.cols, MOST_COLS);
    Teams teams(normed, 8);
    // The least form has the same bits, and so few registers that two wide rows share a multiprocessor.
    bool is_least = normed.cols <= MOST_COLS / MOST_RUNS && terms.rows <= normed.rows;
    launch_overlapped(cuda(backend), "add_norm",
                      is_least ? add_norm_kernel<1, 1> : add_norm_kernel<MOST_RUNS, 4>, teams.blocks(),
                      teams.threads, 0, teams, AddNorm{normed, sum, residual, terms, gain, epsilon});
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

    __device__ Float8 load(const bf16 *line) const {
        uint2 a = *reinterpret_cast<const uint2 *>(line + first),
              b = *reinterpret_cast<const uint2 *>(line + second);
        return unpack8({a.x, a.y, b.x, b.y});
    }

    __device__ Float8 load(const float *line) const {
        float4 a = *reinterpret_cast<const float4 *>(line + first),
               b = *reinterpret_cast<const float4 *>(line + second);
        return {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w};
    }

    __device__ void store(bf16 *line, const Float8 &x) const {
        uint4 bits = pack8(x);
        *reinterpret_cast<uint2 *>(line + first) = {bits.x, bits.y};
        *reinterpret_cast<uint2 *>(line + second) = {bits.z, bits.w};
    }
};

template <bool interleaved>
__device__ void rotate(Float8 &x, const float *cosines, const float *sines, float sign) {
#pragma unroll
    for (int i = 0; i < 4; i++) {
        int left = interleaved ? 2 * i : i, right = left + (interleaved ? 1 : 4);
        float a = x[left], b = x[right], cosine = cosines[i], sine = sign * sines[i];
        x[left] = a * cosine - b * sine;
        x[right] = a * sine + b * cosine;
    }
}

// The later passes over a line find it in the cache.
__device__ void norm_rope_line(const NormRope &p, Line line) {
    int to = p.out_rows ? p.out_rows[line.row] : line.row, cols = p.in.cols;
    const bf16 *in = line.at(p.in, 0);
    auto average = [&](auto term) {
        float sum = 0;
        for (int col : line.columns(cols))
            for (float x : load8(in + col).values) sum += term(x);
        return line.sum(sum) / cols;
    };
    float mean = p.bias ? average([](float x) { return x; }) : 0;
    float scale = p.gain ? rsqrtf(average([=](float x) { return (x - mean) * (x - mean); }) + p.epsilon) : 1;
    for (int col : line.columns(cols)) {
        Runs runs(p, col);
        Float8 x = runs.load(in);
        if (p.gain) {
            Float8 gain = runs.load(p.gain), bias = p.bias ? runs.load(p.bias) : Float8{};
            for (int i = 0; i < 8; i++) x[i] = (x[i] - mean) * scale * gain[i] + bias[i];
        }
        if (runs.pair >= 0) {
            const float *cosines = element<float>(p.angles, line.row, 0, runs.pair);
            const float *sines = cosines + p.angles.cols / 2, sign = p.inverse ? -1 : 1;
            p.interleaved ? rotate<true>(x, cosines, sines, sign) : rotate<false>(x, cosines, sines, sign);
        }
        if (to >= 0) runs.store(element(p.out, to, line.head), x);
    }
}

struct NormRopes {
    NormRope parts[MAX_NORM_ROPES];
    Teams teams[MAX_NORM_ROPES];
    unsigned first_blocks[MAX_NORM_ROPES + 1];
};

__global__
__launch_bounds__(Teams::SHARED_BLOCK) void norm_rope_kernel(const __grid_constant__ NormRopes all) {
    int index = 0;
    while (blockIdx.x >= all.first_blocks[index + 1]) index++;
    const NormRope p = all.parts[index];
    unsigned block = blockIdx.x - all.first_blocks[index];
    Line line;
    bool has_line = all.teams[index].find(line, block);
    if (block == 0 && p.gain && 8 * threadIdx.x < p.in.cols) prefetch(p.gain + 8 * threadIdx.x);
    overlap_launch();
    if (has_line) norm_rope_line(p, line);
}

void norm_rope(Backend *backend, const NormRope *parts, int count) {
    NormRopes all = {};
    for (int i = 0; i < count; i++) {
        all.parts[i] = parts[i];
        // The parts share a size of block, so a team is at most a warp unless it can fill half of one.
        Teams &teams = all.teams[i] = Teams(parts[i].in, 8);
        if (teams.team > WARP)
            teams.team = 2 * teams.team >= Teams::SHARED_BLOCK ? Teams::SHARED_BLOCK : WARP;
        teams.threads = Teams::SHARED_BLOCK;
        all.first_blocks[i + 1] = all.first_blocks[i] + teams.blocks();
    }
    launch_overlapped(cuda(backend), "norm_rope", norm_rope_kernel, all.first_blocks[count],
                      Teams::SHARED_BLOCK, 0, all);
}

} // namespace

void cuda_add_norm_ops(BackendOps &ops) {
    ops.rms_norm = rms_norm;
    ops.add_norm = add_norm;
    ops.norm_rope = norm_rope;
    ops.rms_norm_backward = rms_norm_backward;
}
