// Attention's forward pass for decoding, where only a few lines read the same keys.
//
// A tile is 8 heads of one row. The matmuls are transposed, so that keys and value columns fill their long
// side. Loading, scoring and summing have warpgroups of their own, which work on different blocks at once.
//
// With few tiles, each takes a cluster of thread blocks, its parts. They score the blocks of keys in turn and
// send each other the scores. Each then takes some of the value columns through all the blocks, in order. So
// every element sees the arithmetic of training.
#include <type_traits>

#include "kernels/cuda/hopper/cluster.cuh"
#include "kernels/cuda/hopper/gqa.cuh"
#include "kernels/cuda/hopper/ring.cuh"

namespace hopper {
namespace {

enum Role { SUMMER, SCORER, KEY_LOADER, VALUE_LOADER, ROLES };

constexpr int LINES = 8, WARPS = WARPGROUP / WARP;
// These and Shared leave room for the kernel before, so that this one can start while that runs.
constexpr int REGISTERS = 80, MOST_REGISTERS = 2 * REGISTERS - LOADER_REGISTERS;

// Carries a block's scores from the part that has its keys to every part. One part always fills a given slot.
template <int PARTS, int SLOTS>
struct ScoreRing {
    float4 slots[SLOTS][WARPS][WARP];
    uint64_t filled[SLOTS], freed[SLOTS];

    __device__ void init() {
        if (threadIdx.x >= SLOTS) return;
        mbarrier_init(shared_address(&filled[threadIdx.x]), PARTS > 1 ? 1 : WARPS);
        mbarrier_init(shared_address(&freed[threadIdx.x]), PARTS * WARPS);
    }

    // Keys k and k + 8 of a warp's 16, for an even line and then for the next. No two readers share a bank.
    __device__ float4 &at(int slot, int warp, int k, int line) {
        return slots[slot][warp][k % 2 * 16 + line / 2 * 4 + k / 2];
    }

    __device__ void send(unsigned block, const float (&sums)[4]) {
        int slot = block % SLOTS;
        float4 &to = at(slot, thread_row(0) / 16, thread_row(0) % 16, pair_col(0));
        float4 scores = {sums[0], sums[2], sums[1], sums[3]};
        mbarrier_wait(shared_address(&freed[slot]), block / SLOTS % 2 ^ 1);
        if constexpr (PARTS > 1) {
#pragma unroll
            for (int part = 0; part < PARTS; part++)
                peer_store(peer_address(&to, part), scores, peer_address(&filled[slot], part));
        } else {
            to = scores;
            __syncwarp();
            if (elect_one()) mbarrier_arrive(shared_address(&filled[slot]));
        }
    }

    // Gives those of line lane / 4, as a thread holds its first line's in training.
    __device__ void take(Sums &scores, unsigned block) {
        int slot = block % SLOTS, line = threadIdx.x % WARP / 4;
        uint32_t barrier = shared_address(&filled[slot]);
        if (PARTS > 1 && threadIdx.x == 0) mbarrier_arrive_expecting(barrier, sizeof slots[slot]);
        mbarrier_wait(barrier, block / SLOTS % 2);
#pragma unroll
        for (int i = 0; i < 2 * WARPS; i++) {
            float2 pair = reinterpret_cast<float2 *>(&at(slot, i / 2, pair_col(0) + i % 2, line))[line % 2];
            scores[i / 2 * 8 + i % 2] = pair.x, scores[i / 2 * 8 + i % 2 + 4] = pair.y;
        }
    }

    // A part with no more to send may have ended, and must be left alone.
    __device__ void free(unsigned block, int blocks) {
        if (block + SLOTS >= blocks || !elect_one()) return;
        uint64_t *barrier = &freed[block % SLOTS];
        PARTS > 1 ? peer_arrive(peer_address(barrier, block % PARTS))
                  : mbarrier_arrive(shared_address(barrier));
    }
};

template <typename W, int PARTS>
struct Shared {
    static constexpr bool ONE_RING = W::LATENT && PARTS == 1; // the values are in the keys' stages
    static constexpr int KEY_PANELS = W::KEY, PANELS = W::VALUE / PARTS;
    static constexpr int KEY_STAGES = ONE_RING ? 3 : 12 / W::KEY;

