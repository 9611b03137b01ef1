// A mixture of SwiGLU experts, with optional shared experts that every token passes through.
#include <string.h>

#include "host/blocks/mlp.h"
#include "host/model/exchange.h"

enum { MAX_EXPERTS = 1024 };

typedef struct {
    Router router; // without its bias, and holding no expert
    const Linear *scoring;
    const Vector *router_bias; // optional
    Mlp experts, shared;       // `shared.gate` is NULL if there are none
    const Linear *shared_gate; // optional: its sigmoid scales their output
} Moe;

// Declaration

static Router declare_router(Spec spec) {
    Router router = {0};
    const char *scoring = spec_text(spec, "scoring_func", NULL);
    router.softmax = strcmp(scoring, "softmax") == 0;
    if (!router.softmax && strcmp(scoring, "sigmoid") != 0)
        REFUSE(spec, "scoring_func '%s' isn't supported, only 'sigmoid' and 'softmax'", scoring);
    router.experts = spec_integer(spec, "n_routed_experts", REQUIRED, 1, MAX_EXPERTS);
    router.groups = spec_integer(spec, "n_group", 1, 1, MAX(router.experts / 2, 1));
    router.top_groups = spec_integer(spec, "topk_group", 1, 1, router.groups);
    if (router.experts % router.groups) REFUSE(spec, "n_routed_experts must be a multiple of n_group");
    router.top_k = spec_integer(spec, "num_experts_per_tok", REQUIRED, 1,
                                router.experts / router.groups * router.top_groups);
    router.normalize = spec_flag(spec, "norm_topk_prob", false);
    router.scale = spec_positive(spec, "routed_scaling_factor", 1);
    return router;
}

// A token's route is [layers, top_k].
static void declare_routes(Scope scope, int layer, const Router *router) {
    ModelConfig *c = &scope.model->config;
    if (c->moe.runs_in[layer]) REFUSE(scope.spec, "layer %d has a mixture of experts already", layer);
    if (c->moe.experts && (c->moe.experts != router->experts || c->moe.top_k != router->top_k))
        REFUSE(scope.spec, "n_routed_experts and num_experts_per_tok must be the same in every layer");
    c->moe.experts = router->experts;
    c->moe.top_k = router->top_k;
    c->moe.runs_in[layer] = true;
}

static void declare(Block *block, Scope scope) {
    Moe *moe = block->own;
    moe->router = declare_router(scope.spec);
    declare_routes(scope, block->layer, &moe->router);
    int experts = moe->router.experts;
    scope.role = ROLE_ROUTER;
    moe->scoring = declare_linear(scope, "router", experts, scope.model->config.hidden, SPLIT_NONE, 0);
    if (spec_field(scope.spec, "router_bias"))
        moe->router_bias = declare_vector(scope, "router_bias", experts);

    Scope routed = scope_within(scope, "experts", ROLE_EXPERT);
    moe->router.scale *= routed.output_scale; // so that the experts' matmuls need no scale
    routed.output_scale = 1;
    moe->experts = declare_mlp(routed);
    if (spec_field(scope.spec, "shared_experts"))
        moe->shared = declare_mlp(scope_within(scope, "shared_experts", ROLE_SHARED_EXPERT));
    if (moe->shared.gate && spec_field(scope.spec, "shared_expert_gate"))
        moe->shared_gate =
            declare_linear(scope, "shared_expert_gate", 1, scope.model->config.hidden, SPLIT_NONE, 0);
}

// Passes

enum { ROOM_SHARES = 2 }; // in training, a rank's buffers hold this many times an even share of the picks

typedef struct {
    LinearTape scoring;
    Tensor logits;
    Router router;
    Routing routing;
    int room;       // for the held experts' rows
    bool overflows; // they don't fit, so the tokens run in pieces, and `experts` holds nothing
    MlpTape experts, shared;
    Tensor unweighted; // the experts' outputs, if the routing weights come after them
    LinearTape shared_gate;
    Tensor ungated, gate_logits; // of the shared experts, if they have a gate
    Tensor awaits_gate;          // their output, until their chain has run
} MoeTape;

