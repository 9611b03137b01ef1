// Takes DeltaNet's state, or its gradient, through a pass's rows one at a time.
//
// The state is a set of lines that don't depend on each other: one for each value column, or in the two
// passes that sum over those, one for each key column. Eight threads hold two lines in registers, so one
// sequence of 32 heads of 128 makes 128 blocks. Every product is spelt out, so that each copy of the loop
// rounds alike.
#pragma once

#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/vector.cuh"
#include "kernels/delta_net.h"

// What a token does to a line X. `e` is the error, and `do` the gradient of what is read.
enum class Pass {
    ADVANCE,         // X = decay X;  e = v - X.k;  X += beta e k;  gives e and X.q
    RETREAT,         // X += do q;  gives p = X.k;  X = decay (X - beta p k)
    ADVANCE_BY_KEYS, // X = decay X;  gives -X.dv;  X += beta k e;  gives X.do
    RETREAT_BY_KEYS, // X += q do;  gives beta X.e;  X = decay (X - k dv)
};

// A tensor that has a head for every `group` value heads.
struct Operand {
    Tensor tensor;
    int group;
};

struct Walk {
    const ScanRun *runs;
    const DeltaGates *gates;
    float *states;
    int heads, lines, cols;
    Operand along[3];  // a value for each column of a line: k and q, or dv, do and e
    Operand across[2]; // a value for each line: v or do, or k and q
    Tensor results[2];
};

namespace walk {

constexpr int THREADS = 128, TEAM = 8, QUADS = MAX_GPU_DELTA_COLS / TEAM / 4,
              BLOCK_LINES = THREADS / TEAM * 2;
constexpr int TILE = 16; // tokens in shared memory

// A thread's columns of a line or a vector: every eighth group of four.
struct Part {
    float x[4 * QUADS];
};

__device__ inline int quad_col(int quad) {
    return (quad * TEAM + threadIdx.x % TEAM) * 4;
}

__device__ inline Part load_part(const float *line, int cols) {
    Part part;
#pragma unroll
    for (int quad = 0; quad < QUADS; quad++) {
        float4 v = {};
        if (quad_col(quad) < cols) v = *reinterpret_cast<const float4 *>(line + quad_col(quad));
        float *x = part.x + 4 * quad;
        x[0] = v.x, x[1] = v.y, x[2] = v.z, x[3] = v.w;
    }
    return part;
}

__device__ inline void store_part(float *line, int cols, const Part &part) {
#pragma unroll
    for (int quad = 0; quad < QUADS; quad++) {
        const float *x = part.x + 4 * quad;
        if (quad_col(quad) < cols)
            *reinterpret_cast<float4 *>(line + quad_col(quad)) = {x[0], x[1], x[2], x[3]};
    }
}

__device__ inline float dot(const Part &a, const Part &b) {
    float sums[2] = {};
#pragma unroll
    for (int i = 0; i < 4 * QUADS; i++) sums[i % 2] = __fmaf_rn(a.x[i], b.x[i], sums[i % 2]);
    return warp_reduce<TEAM>(__fadd_rn(sums[0], sums[1]), Sum());
}

__device__ inline void scale(Part &line, float factor) {
#pragma unroll
    for (float &x : line.x) x = __fmul_rn(x, factor);
}

__device__ inline void add_scaled(Part &line, float factor, const Part &term) {
#pragma unroll
    for (int i = 0; i < 4 * QUADS; i++) line.x[i] = __fmaf_rn(factor, term.x[i], line.x[i]);
}

// Returns the line's two results.
template <Pass pass>
__device__ inline float2 step(Part &line, const Part (&along)[3], float own, float second, DeltaGates gates) {
    if constexpr (pass == Pass::ADVANCE || pass == Pass::ADVANCE_BY_KEYS) {
        float error = __fmaf_rn(-gates.decay, dot(line, along[0]), pass == Pass::ADVANCE ? own : 0);
        scale(line, gates.decay);
        if (pass == Pass::ADVANCE)
            add_scaled(line, __fmul_rn(gates.beta, error), along[0]);
        else
            add_scaled(line, gates.beta * own, along[2]);
        return {error, dot(line, along[1])};
    } else {
        add_scaled(line, pass == Pass::RETREAT ? own : second, along[1]);
        float p = dot(line, along[pass == Pass::RETREAT ? 0 : 2]);
        scale(line, gates.decay);
        add_scaled(line, -gates.decay * (pass == Pass::RETREAT ? gates.beta * p : own), along[0]);
        return {pass == Pass::RETREAT ? p : gates.beta * p, 0};
    }
}

template <Pass pass>
struct Tile {
    static constexpr bool BACKWARDS = pass == Pass::RETREAT || pass == Pass::RETREAT_BY_KEYS;
    static constexpr int ALONG = pass == Pass::ADVANCE || pass == Pass::RETREAT ? 2 : 3;
    static constexpr int ACROSS = pass == Pass::RETREAT_BY_KEYS ? 2 : 1;
    static constexpr int EIGHTS = MAX_GPU_DELTA_COLS / 8, ROUNDS = TILE * EIGHTS / THREADS;

