// The output head: scores, their gradient and sampling.
//
// A warp reduces each part of a row of logits to its moments. The score follows from those, and a draw picks
// a part by its mass and reads only that one again.
#include <cfloat>

#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/threshold.cuh"

namespace {

constexpr int THREADS = SEARCH_THREADS;
constexpr int PART_RUNS = 4, PART_IDS = PART_RUNS * 8 * WARP;

__device__ int lane() {
    return threadIdx.x % WARP;
}

// One row of logits / temperature, with -infinity for the ids that aren't allowed.
struct Row {
    const float *logits;
    const uint32_t *allowed;
    int size;
    float coldness;

    __device__ Row(const Tensor &all, const Choices &choices, int row)
        : logits(element<float>(all, row)), allowed(nullptr), size(all.cols),
          coldness(1 / choices.rows[row].temperature) {
        int set = choices.rows[row].allowed_set;
        if (set >= 0) allowed = choices.allowed + (int64_t)set * ceil_div(size, 32);
    }

    __device__ bool allows(int id) const {
        return !allowed || allowed[id / 32] >> id % 32 & 1;
    }

    __device__ float operator[](int id) const {
        float value = __fmul_rn(logits[id], coldness);
        return allows(id) ? value : -INFINITY;
    }

    // From a multiple of 8. Ids past the end aren't allowed. With no branch, several can be in flight.
    __device__ Float8 eight(int first) const {
        int within = min(first, (size - 1) & ~7);
        Float8 values = load8(logits + within);
        uint32_t bits = allowed ? allowed[within / 32] >> within % 32 : ~0u;
        bits &= 0xFF >> min(max(first + 8 - size, 0), 8);
#pragma unroll
        for (int i = 0; i < 8; i++) values[i] = bits >> i & 1 ? __fmul_rn(values[i], coldness) : -INFINITY;
        return values;
    }

    __device__ int parts() const {
        return ceil_div(size, PART_IDS);
    }
};

// A lane's values of one part of a row.
struct Part {
    Float8 runs[PART_RUNS];

    __device__ Part(const Row &row, int part) {
#pragma unroll
        for (int r = 0; r < PART_RUNS; r++) runs[r] = row.eight(part * PART_IDS + 8 * (r * WARP + lane()));
    }

    template <typename Visit>
    __device__ void for_each(Visit visit) const {
#pragma unroll
        for (int i = 0; i < 8 * PART_RUNS; i++) visit(runs[i / 8][i % 8]);
    }
};

// With d = value - peak: the sums of exp(d) and of d exp(d).
struct Moments {
    float peak = -FLT_MAX, mass = 0, weighted = 0;

