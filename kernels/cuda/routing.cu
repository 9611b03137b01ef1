// The router: a warp picks each token's experts, and a counting sort orders the picks by expert.
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/ptx.cuh"
#include "kernels/cuda/threshold.cuh"

namespace {

constexpr int BATCH = 32;       // tokens in a thread block, so that those which picked an expert fit one word
constexpr int SHORT_BATCH = 16; // where latency counts
constexpr int THREADS = 32 * BATCH, MAX_EXPERTS = THREADS;

// The counting sort's scratch, both [batches, experts].
struct Tally {
    uint32_t *pickers; // bit t: token t of the batch picked the expert
    uint32_t *earlier; // its picks in earlier batches; a last row holds its total
};

// One token's scores. Its whole warp makes them.
struct Scores {
    const Router &router;
    const float *logits;
    float log_sum = 0;

    __device__ Scores(const Router &router, const Tensor &all, int token)
        : router(router), logits(element<float>(all, token)) {
        if (!router.softmax) return;
        float largest = -INFINITY, sum = 0;
        for (int e = threadIdx.x % 32; e < router.experts; e += 32) largest = fmaxf(largest, logits[e]);
        largest = warp_reduce(largest, Max());
        for (int e = threadIdx.x % 32; e < router.experts; e += 32) sum += expf(logits[e] - largest);
        log_sum = largest + logf(warp_reduce(sum, Sum()));
    }

    __device__ float operator[](int expert) const {
        return router.softmax ? expf(logits[expert] - log_sum) : 1 / (1 + expf(-logits[expert]));
    }

