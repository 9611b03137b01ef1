// How the tokens of a chunk bear on each other, which doesn't depend on the state. A warp takes one head of
// one chunk.
//
// Token r sees what an earlier token s wrote with the weight W[r, s] = beta[s] * the decay after s up to r.
// So the chunk's errors are T (V - what the state predicts), and its reads gain H errors, where
//   T = (I + W * K K^T below the diagonal)^-1   and   H = W * Q K^T.
#pragma once

#include "kernels/cuda/delta_net/chunk.cuh"

namespace delta {

enum { T_TRANSPOSED, H_MATRIX }; // DeltaPairs.matrices, as `token_pairs` leaves them
enum { D_QK, D_KK };             // and as `gradient_pairs` does: the gradients of Q K^T and K K^T

constexpr int PAIR_WARPS = 4;

// A warp's head and chunk.
struct PairTask {
    int head, index;

    __device__ explicit PairTask(const DeltaNet &d) {
        int warp = blockIdx.x * PAIR_WARPS + threadIdx.x / WARP;
        head = warp % d.out.heads, index = warp / d.out.heads;
    }

    __device__ DeltaPairs &pairs(const DeltaNet &d) const {
        return d.pairs[int64_t(index) * d.out.heads + head];
    }
};

// One head of a chunk's tokens, straight from global memory. The columns are shuffled, alike in each.
struct Vectors {
    Matrix blocks[COL_BLOCKS];

    // first(half) gives the start of the lane's row pair_row(half), or null for zeros.
    template <typename First>
    __device__ Vectors(int cols, First first) {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const bf16 *row = first(half);
#pragma unroll
            for (int j = 0; j < COL_BLOCKS; j += 2) {
                int col = 16 * j + lane() % 4 * 8;
                uint4 x = portable::load_chunk(row + col, row && col < cols);
                blocks[j].pairs[half] = x.x, blocks[j].pairs[2 + half] = x.y;
                blocks[j + 1].pairs[half] = x.z, blocks[j + 1].pairs[2 + half] = x.w;
            }
        }
    }

    __device__ Sums dots(const Vectors &other) const {
        Sums sums = {};
#pragma unroll
        for (int j = 0; j < COL_BLOCKS; j++) sums.add(blocks[j], other.blocks[j]);
        return sums;
    }
};

// Lanes l and l + 16 hold slot l's gates.
struct Decays {
    float log_total, beta; // the first from the chunk's start

    __device__ Decays(const DeltaNet &d, int row, int head) {
        int slot = lane() % CHUNK;
        DeltaGates gates = row == NO_ROW ? DeltaGates{} : gates_at(d, row, slot, head);
        log_total = gates.log_decay, beta = gates.beta;
#pragma unroll
        for (int step = 1; step < CHUNK; step *= 2) {
            float before = __shfl_up_sync(ALL_LANES, log_total, step, CHUNK);
            if (slot >= step) log_total += before;
        }
    }

    __device__ Sums weights() const {
        return Sums::of([&](int row, int col, int) {
            float decay =
                __expf(__shfl_sync(ALL_LANES, log_total, row) - __shfl_sync(ALL_LANES, log_total, col));
            float written = __shfl_sync(ALL_LANES, beta, col);
            return col <= row ? decay * written : 0;
        });
    }
};

__device__ inline void store_matrix(uint16_t (&to)[CHUNK][CHUNK], const Sums &sums) {
    Matrix m = sums.rounded();
#pragma unroll
    for (int n = 0; n < 4; n++) *reinterpret_cast<uint32_t *>(&to[pair_row(n)][pair_col(n)]) = m.pairs[n];
}

// Lane l solves for column l of (I + lower)^-1 in fp32, and stores it as a row. Only the part of `lower`
// below the diagonal is read.
__device__ inline void store_inverse(uint16_t (&transposed)[CHUNK][CHUNK], const Sums &lower) {
    __shared__ __align__(16) float of_warp[PAIR_WARPS][CHUNK][CHUNK];
    auto &shared = of_warp[threadIdx.x / WARP];
#pragma unroll
    for (int i = 0; i < 8; i++) shared[pair_row(i / 2)][pair_col(i / 2) + i % 2] = lower.values[i];
    __syncwarp();
    if (lane() >= CHUNK) return;
    Float8 column[2];
#pragma unroll
    for (int r = 0; r < CHUNK; r++) {
        float x = r == lane();
#pragma unroll
        for (int s = 0; s < r; s++) x = __fmaf_rn(-shared[r][s], column[s / 8][s % 8], x);
        column[r / 8][r % 8] = x;
    }
    for (int half = 0; half < 2; half++)
        store8(reinterpret_cast<bf16 *>(&transposed[lane()][8 * half]), column[half]);
}