    alignas(16) float along[ALONG][TILE][MAX_GPU_DELTA_COLS];
    alignas(16) float across[ACROSS][TILE][BLOCK_LINES];
    DeltaGates gates[TILE];

    // A thread's share of the next tile, which it fetches while this one is used.
    struct Fetched {
        uint4 along[ALONG][ROUNDS], across[ACROSS];
        DeltaGates gates;
    };

    __device__ static int row_of(const ScanRun &run, int token) {
        return run.first_row + (BACKWARDS ? run.rows - 1 - token : token);
    }

    __device__ static uint4 fetch8(const Operand &from, const ScanRun &run, int token, int col) {
        if (token >= run.rows || col >= from.tensor.cols) return {};
        return *reinterpret_cast<const uint4 *>(
            element(from.tensor, row_of(run, token), blockIdx.y / from.group, col));
    }

    __device__ static Fetched fetch(const Walk &w, const ScanRun &run, int first) {
        Fetched f = {};
        int thread = threadIdx.x;
#pragma unroll
        for (int i = 0; i < ALONG * ROUNDS; i++)
            f.along[i / ROUNDS][i % ROUNDS] =
                fetch8(w.along[i / ROUNDS], run, first + (i % ROUNDS * THREADS + thread) / EIGHTS,
                       thread % EIGHTS * 8);
#pragma unroll
        for (int i = 0; i < ACROSS; i++)
            if (thread < TILE * 4)
                f.across[i] =
                    fetch8(w.across[i], run, first + thread / 4, blockIdx.z * BLOCK_LINES + thread % 4 * 8);
        if (thread < TILE && first + thread < run.rows)
            f.gates = w.gates[int64_t(row_of(run, first + thread)) * w.heads + blockIdx.y];
        return f;
    }

