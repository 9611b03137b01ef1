// The router: a warp picks each token's experts, and a counting sort orders the picks by expert.
#include <algorithm>

#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/ptx.cuh"
#include "kernels/cuda/threshold.cuh"

namespace {

constexpr int BATCH = 32; // tokens in a thread block, so that those which picked an expert fit one word
constexpr int PICKING_WARPS = 8; // of a block, so that they fit one byte
constexpr int FEW_TOKENS = 16, FEW_BATCHES = 32;
constexpr int THREADS = 32 * BATCH, MAX_EXPERTS = THREADS;

// One expert's picks: in this block's batch, in earlier ones, and in all.
struct Count {
    uint32_t pickers, earlier, total;
};

// The counting sort's scratch, both [batches, experts].
struct Tally {
    uint32_t *pickers; // bit t: token t of the batch picked the expert
    uint32_t *earlier; // its picks in earlier batches; a last row holds its total. Null for few batches.

    // There is a block for each batch.
    __device__ Count count(int expert, int experts) const {
        Count count = {pickers[blockIdx.x * experts + expert]};
        if (earlier)
            return {count.pickers, earlier[blockIdx.x * experts + expert],
                    earlier[gridDim.x * experts + expert]};
#pragma unroll 8
        for (int batch = 0; batch < gridDim.x; batch++) {
            if (batch == blockIdx.x) count.earlier = count.total;
            count.total += __popc(pickers[batch * experts + expert]);
        }
        return count;
    }
};

// One token's scores. Its whole warp makes them.
struct Scores {
    const float *logits;
    bool softmax;
    float log_sum = 0;

    Scores() = default;
    __device__ Scores(const Router &router, const float *logits) : logits(logits), softmax(router.softmax) {
        if (!router.softmax) return;
        float largest = -INFINITY, sum = 0;
#pragma unroll 4
        for (int e = threadIdx.x % 32; e < router.experts; e += 32) largest = fmaxf(largest, logits[e]);
        largest = warp_reduce(largest, Max());
#pragma unroll 4
        for (int e = threadIdx.x % 32; e < router.experts; e += 32) sum += expf(logits[e] - largest);
        log_sum = largest + logf(warp_reduce(sum, Sum()));
    }

    __device__ float of(float logit) const {
        return softmax ? expf(logit - log_sum) : 1 / (1 + expf(-logit));
    }

    __device__ float operator[](int expert) const {
        return of(logits[expert]);
    }
};

// Scores are compared as ordered integers, so that even NaNs give distinct, valid picks. 0 means excluded.
__device__ uint32_t live_rank(float score) {
    return max(rank_of(score), 1u);
}

// Item 32 i + lane has ranks[i] of that lane. The warp finds the highest, the first if several tie, and then
// excludes it.
template <int PER_LANE>
__device__ int take_best(uint32_t (&ranks)[PER_LANE]) {
    uint32_t own = 0, index = ~0u, lane = threadIdx.x % 32;
#pragma unroll
    for (uint32_t rank : ranks) own = max(own, rank);
    uint32_t best = __reduce_max_sync(ALL_LANES, own);
#pragma unroll
    for (int i = 0; i < PER_LANE; i++) index = min(index, ranks[i] == best ? 32 * i + lane : ~0u);
    index = __reduce_min_sync(ALL_LANES, index);
#pragma unroll
    for (int i = 0; i < PER_LANE; i++) ranks[i] = 32 * i + lane == index ? 0 : ranks[i];
    return index;
}

// Excludes the experts outside the best groups. `room` is scratch space, with a float for each expert.
template <int PER_LANE>
__device__ void keep_best_groups(uint32_t (&ranks)[PER_LANE], const float (&biased)[PER_LANE],
                                 const Router &router, float *room) {
    int size = router.experts / router.groups, lane = threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < PER_LANE; i++)
        if (32 * i + lane < router.experts) room[32 * i + lane] = biased[i];
    __syncwarp();
    uint32_t group_ranks[PER_LANE], kept = 0;
#pragma unroll
    for (int i = 0; i < PER_LANE; i++) {
        int group = 32 * i + lane;
        float first = -INFINITY, second = -INFINITY;
#pragma unroll 1
        for (int e = group * size; group < router.groups && e < (group + 1) * size; e++) {
            second = fmaxf(second, fminf(first, room[e]));
            first = fmaxf(first, room[e]);
        }
        group_ranks[i] = group < router.groups ? live_rank(size > 1 ? first + second : first) : 0;
    }
#pragma unroll 1
    for (int k = 0; k < router.top_groups; k++) {
        unsigned first = take_best(group_ranks) * size;
#pragma unroll
        for (int i = 0; i < PER_LANE; i++) kept |= uint32_t(32 * i + lane - first < size) << i;
    }
#pragma unroll
    for (int i = 0; i < PER_LANE; i++) ranks[i] = kept >> i & 1 ? ranks[i] : 0;
    __syncwarp();
}

