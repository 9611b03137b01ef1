// Takes DeltaNet's state, or its gradient, through a pass's chunks on tensor cores.
//
// The state X is a set of lines that don't depend on each other: one for each value column, or in the two
// walks that sum over those, one for each key column. A warp holds 16 lines in registers. Below, a matrix of
// tokens has a row for each; E are the errors, and dO the gradient of what is read. `from` and `to` scale
// tokens by DeltaPairs.from_start and to_end, and each walk decays X by the whole chunk before it adds to it.
#pragma once

#include "kernels/cuda/delta_net/decay.cuh"
#include "kernels/cuda/delta_net/pairs.cuh"
#include "kernels/cuda/delta_net/state.cuh"

namespace delta {

enum Walk { ADVANCE, RETREAT, ADVANCE_BY_KEYS, RETREAT_BY_KEYS };

constexpr int WALK_WARPS = 4, WALK_THREADS = WALK_WARPS * WARP, BLOCK_LINES = 16 * WALK_WARPS, STAGES = 4;

// Block j of a matrix of 16 rows in shared memory, or that block's transpose.
template <bool transposed = false, typename T, int PITCH>
__device__ inline Matrix block_of(const T (&matrix)[CHUNK][PITCH], int j = 0) {
    Matrix m;
    portable::read_left<transposed>(
        m.pairs, [&](int row, int half) { return shared_address(&matrix[row][16 * j + 8 * half]); });
    return m;
}

// The same, read so that its registers are already in the order of a product's second operand.
template <bool transposed = false, typename T, int PITCH>
__device__ inline Matrix right_block_of(const T (&matrix)[CHUNK][PITCH], int j = 0) {
    portable::Block b;
    portable::read_right<!transposed>(
        b, [&](int row, int half) { return shared_address(&matrix[row][16 * j + 8 * half]); });
    return {b[0], b[2], b[1], b[3]};
}

// Some columns of a chunk's tokens. The padding spreads the rows over the banks.
template <int COLS>
struct Tile {
    static constexpr int ROW_THREADS = WALK_THREADS / CHUNK;
    alignas(16) bf16 rows[CHUNK][COLS + 8];

    __device__ static int slot() {
        return threadIdx.x % WALK_THREADS / ROW_THREADS;
    }

    // Starts to copy the thread's part of its slot: `cols` values, and then zeros.
    __device__ void fetch(const bf16 *from, int cols) {
#pragma unroll
        for (int first = 0; first < COLS; first += 8 * ROW_THREADS) {
            int col = first + threadIdx.x % ROW_THREADS * 8;
            copy_async(shared_address(&rows[slot()][col]), from + (col < cols ? col : 0), col < cols);
        }
    }
};

using WholeTile = Tile<MAX_GPU_DELTA_COLS>;
using LinesTile = Tile<BLOCK_LINES>; // the columns that are the thread block's lines

// What a warp knows of its place.
struct Place {
    const DeltaNet &d;
    const DeltaNetGradients &g;
    int head, block_line, warp; // the second is the thread block's first
    int lines, cols;
    HeadColumns columns;

    __device__ Place(const DeltaNet &d, const DeltaNetGradients &g, bool by_keys, int line_group)
        : d(d), g(g), head(blockIdx.x % d.out.heads), block_line(line_group * BLOCK_LINES),
          warp(threadIdx.x / WARP), lines(by_keys ? d.key_cols : d.out.cols),
          cols(by_keys ? d.out.cols : d.key_cols), columns(d, head) {}

    __device__ int first_line() const {
        return block_line + 16 * warp;
    }

    __device__ bool has_lines() const {
        return warp < WALK_WARPS && first_line() < lines;
    }

    __device__ int col_blocks() const {
        return ceil_div(cols, 16);
    }

    // Where the warp's lines start in a plane of the head's state.
    __device__ int plane_offset() const {
        return first_line() / 16 * col_blocks() * WARP;
    }