static Routing take_routing(const Pass *pass, const Router *router, int tokens) {
    Routing routing;
    size_t bytes = sizeof(int32_t) * tokens * router->top_k;
    routing.experts = workspace_take(pass->device, pass_taped(pass), bytes);
    routing.row_of_pick = workspace_take(pass->device, pass_taped(pass), bytes);
    routing.token_of_row = workspace_take(pass->device, pass_taped(pass), bytes);
    routing.row_weights = workspace_take(pass->device, pass_taped(pass), bytes);
    routing.row_starts =
        workspace_take(pass->device, pass_taped(pass), sizeof(int32_t) * (router->experts + 1));
    routing.held_rows = workspace_take(pass->device, pass_taped(pass), 2 * sizeof(int32_t));
    return routing;
}

// Sums each token's expert rows. sum_rows gets top_k from `rows.rows`, but reads only the held experts' rows.
static void combine(const Pass *pass, const MoeTape *tape, Tensor out, Tensor rows, const float *weights,
                    bool accumulate) {
    rows.rows = out.rows * tape->router.top_k;
    if (pass->terms && !accumulate)
        *pass->terms = (Terms){rows, tape->routing.row_of_pick, weights};
    else
        RUN(pass->device, sum_rows, out, rows, tape->routing.row_of_pick, NULL, weights, accumulate);
}

// This expert-parallel group's share of the gathered rows. It is all of them unless tp exceeds ep * etp.
static Tensor served(const Pass *pass, Tensor gathered) {
    Share share = pass->model->mesh.expert_rows;
    return tensor_rows(gathered, share_start(share, gathered.rows), share_size(share, gathered.rows));
}

// The picks to replay for the served rows, if any. Gathering only moves bytes, so they travel as F32.
static const int32_t *served_routes(const Pass *pass) {
    if (!pass->forced) return NULL;
    Tensor own = tensor_matrix(pass->forced, DTYPE_F32, pass->rows, pass->model->config.moe.top_k);
    return served(pass, exchange_to_experts(pass, TEMPORARY, own)).data;
}

// Runs `scores` with the router in it.
static void route(const Pass *pass, MatmulChain *scores, MoeTape *tape, const Moe *moe, Tensor x,
                  const int32_t *routes) {
    Slice held = moe->experts.gate->module->held;
    tape->router = moe->router;
    tape->router.bias = moe->router_bias ? vector_floats(moe->router_bias) : NULL;
    tape->router.first_held = held.first_matrix;
    tape->router.held = held.matrices;
    tape->router.forced = routes;
    tape->logits =
        workspace_tensor(pass->device, pass_taped(pass), DTYPE_F32, x.rows, 1, tape->router.experts);
    tape->scoring = linear_apply(pass, scores, tape->logits, moe->scoring, x);
    linear_run(pass, scores);
    tape->routing = take_routing(pass, &tape->router, x.rows);
    RUN(pass->device, route, &tape->routing, tape->logits, &tape->router);
    tape->room = x.rows * MIN(tape->router.top_k, tape->router.held);
    tape->overflows = false;
}

static int even_share(const Router *router, int tokens) {
    return (int)(((int64_t)tokens * router->top_k * router->held - 1) / router->experts + 1);
}

// A rank could get every pick, but seldom gets much more than an even share, so the buffers are sized for
// that. The host must then read the count to detect an overflow, which sampling can't wait for.
static void shrink_room(const Pass *pass, MoeTape *tape) {
    int room = MAX(ROOM_SHARES * even_share(&tape->router, tape->logits.rows),
                   MAX(pass->device->head_rows, tape->router.top_k));
    if (pass->states || room >= tape->room) return;
    int32_t held_rows[2] = {0};
    RUN(pass->device, download, held_rows, tape->routing.held_rows, sizeof held_rows);
    tape->room = room;
    tape->overflows = held_rows[1] > room;
}

// The chain may have the shared experts in it, whose gate follows them.
static void run_experts(const Pass *pass, MatmulChain *chain, MoeTape *tape) {
    linear_run(pass, chain);
    if (tensor_present(tape->awaits_gate))
        RUN(pass->device, sigmoid_gate, tape->awaits_gate, tape->ungated, tape->gate_logits);
    tape->awaits_gate = (Tensor){0};
}