    __device__ void add(const Moments &lower) {
        float drop = lower.peak - peak, factor = __expf(drop), term = lower.mass * factor;
        mass += term;
        weighted += fmaf(term, fmaxf(drop, -FLT_MAX), lower.weighted * factor);
    }
};

// Over a warp. `for_each(visit)` calls visit(moments) on the lane's share.
template <typename ForEach>
__device__ Moments merge(ForEach for_each) {
    Moments all;
    for_each([&](Moments some) { all.peak = fmaxf(all.peak, some.peak); });
    all.peak = warp_reduce(all.peak, Max());
    for_each([&](Moments some) { all.add(some); });
    return {all.peak, warp_reduce(all.mass, Sum()), warp_reduce(all.weighted, Sum())};
}

// Of the values whose rank is at least `cut`.
__device__ Moments moments_of(const Part &part, uint32_t cut) {
    return merge([&](auto visit) {
        part.for_each([&](float value) { visit({rank_of(value) >= cut ? value : -INFINITY, 1, 0}); });
    });
}

__device__ Moments moments_of(const Row &row, const Moments *parts) {
    return merge([&](auto visit) {
        constexpr int AT_ONCE = 8;
#pragma unroll 1
        for (int first = lane(); first < row.parts(); first += AT_ONCE * WARP) {
#pragma unroll
            for (int k = 0; k < AT_ONCE; k++)
                visit(first + k * WARP < row.parts() ? parts[first + k * WARP] : Moments());
        }
    });
}

constexpr int PART_WARPS = 4;

// The grid is [rows, parts / PART_WARPS].
__global__ __launch_bounds__(PART_WARPS *WARP) void parts_kernel(Moments *parts, Tensor logits,
                                                                 Choices choices) {
    Row row(logits, choices, blockIdx.x);
    int part = blockIdx.y * PART_WARPS + threadIdx.x / WARP;
    overlap_launch();
    if (part >= row.parts()) return;
    Moments moments = moments_of(Part(row, part), 0);
    if (lane() == 0) parts[blockIdx.x * row.parts() + part] = moments;
}

// The lowest rank that top-k and then top-p keep. The moments become those of what is kept.
__device__ uint32_t apply_cuts(const Row &row, const Choice &choice, Moments *parts, Moments &kept) {
    uint32_t cut = 0;
    auto for_each_kept = [&](auto visit) { // and others of their parts
        for (int part = threadIdx.x / WARP; part < row.parts(); part += THREADS / WARP)
            if (rank_of(parts[part].peak) >= cut) Part(row, part).for_each(visit);
    };
    auto raise_cut = [&](Threshold threshold) {
        cut = max(cut, threshold.rank);
        for (int part = threadIdx.x / WARP; part < row.parts(); part += THREADS / WARP) {
            Moments left = rank_of(parts[part].peak) >= cut ? moments_of(Part(row, part), cut) : Moments();
            __syncwarp();
            if (lane() == 0) parts[part] = left;
        }
        __syncthreads();
        kept = moments_of(row, parts);
    };
    if (choice.top_k > 0 && choice.top_k < row.size) {
        auto peaks = [&](auto visit) {
            for (int part = threadIdx.x; part < row.parts(); part += THREADS)
                visit(rank_of(parts[part].peak), parts[part].mass > 0);
        };
        cut = find_threshold(choice.top_k, peaks).rank; // a lower bound, which rules out most parts
        raise_cut(find_threshold(choice.top_k, [&](auto visit) {
            for_each_kept(
                [&](float value) { visit(rank_of(value), value > -INFINITY && rank_of(value) >= cut); });
        }));
    }
    if (choice.top_p >= 1) return cut;

    constexpr float WHOLE = 1u << 31; // masses in fixed point
    float unit = WHOLE / kept.mass;
    raise_cut(find_threshold(max(__float2uint_ru(choice.top_p * WHOLE), 1u), [&](auto visit) {
        for_each_kept([&](float value) {
            visit(rank_of(value),
                  rank_of(value) >= cut ? __float2uint_rn(__expf(value - kept.peak) * unit) : 0);
        });
    }));
    return cut;
}

// The first item at which the running mass exceeds `target`, which loses the mass before it. Each round, the
// warps weigh 32 runs of the items that are left and keep one. Rounding never leads to an item without mass.
template <typename Mass>
__device__ int find_quantile(int first, int end, float &target, Mass mass_of) {
    __shared__ float masses[WARP];
    int warp = threadIdx.x / WARP;
    while (end - first > 1) {
        int run = ceil_div(end - first, WARP), run_end = min(first + (warp + 1) * run, end);
        float mass = 0;
#pragma unroll 1
        for (int item = first + warp * run + lane(); item < run_end; item += WARP) mass += mass_of(item);
        mass = warp_reduce(mass, Sum());
        __syncthreads();
        if (lane() == 0) masses[warp] = mass;
        __syncthreads();

        float running = warp_running_sum(masses[lane()]);
        uint32_t possible = __ballot_sync(ALL_LANES, masses[lane()] > 0);
        uint32_t past = possible & __ballot_sync(ALL_LANES, running > target);
        int chosen = past ? __ffs(past) - 1 : 31 - __clz(possible | 1);
        if (chosen) target -= __shfl_sync(ALL_LANES, running, chosen - 1);
        first += chosen * run;
        end = min(first + run, end);
    }
    return first;
}

__device__ int draw(const Row &row, const Choice &choice, Moments *parts, Moments kept) {
    float target = 0;
    if (!(kept.mass > 0))
        return find_quantile(0, row.size, target, [&](int id) { return (float)row.allows(id); });
    uint32_t cut = apply_cuts(row, choice, parts, kept);
    target = choice.uniform * kept.mass;
    int first = PART_IDS * find_quantile(0, row.parts(), target, [&](int part) {
                    return parts[part].mass * __expf(parts[part].peak - kept.peak);
                });
    return find_quantile(first, min(first + PART_IDS, row.size), target, [&](int id) {
        float value = row[id];
        return rank_of(value) >= cut ? __expf(value - kept.peak) : 0;
    });
}

// Scoring and sampling are one kernel, so that they can't round differently. Scoring needs only a warp.
__global__ __launch_bounds__(THREADS) void score_kernel(Score *scores, Moments *parts, Tensor logits,
                                                        Choices choices, bool samples) {
    Row row(logits, choices, blockIdx.x);
    Choice choice = choices.rows[blockIdx.x];
    parts += blockIdx.x * row.parts();
    overlap_launch();
    Moments moments = moments_of(row, parts);
    int token = samples ? draw(row, choice, parts, moments) : choice.token;
    if (threadIdx.x) return;
    float log_mass = logf(moments.mass);
    scores[blockIdx.x] = {token, row[token] - moments.peak - log_mass,
                          log_mass - moments.weighted / moments.mass, moments.peak + log_mass};
}

constexpr int GRADIENT_THREADS = 256;

// The grid is [rows, runs of ids].
__global__ void score_gradient_kernel(Tensor d_logits, const ScoreGradient *gradients, const Score *scores,
                                      Tensor logits, Choices choices) {
    Row row(logits, choices, blockIdx.x);
    Score score = scores[blockIdx.x];
    ScoreGradient d = gradients[blockIdx.x];
    for (int first = 8 * (blockIdx.y * GRADIENT_THREADS + threadIdx.x); first < row.size;
         first += 8 * GRADIENT_THREADS * gridDim.y) {
        Float8 values = row.eight(first);
#pragma unroll
        for (int i = 0; i < 8; i++) {
            float logp = values[i] - score.log_sum, p = __expf(logp);
            float d_value =
                d.logp * ((first + i == score.token) - p) - d.entropy * p * (logp + score.entropy);
            values[i] = values[i] == -INFINITY ? 0 : d_value * row.coldness;
        }
        bf16 *target = element(d_logits, blockIdx.x, 0, first);
        if (first + 8 <= row.size) {
            store8(target, values);
            continue;
        }
#pragma unroll
        for (int i = 0; i < 8; i++)
            if (first + i < row.size) target[i] = values[i];
    }
}

// As on the CPU: u and v are the gradients, negated, and their entries at the token follow from the others.
__global__ __launch_bounds__(THREADS) void gradient_products_kernel(GradientProducts *products,
                                                                    const Score *scores, Tensor logits,
                                                                    Choices choices) {
    Row row(logits, choices, blockIdx.x);
    Score score = scores[blockIdx.x];
    float sum_u = 0, sum_v = 0, uu = 0, uv = 0, vv = 0;
#pragma unroll 2
    for (int first = 8 * threadIdx.x; first < row.size; first += 8 * THREADS) {
        Float8 values = row.eight(first);
#pragma unroll
        for (int i = 0; i < 8; i++) {
            float logp = values[i] - score.log_sum, u = first + i == score.token ? 0 : __expf(logp),
                  v = u == 0 ? 0 : u * (logp + score.entropy);
            sum_u += u;
            sum_v += v;
            uu += u * u;
            uv += u * v;
            vv += v * v;
        }
    }
    float u = block_reduce(sum_u, Sum()), v = block_reduce(sum_v, Sum()), scale = row.coldness * row.coldness;
    GradientProducts result = {scale * (block_reduce(uu, Sum()) + u * u),
                               scale * (block_reduce(uv, Sum()) + u * v),
                               scale * (block_reduce(vv, Sum()) + v * v)};
    if (threadIdx.x == 0) products[blockIdx.x] = result;
}

void gradient_products(Backend *backend, GradientProducts *products, const Score *scores, Tensor logits,
                       Choices choices) {
    launch(cuda(backend), "gradient_products", gradient_products_kernel, logits.rows, THREADS, 0, products,
           scores, logits, choices);
}

template <bool samples>
void score(Backend *backend, Score *scores, Tensor logits, Choices choices) {
    CudaBackend &gpu = cuda(backend);
    const char *name = samples ? "sample" : "log_softmax";
    int count = ceil_div(logits.cols, PART_IDS);
    auto *parts = static_cast<Moments *>(gpu.scratch(sizeof(Moments) * logits.rows * count));
    if (!parts) return;
    launch_overlapped(gpu, name, parts_kernel, dim3(logits.rows, ceil_div(count, PART_WARPS)),
                      PART_WARPS * WARP, 0, parts, logits, choices);
    launch_overlapped(gpu, name, score_kernel, logits.rows, samples ? THREADS : WARP, 0, scores, parts,
                      logits, choices, samples);
}

void log_softmax_backward(Backend *backend, Tensor d_logits, const ScoreGradient *gradients,
                          const Score *scores, Tensor logits, Choices choices) {
    constexpr int IDS_PER_THREAD = 64;
    dim3 grid(logits.rows, ceil_div(logits.cols, IDS_PER_THREAD * GRADIENT_THREADS));
    launch(cuda(backend), "log_softmax_backward", score_gradient_kernel, grid, GRADIENT_THREADS, 0, d_logits,
           gradients, scores, logits, choices);
}

} // namespace

void cuda_add_head_ops(BackendOps &ops) {
    ops.log_softmax = score<false>;
    ops.log_softmax_backward = log_softmax_backward;
    ops.gradient_products = gradient_products;
    ops.sample = score<true>;
}