    __device__ uint4 *state(int index) const {
        size_t floats = (size_t(index) * d.out.heads + head) * delta_state_floats(lines, cols);
        return reinterpret_cast<uint4 *>(d.states + floats) + 2 * plane_offset();
    }

    // Stores [tokens, the warp's lines].
    __device__ void store(const Tensor &t, const int (&rows)[2], const Sums &sums) const {
        Matrix m = sums.rounded();
#pragma unroll
        for (int n = 0; n < 4; n++)
            if (rows[n % 2] != NO_ROW && first_line() + n / 2 * 8 < lines)
                *reinterpret_cast<uint32_t *>(element(t, rows[n % 2], head, first_line() + pair_col(n))) =
                    m.pairs[n];
    }
};

// X += by_line tokens, for `by_line` [lines, tokens].
__device__ inline void add_to_state(StateLines &x, const Sums &by_line, const WholeTile &tokens) {
    Matrix m = by_line.rounded();
#pragma unroll
    for (int j = 0; j < COL_BLOCKS; j++) x.blocks[j].add(m, right_block_of<true>(tokens.rows, j));
}

// A chunk in shared memory, for the walks whose lines are value columns.
struct ValueStage {
    WholeTile q, k;
    LinesTile given; // V, or going backwards dO
    alignas(16) DeltaPairs pairs;

    template <Walk walk>
    __device__ void fetch(const Place &p, const Chunks &chunks, int chunk) {
        const DeltaNet &d = p.d;
        int slot = WholeTile::slot(),
            found = walk == ADVANCE ? chunks.any_row(chunk, slot) : chunks.own_row(chunk, slot);
        bool is_empty = found == NO_ROW;
        int row = is_empty ? 0 : found;
        const bf16 *key = mixed_at(d, row, slot, p.columns.key);
        k.fetch(key, is_empty ? 0 : p.cols);
        q.fetch(found < 0 ? key : key + (p.columns.query - p.columns.key), found < 0 ? 0 : p.cols);
        given.fetch(
            (walk == ADVANCE ? key + (p.columns.value - p.columns.key) : element(p.g.d_out, row, p.head)) +
                p.block_line,
            is_empty ? 0 : p.lines - p.block_line);
    }

    // E = T (V - from K X^T);  read = from Q X^T + H E.  The next chunk waits for write(E^T), so it goes
    // first.
    template <typename Lines, typename Write>
    __device__ void read_state(const Lines &x, const Place &p, const int (&rows)[2], Write write) const {
        Sums predicted = {}, read = {};
#pragma unroll
        for (int j = 0; j < COL_BLOCKS; j++) {
            Matrix lines = x.rounded(j);
            predicted.add(lines, right_block_of(k.rows, j));
            read.add(block_of(q.rows, j), lines);
        }
        Sums v = Sums::widened(block_of<true>(given.rows, p.warp));
        Matrix missed = Sums::of([&](int, int token, int i) {
                            return __fmaf_rn(-pairs.from_start[token], predicted.values[i], v.values[i]);
                        }).rounded();
        Matrix t = block_of<true>(pairs.matrices[T_TRANSPOSED]);
        Sums errors = product(missed, t);
        read = read.times_rows(pairs.from_start).add(block_of(pairs.matrices[H_MATRIX]), errors.rounded());
        write(errors);
        p.store(p.d.read, rows, read);
        if (tensor_present(p.d.errors)) p.store(p.d.errors, rows, product(t, missed));
    }

    // X += (to E)^T K
    __device__ void write_state(StateLines &x, const Sums &errors) const {
        x.scale(pairs.from_start[CHUNK - 1]);
        add_to_state(x, errors.times_columns(pairs.to_end), k);
    }