    Ring<Panel[KEY_PANELS], KEY_STAGES> keys;
    std::conditional_t<ONE_RING, char, Ring<Panel[PANELS], (25 - KEY_STAGES * KEY_PANELS) / PANELS>>
        own_values;
    ScoreRing<PARTS, ONE_RING ? 2 : 8> scores;

    __device__ auto &values() {
        if constexpr (ONE_RING)
            return keys;
        else
            return own_values;
    }

    __device__ void init() {
        keys.init(ONE_RING ? 2 : 1);
        if (!ONE_RING) values().init(1);
        scores.init();
        __syncthreads();
        if (PARTS > 1) sync_cluster();
    }
};

template <typename Ring>
__device__ typename Ring::Cursor cursor_of(Ring &ring) {
    return {ring};
}

// Its blocks are numbered from the first that the row sees.
struct RowTile {
    int row, part, parts, settled_keys;
    KeyList keys;
    int first_block, blocks;

    __device__ RowTile(const Attention &a, int row, const Segment &segment, int parts)
        : row(row), part(blockIdx.x % parts), parts(parts), settled_keys(warp_uniform(segment.settled_keys)),
          keys(a.layout, a.selection,
               {0, row, row + 1, segment.first_page, segment.first_position - segment.first_row}, a.window),
          first_block(warp_uniform(keys.first / PANEL)), blocks(warp_uniform(keys.blocks()) - first_block) {}

    __device__ int first_key(int block) const {
        return (first_block + block) * PANEL;
    }

