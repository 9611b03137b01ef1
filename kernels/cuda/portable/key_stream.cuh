// What the portable attention kernels share. A latent tile's queries alone would take 72 of the 99 KiB, so a
// tile's lines stay in registers, 16 to a warp, and shared memory holds only keys: two blocks of 32.
//
// At the latent width the registers of one warpgroup are too few. Two then take alternate slices of 16
// columns, and add up each other's partial scores.
#pragma once

#include "kernels/cuda/attention/tile.cuh"
#include "kernels/cuda/both/this_path.cuh"

namespace portable {

constexpr int KEYS = 32;        // in a block
using Scores = float[KEYS / 2]; // a thread's share of its warp's 16 x KEYS

// A warp's slices of the columns.
template <typename W>
struct Slices {
    static constexpr int WARPGROUPS = W::LATENT ? 2 : 1, THREADS = WARPGROUPS * WARPGROUP;
    static constexpr int KEY = 4 * W::KEY / WARPGROUPS, VALUE = 4 * W::VALUE / WARPGROUPS;

    static __device__ int group() {
        return W::LATENT ? threadIdx.x / WARPGROUP : 0;
    }

    static __device__ int first_col(int slice) {
        return 16 * (slice * WARPGROUPS + group());
    }
};

// The latent width has no window, and no registers to spare for one.
template <typename W>
__device__ int window_of(const Attention &a) {
    return W::LATENT ? 0 : a.window;
}

// The line of which this lane moves chunks.
__device__ inline int chunk_line() {
    return threadIdx.x % WARPGROUP / WARP * 16 + chunk_row();
}

// A warp's slices of its lines of a tensor.
template <typename W>
class WarpLines {
    bf16 *line;
    int cols;

  public:
    __device__ WarpLines(const Tile &tile, const Tensor &t) {
        Line own = tile.line(chunk_line());
        line = element(t, own.row, own.head);
        cols = own.present ? t.cols : 0;
    }

    template <int COUNT>
    __device__ void load(Block (&slices)[COUNT]) const {
        uint4 chunks[COUNT];
#pragma unroll
        for (int s = 0; s < COUNT; s++) {
            int col = Slices<W>::first_col(s) + chunk_col();
            chunks[s] = load_chunk(line + col, col < cols);
        }
#pragma unroll
        for (int s = 0; s < COUNT; s++) chunk_to_left(slices[s], chunks[s]);
    }

    template <int COUNT>
    __device__ void store(const float (&sums)[COUNT][8]) const {
#pragma unroll
        for (int s = 0; s < COUNT; s++) {
            int col = Slices<W>::first_col(s) + chunk_col();
            store_chunk(line + col, col < cols, sums[s]);
        }
    }
};

// Brings a tile's keys, and with VALUES its values, through shared memory.
template <typename W, bool VALUES = true>
class KeyStream {
    static constexpr bool OWN_VALUES = VALUES && !W::LATENT;
    static constexpr int KEY_COLS = W::KEY * PANEL, VALUE_COLS = OWN_VALUES ? W::VALUE * PANEL : 0;
    static constexpr int TEAM = Slices<W>::THREADS / KEYS; // threads that copy one key

  public:
    // The padding puts eight adjacent keys in different banks.
    using Stages = bf16[2][KEYS][KEY_COLS + VALUE_COLS + 8];

    __device__ KeyStream(Stages &stages, const Attention &a, const KeyList &keys)
        : stages(stages), a(a), cursor(keys, keys.first / KEYS * KEYS + threadIdx.x / TEAM, KEYS) {
        start_load(first_block());
    }

    __device__ int first_block() const {
        return cursor.keys.first / KEYS;
    }

    __device__ int end_block() const {
        return ceil_div(cursor.keys.count, KEYS);
    }

    // The whole thread block calls it, for each block in turn.
    __device__ void begin(int block) {
        copy_async_wait<0>();
        __syncthreads();
        if (block + 1 < end_block()) start_load(block + 1);
        current = shared_address(stages[block % 2]);
    }

    // The address functions of a slice of the block's first or second 16 keys.
    __device__ auto key(int half, int slice) const {
        return block_at(half, Slices<W>::first_col(slice));
    }
    __device__ auto value(int half, int slice) const {
        return block_at(half, Slices<W>::first_col(slice) + (OWN_VALUES ? KEY_COLS : 0));
    }

  private:
    static constexpr int ROW_BYTES = sizeof(Stages) / (2 * KEYS);

    Stages &stages;
    const Attention &a;
    KeyCursor cursor;
    uint32_t current;

    __device__ auto block_at(int half, int col) const {
        uint32_t first = current + 16 * half * ROW_BYTES + col * sizeof(bf16);
        return [=](int row, int chunk) { return first + row * ROW_BYTES + 16 * chunk; };
    }

    template <int COLS>
    __device__ void start_copy(bf16 *to, const Tensor &t) const {
        int first = threadIdx.x % TEAM * 8;
        const bf16 *from = element(t, cursor.row(), blockIdx.y, first);
#pragma unroll
        for (int col = 0; col < COLS; col += 8 * TEAM)
            copy_async(shared_address(to + first) + col * sizeof(bf16), from + col, col < t.cols - first);
    }

    __device__ void start_load(int block) {
        bf16 *to = stages[block % 2][threadIdx.x / TEAM];
        start_copy<KEY_COLS>(to, a.keys);
        if constexpr (OWN_VALUES) start_copy<VALUE_COLS>(to + KEY_COLS, a.values);
        copy_async_commit();
        cursor.advance();
    }
};

// Where a warp meets the one that has the other slices of its lines.
template <typename W>
struct Exchange {
    float4 words[KEYS / 8][W::LATENT ? Slices<W>::THREADS : 1];

    // Gives the partner's values for the thread's own. Once for each block of keys.
    __device__ void trade(Scores &values) {
#pragma unroll
        for (int i = 0; i < KEYS / 8; i++)
            words[i][threadIdx.x] = {values[4 * i], values[4 * i + 1], values[4 * i + 2], values[4 * i + 3]};
        sync_threads(1 + threadIdx.x % WARPGROUP / WARP, 2 * WARP);
#pragma unroll
        for (int i = 0; i < KEYS / 8; i++) {
            float4 got = words[i][threadIdx.x ^ WARPGROUP];
            values[4 * i] = got.x, values[4 * i + 1] = got.y, values[4 * i + 2] = got.z,
                       values[4 * i + 3] = got.w;
        }
    }
};

template <typename W>
struct StreamMemory {
    alignas(16) typename KeyStream<W>::Stages stages;
    Exchange<W> exchange;
};

} // namespace portable