    __device__ float biased(int expert) const {
        return (*this)[expert] + (router.bias ? router.bias[expert] : 0);
    }
};

// Ranks stand in for scores, so that even NaNs give distinct, valid picks. Rank 0 is out of the running.
__device__ uint32_t live_rank(float score) {
    return max(rank_of(score), 1u);
}

// The warp finds the highest of `count` ranks, the first if several tie, and takes it out of the running.
__device__ int take_best(uint32_t *ranks, int count) {
    uint32_t best = 0, index = 0;
    for (int i = threadIdx.x % 32; i < count; i += 32)
        if (ranks[i] > best) best = ranks[index = i];
    index = __reduce_min_sync(ALL_LANES, best == __reduce_max_sync(ALL_LANES, best) ? index : ~0u);
    __syncwarp();
    if (threadIdx.x % 32 == 0) ranks[index] = 0;
    __syncwarp();
    return index;
}

// Leaves rank 0 for the groups that the token may pick from.
__device__ void choose_groups(uint32_t *group_ranks, const Scores &scores, const Router &router) {
    int size = router.experts / router.groups;
    for (int group = threadIdx.x % 32; group < router.groups; group += 32) {
        float first = -INFINITY, second = -INFINITY;
        for (int e = group * size; e < (group + 1) * size; e++) {
            float score = scores.biased(e);
            second = fmaxf(second, fminf(first, score));
            first = fmaxf(first, score);
        }
        group_ranks[group] = live_rank(size > 1 ? first + second : first);
    }
    __syncwarp();
    for (int i = 0; i < router.top_groups; i++) take_best(group_ranks, router.groups);
}

// The block's `batch` tokens pick. Thread e gets expert e's word of Tally::pickers.
__device__ uint32_t pick_experts(const Routing &routing, const Tensor &logits, const Router &router,
                                 int batch) {
    __shared__ uint32_t pickers[MAX_EXPERTS];
    extern __shared__ uint32_t all_ranks[]; // [batch, experts + groups]
    int warp = threadIdx.x / 32, lane = threadIdx.x % 32, token = blockIdx.x * batch + warp;
    pickers[threadIdx.x] = 0;
    __syncthreads();

    if (warp < batch && token < logits.rows) {
        Scores scores(router, logits, token);
        uint32_t *ranks = all_ranks + warp * (router.experts + router.groups),
                 *group_ranks = ranks + router.experts;
        if (router.groups > 1) choose_groups(group_ranks, scores, router);
#pragma unroll 4
        for (int e = lane; e < router.experts; e += 32) {
            bool barred = router.groups > 1 && group_ranks[e / (router.experts / router.groups)];
            ranks[e] = barred ? 0 : live_rank(scores.biased(e));
        }
        int64_t first_pick = (int64_t)token * router.top_k;
        bool is_forced = router.forced && router.forced[first_pick] >= 0;
        for (int k = 0, own = 0; k < router.top_k; k++) { // each lane keeps a pick, and they store together
            int best = take_best(ranks, router.experts);
            if (lane == k % 32) own = best;
            if ((k % 32 < 31 && k + 1 < router.top_k) || lane > k % 32) continue;
            int64_t pick = first_pick + k - k % 32 + lane;
            int expert = routing.experts[pick] = is_forced ? router.forced[pick] : own;
            atomicOr(&pickers[expert], 1u << warp);
        }
    }
    __syncthreads();
    return pickers[threadIdx.x];
}

__global__ __launch_bounds__(THREADS) void pick_experts_kernel(Routing routing, Tensor logits, Router router,
                                                               Tally tally) {
    uint32_t pickers = pick_experts(routing, logits, router, BATCH);
    if (threadIdx.x < router.experts) tally.pickers[blockIdx.x * router.experts + threadIdx.x] = pickers;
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

// One expert's picks: in this block's batch, in earlier ones, and in all.
struct Count {
    uint32_t pickers, earlier, total;
};

// Thread e passes expert e's count.
__device__ void place_picks(const Routing &routing, const Tensor &logits, const Router &router, int batch,
                            Count count) {
    __shared__ Count counts[MAX_EXPERTS];
    __shared__ int32_t first_rows[MAX_EXPERTS]; // of this batch's picks
    counts[threadIdx.x] = count;
    __syncthreads();
    int place = threadIdx.x,
        expert = (place + router.first_held) % router.experts; // the held ones come first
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

    int warp = threadIdx.x / 32, token = blockIdx.x * batch + warp;
    if (warp >= batch || token >= logits.rows) return;
    int64_t first_pick = (int64_t)token * router.top_k;
    Picks picks = {Scores(router, logits, token), routing.experts + first_pick, router.top_k};
    float divisor = picks.divisor(router);
    for (int k = threadIdx.x % 32; k < router.top_k; k += 32) {
        int e = picks.experts[k], row = first_rows[e] + __popc(counts[e].pickers & ((1u << warp) - 1));
        bool held = e >= router.first_held && e < router.first_held + router.held;
        routing.row_of_pick[first_pick + k] = held ? row : -1;
        routing.token_of_row[row] = held ? token : -1;
        routing.row_weights[row] = held ? router.scale * picks.score(k) / divisor : -1;
    }
}

__global__ __launch_bounds__(THREADS) void place_picks_kernel(Routing routing, Tensor logits, Router router,
                                                              Tally tally) {
    Count count = {};
    int at = blockIdx.x * router.experts + threadIdx.x;
    if (threadIdx.x < router.experts)
        count = {tally.pickers[at], tally.earlier[at],
                 tally.earlier[gridDim.x * router.experts + threadIdx.x]};
    place_picks(routing, logits, router, BATCH, count);
}

// The grid is small enough to be resident at once.
__device__ void wait_for_other_blocks(Counters &counters) {
    __syncthreads();
    if (threadIdx.x == 0) {
        add_release(&counters.routers_arrived, 1);
        while (load_acquire(&counters.routers_arrived) < gridDim.x) {
        }
    }
    __syncthreads();
    if (threadIdx.x == blockDim.x - 1 && atomicInc(&counters.routers_left, gridDim.x - 1) == gridDim.x - 1)
        counters.routers_arrived = 0;
}

// All three steps, for few tokens. Each block counts for itself.
__global__ __launch_bounds__(THREADS) void route_few_kernel(Routing routing, Tensor logits, Router router,
                                                            Tally tally, Counters *counters) {
    bool has_expert = threadIdx.x < router.experts;
    if (has_expert && router.bias) prefetch(router.bias + threadIdx.x);
    overlap_launch();
    Count count = {pick_experts(routing, logits, router, SHORT_BATCH)};
    count.total = __popc(count.pickers);
    if (gridDim.x > 1) {
        if (has_expert) tally.pickers[blockIdx.x * router.experts + threadIdx.x] = count.pickers;
        wait_for_other_blocks(*counters);
        count.total = 0;
#pragma unroll 8
        for (int batch = 0; batch < (has_expert ? gridDim.x : 0); batch++) {
            if (batch == blockIdx.x) count.earlier = count.total;
            count.total += __popc(__ldcg(&tally.pickers[batch * router.experts + threadIdx.x]));
        }
    }
    place_picks(routing, logits, router, SHORT_BATCH, count);
}

void route(Backend *backend, const Routing *routing, Tensor logits, const Router *router) {
    CudaBackend &gpu = cuda(backend);
    if (router->experts > MAX_EXPERTS)
        return gpu.fail("route: %d experts are too many (at most %d)", router->experts, MAX_EXPERTS);
    bool is_few = logits.rows <= SHORT_BATCH * gpu.multiprocessors / 2;
    int batch = is_few ? SHORT_BATCH : BATCH, batches = ceil_div(logits.rows, batch);
    size_t words = (size_t)(batches + 1) * router->experts;
    auto *scratch = static_cast<uint32_t *>(gpu.scratch(2 * words * sizeof(uint32_t)));
    if (!scratch) return;
    Tally tally = {scratch, scratch + words};
    size_t rank_bytes = batch * (router->experts + router->groups) * sizeof(uint32_t);
    if (is_few)
        return launch_overlapped(gpu, "route", route_few_kernel, batches,
                                 32 * max(SHORT_BATCH, ceil_div(router->experts, 32)), rank_bytes, *routing,
                                 logits, *router, tally, gpu.counters);
    launch(gpu, "route", pick_experts_kernel, batches, THREADS, rank_bytes, *routing, logits, *router, tally);
    launch(gpu, "route's count", count_picks_kernel, router->experts, 32, 0, tally, batches);
    launch(gpu, "route's sort", place_picks_kernel, batches, THREADS, 0, *routing, logits, *router, tally);
}

__global__ __launch_bounds__(THREADS) void route_backward_kernel(Tensor d_logits, const float *d_row_weights,
                                                                 Routing routing, Tensor logits,
                                                                 Router router) {
    int token = blockIdx.x * BATCH + threadIdx.x / 32, lane = threadIdx.x % 32;
    if (token >= logits.rows) return;
    int64_t first_pick = (int64_t)token * router.top_k;
    Picks picks = {Scores(router, logits, token), routing.experts + first_pick, router.top_k};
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
