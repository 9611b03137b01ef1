// Attention's forward pass for ordinary heads.
//
// A line meets its keys in chunks. Each chunk has a softmax of its own, and their results are merged in
// order. Training and prefill merge as they go. In decoding each chunk is a task, which serves all the
// samples that share its pages, and a second kernel merges. The arithmetic is the same, and so are the bits.
#include "kernels/cuda/hopper/gqa_tasks.cuh"
#include "kernels/cuda/threshold.cuh"

namespace hopper {
namespace {

constexpr int CHUNK = ATTENTION_CHUNK; // keys
constexpr int MAX_SEGMENTS = 2048;     // to divide into chunks

// Each chunk's result for each line: [rows, heads, count].
struct Chunks {
    int count;
    float2 *softmaxes; // peak and sum
    float *outs;       // and then the columns, in whole panels
};

// Lists a decoding step's chunks. A segment computes its own last chunk. Leading chunks whose pages it shares
// with the segment before are computed by that segment's task.
struct ChunkList {
    int followed[MAX_SEGMENTS];                // the chunks that it leaves
    int ends[MAX_SEGMENTS];                    // a running count of the others, within each 32 segments
    uint32_t new_prompts[MAX_SEGMENTS / WARP]; // bit s: segment s shares no chunk with the one before

    static __device__ int last_chunk(const Segment &segment) {
        return max(segment.first_position + segment.rows - 1, 0) / CHUNK;
    }

    // A task has room for `band` segments.
    __device__ void count(const Layout &layout, int band) {
        int segments = layout.segment_count, padded = ceil_div(segments, WARP) * WARP;
        for (int s = threadIdx.x; s < padded; s += RING_THREADS) {
            Segment own = s < segments ? layout.segments[s] : Segment{};
            int before = s > 0 && s < segments ? layout.segments[s - 1].first_position : 0;
            followed[s] = min(own.shared_keys, min(own.first_position, before)) / CHUNK;
            ends[s] = last_chunk(own);
            uint32_t word = __ballot_sync(ALL_LANES, followed[s] == 0);
            if (s % WARP == 0) new_prompts[s / WARP] = word;
        }
        __syncthreads();
        for (int s = threadIdx.x; s < padded; s += RING_THREADS) {
            int word = s / WARP;
            uint32_t bits = new_prompts[word] & ((2u << s % WARP) - 1);
            while (!bits) bits = new_prompts[--word];
            int first_sample = word * WARP + 31 - __clz(bits);
            if ((s - first_sample) % band == 0) followed[s] = 0;
            ends[s] = warp_running_sum(ends[s] - followed[s]);
        }
        __syncthreads();
    }

    // Chunks that aren't a segment's last. They are all equally long.
    __device__ int whole_chunks(const Layout &layout) const {
        int total = 0;
        for (int s = 0; s < layout.segment_count; s += WARP) total += ends[s + WARP - 1];
        return total;
    }

    __device__ Task whole_chunk(const Layout &layout, int index) const {
        int s = 0;
        for (; index >= ends[s + WARP - 1]; s += WARP) index -= ends[s + WARP - 1];
        for (int step = WARP / 2; step > 0; step /= 2)
            if (index >= ends[s + step - 1]) s += step;
        Segment first = layout.segments[s];
        int chunk = last_chunk(first) - (ends[s] - index), end = s + 1;
        while (end < layout.segment_count && followed[end] > chunk) end++;
        Segment last = layout.segments[end - 1];
        // If it has followers, the first segment starts after the chunk, and so its offset serves them all.
        Piece piece = {0, first.first_row, last.first_row + last.rows, first.first_page,
                       first.first_position - first.first_row};
        return {piece, 0, chunk * CHUNK, (chunk + 1) * CHUNK};
    }

    static __device__ Task last_chunk_of(const Segment &segment) {
        Piece piece = {0, segment.first_row, segment.first_row + segment.rows, segment.first_page,
                       segment.first_position - segment.first_row};
        return {piece, 0, last_chunk(segment) * CHUNK, segment.first_position + segment.rows};
    }

