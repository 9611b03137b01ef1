// The router: picking experts, and ordering the picks by expert.
#include "kernels/cpu/context.h"

static float score_of(float logit) {
    return 1 / (1 + expf(-logit));
}

// The first of the largest values, which then leaves the running.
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

// `merits` has room for the experts and then the groups.
static void pick_experts(int32_t *picks, float *merits, const float *logits, const Router *router) {
    for (int e = 0; e < router->experts; e++) merits[e] = score_of(logits[e]) + router->bias[e];
    if (router->top_groups < router->groups) {
        int size = router->experts / router->groups;
        float *unchosen = merits + router->experts;
        for (int64_t g = 0; g < router->groups; g++) unchosen[g] = sum_of_two_best(merits + g * size, size);
        for (int i = 0; i < router->top_groups; i++) take_best(unchosen, router->groups);
        for (int64_t g = 0; g < router->groups; g++)
            for (int i = 0; unchosen[g] != -INFINITY && i < size; i++) merits[g * size + i] = -INFINITY;
    }
    for (int i = 0; i < router->top_k; i++) picks[i] = take_best(merits, router->experts);
}

// What the scores of a token's picks are divided by.
static float divisor_of(const int32_t *picks, const float *logits, const Router *router) {
    if (!router->normalize) return 1;
    float sum = 0;
    for (int i = 0; i < router->top_k; i++) sum += score_of(logits[picks[i]]);
    return sum + 1e-20f;
}

// A counting sort. While it runs, row_starts[e + 1] is the next free row of expert e.
static void order_by_expert(const Routing *routing, int picks, const Router *router) {
    int32_t *next = routing->row_starts + 1;
    memset(routing->row_starts, 0, (router->experts + 1) * sizeof *next);
    for (int pick = 0; pick < picks; pick++) next[routing->experts[pick]]++;
    for (int e = 0, start = 0; e < router->experts; e++) {
        int count = next[e];
        next[e] = start;
        start += count;
    }
    for (int pick = 0; pick < picks; pick++) routing->row_of_pick[pick] = next[routing->experts[pick]]++;
}

static void route(Backend *backend, const Routing *routing, Tensor logits, const Router *router) {
    size_t room = (size_t)router->experts + router->groups + 16; // a cache line between threads
    float *scratch = cpu_scratch(backend, omp_get_max_threads() * room);
    if (!scratch) return;
    int top_k = router->top_k;
    PARALLEL_FOR(20 * elements(logits))
    for (int64_t token = 0; token < logits.rows; token++)
        pick_experts(routing->experts + token * top_k, scratch + omp_get_thread_num() * room,
                     floats_at(logits, token, 0), router);
    order_by_expert(routing, logits.rows * top_k, router);
    for (int64_t token = 0; token < logits.rows; token++) {
        const float *row = floats_at(logits, token, 0);
        float divisor = divisor_of(routing->experts + token * top_k, row, router);
        for (int64_t pick = token * top_k; pick < (token + 1) * top_k; pick++) {
            routing->token_of_row[routing->row_of_pick[pick]] = token;
            routing->row_weights[routing->row_of_pick[pick]] =
                router->scale * score_of(row[routing->experts[pick]]) / divisor;
        }
    }
}

// With w_i = scale * s_i / D: ds_i = (scale * dw_i - sum_j dw_j w_j) / D, the sum being D's own gradient.
static void route_backward(Backend *backend, Tensor d_logits, const float *d_row_weights,
                           const Routing *routing, Tensor logits, const Router *router) {
    (void)backend;
    PARALLEL_FOR(10 * elements(logits))
    for (int64_t token = 0; token < logits.rows; token++) {
        const int32_t *picks = routing->experts + token * router->top_k;
        const int32_t *rows = routing->row_of_pick + token * router->top_k;
        const float *z = floats_at(logits, token, 0);
        float *dz = floats_at(d_logits, token, 0), divisor = divisor_of(picks, z, router), pull = 0;
        for (int i = 0; router->normalize && i < router->top_k; i++)
            pull += d_row_weights[rows[i]] * routing->row_weights[rows[i]];
        memset(dz, 0, router->experts * sizeof *dz);
        for (int i = 0; i < router->top_k; i++) {
            float score = score_of(z[picks[i]]);
            dz[picks[i]] = (router->scale * d_row_weights[rows[i]] - pull) / divisor * score * (1 - score);
        }
    }
}

void cpu_add_routing_ops(BackendOps *ops) {
    ops->route = route;
    ops->route_backward = route_backward;
}
