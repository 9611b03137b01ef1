// How the portable tile matmul brings its operands from global memory to the tensor cores, a step at a time.
#pragma once

#include "kernels/cuda/portable/mma.cuh"
#include "kernels/cuda/tiles.cuh"

namespace portable {

using tiled::BLOCKS, tiled::STEP;

constexpr int PANEL_THREADS = 2 * WARP; // that load and multiply one panel of weights

// THREADS threads copy ROWS x 64 values of a matrix at each step, going across it or DOWN it.
template <int ROWS, int THREADS, bool DOWN = false>
class Copier {
    static constexpr int ROWS_AT_ONCE = THREADS / 8;
    const char *from;
    int row_bytes, rows, cols; // the last two count from the thread's first chunk
    uint32_t offset;

  public:
    __device__ Copier(const bf16 *matrix, int stride, int all_rows, int all_cols) {
        int row = threadIdx.x % THREADS / 8, chunk = threadIdx.x % 8;
        from = reinterpret_cast<const char *>(matrix + int64_t(row) * stride + 8 * chunk);
        row_bytes = stride * sizeof(bf16), rows = all_rows - row, cols = all_cols - 8 * chunk;
        offset = swizzled(row, chunk);
    }

    // A `ragged` step passes the end of the sum, and must be padded with zeros. In any other, what lies
    // outside the matrix only reaches results that are dropped.
    __device__ void start_next(uint32_t to, bool ragged) {
        to += offset;
        if (ragged) {
            int bytes = min(max(cols, 0), 8) * sizeof(bf16);
#pragma unroll 1
            for (int r = 0; r < ROWS; r += ROWS_AT_ONCE)
                copy_async_part(to + swizzled(r, 0), from + int64_t(r) * row_bytes, r < rows ? bytes : 0);
            return;
        }
        int present = !DOWN ? rows : cols > 0 ? ROWS : 0;
#pragma unroll
        for (int r = 0; r < ROWS; r += ROWS_AT_ONCE)
            if (r < present) copy_async(to + swizzled(r, 0), from + int64_t(r) * row_bytes);
        from += DOWN ? int64_t(STEP) * row_bytes : STEP * sizeof(bf16);
        (DOWN ? rows : cols) -= STEP;
    }
};

__device__ inline int first_block() {
    return threadIdx.x / WARP % 2 * BLOCKS;
}

// The panel of one matrix from output column `col`. `read` takes a step that has arrived, and `block` then
// gives the warp's right operands.

template <bool transposed>
class Nvfp4Panel {
    const uint8_t *from;
    int step_bytes, offset = threadIdx.x % PANEL_THREADS * 16;
    tiled::Nvfp4Blocks<transposed> blocks = {int(threadIdx.x % WARP), first_block()};

  public:
    static constexpr int BYTES = nvfp4::TILE_BYTES;

    __device__ Nvfp4Panel(const Weight &weight, int64_t matrix, int col) {
        int down = ceil_div(weight.rows, nvfp4::TILE), across = ceil_div(weight.cols, nvfp4::TILE);
        int64_t first = matrix * down * across + col / nvfp4::TILE * (transposed ? 1 : across);
        from = static_cast<const uint8_t *>(weight.data) + first * BYTES + offset;
        step_bytes = (transposed ? across : 1) * BYTES;
    }

    __device__ void start_next(uint32_t to, bool) {
        constexpr int AT_ONCE = PANEL_THREADS * 16;
#pragma unroll
        for (int at = 0; at < BYTES; at += AT_ONCE)
            if (at + AT_ONCE <= BYTES || offset < BYTES - at) copy_async(to + offset + at, from + at);
        from += step_bytes;
    }

    __device__ void read(const uint8_t *memory) {
        blocks.read(memory);
    }

    __device__ void block(Block &right, int b, int slice) const {
        Block left;
        blocks.fragment(left, b, slice);
        right[0] = left[0], right[1] = left[2], right[2] = left[1], right[3] = left[3];
    }
};

template <bool transposed>
class Bf16Panel : public Copier<tiled::PANEL, PANEL_THREADS, transposed> {
    uint32_t memory;

    __device__ Bf16Panel(const Weight &w, int64_t matrix, int row, int col)
        : Bf16Panel::Copier(static_cast<const bf16 *>(w.data) + (matrix * w.rows + row) * w.cols + col,
                            w.cols, w.rows - row, w.cols - col) {}

  public:
    static constexpr int BYTES = tiled::PANEL * STEP * sizeof(bf16);

    __device__ Bf16Panel(const Weight &weight, int64_t matrix, int col)
        : Bf16Panel(weight, matrix, transposed ? 0 : col, transposed ? col : 0) {}

    __device__ void read(const uint8_t *from) {
        memory = shared_address(from);
    }

    __device__ void block(Block &right, int b, int slice) const {
        b += first_block();
        read_right<!transposed>(right, transposed ? swizzled_block(memory, slice, b)
                                                  : swizzled_block(memory, b, slice));
    }
};

} // namespace portable
