// The router's picks, their order and their gradient.
#include "host/doctor/harness.h"

typedef struct {
    Router router;
    int tokens;
    bool is_replayed;
} RoutingCase;

static Routing poisoned_routing(Run *run, int tokens, const Router *router) {
    size_t bytes = (size_t)tokens * router->top_k * sizeof(int32_t);
    Routing routing = {.row_starts = poisoned_array(run, (router->experts + 1) * sizeof(int32_t))};
    routing.experts = poisoned_array(run, bytes);
    routing.row_of_pick = poisoned_array(run, bytes);
    routing.token_of_row = poisoned_array(run, bytes);
    routing.row_weights = poisoned_array(run, bytes);
    routing.held_rows = poisoned_array(run, 2 * sizeof(int32_t));
    return routing;
}

// Logits and biases take few values, so that scores either tie or differ by more than expf's rounding.
static float *coarse_values(Run *run, size_t count, int levels, float lowest, float step) {
    float *values = host_array(run, count * sizeof *values);
    for (size_t i = 0; i < count; i++) values[i] = lowest + step * (float)random_below(run, levels);
    return values;
}

// Every third token picks for itself. The others get a run of experts that ignores scores and groups.
static const int32_t *forced_picks(Run *run, int tokens, const Router *router) {
    size_t bytes = (size_t)tokens * router->top_k * sizeof(int32_t);
    int32_t *picks = host_array(run, bytes), *pick = picks;
    for (int token = 0; token < tokens; token++) {
        int first = random_below(run, router->experts);
        for (int k = 0; k < router->top_k; k++) *pick++ = token % 3 == 1 ? -1 : (first + k) % router->experts;
    }
    return uploaded_array(run, picks, bytes);
}

static void routing_case(Run *run, const void *parameters) {
    const RoutingCase *c = parameters;
    Router router = c->router;
    if (!router.held) router.held = router.experts;
    if (c->is_replayed) router.forced = forced_picks(run, c->tokens, &router);
    if (!router.softmax)
        router.bias = uploaded_array(run, coarse_values(run, router.experts, 3, 0, 0.03125f),
                                     router.experts * sizeof(float));
    Tensor logits = typed_tensor(run, DTYPE_F32, c->tokens, 1, router.experts);
    write_tensor(run, logits, coarse_values(run, (size_t)c->tokens * router.experts, 16, -2.9f, 0.37f));

    size_t picks = (size_t)c->tokens * router.top_k;
    Routing routing = poisoned_routing(run, c->tokens, &router);
    run->ops->route(run->backend, &routing, logits, &router);
    expect_ints(run, "experts", routing.experts, picks);
    expect_ints(run, "row_of_pick", routing.row_of_pick, picks);
    expect_ints(run, "token_of_row", routing.token_of_row, picks);
    expect_ints(run, "row_starts", routing.row_starts, router.experts + 1);
    expect_ints(run, "held_rows", routing.held_rows, 2);
    expect_floats(run, "row_weights", routing.row_weights, picks, FP32_ROUNDING);

    Tensor d_logits = poisoned_tensor(run, c->tokens, 1, router.experts);
    run->ops->route_backward(run->backend, d_logits, random_floats(run, picks, 1), &routing, logits, &router);
    expect_close(run, "d_logits", d_logits, BF16_ROUNDING);
}

// A diverged model must not send the expert matmuls out of bounds.
static void nan_case(Run *run, const void *parameters) {
    (void)parameters;
    enum { TOKENS = 3, EXPERTS = 8, TOP_K = 2 };
    Router router = {EXPERTS, TOP_K, 2, 1, true, 1, random_floats(run, EXPERTS, 1), .held = EXPERTS};
    Routing routing = poisoned_routing(run, TOKENS, &router);
    run->ops->route(run->backend, &routing, typed_tensor(run, DTYPE_F32, TOKENS, 1, EXPERTS), &router);
    int32_t experts[TOKENS][TOP_K], rows;
    run->ops->download(run->backend, experts, routing.experts, sizeof experts);
    run->ops->download(run->backend, &rows, routing.row_starts + EXPERTS, sizeof rows);
    expect_true(run, "every pick has a row", rows == TOKENS * TOP_K);
    for (int t = 0; t < TOKENS; t++)
        expect_true(run, "the picks are experts",
                    (unsigned)experts[t][0] < EXPERTS && (unsigned)experts[t][1] < EXPERTS);
}

void routing_cases(void) {
    const RoutingCase cases[] = {
        {{256, 8, 1, 1, true, 2.5f}, 1},
        {{256, 8, 1, 1, true, 2.5f}, 1024},
        {{256, 8, 8, 4, true, 2.5f}, 77},
        {{6, 2, 1, 1, false, 1}, 16},
        {{6, 2, 1, 1, false, 1}, 33},
        {{12, 3, 3, 2, true, 1.5f}, 500},
        {{5, 5, 1, 1, true, 1}, 64},
        {{385, 40, 1, 1, false, 2}, 100},
        {{20, 2, 1, 1, true, 1}, 100000},
        {{128, 8, 1, 1, true, 1, .softmax = true}, 70},
        {{60, 4, 1, 1, false, 1, .softmax = true, 15, 15}, 70},
        {{256, 8, 1, 1, true, 2.5f, .first_held = 192, 64}, 300},
        {{256, 8, 8, 4, true, 2.5f, .first_held = 64, 64}, 130, .is_replayed = true},
        {{60, 4, 1, 1, false, 1, .softmax = true}, 45, .is_replayed = true},
        // Few tokens have a kernel of their own.
        {{128, 8, 1, 1, true, 1, .softmax = true}, 16},
        {{256, 8, 8, 4, true, 2.5f, .first_held = 64, 64}, 12, .is_replayed = true},
        {{385, 40, 1, 1, false, 2}, 3},
        {{1024, 10, 1, 1, true, 1, .softmax = true}, 16},
    };
    for (const RoutingCase *c = cases; c < cases + COUNT_OF(cases); c++)
        run_case(routing_case, c, "route %d tokens to %d of %d experts in %d groups%s", c->tokens,
                 c->router.top_k, c->router.experts, c->router.groups, c->is_replayed ? ", replayed" : "");
    run_case(nan_case, NULL, "route NaN logits");
}