    // dV = T^T (to K X^T + H^T dO);  X += (from dO)^T Q - (from dV)^T K
    __device__ void retreat(StateLines &x, const Place &p, const int (&rows)[2]) const {
        Sums written = {};
#pragma unroll
        for (int j = 0; j < COL_BLOCKS; j++) written.add(x.blocks[j].rounded(), right_block_of(k.rows, j));
        Matrix d_read = block_of<true>(given.rows, p.warp), t = block_of(pairs.matrices[T_TRANSPOSED]);
        x.scale(pairs.from_start[CHUNK - 1]);
        add_to_state(x, Sums::widened(d_read).times_columns(pairs.from_start), q);
        Matrix d_errors = written.times_columns(pairs.to_end)
                              .add(d_read, block_of<true>(pairs.matrices[H_MATRIX]))
                              .rounded();
        add_to_state(x, product(d_errors, t).times_columns(pairs.from_start, -1), k);
        p.store(delta_values(&p.d), rows, product(t, d_errors));
    }
};

// The same for the walks whose lines are key columns. By then dV has replaced V.
struct KeyStage {
    WholeTile errors, d_read, d_v;
    LinesTile q, k;
    alignas(16) DeltaPairs pairs;

    template <Walk>
    __device__ void fetch(const Place &p, const Chunks &chunks, int chunk) {
        int found = chunks.own_row(chunk, WholeTile::slot()), row = max(found, 0);
        int cols = found == NO_ROW ? 0 : p.cols, lines = found == NO_ROW ? 0 : p.lines - p.block_line;
        const bf16 *mixed = element(p.d.mixed, row);
        errors.fetch(element(p.d.errors, row, p.head), cols);
        d_read.fetch(element(p.g.d_out, row, p.head), cols);
        d_v.fetch(mixed + p.columns.value, cols);
        q.fetch(mixed + p.columns.query + p.block_line, lines);
        k.fetch(mixed + p.columns.key + p.block_line, lines);
    }

    __device__ Sums times(const LinesTile &tile, const Place &p, const Sums &gradient) const {
        Sums own = Sums::widened(block_of(tile.rows, p.warp));
        return Sums::of([&](int, int, int i) { return own.values[i] * gradient.values[i]; });
    }

    __device__ static void store_terms(const DecayTerms &terms, int side, const Place &p,
                                       const int (&rows)[2], const Sums &parts) {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const float *x = parts.values + 2 * half;
            float sum = warp_reduce<4>(x[0] + x[1] + x[4] + x[5], Sum()); // a row's four lanes
            if (rows[half] != NO_ROW && lane() % 4 == 0)
                terms.of_row(rows[half], side)[p.first_line() / 16] = side ? -sum : sum;
        }
    }

    // dQ = from dO X^T + D_QK K;  dK = -from dV X^T + D_KK K;  X += (to K)^T E
    __device__ void advance(StateLines &x, const Place &p, const int (&rows)[2],
                            const DecayTerms &terms) const {
        Sums d_q = {}, d_k = {};
#pragma unroll
        for (int j = 0; j < COL_BLOCKS; j++) {
            Matrix lines = x.blocks[j].rounded();
            d_q.add(block_of(d_read.rows, j), lines);
            d_k.add(block_of(d_v.rows, j), lines);
        }
        Matrix keys = block_of<true>(k.rows, p.warp);
        x.scale(pairs.from_start[CHUNK - 1]);
        add_to_state(x, Sums::widened(keys).times_columns(pairs.to_end), errors);
        d_q = d_q.times_rows(pairs.from_start).add(block_of(pairs.matrices[D_QK]), keys);
        d_k = d_k.times_rows(pairs.from_start, -1).add(block_of(pairs.matrices[D_KK]), keys);
        Sums a = times(q, p, d_q), b = times(k, p, d_k);
        p.store(p.g.d_queries, rows, d_q);
        p.store(p.g.d_read_keys, rows, d_k);
        store_terms(terms, 0, p, rows, Sums::of([&](int, int, int i) { return a.values[i] + b.values[i]; }));
    }