// A token's picks, seen by its warp.
struct Picks {
    Scores scores;
    const int32_t *experts;
    int count;

    __device__ float score(int k) const {
        return scores[experts[k]];
    }

    template <typename Term>
    __device__ float sum(Term term) const {
        float total = 0;
        for (int k = threadIdx.x % 32; k < count; k += 32) total += term(k);
        return warp_reduce(total, Sum());
    }

    __device__ float divisor(const Router &router) const {
        return router.normalize ? sum([&](int k) { return score(k); }) + 1e-20f : 1;
    }
};

// All that a block can do before the logits are there. It then waits for them. A warp may have no token.
__device__ void prepare_picks(uint32_t *pickers, const Router &router, int token) {
    for (int e = threadIdx.x; e < router.experts; e += blockDim.x) {
        if (router.bias) prefetch(router.bias + e);
        pickers[e] = 0;
    }
    if (router.forced && token >= 0) prefetch(router.forced + int64_t(token) * router.top_k);
    __syncthreads();
    overlap_launch();
}

// A warp picks for its token, and sets its bit in the block's `pickers`. The result is in shared memory.
// The work is one warp's chain of instructions, so each lane's experts stay in its registers.
template <int PER_LANE>
__device__ Picks pick_experts(uint32_t *pickers, const Routing &routing, const Tensor &all_logits,
                              const Router &router, int token) {
    extern __shared__ float memory[]; // for each warp: [experts], and [top_k] picks
    int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    float *room = memory + warp * (router.experts + router.top_k);
    int32_t *experts = reinterpret_cast<int32_t *>(room + router.experts);
    int64_t first_pick = (int64_t)token * router.top_k;
    bool is_forced = router.forced && router.forced[first_pick] >= 0;

    float logits[PER_LANE], biased[PER_LANE];
#pragma unroll
    for (int i = 0; i < PER_LANE; i++) {
        int e = min(32 * i + lane, router.experts - 1);
        logits[i] = element<float>(all_logits, token)[e], biased[i] = router.bias ? router.bias[e] : 0;
    }
    auto keep_logits = [&] {
#pragma unroll
        for (int i = 0; i < PER_LANE; i++)
            if (32 * i + lane < router.experts) room[32 * i + lane] = logits[i];
        __syncwarp();
    };
    keep_logits();
    Scores scores(router, room);
    uint32_t ranks[PER_LANE];
#pragma unroll
    for (int i = 0; i < PER_LANE; i++) {
        biased[i] += scores.of(logits[i]);
        ranks[i] = 32 * i + lane < router.experts ? live_rank(biased[i]) : 0;
    }
    if (router.groups > 1) {
        __syncwarp();
        keep_best_groups(ranks, biased, router, room);
        keep_logits();
    }
#pragma unroll 1
    for (int k = 0; k < router.top_k; k++) {
        int best = take_best(ranks);
        if (lane == k % 32) experts[k] = best;
    }
    for (int k = lane; k < router.top_k; k += 32) {
        if (is_forced) experts[k] = router.forced[first_pick + k];
        routing.experts[first_pick + k] = experts[k];
        atomicOr(&pickers[experts[k]], 1u << warp);
    }
    return {scores, experts, router.top_k};
}