    __device__ void fill(const Fetched &f) {
        int thread = threadIdx.x;
#pragma unroll
        for (int i = 0; i < ALONG * ROUNDS; i++)
            store8(&along[i / ROUNDS][(i % ROUNDS * THREADS + thread) / EIGHTS][thread % EIGHTS * 8],
                   unpack8(f.along[i / ROUNDS][i % ROUNDS]));
#pragma unroll
        for (int i = 0; i < ACROSS; i++)
            if (thread < TILE * 4) store8(&across[i][thread / 4][thread % 4 * 8], unpack8(f.across[i]));
        if (thread < TILE) gates[thread] = f.gates;
    }
};

template <bool is_fp32>
__device__ inline void store_pair(const Tensor &t, int row, int line, float first, float second) {
    if (is_fp32)
        *reinterpret_cast<float2 *>(element<float>(t, row, blockIdx.y, line)) = {first, second};
    else
        *reinterpret_cast<uint32_t *>(element(t, row, blockIdx.y, line)) = pack_bf16(first, second);
}

// The forward pass keeps its second result in fp32, and the backward pass what it puts in `sums`.
template <Pass pass>
__device__ inline void take_token(Part (&lines)[2], const Tile<pass> &tile, int token, const Walk &w,
                                  int row) {
    using T = Tile<pass>;
    int own = threadIdx.x / TEAM * 2, line = blockIdx.z * BLOCK_LINES + own;
    Part along[3];
#pragma unroll
    for (int i = 0; i < T::ALONG; i++) along[i] = load_part(tile.along[i][token], MAX_GPU_DELTA_COLS);
    float2 results[2];
#pragma unroll
    for (int i = 0; i < 2; i++)
        results[i] = step<pass>(lines[i], along, tile.across[0][token][own + i],
                                tile.across[T::ACROSS - 1][token][own + i], tile.gates[token]);
    bool stores = threadIdx.x % TEAM == 0 && line < w.lines;
    if (stores && tensor_present(w.results[0]))
        store_pair<pass == Pass::RETREAT || pass == Pass::ADVANCE_BY_KEYS>(w.results[0], row, line,
                                                                           results[0].x, results[1].x);
    if (stores && !T::BACKWARDS)
        store_pair<pass == Pass::ADVANCE>(w.results[1], row, line, results[0].y, results[1].y);
}

// Going backwards, a branch point's state is the sum of the gradients from its branches. A thread reads only
// the parts of states that it wrote.
template <Pass pass>
__device__ inline void take_run(Tile<pass> &tile, const Walk &w, const ScanRun &run) {
    using T = Tile<pass>;
    int line = blockIdx.z * BLOCK_LINES + threadIdx.x / TEAM * 2;
    int from = T::BACKWARDS ? run.to : run.from, to = T::BACKWARDS ? run.from : run.to;
    auto kept = [&](int state, int i) {
        return w.states + ((int64_t(state) * w.heads + blockIdx.y) * w.lines + line + i) * w.cols;
    };
    Part lines[2];
#pragma unroll
    for (int i = 0; i < 2; i++)
        lines[i] = load_part(kept(from, i), from != NO_STATE && line < w.lines ? w.cols : 0);
    typename T::Fetched next = T::fetch(w, run, 0);
    for (int first = 0; first < run.rows; first += TILE) {
        __syncthreads();
        tile.fill(next);
        __syncthreads();
        if (first + TILE < run.rows) next = T::fetch(w, run, first + TILE);
        int count = min(TILE, run.rows - first);
#pragma unroll 4
        for (int token = 0; token < count; token++)
            take_token(lines, tile, token, w, T::row_of(run, first + token));
    }
    if (to == NO_STATE || line >= w.lines) return;
#pragma unroll
    for (int i = 0; i < 2; i++) {
        if (T::BACKWARDS) add_scaled(lines[i], 1, load_part(kept(to, i), w.cols));
        store_part(kept(to, i), w.cols, lines[i]);
    }
}

// The grid is [runs, heads, lines / BLOCK_LINES]. The blocks of a chain's first run take the whole chain.
template <Pass pass>
__global__ __launch_bounds__(THREADS, pass == Pass::ADVANCE ? 4 : 2) void kernel(Walk w) {
    __shared__ Tile<pass> tile;
    overlap_launch();
    const ScanRun *chain = w.runs + blockIdx.x;
    for (int i = 0, count = chain->chained; i < count; i++) {
        ScanRun run = chain[Tile<pass>::BACKWARDS ? count - 1 - i : i];
        take_run(tile, w, run);
    }
}

} // namespace walk

template <Pass pass>
void launch_walk(CudaBackend &gpu, const DeltaNet &d, Tensor d_read, Tensor first, Tensor second = {}) {
    int heads = d.out.heads;
    Operand q = {delta_queries(&d), heads / d.key_heads}, k = {delta_keys(&d), q.group},
            v = {delta_values(&d), 1};
    Walk w = {d.scan.runs, d.gates, d.states, heads, d.out.cols, d.key_cols, {k, q}, {v}, {first, second}};
    if (pass == Pass::RETREAT) w.across[0] = {d_read, 1};
    if (pass == Pass::ADVANCE_BY_KEYS || pass == Pass::RETREAT_BY_KEYS) // dv has replaced v
        w = {w.runs, w.gates,        w.states, heads, w.cols, w.lines, {v, {d_read, 1}, {d.errors, 1}},
             {k, q}, {first, second}};
    if (walk::Tile<pass>::BACKWARDS && d.scan.branch_points)
        gpu.ops->zero(&gpu, d.states, sizeof(float) * d.scan.branch_points * heads * w.lines * w.cols);
    launch_overlapped(gpu, "delta_net", walk::kernel<pass>,
                      dim3(d.scan.run_count, heads, ceil_div(w.lines, walk::BLOCK_LINES)), walk::THREADS, 0,
                      w);
}