__global__ __launch_bounds__(PAIR_WARPS *WARP) void token_pairs(const __grid_constant__ DeltaNet d,
                                                                bool with_earlier) {
    let_next_kernel_start();
    PairTask task(d);
    if (task.index >= d.scan.chunk_count) return;
    Chunks chunks(d.scan.runs[d.scan.run_of_chunk[task.index]]);
    int chunk = task.index - chunks.first, slot = lane() % CHUNK;
    int row = with_earlier ? chunks.any_row(chunk, slot) : chunks.own_row(chunk, slot);
    int rows[2] = {__shfl_sync(ALL_LANES, row, pair_row(0)), __shfl_sync(ALL_LANES, row, pair_row(1))};
    HeadColumns columns(d, task.head);
    if (row < NO_ROW) { // a pending token's k, and its v for the walk
        int first = lane() < CHUNK ? columns.key : columns.value,
            cols = lane() < CHUNK ? d.key_cols : d.out.cols;
        for (int col = 0; col < cols; col += 64) prefetch(mixed_at(d, row, slot, first + col));
        prefetch(&gates_at(d, row, slot, task.head));
    }
    wait_for_earlier_kernels();

    Vectors k(d.key_cols, [&](int half) {
        return rows[half] == NO_ROW ? nullptr : mixed_at(d, rows[half], pair_row(half), columns.key);
    });
    Vectors q(d.key_cols, [&](int half) {
        return rows[half] < 0 ? nullptr : element(d.mixed, rows[half], 0, columns.query);
    });
    Decays decays(d, row, task.head);
    Sums w = decays.weights(), kk = k.dots(k), qk = q.dots(k);
    DeltaPairs &pairs = task.pairs(d);
    float after = __shfl_sync(ALL_LANES, decays.log_total, CHUNK - 1) - decays.log_total;
    if (lane() < CHUNK)
        pairs.from_start[slot] = expf(decays.log_total);
    else
        pairs.to_end[slot] = decays.beta * expf(after);
    store_matrix(pairs.matrices[H_MATRIX],
                 Sums::of([&](int, int, int i) { return w.values[i] * qk.values[i]; }));
    store_inverse(pairs.matrices[T_TRANSPOSED],
                  Sums::of([&](int, int, int i) { return w.values[i] * kk.values[i]; }));
}

// Runs once v has been replaced with its gradient. It also gives b's, which is (1 - beta) d_v . error.
__global__
__launch_bounds__(PAIR_WARPS *WARP) void gradient_pairs(const __grid_constant__ DeltaNet d,
                                                        const __grid_constant__ DeltaNetGradients g) {
    PairTask task(d);
    if (task.index >= d.scan.chunk_count) return;
    Chunks chunks(d.scan.runs[d.scan.run_of_chunk[task.index]]);
    int chunk = task.index - chunks.first;
    auto vectors = [&](const Tensor &t) {
        return Vectors(t.cols, [&](int half) {
            int row = chunks.own_row(chunk, pair_row(half));
            return row == NO_ROW ? nullptr : element(t, row, task.head);
        });
    };
    Vectors errors = vectors(d.errors);
    Sums by_read = vectors(g.d_out).dots(errors), by_value = vectors(delta_values(&d)).dots(errors);
    Sums w = Decays(d, chunks.own_row(chunk, lane() % CHUNK), task.head).weights();
    DeltaPairs &pairs = task.pairs(d);
    store_matrix(pairs.matrices[D_QK],
                 Sums::of([&](int, int, int i) { return w.values[i] * by_read.values[i]; }));
    store_matrix(pairs.matrices[D_KK], Sums::of([&](int row, int col, int i) {
                     return col < row ? -w.values[i] * by_value.values[i] : 0;
                 }));
#pragma unroll
    for (int i = 0; i < 8; i++) {
        int slot = pair_row(i / 2), row = chunks.own_row(chunk, slot);
        if (slot == pair_col(i / 2) + i % 2 && row != NO_ROW) // W's diagonal is beta
            *element(g.d_b, row, 0, d.part * d.out.heads + task.head) =
                __float2bfloat16(by_value.values[i] * (1 - w.values[i]));
    }
}

inline int pair_blocks(const DeltaNet &d) {
    return ceil_div(d.scan.chunk_count * d.out.heads, PAIR_WARPS);
}

} // namespace delta