    // dK = to E X^T + D_QK^T Q + D_KK^T K;  X += (from Q)^T dO - (from K)^T dV
    __device__ void retreat(StateLines &x, const Place &p, const int (&rows)[2],
                            const DecayTerms &terms) const {
        Sums d_k = {};
#pragma unroll
        for (int j = 0; j < COL_BLOCKS; j++) d_k.add(block_of(errors.rows, j), x.blocks[j].rounded());
        Matrix queries = block_of<true>(q.rows, p.warp), keys = block_of<true>(k.rows, p.warp);
        x.scale(pairs.from_start[CHUNK - 1]);
        add_to_state(x, Sums::widened(queries).times_columns(pairs.from_start), d_read);
        add_to_state(x, Sums::widened(keys).times_columns(pairs.from_start, -1), d_v);
        d_k = d_k.times_rows(pairs.to_end)
                  .add(block_of<true>(pairs.matrices[D_QK]), queries)
                  .add(block_of<true>(pairs.matrices[D_KK]), keys);
        Sums parts = times(k, p, d_k);
        p.store(p.g.d_written_keys, rows, d_k);
        store_terms(terms, 1, p, rows, parts);
    }
};

// A long run is a chain of dependent instructions, so further warps do its copying. Many short runs need
// resident warps instead.
enum Runs { LONG_RUNS, SHORT_RUNS };

template <Runs runs>
constexpr int FIRST_COPIER = runs == LONG_RUNS ? WALK_THREADS : 0; // of the threads

template <Walk walk, Runs runs>
struct Walker {
    static constexpr bool BACKWARDS = walk == RETREAT || walk == RETREAT_BY_KEYS,
                          BY_KEYS = walk >= ADVANCE_BY_KEYS;
    using Stage = std::conditional_t<BY_KEYS, KeyStage, ValueStage>;
    Place p;
    Stage *stages;

    __device__ static int chunk_at(const Chunks &chunks, int step) {
        return BACKWARDS ? chunks.count - 1 - step : step;
    }

    // The two walks by keys run together, so one has the second half of the states.
    __device__ uint4 *state(int index) const {
        if (index == NO_STATE || !p.has_lines()) return nullptr;
        return p.state(walk == ADVANCE_BY_KEYS ? p.d.scan.branch_points + index : index);
    }

    __device__ void fetch(const Chunks &chunks, int step) const {
        int thread = int(threadIdx.x) - FIRST_COPIER<runs>;
        if (thread < 0) return;
        if (step < chunks.count) {
            int chunk = chunk_at(chunks, step);
            Stage &stage = stages[step % STAGES];
            stage.template fetch<walk>(p, chunks, chunk);
            auto *pairs = reinterpret_cast<const uint4 *>(
                &p.d.pairs[int64_t(chunks.first + chunk) * p.d.out.heads + p.head]);
            if (thread < sizeof(DeltaPairs) / 16)
                copy_async(shared_address(&stage.pairs) + 16 * thread, pairs + thread);
        }
        copy_async_commit();
    }

    __device__ void take_chunk(StateLines &x, const Chunks &chunks, int step, const DecayTerms &terms) const {
        const Stage &stage = stages[step % STAGES];
        int chunk = chunk_at(chunks, step);
        int rows[2] = {chunks.own_row(chunk, pair_row(0)), chunks.own_row(chunk, pair_row(1))};
        if constexpr (walk == ADVANCE) {
            stage.read_state(x, p, rows, [&](const Sums &errors) {
                if (chunk < chunks.finished()) stage.write_state(x, errors);
            });
        } else if constexpr (walk == RETREAT) {
            stage.retreat(x, p, rows);
        } else {
            int anchor = anchor_after(p.d, chunks, chunk);
            if (!BACKWARDS) stage.advance(x, p, rows, terms);
            if (anchor != NO_ANCHOR)
                x.store_rounded(terms.anchor(anchor, BACKWARDS) + p.plane_offset(), p.col_blocks());
            if (BACKWARDS) stage.retreat(x, p, rows, terms);
        }
    }