// A warp's work is bound by issuing instructions, so blocks are small. Each writes a byte of the pickers.
template <int PER_LANE>
__global__ __launch_bounds__(32 * PICKING_WARPS) void pick_experts_kernel(Routing routing, Tensor logits,
                                                                          Router router, Tally tally) {
    __shared__ uint32_t pickers[32 * PER_LANE];
    int token = blockIdx.x * PICKING_WARPS + threadIdx.x / 32;
    prepare_picks(pickers, router, token < logits.rows ? token : -1);
    if (token < logits.rows) pick_experts<PER_LANE>(pickers, routing, logits, router, token);
    __syncthreads();
    constexpr int PARTS = BATCH / PICKING_WARPS;
    auto *bytes = reinterpret_cast<uint8_t *>(tally.pickers + blockIdx.x / PARTS * router.experts);
    for (int e = threadIdx.x; e < router.experts; e += blockDim.x)
        bytes[PARTS * e + blockIdx.x % PARTS] = pickers[e];
}

// One warp for each expert.
__global__ void count_picks_kernel(Tally tally, int batches) {
    int expert = blockIdx.x, experts = gridDim.x, total = 0;
    for (int first = 0; first <= batches; first += 32) {
        int batch = first + threadIdx.x;
        int picks = batch < batches ? __popc(tally.pickers[batch * experts + expert]) : 0;
        int running = warp_running_sum(picks);
        if (batch <= batches) tally.earlier[batch * experts + expert] = total + running - picks;
        total += __shfl_sync(ALL_LANES, running, 31);
    }
}

// Where the rows of a block's picks go.
struct Places {
    Count counts[MAX_EXPERTS];
    int32_t first_rows[MAX_EXPERTS];

    // Thread e passes expert e's count.
    __device__ void find(const Routing &routing, const Router &router, Count count) {
        counts[threadIdx.x] = count;
        __syncthreads();
        int place = threadIdx.x, expert = place + router.first_held; // the held ones come first
        if (expert >= router.experts) expert -= router.experts;
        uint32_t total = place < router.experts ? counts[expert].total : 0;
        uint32_t running = warp_running_sum(total);
        uint32_t end = sum_of_earlier_warps(__shfl_sync(ALL_LANES, running, 31)) + running;
        if (place < router.experts) {
            first_rows[expert] = end - total + counts[expert].earlier;
            if (blockIdx.x == 0) routing.row_starts[place + 1] = end;
            if (blockIdx.x == 0 && place + 1 == router.held) routing.held_rows[1] = end;
        }
        if (blockIdx.x == 0 && place == 0) routing.row_starts[0] = routing.held_rows[0] = 0;
        __syncthreads();
    }

    __device__ void write(const Routing &routing, const Router &router, const Picks &picks, int token) const {
        float divisor = picks.divisor(router);
        for (int k = threadIdx.x % 32; k < router.top_k; k += 32) {
            int e = picks.experts[k],
                row = first_rows[e] + __popc(counts[e].pickers & ((1u << threadIdx.x / 32) - 1));
            bool held = e >= router.first_held && e < router.first_held + router.held;
            routing.row_of_pick[(int64_t)token * router.top_k + k] = held ? row : -1;
            routing.token_of_row[row] = held ? token : -1;
            routing.row_weights[row] = held ? router.scale * picks.score(k) / divisor : -1;
        }
    }
};

__device__ Picks stored_picks(const Routing &routing, const Tensor &logits, const Router &router, int token) {
    return {Scores(router, element<float>(logits, token)), routing.experts + (int64_t)token * router.top_k,
            router.top_k};
}

__global__ __launch_bounds__(THREADS) void place_picks_kernel(Routing routing, Tensor logits, Router router,
                                                              Tally tally) {
    __shared__ Places places;
    Count count = {};
    int token = blockIdx.x * BATCH + threadIdx.x / 32;
    overlap_launch();
    if (threadIdx.x < router.experts) count = tally.count(threadIdx.x, router.experts);
    Picks picks;
    if (token < logits.rows) picks = stored_picks(routing, logits, router, token);
    places.find(routing, router, count);
    if (token < logits.rows) places.write(routing, router, picks, token);
}

