// The output head: scores, their gradient and sampling. A thread block takes one row of logits.
#include <cfloat>

#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/threshold.cuh"

namespace {

constexpr int THREADS = SEARCH_THREADS;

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
        return allows(id) ? __fmul_rn(logits[id], coldness) : -INFINITY;
    }

    // From a multiple of 8. Ids past the end aren't allowed.
    __device__ Float8 eight(int first) const {
        Float8 values = {};
        uint32_t bits = 0;
        if (first < size) {
            values = load8(logits + first);
            bits = (allowed ? allowed[first / 32] >> first % 32 : ~0u) & 0xFF >> max(first + 8 - size, 0);
        }
#pragma unroll
        for (int i = 0; i < 8; i++) values[i] = __fmul_rn(values[i], coldness);
        if (bits == 0xFF) return values;
#pragma unroll
        for (int i = 0; i < 8; i++) values[i] = bits >> i & 1 ? values[i] : -INFINITY;
        return values;
    }

    // Visits the thread's share of the values, eight at a time, with the next eight on their way.
    template <typename Visit>
    __device__ void for_each_eight(Visit visit) const {
        for (int first = 8 * threadIdx.x; first < size; first += 2 * 8 * THREADS) {
            Float8 some = eight(first), more = eight(first + 8 * THREADS);
            visit(some);
            visit(more);
        }
    }

    template <typename Visit>
    __device__ void for_each(Visit visit) const {
        for_each_eight([&](const Float8 &values) {
#pragma unroll
            for (int i = 0; i < 8; i++) visit(values[i]);
        });
    }
};

// With d = value - peak: the sums of exp(d) and of d exp(d).
struct Moments {
    float peak = -FLT_MAX, mass = 0, weighted = 0;

    __device__ void raise_peak(float higher) {
        float drop = peak - higher, factor = __expf(drop);
        mass *= factor;
        weighted = fmaf(mass, fmaxf(drop, -FLT_MAX), weighted * factor);
        peak = higher;
    }

    __device__ void add(const Float8 &values) {
        float highest = peak;
#pragma unroll
        for (int i = 0; i < 8; i++) highest = fmaxf(highest, values[i]);
        raise_peak(highest);
#pragma unroll
        for (int i = 0; i < 8; i++) {
            float d = values[i] - peak, term = __expf(d);
            mass += term;
            weighted = fmaf(term, fmaxf(d, -FLT_MAX), weighted);
        }
    }
};

__device__ Moments moments_of(const Row &row) {
    Moments moments;
    row.for_each_eight([&](const Float8 &values) { moments.add(values); });
    moments.raise_peak(block_reduce(moments.peak, Max()));
    moments.mass = block_reduce(moments.mass, Sum());
    moments.weighted = block_reduce(moments.weighted, Sum());
    return moments;
}

// The lowest rank that top-k and then top-p keep.
__device__ uint32_t find_cut(const Row &row, const Choice &choice, const Moments &moments) {
    uint32_t cut = 0;
    if (choice.top_k > 0 && choice.top_k < row.size)
        cut = find_threshold(choice.top_k, [&](auto visit) {
                  row.for_each([&](float value) { visit(rank_of(value), value > -INFINITY); });
              }).rank;
    if (choice.top_p >= 1) return cut;

    auto kept_mass = [&](float value) { return rank_of(value) >= cut ? __expf(value - moments.peak) : 0; };
    float total = moments.mass;
    if (cut) {
        total = 0;
        row.for_each([&](float value) { total += kept_mass(value); });
        total = block_reduce(total, Sum());
    }
    constexpr float WHOLE = 1u << 31; // masses in fixed point
    float unit = WHOLE / total;
    Threshold nucleus = find_threshold(max(__float2uint_ru(choice.top_p * WHOLE), 1u), [&](auto visit) {
        row.for_each([&](float value) { visit(rank_of(value), __float2uint_rn(kept_mass(value) * unit)); });
    });
    return max(cut, nucleus.rank);
}

// The first id at which the running mass exceeds `uniform` of the whole. Each round, the warps weigh 32 parts
// of the ids that are left and keep one. Rounding never leads to an id without mass.
template <typename Mass>
__device__ int find_quantile(int size, float uniform, Mass mass_of) {
    __shared__ float masses[WARP];
    int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP, first = 0, end = size;
    float target = 0;
    while (end - first > 1) {
        int part = ceil_div(end - first, WARP), part_end = min(first + (warp + 1) * part, end);
        float mass = 0;
#pragma unroll 16
        for (int id = first + warp * part + lane; id < part_end; id += WARP) mass += mass_of(id);
        mass = warp_reduce(mass, Sum());
        __syncthreads();
        if (lane == 0) masses[warp] = mass;
        __syncthreads();

        float running = warp_running_sum(masses[lane]);
        if (end - first == size) target = uniform * __shfl_sync(ALL_LANES, running, WARP - 1);
        uint32_t possible = __ballot_sync(ALL_LANES, masses[lane] > 0);
        uint32_t past = possible & __ballot_sync(ALL_LANES, running > target);
        int chosen = past ? __ffs(past) - 1 : 31 - __clz(possible | 1);
        if (chosen) target -= __shfl_sync(ALL_LANES, running, chosen - 1);
        first += chosen * part;
        end = min(first + part, end);
    }
    return first;
}

__device__ int draw(const Row &row, const Choice &choice, const Moments &moments) {
    if (!(moments.mass > 0)) return find_quantile(row.size, 0, [&](int id) { return (float)row.allows(id); });
    uint32_t cut = find_cut(row, choice, moments);
    return find_quantile(row.size, choice.uniform, [&](int id) {
        float value = row[id];
        return rank_of(value) >= cut ? __expf(value - moments.peak) : 0;
    });
}

// Scoring and sampling are one kernel, so that they can't round differently.
__global__ __launch_bounds__(THREADS) void score_kernel(Score *scores, Tensor logits, Choices choices,
                                                        bool samples) {
    overlap_launch();
    Row row(logits, choices, blockIdx.x);
    Choice choice = choices.rows[blockIdx.x];
    Moments moments = moments_of(row);
    int token = samples ? draw(row, choice, moments) : choice.token;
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

void log_softmax(Backend *backend, Score *scores, Tensor logits, Choices choices) {
    launch_overlapped(cuda(backend), "log_softmax", score_kernel, logits.rows, THREADS, 0, scores, logits,
                      choices, false);
}

void sample(Backend *backend, Score *scores, Tensor logits, Choices choices) {
    launch_overlapped(cuda(backend), "sample", score_kernel, logits.rows, THREADS, 0, scores, logits, choices,
                      true);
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
    ops.log_softmax = log_softmax;
    ops.log_softmax_backward = log_softmax_backward;
    ops.gradient_products = gradient_products;
    ops.sample = sample;
}