    __device__ int deal(TaskList &list, const Attention &a, TaskShape shape) {
        const Layout &layout = a.layout;
        count(layout, shape.rows() / layout.max_rows);
        int whole = whole_chunks(layout);
        return list.deal((whole + layout.segment_count) * a.keys.heads, [&](int index) {
            int place = index / a.keys.heads;
            Task task =
                place < whole ? whole_chunk(layout, place) : last_chunk_of(layout.segments[place - whole]);
            task.key_head = index % a.keys.heads;
            return task;
        });
    }
};

template <int PANELS>
struct Shared {
    TaskRing<PANELS> ring;
    TaskList list;
    ChunkList chunks;
};

// Takes a warpgroup's lines through blocks [block, end_block). The tensor cores sum one block's values while
// the next block's softmax is worked out.
template <int PANELS>
__device__ void attend_chunk(Sums (&out)[PANELS], RunningSoftmax &softmax,
                             typename TaskRing<PANELS>::Cursor &stages, Operand (&queries)[PANELS],
                             const int (&visible)[2], int block, int end_block, const Attention &a) {
    softmax = {};
    float scale = a.scale * LOG2_E;
    Sums scores;
    Operand weights;
    float factors[2];
    int current = stages.take();
    begin_matmuls(queries);
    multiply_transposed<PANELS>(scores, queries, stages[current][0]);
    finish_matmuls(scores);
    hide_keys(scores, block, visible, a.window);
    softmax.add(weights, factors, scores, scale);
#pragma unroll
    for (int i = 0; i < PANELS * 2 * PAIRS; i++) out[i / (2 * PAIRS)][i % (2 * PAIRS)] = 0;

    while (++block < end_block) {
        int next = stages.take();
        begin_matmuls(out, weights);
        multiply_transposed<PANELS>(scores, queries, stages[next][0]);
        commit_matmuls();
        multiply<PANELS>(out, weights, stages[current][1]);
        commit_matmuls();
        await_matmuls<1>(scores);
        hide_keys(scores, block, visible, a.window);
        softmax.add(factors, scores, scale);
        finish_first(softmax.sum[0] + softmax.sum[1]);
        await_matmuls(out, weights);
        stages.free(current);
        current = next;
        rescale(out, factors);
        round_to(weights, scores);
    }
    begin_matmuls(out, weights);
    multiply<PANELS>(out, weights, stages[current][1]);
    finish_matmuls(out, weights);
    stages.free(current);
#pragma unroll
    for (float &sum : softmax.sum) sum = row_reduce(sum, Sum());
}

template <int PANELS, bool ONE_CHUNK>
__device__ void attend(typename TaskRing<PANELS>::Cursor &stages, const Task &task, int half,
                       const Attention &a, TaskShape shape, const Chunks &chunks) {
    Operand queries[PANELS];
    take_lines(queries, stages, half);
    auto own_line = [&](int r) { return shape.line(task, half * PANEL + thread_row(r)); };
    int visible[2] = {shape.visible(task, half * PANEL + thread_row(0)),
                      shape.visible(task, half * PANEL + thread_row(1))};
    int first_block = warp_uniform(task.first_key / PANEL),
        end_block = warp_uniform(ceil_div(task.end_key, PANEL));
    Sums out[PANELS];
    RunningSoftmax softmax;

    if constexpr (ONE_CHUNK) {
        attend_chunk(out, softmax, stages, queries, visible, first_block, end_block, a);
#pragma unroll
        for (int r = 0; r < 2; r++) {
            Line line = own_line(r);
            if (!line.present) continue;
            int64_t index =
                ((int64_t)line.row * a.queries.heads + line.head) * chunks.count + task.first_key / CHUNK;
            if (threadIdx.x % 4 == 0) chunks.softmaxes[index] = {softmax.peak[r], softmax.sum[r]};
            store_row_pairs(chunks.outs + index * PANELS * PANEL, r, out);
        }
    } else {
        Sums total[PANELS] = {};
        Merged merged[2];
        for (int block = first_block, next; block < end_block; block = next) {
            next = (block | (CHUNK / PANEL - 1)) + 1; // a window may start within a chunk
            attend_chunk(out, softmax, stages, queries, visible, block, min(next, end_block), a);
#pragma unroll
            for (int r = 0; r < 2; r++) merged[r].add(softmax.peak[r], softmax.sum[r]);
#pragma unroll
            for (int i = 0; i < PANELS * 2 * PAIRS; i++) {
                int p = i / (2 * PAIRS), j = i % (2 * PAIRS);
                merged[i / 2 % 2].merge(total[p][j], out[p][j]);
            }
        }
        float factors[2];
#pragma unroll
        for (int r = 0; r < 2; r++)
            factors[r] = finish_line(a, own_line(r), merged[r].peak, merged[r].sum, threadIdx.x % 4 == 0);
        rescale(total, factors);
        Line line = shape.line(task, half * PANEL + stored_row());
        store_row(element(a.out, line.row, line.head), line.present ? a.out.cols : 0, total);
    }
}

template <int PANELS, bool BY_CHUNKS>
__global__ __launch_bounds__(RING_THREADS, 1) void gqa_kernel(const __grid_constant__ Attention a,
                                                              TaskShape shape, Bands bands, Chunks chunks) {
    let_next_kernel_start();
    Shared<PANELS> &shared = shared_memory<Shared<PANELS>>();
    shared.ring.init(READERS);
    int count = BY_CHUNKS ? shared.chunks.deal(shared.list, a, shape) : shared.list.deal_whole(a, bands);
    __syncthreads();
    if (warpgroup_index() == READERS) {
        shrink_registers<LOADER_REGISTERS>();
        load_tasks<PANELS>(shared.ring, shared.list, count, a, shape, a.queries);
    } else {
        grow_registers<READER_REGISTERS>();
        work_on_tasks<PANELS>(shared.ring, shared.list, count, shape, 1,
                              [&](auto &stages, const Task &task, int half) {
                                  attend<PANELS, BY_CHUNKS>(stages, task, half, a, shape, chunks);
                              });
    }
}

constexpr int MERGE_THREADS = 128;

// A thread for every four columns of each line.
template <int PANELS>
__global__ __launch_bounds__(MERGE_THREADS) void merge_chunks_kernel(const __grid_constant__ Attention a,
                                                                     Chunks chunks) {
    constexpr int LANES = PANELS * PANEL / 4, IN_FLIGHT = 8;
    let_next_kernel_start();
    int index = (blockIdx.x * MERGE_THREADS + threadIdx.x) / LANES, col = threadIdx.x % LANES * 4;
    Line line = {index / a.queries.heads, index % a.queries.heads, true};
    int count = line.row < a.queries.rows && col < a.out.cols ? a.layout.positions[line.row] / CHUNK + 1 : 0;
    wait_for_earlier_kernels();
    if (!count) return;

    const float2 *softmaxes = chunks.softmaxes + (int64_t)index * chunks.count;
    auto *outs = reinterpret_cast<const float4 *>(chunks.outs + col) + (int64_t)index * chunks.count * LANES;
    Merged merged;
    float4 total = {};
    for (int first = 0; first < count; first += IN_FLIGHT) {
        float2 softmax[IN_FLIGHT];
        float4 out[IN_FLIGHT];
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; i++)
            if (first + i < count)
                softmax[i] = __ldcg(softmaxes + first + i), out[i] = __ldcg(outs + (first + i) * LANES);
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; i++) {
            if (first + i >= count) break;
            merged.add(softmax[i].x, softmax[i].y);
            merged.merge(total.x, out[i].x), merged.merge(total.y, out[i].y);
            merged.merge(total.z, out[i].z), merged.merge(total.w, out[i].w);
        }
    }
    float factor = finish_line(a, line, merged.peak, merged.sum, col == 0);
    *reinterpret_cast<uint2 *>(element(a.out, line.row, line.head, col)) = {
        pack_bf16(total.x * factor, total.y * factor), pack_bf16(total.z * factor, total.w * factor)};
}