// Both steps, for the tokens of one block.
template <int PER_LANE>
__global__ __launch_bounds__(32 * std::max(PER_LANE, FEW_TOKENS),
                             1) void route_few_kernel(Routing routing, Tensor logits, Router router) {
    __shared__ Places places;
    __shared__ uint32_t pickers[32 * PER_LANE];
    int token = threadIdx.x / 32;
    prepare_picks(pickers, router, token < logits.rows ? token : -1);
    Picks picks;
    if (token < logits.rows) picks = pick_experts<PER_LANE>(pickers, routing, logits, router, token);
    __syncthreads();
    uint32_t own = threadIdx.x < router.experts ? pickers[threadIdx.x] : 0;
    places.find(routing, router, {own, 0, uint32_t(__popc(own))});
    if (token < logits.rows) places.write(routing, router, picks, token);
}

template <int PER_LANE>
void launch_route(CudaBackend &gpu, const Routing &routing, const Tensor &logits, const Router &router) {
    size_t warp_bytes = (router.experts + router.top_k) * sizeof(float);
    if (logits.rows <= FEW_TOKENS)
        return launch_overlapped(gpu, "route", route_few_kernel<PER_LANE>, 1,
                                 32 * max(logits.rows, ceil_div(router.experts, 32)),
                                 logits.rows * warp_bytes, routing, logits, router);
    int batches = ceil_div(logits.rows, BATCH);
    size_t words = (size_t)(batches + 1) * router.experts;
    auto *scratch = static_cast<uint32_t *>(gpu.scratch(2 * words * sizeof(uint32_t)));
    if (!scratch) return;
    Tally tally = {scratch, batches > FEW_BATCHES ? scratch + words : nullptr};
    launch_overlapped(gpu, "route", pick_experts_kernel<PER_LANE>, batches * (BATCH / PICKING_WARPS),
                      32 * PICKING_WARPS, PICKING_WARPS * warp_bytes, routing, logits, router, tally);
    if (tally.earlier)
        launch(gpu, "route's count", count_picks_kernel, router.experts, 32, 0, tally, batches);
    launch_overlapped(gpu, "route's sort", place_picks_kernel, batches, THREADS, 0, routing, logits, router,
                      tally);
}

void route(Backend *backend, const Routing *routing, Tensor logits, const Router *router) {
    CudaBackend &gpu = cuda(backend);
    if (router->experts > MAX_EXPERTS)
        return gpu.fail("route: %d experts are too many (at most %d)", router->experts, MAX_EXPERTS);
    (router->experts <= 4 * 32   ? launch_route<4>
     : router->experts <= 8 * 32 ? launch_route<8>
                                 : launch_route<MAX_EXPERTS / 32>)(gpu, *routing, logits, *router);
}

__global__ __launch_bounds__(THREADS) void route_backward_kernel(Tensor d_logits, const float *d_row_weights,
                                                                 Routing routing, Tensor logits,
                                                                 Router router) {
    int token = blockIdx.x * BATCH + threadIdx.x / 32, lane = threadIdx.x % 32;
    if (token >= logits.rows) return;
    int64_t first_pick = (int64_t)token * router.top_k;
    Picks picks = stored_picks(routing, logits, router, token);
    auto d_weight = [&](int k) {
        int row = routing.row_of_pick[first_pick + k];
        return row >= 0 ? d_row_weights[row] : 0;
    };
    float divisor = picks.divisor(router);
    float mean = router.normalize || router.softmax
                     ? picks.sum([&](int k) { return d_weight(k) * picks.score(k); }) / divisor
                     : 0;

    bf16 *d_row = element(d_logits, token);
    for (int e = lane; e < router.experts; e += 32)
        d_row[e] = router.softmax && !router.normalize ? -router.scale * mean * picks.scores[e] : 0;
    __syncwarp();
    for (int k = lane; k < router.top_k; k += 32) {
        float score = picks.score(k);
        d_row[picks.experts[k]] =
            router.scale * (d_weight(k) - mean) / divisor * score * (router.softmax ? 1 : 1 - score);
    }
}

void route_backward(Backend *backend, Tensor d_logits, const float *d_row_weights, const Routing *routing,
                    Tensor logits, const Router *router) {
    launch(cuda(backend), "route_backward", route_backward_kernel, ceil_div(logits.rows, BATCH), THREADS, 0,
           d_logits, d_row_weights, *routing, logits, *router);
}

} // namespace

void cuda_add_routing_ops(BackendOps &ops) {
    ops.route = route;
    ops.route_backward = route_backward;
}
