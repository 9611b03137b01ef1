// Runs a function over the lines of a tensor. A line is one head of one row, and a team of threads shares it.
// The team's size follows from the width alone, so a line's sums don't depend on the rest of the batch.
#pragma once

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

// The team lies along x of the block: part of a warp, or the whole block.
struct Line {
    int row, head;

    // Where this thread's runs of `width` columns start.
    template <int width = 8>
    __device__ Columns columns(int cols) const {
        return {int(threadIdx.x) * width, int(blockDim.x) * width, cols};
    }

    template <typename T = bf16>
    __device__ T *at(const Tensor &t, int col) const {
        return element<T>(t, row, head, col);
    }

    // The whole team calls it and gets the result.
    template <typename Combine>
    __device__ float reduce(float value, Combine combine) const {
        if (blockDim.x > WARP) return block_reduce(value, combine);
        unsigned team = ALL_LANES >> (WARP - blockDim.x) << threadIdx.y * blockDim.x % WARP;
        for (int step = blockDim.x / 2; step > 0; step /= 2)
            value = combine(value, __shfl_xor_sync(team, value, step));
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

template <typename Body>
__global__ void lines_kernel(unsigned lines, unsigned heads, Body body) {
    unsigned line = blockIdx.x * blockDim.y + threadIdx.y;
    if (line < lines) body(Line{int(line / heads), int(line % heads)});
}

template <typename Body>
void for_lines(Backend *backend, const char *name, const Tensor &shape, Body body) {
    constexpr unsigned MAX_TEAM = 256, COLUMNS_PER_THREAD = 16;
    CudaBackend &gpu = cuda(backend);
    unsigned lines = unsigned(shape.rows) * shape.heads, team = 2;
    while (team < MAX_TEAM && team * COLUMNS_PER_THREAD < unsigned(shape.cols)) team *= 2;
    dim3 block(team, team > WARP ? 1 : MAX_TEAM / team);
    lines_kernel<<<ceil_div(lines, block.y), block, 0, gpu.stream>>>(lines, shape.heads, body);
    gpu.check_launch(name);
}
