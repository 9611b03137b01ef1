// The router: picking experts, and ordering the picks by expert.
#include "kernels/cpu/context.h"

// One token's scores.
typedef struct {
    const float *logits;
    bool softmax;
    float log_sum;
} Scores;

static Scores scores_of(Tensor logits, int64_t token, const Router *router) {
    Scores scores = {floats_at(logits, token, 0), router->softmax};
    if (!router->softmax) return scores;
    float largest = -INFINITY, sum = 0;
    for (int e = 0; e < router->experts; e++) largest = fmaxf(largest, scores.logits[e]);
    for (int e = 0; e < router->experts; e++) sum += expf(scores.logits[e] - largest);
    scores.log_sum = largest + logf(sum);
    return scores;
}

static float score_of(Scores scores, int expert) {
    float logit = scores.logits[expert];
    return scores.softmax ? expf(logit - scores.log_sum) : 1 / (1 + expf(-logit));
}

// The index of the first largest value, which it then sets to -infinity.
static int take_best(float *values, int count) {
    int best = 0;
    for (int i = 1; i < count; i++)
        if (values[i] > values[best]) best = i;
    values[best] = -INFINITY;
    return best;
}

static float sum_of_two_best(const float *values, int count) {
    float best = -INFINITY, second = -INFINITY;
    for (int i = 0; i < count; i++) {
        second = fmaxf(second, fminf(best, values[i]));
        best = fmaxf(best, values[i]);
    }
    return best + second;
}

// `biased` is scratch space for the experts' biased scores, and then the groups'.
static void pick_experts(int32_t *picks, float *biased, Scores scores, const Router *router) {
    for (int e = 0; e < router->experts; e++)
        biased[e] = score_of(scores, e) + (router->bias ? router->bias[e] : 0);
    if (router->top_groups < router->groups) {
        int size = router->experts / router->groups;
        float *unchosen = biased + router->experts;
        for (int64_t g = 0; g < router->groups; g++) unchosen[g] = sum_of_two_best(biased + g * size, size);
        for (int i = 0; i < router->top_groups; i++) take_best(unchosen, router->groups);
        for (int64_t g = 0; g < router->groups; g++)
            for (int i = 0; unchosen[g] != -INFINITY && i < size; i++) biased[g * size + i] = -INFINITY;
    }
    for (int i = 0; i < router->top_k; i++) picks[i] = take_best(biased, router->experts);
}

// What the scores of a token's picks are divided by.
static float divisor_of(const int32_t *picks, Scores scores, const Router *router) {
    if (!router->normalize) return 1;
    float sum = 0;
    for (int i = 0; i < router->top_k; i++) sum += score_of(scores, picks[i]);
    return sum + 1e-20f;
}

// An expert's place in the order of rows, which starts with the held ones.
static int place_of(int expert, const Router *router) {
    return (expert - router->first_held + router->experts) % router->experts;
}

// The first half of a counting sort: it leaves row_starts[p + 1] at the first row of place p.
static void count_picks(const Routing *routing, int picks, const Router *router) {
    int32_t *next = routing->row_starts + 1;
    memset(routing->row_starts, 0, (router->experts + 1) * sizeof *next);
    for (int pick = 0; pick < picks; pick++) next[place_of(routing->experts[pick], router)]++;
    for (int place = 0, start = 0; place < router->experts; place++) {
        int count = next[place];
        next[place] = start;
        start += count;
    }
}

static void route(Backend *backend, const Routing *routing, Tensor logits, const Router *router) {
    size_t room = (size_t)router->experts + router->groups + 16; // a cache line between threads
    float *scratch = cpu_scratch(backend, omp_get_max_threads() * room);
    if (!scratch) return;
    int top_k = router->top_k;
    PARALLEL_FOR(20 * elements(logits))
    for (int64_t token = 0; token < logits.rows; token++) {
        int32_t *picks = routing->experts + token * top_k;
        if (router->forced && router->forced[token * top_k] >= 0)
            memcpy(picks, router->forced + token * top_k, top_k * sizeof *picks);
        else
            pick_experts(picks, scratch + omp_get_thread_num() * room, scores_of(logits, token, router),
                         router);
    }
    count_picks(routing, logits.rows * top_k, router);
    for (int64_t token = 0; token < logits.rows; token++) {
        Scores scores = scores_of(logits, token, router);
        float divisor = divisor_of(routing->experts + token * top_k, scores, router);
        for (int64_t pick = token * top_k; pick < (token + 1) * top_k; pick++) {
            int expert = routing->experts[pick], place = place_of(expert, router),
                row = routing->row_starts[place + 1]++;
            bool held = place < router->held;
            routing->row_of_pick[pick] = held ? row : -1;
            routing->token_of_row[row] = held ? (int32_t)token : -1;
            routing->row_weights[row] = held ? router->scale * score_of(scores, expert) / divisor : -1;
        }
    }
    routing->held_rows[0] = 0;
    routing->held_rows[1] = routing->row_starts[router->held];
}

// With w_i = scale * s_i / D, ds_i = scale * (dw_i - mean) / D, where mean = sum_j dw_j s_j / D comes through
// D. Normalizing cancels softmax's own sum; without that, the same mean reaches every logit.
static void route_backward(Backend *backend, Tensor d_logits, const float *d_row_weights,
                           const Routing *routing, Tensor logits, const Router *router) {
    (void)backend;
    PARALLEL_FOR(10 * elements(logits))
    for (int64_t token = 0; token < logits.rows; token++) {
        const int32_t *picks = routing->experts + token * router->top_k;
        const int32_t *rows = routing->row_of_pick + token * router->top_k;
        Scores scores = scores_of(logits, token, router);
        float *dz = floats_at(d_logits, token, 0), divisor = divisor_of(picks, scores, router), mean = 0;
        for (int i = 0; (router->normalize || router->softmax) && i < router->top_k; i++)
            if (rows[i] >= 0) mean += d_row_weights[rows[i]] * score_of(scores, picks[i]) / divisor;
        for (int e = 0; e < router->experts; e++)
            dz[e] = router->softmax && !router->normalize ? -router->scale * mean * score_of(scores, e) : 0;
        for (int i = 0; i < router->top_k; i++) {
            float score = score_of(scores, picks[i]), d_weight = rows[i] >= 0 ? d_row_weights[rows[i]] : 0;
            dz[picks[i]] =
                router->scale * (d_weight - mean) / divisor * score * (router->softmax ? 1 : 1 - score);
        }
    }
}

void cpu_add_routing_ops(BackendOps *ops) {
    ops->route = route;
    ops->route_backward = route_backward;
}