template <int PANELS>
void forward(CudaBackend &gpu, const Attention &a) {
    const Layout &layout = a.layout;
    TaskShape shape(a);
    Bands bands = query_bands(a, shape.rows());
    Chunks chunks = {ceil_div(layout.max_keys, CHUNK)};
    size_t lines = (size_t)a.queries.rows * a.queries.heads, results = lines * chunks.count;
    size_t bytes = results * (sizeof(float2) + PANELS * PANEL * sizeof(float));
    bool decoding = !layout.viewers_end && !layout.first_query && layout.max_rows <= shape.rows() &&
                    layout.segment_count <= MAX_SEGMENTS;
    if (!decoding || a.window || chunks.count == 1 || bytes > a.scratch.bytes)
        return launch_overlapped(gpu, "attention", gqa_kernel<PANELS, false>,
                                 task_blocks(gpu, (int64_t)bands.pieces(layout) * a.keys.heads), RING_THREADS,
                                 sizeof(Shared<PANELS>), a, shape, bands, chunks);

    chunks.outs = static_cast<float *>(a.scratch.memory);
    chunks.softmaxes = reinterpret_cast<float2 *>(chunks.outs + results * PANELS * PANEL);
    launch_overlapped(gpu, "attention over chunks", gqa_kernel<PANELS, true>,
                      task_blocks(gpu, (int64_t)layout.segment_count * chunks.count * a.keys.heads),
                      RING_THREADS, sizeof(Shared<PANELS>), a, shape, bands, chunks);
    launch_overlapped(gpu, "attention's merge of chunks", merge_chunks_kernel<PANELS>,
                      ceil_div<size_t>(lines * PANELS * PANEL / 4, MERGE_THREADS), MERGE_THREADS, 0, a,
                      chunks);
}

} // namespace

void gqa_forward(CudaBackend &gpu, const Attention &a) {
    (max(a.keys.cols, a.values.cols) <= PANEL ? forward<1> : forward<2>)(gpu, a);
}

} // namespace hopper
