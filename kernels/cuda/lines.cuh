// Runs a function over the lines of a tensor. A line is one head of one row, and a team of threads shares it.
// The team's size follows from the width alone, so a line's sums don't depend on the rest of the batch.
#pragma once

#include <algorithm>

#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/vector.cuh"

// The columns `at`, `at + step` and so on below `limit`, for a range-based loop.
struct Columns {
    int at, step, limit;

    __device__ Columns begin() const {
        return *this;
    }
    __device__ int end() const {
        return limit;
    }
    __device__ bool operator!=(int end) const {
        return at < end;
    }
    __device__ void operator++() {
        at += step;
    }
    __device__ int operator*() const {
        return at;
    }
};

// The team is part of a warp, or the whole block.
struct Line {
    int row, head;
    int member, team; // this thread's place, and their number

    // Where this thread's runs of `width` columns start.
    template <int width = 8>
    __device__ Columns columns(int cols) const {
        return {member * width, team * width, cols};
    }

    template <typename T = bf16>
    __device__ T *at(const Tensor &t, int col) const {
        return element<T>(t, row, head, col);
    }

    // The whole team calls it and gets the result.
    template <typename Combine>
    __device__ float reduce(float value, Combine combine) const {
        if (team > WARP) return block_reduce(value, combine);
        unsigned lanes = ALL_LANES >> (WARP - team) << (threadIdx.x - member) % WARP;
        for (int step = team / 2; step > 0; step /= 2)
            value = combine(value, __shfl_xor_sync(lanes, value, step));
        return value;
    }

    __device__ float sum(float value) const {
        return reduce(value, Sum());
    }
};

// For tensors that may be F32 or BF16

__device__ inline Float8 load_any8(const Tensor &t, Line line, int col) {
    return t.type == DTYPE_F32 ? load8(line.at<float>(t, col)) : load8(line.at(t, col));
}

__device__ inline void load_any16(float (&values)[16], const Tensor &t, Line line, int col) {
    for (int half = 0; half < 16; half += 8) {
        Float8 x = load_any8(t, line, col + half);
        for (int i = 0; i < 8; i++) values[half + i] = x[i];
    }
}

__device__ inline void store_any8(const Tensor &t, Line line, int col, const Float8 &x) {
    t.type == DTYPE_F32 ? store8(line.at<float>(t, col), x) : store8(line.at(t, col), x);
}

__device__ inline float read_element(const Tensor &t, Line line, int col) {
    return t.type == DTYPE_F32 ? *line.at<float>(t, col) : __bfloat162float(*line.at(t, col));
}

__device__ inline void write_element(const Tensor &t, Line line, int col, float value) {
    if (t.type == DTYPE_F32)
        *line.at<float>(t, col) = value;
    else
        *line.at(t, col) = __float2bfloat16(value);
}

// How a tensor's lines are dealt to blocks.
struct Teams {
    static constexpr int MOST_THREADS = 1024, SHARED_BLOCK = 256; // the latter holds several small teams
    unsigned lines, heads, team, threads;

    Teams() = default;
    Teams(const Tensor &shape, int cols_per_thread)
        : lines(unsigned(shape.rows) * shape.heads), heads(shape.heads) {
        unsigned wanted = std::min(ceil_div(shape.cols, cols_per_thread), MOST_THREADS);
        for (team = 2; team < wanted;) team += std::min<unsigned>(team, WARP);
        threads = team > WARP ? team : SHARED_BLOCK;
    }

    unsigned blocks() const {
        return ceil_div(lines, threads / team);
    }

    // False for a thread past the last line. It shifts, since a small kernel would notice divisions.
    __device__ bool find(Line &line, unsigned block) const {
        unsigned shift = 32 - __clz(team - 1),
                 number = block * max(threads >> shift, 1u) + (threadIdx.x >> shift);
        line = {int(number), 0, int(threadIdx.x & ((1 << shift) - 1)), int(team)};
        if (heads > 1) line.row = number / heads, line.head = number % heads;
        return number < lines;
    }
};

template <bool overlapped, typename Body>
__global__ __launch_bounds__(Teams::MOST_THREADS) void lines_kernel(Teams teams, Body body) {
    Line line;
    bool has_line = teams.find(line, blockIdx.x);
    if (overlapped) overlap_launch();
    if (has_line) body(line);
}

template <int cols_per_thread = 16, typename Body>
void for_lines(Backend *backend, const char *name, const Tensor &shape, Body body) {
    Teams teams(shape, cols_per_thread);
    launch_overlapped(cuda(backend), name, lines_kernel<true, Body>, teams.blocks(), teams.threads, 0, teams,
                      body);
}

// For a body that may write weights, which an overlapped kernel would read too early.
template <typename Body>
void for_weight_lines(Backend *backend, const char *name, const Tensor &shape, Body body) {
    Teams teams(shape, 16);
    launch(cuda(backend), name, lines_kernel<false, Body>, teams.blocks(), teams.threads, 0, teams, body);
}