// Runs `chain` with the routed experts in it, and sums each token's rows into `out`.
static void experts_forward(const Pass *pass, MatmulChain *chain, MoeTape *tape, Tensor out, bool accumulate,
                            const Moe *moe, Tensor x) {
    Tensor rows = pass_tensor(pass, TEMPORARY, tape->room, 1, x.cols);
    const float *weights = weighs_outputs(&moe->experts) ? tape->routing.row_weights : NULL;
    Tensor outputs = weights && pass->taping ? pass_like(pass, KEPT, rows) : tensor_present(out) ? rows : out;
    LinearTape input = {.in = rows, .routing = &tape->routing, .tokens = x};
    swiglu_link(pass, chain, &tape->experts, outputs, &moe->experts, input);
    chain->usual_rows = even_share(&tape->router, x.rows);
    run_experts(pass, chain, tape);
    if (tensor_present(out)) combine(pass, tape, out, outputs, weights, accumulate);
    tape->unweighted = weights ? outputs : (Tensor){0};
}

static void experts_backward(const Pass *pass, const MoeTape *tape, Tensor d_x, Tensor d_out) {
    Tensor d_rows = pass_tensor(pass, TEMPORARY, tape->room, 1, d_out.cols);
    RUN(pass->device, gather_rows, d_rows, d_out, tape->routing.token_of_row);
    float *d_row_weights = workspace_take(pass->device, TEMPORARY, sizeof(float) * d_rows.rows);
    bool weighed_outputs = tensor_present(tape->unweighted);
    if (weighed_outputs)
        RUN(pass->device, weigh_rows_backward, d_rows, d_row_weights, tape->unweighted,
            tape->routing.row_weights);
    swiglu_backward(pass, &tape->experts, tensor_present(d_x) ? d_rows : d_x,
                    weighed_outputs ? NULL : d_row_weights, d_rows);
    if (!tensor_present(d_x)) return;
    combine(pass, tape, d_x, d_rows, NULL, true);

    Tensor d_logits = pass_like(pass, TEMPORARY, tape->logits);
    RUN(pass->device, route_backward, d_logits, d_row_weights, &tape->routing, tape->logits, &tape->router);
    linear_backward(pass, &tape->scoring, d_x, ADD, d_logits);
}

static Tensor rows_of(Tensor t, int first, int count) {
    return tensor_present(t) ? tensor_rows(t, first, count) : t;
}

// After an overflow, replaces experts_forward, or with `d_out` experts_backward. It takes so few tokens at a
// time that any picks fit. A dry run measures one piece, and otherwise this does nothing.
static void run_in_pieces(const Pass *pass, const MoeTape *whole, const Moe *moe, Tensor out, bool accumulate,
                          Tensor d_out) {
    Tensor x = whole->scoring.in;
    int top_k = whole->router.top_k, size = whole->room / MIN(top_k, whole->router.held);
    int end = whole->overflows ? x.rows : pass->device->in_dry_run && size < x.rows ? size : 0;
    Pass part = *pass;
    part.taping = tensor_present(d_out);
    part.terms = NULL;
    Mark mark = pass->device->top;
    for (int first = 0; first < end; first += size) {
        int count = MIN(size, end - first);
        Tensor tokens = tensor_rows(x, first, count), own = rows_of(out, first, count);
        MoeTape tape = {0};
        route(&part, &(MatmulChain){0}, &tape, moe, tokens, whole->routing.experts + (size_t)first * top_k);
        experts_forward(&part, &(MatmulChain){0}, &tape, part.taping ? (Tensor){0} : own, accumulate, moe,
                        tokens);
        workspace_return(pass->device, TEMPORARY, mark);
        if (part.taping) experts_backward(&part, &tape, own, tensor_rows(d_out, first, count));
        workspace_return(pass->device, TEMPORARY, mark);
        workspace_return(pass->device, KEPT, mark);
    }
}

