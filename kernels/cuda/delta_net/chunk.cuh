// A chunk's tokens, and the 16 x 16 matrices that a warp makes of them.
//
// Chunks start at multiples of 16 positions, so a token always has the same slot. Its results depend only on
// the slots up to its own, and a slot without a token holds zeros and doesn't decay. So a forward run that
// starts in mid-chunk takes the chunk's earlier tokens again, and rounds as if it had never been cut. The
// backward pass needn't, and leaves their slots empty.
#pragma once

#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/portable/mma.cuh"
#include "kernels/delta_net.h"

namespace delta {

constexpr int CHUNK = DELTA_CHUNK, COL_BLOCKS = MAX_GPU_DELTA_COLS / 16;
constexpr int NO_ROW = -1;
static_assert(CHUNK == 16, "a chunk is one side of an mma");

// A ScanRun's chunks, counted from its first.
struct Chunks {
    const int32_t *earlier;
    int first_row, end_row, base; // the last would be the row of the first slot
    int first, count, from, to;

    __device__ explicit Chunks(const ScanRun &run)
        : earlier(run.earlier), first_row(run.first_row), end_row(run.first_row + run.rows),
          base(run.first_row - run.offset), first(run.first_chunk), count(ceil_div(end_row - base, CHUNK)),
          from(run.from), to(run.to) {}

    __device__ int own_row(int chunk, int slot) const {
        int row = base + chunk * CHUNK + slot;
        return row >= first_row && row < end_row ? row : NO_ROW;
    }

    // Also finds the tokens before the run, which may be pending in a state, as in Scan.previous.
    __device__ int any_row(int chunk, int slot) const {
        return base + chunk * CHUNK + slot < first_row ? earlier[slot] : own_row(chunk, slot);
    }

    __device__ int finished() const {
        return (end_row - base) / CHUNK;
    }
};

// Where one value head's q, k and v start in a row of `mixed`.
struct HeadColumns {
    int query, key, value;

    __device__ HeadColumns(const DeltaNet &d, int head) {
        int keys = d.key_heads * d.key_cols;
        query = head / (d.out.heads / d.key_heads) * d.key_cols;
        key = keys + query;
        value = 2 * keys + head * d.out.cols;
    }
};

// These two take a row from any_row, but not NO_ROW. A pending token has no query.

__device__ inline bf16 *mixed_at(const DeltaNet &d, int row, int slot, int col) {
    return row >= 0 ? element(d.mixed, row, 0, col)
                    : element(d.pending, -2 - row, slot, col - d.key_heads * d.key_cols);
}

__device__ inline DeltaGates &gates_at(const DeltaNet &d, int row, int slot, int head) {
    return row >= 0 ? d.gates[int64_t(row) * d.out.heads + head]
                    : d.pending_gates[(int64_t(-2 - row) * CHUNK + slot) * d.out.heads + head];
}

__device__ inline float scalar_at(const Tensor &t, int row, int col) {
    return __bfloat162float(*element(t, row, 0, col));
}

// A lane holds four pairs of adjacent values of a matrix, as mma's sums and left operand do.

__device__ inline int lane() {
    return threadIdx.x % WARP;
}

__device__ inline int pair_row(int pair) {
    return lane() / 4 + pair % 2 * 8;
}

__device__ inline int pair_col(int pair) {
    return lane() % 4 * 2 + pair / 2 * 8;
}

struct Matrix {
    portable::Block pairs; // BF16
};

struct Sums {
    float values[8];

    // Adds a b^T.
    __device__ Sums &add(const Matrix &a, const Matrix &b) {
        portable::mma(values, a.pairs, {b.pairs[0], b.pairs[2], b.pairs[1], b.pairs[3]});
        return *this;
    }

    __device__ Matrix rounded() const {
        Matrix m;
#pragma unroll
        for (int n = 0; n < 4; n++) m.pairs[n] = pack_bf16(values[2 * n], values[2 * n + 1]);
        return m;
    }

    // Of function(row, column, i), for the value at `i`.
    template <typename Function>
    __device__ static Sums of(Function function) {
        Sums sums;
#pragma unroll
        for (int i = 0; i < 8; i++) sums.values[i] = function(pair_row(i / 2), pair_col(i / 2) + i % 2, i);
        return sums;
    }

    __device__ static Sums widened(const Matrix &m) {
        return of([&](int, int, int i) {
            float2 pair = unpack_bf16(m.pairs[i / 2]);
            return i % 2 ? pair.y : pair.x;
        });
    }

    __device__ Sums times_rows(const float *factors, float sign = 1) const {
        return of([&](int row, int, int i) { return __fmul_rn(values[i], sign * factors[row]); });
    }

    __device__ Sums times_columns(const float *factors, float sign = 1) const {
        return of([&](int, int col, int i) { return __fmul_rn(values[i], sign * factors[col]); });
    }
};

// a b^T
__device__ inline Sums product(const Matrix &a, const Matrix &b) {
    return Sums{}.add(a, b);
}

} // namespace delta