    // The one whose query and softmax this thread has.
    __device__ Line line(const Attention &a, int group) const {
        int head = blockIdx.z * LINES + threadIdx.x % WARP / 4;
        return {row, int(blockIdx.y) * group + head, head < group};
    }
};

// Settled keys are loaded while the earlier kernels run. A selection is their work.
template <typename Ring>
__device__ void load_blocks(Ring &ring, const Tensor &source, const RowTile &tile, int first, int step) {
    auto stages = cursor_of(ring);
    if (tile.keys.selected) wait_for_earlier_kernels();
    KeyCursor cursor(tile.keys, tile.first_key(first) + KeyCursor::copied_slot(), step * PANEL);
#pragma unroll 1
    for (int block = first; block < tile.blocks; block += step) {
        RowPointers rows = cursor.rows_in(source);
        cursor.advance();
#pragma unroll
        for (int i = 0; i < COPIED_ROWS; i++)
            if (tile.first_key(block) + copied_row(i) >= tile.keys.count) rows.cols_left[i] = 0;
        if (tile.first_key(block + 1) > tile.settled_keys) wait_for_earlier_kernels();
        stages.fill([&](auto &stage) { start_load(stage, rows); });
    }
    stages.finish_filling();
}

// Each warp scores 16 keys of a block.
template <typename Shared>
__device__ void score_blocks(Shared &shared, const Attention &a, const RowTile &tile, Line line) {
    const bf16 *query = element(a.queries, line.row, line.head);
    portable::Block queries[2 * Shared::KEY_PANELS]; // 32 columns in each
    wait_for_earlier_kernels();
#pragma unroll
    for (int i = 0; i < 2 * Shared::KEY_PANELS; i++) {
        int col = 32 * i + threadIdx.x % 4 * 8;
        portable::chunk_to_left(queries[i],
                                portable::load_chunk(query + col, line.present && col < a.queries.cols));
    }

    auto stages = cursor_of(shared.keys);
#pragma unroll 1
    for (int block = tile.part; block < tile.blocks; block += tile.parts) {
        int taken = stages.take();
        float scores[4] = {};
#pragma unroll
        for (int step = 0; step < 4 * Shared::KEY_PANELS; step++) {
            portable::Block keys;
            portable::read_left(keys, portable::swizzled_block(stages[taken][step / 4].address(),
                                                               thread_row(0) / 16, step % 4));
            portable::mma_eight(scores, keys, queries[step / 2][step % 2 * 2],
                                queries[step / 2][step % 2 * 2 + 1]);
        }
        stages.free(taken);
#pragma unroll
        for (int i = 0; i < 4; i++) {
            int key = tile.first_key(block) + thread_row(i / 2);
            if (key < tile.keys.first || key >= tile.keys.count) scores[i] = -INFINITY;
        }
        shared.scores.send(block, scores);
    }
}

// A thread's sums[p][2 h + i] is of column thread_row(h) of panel p, and of line pair_col(0) + i. This
// fetches a value from the threads that have that line's softmax.
__device__ float of_sum(float of_line, int i) {
    return __shfl_sync(ALL_LANES, of_line, 4 * (pair_col(0) + i));
}

// Blocks that are taken together hide each other's latency.
template <int COUNT, int PANELS, typename Scores, typename Stages>
__device__ void add_blocks(float (&sums)[PANELS][4], RunningSoftmax &softmax, Scores &ring, Stages &stages,
                           int block, int blocks, float scale) {
    int taken[COUNT];
    Sums weights[COUNT];
    float factors[COUNT];
#pragma unroll
    for (int b = 0; b < COUNT; b++) taken[b] = stages.take(), ring.take(weights[b], block + b);
#pragma unroll
    for (int b = 0; b < COUNT; b++) factors[b] = softmax.add_line(0, weights[b], scale);
#pragma unroll
    for (int b = 0; b < COUNT; b++) {
        float fading[2] = {of_sum(factors[b], 0), of_sum(factors[b], 1)};
#pragma unroll
        for (int i = 0; i < 4 * PANELS; i++)
            sums[i / 4][i % 4] = __fmul_rn(sums[i / 4][i % 4], fading[i % 2]);
#pragma unroll
        for (int i = 0; i < 4 * PANELS; i++) {
            int step = i / PANELS, p = i % PANELS;
            const float *w = &weights[b][8 * step];
            portable::Block values;
            portable::read_left<true>(
                values, portable::swizzled_block(stages[taken[b]][p].address(), step, thread_row(0) / 16));
            portable::mma_eight(sums[p], values, pack_bf16(w[0], w[1]), pack_bf16(w[4], w[5]));
        }
    }
#pragma unroll
    for (int b = 0; b < COUNT; b++) stages.free(taken[b]), ring.free(block + b, blocks);
}

// Each warp works out the whole softmax, and sums 16 columns of each panel. Chunks are gqa_forward.cu's; wide
// heads have just one.
template <typename Shared>
__device__ void sum_values(Shared &shared, const Attention &a, const RowTile &tile, Line line,
                           int chunk_blocks) {
    // Ordinary heads come here with too few keys to repay the longer code.
    constexpr int PANELS = Shared::PANELS, MANY = Shared::KEY_PANELS > 2 && PANELS < 4 ? 4 / PANELS : 1;
    auto stages = cursor_of(shared.values());
    float scale = a.scale * LOG2_E, total[PANELS][4] = {};
    Merged merged;
    wait_for_earlier_kernels();
    for (int block = 0; block < tile.blocks;) {
        int end = min(((tile.first_block + block) | (chunk_blocks - 1)) + 1 - tile.first_block, tile.blocks);
        RunningSoftmax softmax;
        float sums[PANELS][4] = {};
#pragma unroll 1
        for (; MANY > 1 && block + MANY <= end; block += MANY)
            add_blocks<MANY>(sums, softmax, shared.scores, stages, block, tile.blocks, scale);
#pragma unroll 1
        for (; block < end; block++)
            add_blocks<1>(sums, softmax, shared.scores, stages, block, tile.blocks, scale);
        merged.add(softmax.peak[0], row_reduce(softmax.sum[0], Sum()));
#pragma unroll
        for (int i = 0; i < 2; i++) {
            Merged factors = {0, 0, of_sum(merged.old_factor, i), of_sum(merged.new_factor, i)};
#pragma unroll
            for (int j = i; j < 4 * PANELS; j += 2) factors.merge(total[j / 4][j % 4], sums[j / 4][j % 4]);
        }
    }

    bool writes = tile.part == 0 && threadIdx.x < WARP && threadIdx.x % 4 == 0;
    float factor = finish_line(a, line, merged.peak, merged.sum, writes);
    float factors[2] = {of_sum(factor, 0), of_sum(factor, 1)};
#pragma unroll
    for (int i = 0; i < 2 * PANELS; i++) {
        const float *pair = &total[i / 2][i % 2 * 2];
        uint32_t columns = transpose_matrix(pack_bf16(pair[0] * factors[0], pair[1] * factors[1]));
        int col = (tile.part * PANELS + i / 2) * PANEL + thread_row(i % 2) / 8 * 8 + pair_col(0);
        if (line.present && col < a.out.cols)
            *reinterpret_cast<uint32_t *>(element(a.out, line.row, line.head, col)) = columns;
    }
}

template <typename W, int PARTS>
__global__ __cluster_dims__(PARTS)
    __maxnreg__(REGISTERS) void decode_kernel(const __grid_constant__ Attention a, int group,
                                              int chunk_blocks) {
    let_next_kernel_start();
    const Layout &layout = a.layout;
    int row = layout.first_query + blockIdx.x / PARTS;
    Segment segment = layout.segments[layout.max_rows == 1 ? row : layout.segment_of_row[row]];
    auto &shared = shared_memory<Shared<W, PARTS>>();
    shared.init();
    RowTile tile(a, row, segment, PARTS);
    int role = warpgroup_index(), first_col = tile.part * shared.PANELS * PANEL;
    if (role >= KEY_LOADER) {
        shrink_registers<LOADER_REGISTERS>();
        Tensor values = tensor_cols(a.values, first_col, a.values.cols - first_col);
        if (role == KEY_LOADER)
            load_blocks(shared.keys, a.keys, tile, tile.part, PARTS);
        else if (!shared.ONE_RING)
            load_blocks(shared.values(), values, tile, 0, 1);
    } else {
        grow_registers<MOST_REGISTERS>();
        if (role == SCORER)
            score_blocks(shared, a, tile, tile.line(a, group));
        else
            sum_values(shared, a, tile, tile.line(a, group), chunk_blocks);
    }
}

// Whether all the parts run at once. A cluster must lie within one GPC, which leaves some multiprocessors
// out.
bool has_room(const CudaBackend &gpu, dim3 tiles, int parts) {
    return int64_t(tiles.x) * tiles.y * tiles.z * parts <= gpu.multiprocessors * (parts > 1 ? 7 : 8) / 8;
}

// In the most parts that have room, except that two of a latent tile would each load as much as one.
template <typename W, int PARTS = W::VALUE>
void launch_in_parts(CudaBackend &gpu, const Attention &a, dim3 tiles) {
    constexpr int FEWER = W::LATENT && PARTS == 4 ? 1 : PARTS / 2;
    if constexpr (FEWER > 0)
        if (!has_room(gpu, tiles, PARTS)) return launch_in_parts<W, FEWER>(gpu, a, tiles);
    launch_overlapped(gpu, "attention", decode_kernel<W, PARTS>, dim3(tiles.x * PARTS, tiles.y, tiles.z),
                      ROLES * WARPGROUP, sizeof(Shared<W, PARTS>), a, a.queries.heads / a.keys.heads,
                      has_ordinary_heads(a) ? ATTENTION_CHUNK / PANEL : 1 << 30);
}

} // namespace

bool decode_attention(CudaBackend &gpu, const Attention &a) {
    const Layout &layout = a.layout;
    int group = a.queries.heads / a.keys.heads, keys = a.window ? a.window : layout.max_keys;
    dim3 tiles(a.queries.rows - layout.first_query, a.keys.heads, ceil_div(group, LINES));
    bool one_wave = has_room(gpu, tiles, 1);
    // The other kernels win by splitting many keys into chunks, or by loading them once for many lines.
    bool is_faster = has_ordinary_heads(a) ? one_wave && keys <= 2 * ATTENTION_CHUNK
                     : group <= LINES      ? one_wave || layout.max_rows == 1
                                           : has_room(gpu, tiles, 4);
    if (layout.viewers_end || !is_faster) return false;
    with_width(max(a.keys.cols, a.values.cols),
               [&](auto width) { launch_in_parts<decltype(width)>(gpu, a, tiles); });
    return true;
}

} // namespace hopper