// Only adds the shared experts to `chain`, and their gate to `scores`.
static void shared_link(const Pass *pass, MatmulChain *chain, MatmulChain *scores, MoeTape *tape, Tensor out,
                        const Moe *moe, Tensor x) {
    tape->ungated = moe->shared_gate && pass->taping ? pass_like(pass, KEPT, x) : out;
    swiglu_link(pass, chain, &tape->shared, tape->ungated, &moe->shared, (LinearTape){.in = x});
    if (!moe->shared_gate) return;
    tape->gate_logits = workspace_tensor(pass->device, pass_taped(pass), DTYPE_F32, x.rows, 1, 1);
    tape->shared_gate = linear_apply(pass, scores, tape->gate_logits, moe->shared_gate, x);
    tape->awaits_gate = out;
}

static void shared_backward(const Pass *pass, const MoeTape *tape, const Moe *moe, Tensor d_x, Tensor d_out) {
    if (!moe->shared_gate) {
        swiglu_backward(pass, &tape->shared, d_x, NULL, d_out);
        return;
    }
    Tensor d_logits = pass_like(pass, TEMPORARY, tape->gate_logits),
           d_ungated = pass_like(pass, TEMPORARY, d_out);
    RUN(pass->device, sigmoid_gate_backward, d_ungated, d_logits, d_out, tape->ungated, tape->gate_logits);
    swiglu_backward(pass, &tape->shared, d_x, NULL, d_ungated);
    linear_backward(pass, &tape->shared_gate, d_x, ADD, d_logits);
}

// Every rank of an expert-parallel group routes all the group's rows and computes its own experts, so the
// ranks exchange no counts.
static void forward(const Pass *pass, const Block *block, void *own_tape, Tensor out, Tensor x) {
    const Moe *moe = block->own;
    MoeTape *tape = own_tape;
    const int32_t *routes = served_routes(pass);
    Tensor rows = served(pass, exchange_to_experts(pass, pass_taped(pass), x));
    Tensor sums = tensor_present(out) ? exchange_open_experts(pass, OUTPUTS, out) : out;
    bool writes_out = !moe->shared.gate && sums.data == out.data && rows.rows == out.rows; // all of it, first

    MatmulChain chain = {0}, scores = {0};
    tape->awaits_gate = (Tensor){0};
    if (moe->shared.gate)
        shared_link(pass, &chain, &scores, tape, out, moe, x);
    else if (tensor_present(out) && !writes_out)
        pass_zero(pass, out);
    if (rows.rows) {
        route(pass, &scores, tape, moe, rows, routes);
        shrink_room(pass, tape);
        Tensor own = tensor_present(out) ? served(pass, sums) : out;
        if (tape->overflows) run_experts(pass, &chain, tape);
        if (tensor_present(out)) run_in_pieces(pass, tape, moe, own, !writes_out, (Tensor){0});
        if (!tape->overflows) experts_forward(pass, &chain, tape, own, !writes_out, moe, rows);
    }
    linear_run(pass, &scores);
    run_experts(pass, &chain, tape);
    if (tensor_present(out)) exchange_close_experts(pass, OUTPUTS, out, sums);
}

static void backward(const Pass *pass, const Block *block, const void *own_tape, Tensor d_x, Tensor d_out) {
    const Moe *moe = block->own;
    const MoeTape *tape = own_tape;
    if (moe->shared.gate)
        shared_backward(pass, tape, moe, d_x, d_out);
    else if (tensor_present(d_x))
        pass_zero(pass, d_x);

    Tensor d_rows = served(pass, exchange_to_experts(pass, TEMPORARY, d_out));
    Tensor sums = tensor_present(d_x) ? exchange_open_experts(pass, GRADIENTS, d_x) : d_x;
    if (d_rows.rows) {
        Tensor own = tensor_present(d_x) ? served(pass, sums) : d_x;
        run_in_pieces(pass, tape, moe, own, true, d_rows);
        if (!tape->overflows) experts_backward(pass, tape, own, d_rows);
    }
    if (tensor_present(d_x)) exchange_close_experts(pass, GRADIENTS, d_x, sums);
}

const BlockOps moe_block = {"moe",
                            sizeof(Moe),
                            sizeof(MoeTape),
                            declare,
                            .forward = forward,
                            .backward = backward,
                            .is_row_wise = true};
