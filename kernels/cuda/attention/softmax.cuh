// From a block's scores to its weights. A thread holds its share of them as it does a panel's Sums.
#pragma once

#include "kernels/cuda/attention/tile.cuh"

constexpr float LOG2_E = 1.44269504f;
constexpr float NO_PEAK =
    -1e30f; // finite, so that keys that a line can't see add zeros even if they come first

__device__ inline float fast_exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

// Sets the scores of the keys that a line doesn't see to -infinity. It sees the `window` before `visible`.
template <int COUNT>
__device__ inline void hide_keys(float (&scores)[COUNT], int block, const int (&visible)[2], int window = 0) {
    constexpr int KEYS = 2 * COUNT;
    bool slid = window && block * KEYS + window < max(visible[0], visible[1]);
    if (!slid && (block + 1) * KEYS <= min(visible[0], visible[1])) return;
    int first = block * KEYS + pair_col(0), left[2] = {visible[0] - first, visible[1] - first};
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
        int key = i / 4 * 8 + i % 2;
        if (key >= left[i / 2 % 2] || (slid && key + window < left[i / 2 % 2])) scores[i] = -INFINITY;
    }
}

// These two take and give base 2.

// Adds the line's sink to its softmax, and returns the factor that normalizes its output. Of the threads that
// share a line, one `writes` the log-sum-exp.
__device__ inline float finish_line(const Attention &a, const Line &line, float peak, float sum,
                                    bool writes) {
    float fading = 1;
    if (a.sinks && line.present) {
        float sink = __fmul_rn(a.sinks[line.head], LOG2_E), best = fmaxf(peak, sink);
        fading = fast_exp2(peak - best);
        sum = fmaf(sum, fading, fast_exp2(sink - best));
        peak = best;
    }
    if (writes && a.log_sum && line.present)
        a.log_sum[(int64_t)line.row * a.queries.heads + line.head] = (peak + log2f(sum)) / LOG2_E;
    return __fmul_rn(1 / sum, fading);
}

__device__ inline float read_log_sum(const Attention &a, const Line &line) {
    return line.present ? a.log_sum[(int64_t)line.row * a.queries.heads + line.head] * LOG2_E : 0;
}

// Of a thread's two lines, in base 2.
struct RunningSoftmax {
    float peak[2] = {NO_PEAK, NO_PEAK};
    float sum[2] = {}; // over the thread's own columns

    // Turns a block's scores for line r into weights. What earlier blocks gave must be multiplied by the
    // result.
    template <int COUNT>
    __device__ float add_line(int r, float (&scores)[COUNT], float scale) {
        float best = -INFINITY;
#pragma unroll
        for (int n = r; n < COUNT / 2; n += 2) best = fmaxf(best, fmaxf(scores[2 * n], scores[2 * n + 1]));
        best = fmaxf(peak[r], __fmul_rn(row_reduce(best, Max()), scale));
        float factor = fast_exp2(peak[r] - best);
        peak[r] = best;
        sum[r] = __fmul_rn(sum[r], factor);
#pragma unroll
        for (int n = r; n < COUNT / 2; n += 2) {
            scores[2 * n] = fast_exp2(fmaf(scores[2 * n], scale, -best));
            scores[2 * n + 1] = fast_exp2(fmaf(scores[2 * n + 1], scale, -best));
            sum[r] += scores[2 * n] + scores[2 * n + 1];
        }
        return factor;
    }

    template <int COUNT>
    __device__ void add(float (&factors)[2], float (&scores)[COUNT], float scale) {
#pragma unroll
        for (int r = 0; r < 2; r++) factors[r] = add_line(r, scores, scale);
    }

    template <int KEYS>
    __device__ void add(OperandOf<KEYS> &weights, float (&factors)[2], float (&scores)[KEYS / 2],
                        float scale) {
        add(factors, scores, scale);
        round_to(weights, scores);
    }

    // Gives the factors that normalize the output.
    __device__ void finish(float (&factors)[2], const Attention &a, const Tile &tile) const {
#pragma unroll
        for (int r = 0; r < 2; r++)
            factors[r] = finish_line(a, tile.line(thread_row(r)), peak[r], row_reduce(sum[r], Sum()),
                                     threadIdx.x % 4 == 0);
    }
};

// A line's softmax over the chunks so far, in base 2.
struct Merged {
    float peak = NO_PEAK, sum = 0;
    float old_factor, new_factor;

    __device__ void add(float chunk_peak, float chunk_sum) {
        float best = fmaxf(peak, chunk_peak);
        old_factor = fast_exp2(peak - best), new_factor = fast_exp2(chunk_peak - best);
        peak = best;
        merge(sum, chunk_sum);
    }

    // For each column of the chunk just added.
    __device__ void merge(float &total, float part) const {
        total = fmaf(part, new_factor, __fmul_rn(total, old_factor));
    }
};

// A thread's two lines, as the forward pass left them.
struct FinishedSoftmax {
    float log_sum[2]; // in base 2
    int visible[2];

    __device__ FinishedSoftmax(const Attention &a, const Tile &tile, const KeyList &keys) {
#pragma unroll
        for (int r = 0; r < 2; r++) {
            Line line = tile.line(thread_row(r));
            log_sum[r] = read_log_sum(a, line);
            visible[r] = tile.visible(line, keys);
        }
    }

    __device__ float probability(float score, int r, float scale) const {
        return fast_exp2(fmaf(score, scale * LOG2_E, -log_sum[r]));
    }
};