    // As in most steps of decoding.
    __device__ void only_read(const Chunks &chunks) const {
        Plane x(state(chunks.from), p.col_blocks());
        fetch(chunks, 0);
        copy_async_wait<0>();
        __syncthreads();
        int rows[2] = {chunks.own_row(0, pair_row(0)), chunks.own_row(0, pair_row(1))};
        if (p.has_lines()) stages[0].read_state(x, p, rows, [](const Sums &) {});
        __syncthreads();
    }

    // Going backwards, a branch point's state is the sum of the gradients from its branches.
    __device__ void take_run(const Chunks &chunks) const {
        if constexpr (runs == SHORT_RUNS)
            if (chunks.from == chunks.to && !chunks.finished()) return only_read(chunks);
#pragma unroll 1
        for (int step = 0; step < STAGES - 1; step++) fetch(chunks, step);
        StateLines x = StateLines::load(state(BACKWARDS ? chunks.to : chunks.from), p.col_blocks());
        DecayTerms terms(p.d, p.g, p.head);
#pragma unroll 1
        for (int step = 0; step < chunks.count; step++) {
            copy_async_wait<STAGES - 2>();
            __syncthreads();
            fetch(chunks, step + STAGES - 1);
            if (p.has_lines()) take_chunk(x, chunks, step, terms);
        }
        __syncthreads();
        uint4 *last = state(BACKWARDS ? chunks.from : chunks.to);
        if (!last) return;
        if (BACKWARDS) x.add(StateLines::load(last, p.col_blocks()));
        x.store(last, p.col_blocks());
    }

    // The thread blocks of a chain's first run take the whole chain.
    __device__ static void take_chain(const DeltaNet &d, const DeltaNetGradients &g) {
        extern __shared__ uint4 shared[];
        Walker walker = {Place(d, g, BY_KEYS, blockIdx.y), reinterpret_cast<Stage *>(shared)};
        let_next_kernel_start();
        const ScanRun *chain = d.scan.runs + blockIdx.x / d.out.heads;
        int count = chain->chained;
        const uint4 *first = walk == ADVANCE && count ? walker.state(chain->from) : nullptr;
        if (first && lane() < 4 * walker.p.col_blocks()) prefetch(first + 8 * lane());
        wait_for_earlier_kernels();
        for (int i = 0; i < count; i++) walker.take_run(Chunks(chain[BACKWARDS ? count - 1 - i : i]));
    }
};

// The grid is [runs * heads, lines / BLOCK_LINES, walks].
template <Walk walk, Runs runs>
__global__ __launch_bounds__(FIRST_COPIER<runs> + WALK_THREADS, runs == LONG_RUNS ? 1 : 4) void walk_kernel(
    const __grid_constant__ DeltaNet d, const __grid_constant__ DeltaNetGradients g) {
    if constexpr (walk == ADVANCE_BY_KEYS)
        if (blockIdx.z) return Walker<RETREAT_BY_KEYS, runs>::take_chain(d, g);
    Walker<walk, runs>::take_chain(d, g);
}

// ADVANCE_BY_KEYS brings RETREAT_BY_KEYS with it.
template <Walk walk, Runs runs = LONG_RUNS>
void launch_walk(CudaBackend &gpu, const DeltaNet &d, const DeltaNetGradients &g) {
    using W = Walker<walk, runs>;
    if (walk != ADVANCE && d.scan.branch_points)
        gpu.ops->zero(&gpu, d.states,
                      sizeof(float) * d.scan.branch_points * d.out.heads *
                          delta_state_floats(d.key_cols, d.out.cols));
    dim3 grid(d.scan.run_count * d.out.heads, ceil_div(W::BY_KEYS ? d.key_cols : d.out.cols, BLOCK_LINES),
              W::BY_KEYS ? 2 : 1);
    launch_overlapped(gpu, "delta_net: walk", walk_kernel<walk, runs>, grid,
                      FIRST_COPIER<runs> + WALK_THREADS, STAGES * sizeof(typename W::Stage), d, g);
}

} // namespace delta
