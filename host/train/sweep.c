#include "host/train/sweep.h"

#include <math.h>
#include <string.h>

#include "host/dist/world.h"
#include "host/model/exchange.h"
#include "host/train/route.h"

// What a micro-batch costs whatever its rows, as a share of Device.batch_rows, and what recomputing every
// block adds to a step. Both are rough, from GLM-5.2 on an H200.
static const double overhead_share = 0.08, recomputation_share = 0.35;

Sweep *sweep_create(Model *model, Adapter *adapter, SweepOptions options) {
    Sweep *sweep = NEW(Sweep, 1);
    *sweep = (Sweep){model_retain(model), adapter ? adapter_retain(adapter) : NULL, options};
    sweep->portions = NEW(Portion, model->mesh.sequences.count);
    if (!options.row_limit) sweep->options.row_limit = model->device.batch_rows;
    if (adapter && options.training) sweep->tape = stack_tape_create(&model->trunk, adapter->first_block);
    return sweep;
}

void sweep_free(Sweep *sweep) {
    for (size_t i = 0; i < sweep->sequences.count; i++) {
        free(sweep->sequences.items[i].tokens);
        free(sweep->sequences.items[i].roles);
        free(sweep->sequences.items[i].routes);
    }
    free(sweep->sequences.items);
    free(sweep->allowed.words.items);
    packing_free(&sweep->packing);
    free(sweep->portions);
    free(sweep->routes);
    free(sweep->members);
    free(sweep->scores);
    free(sweep->products);
    free(sweep->likeliest);
    stack_tape_free(&sweep->tape);
    if (sweep->adapter) adapter_release(sweep->adapter);
    model_release(sweep->model);
    free(sweep);
}

Sequence *sweep_add_sequence(Sweep *sweep, int length) {
    int index = (int)sweep->sequences.count;
    ARRAY_PUSH(sweep->sequences, (Sequence){index, length, NEW(int32_t, length), NEW(uint8_t, length)});
    return &sweep->sequences.items[index];
}

void sweep_add_routes(Sweep *sweep, Sequence *sequence) {
    const ModelConfig *config = &sweep->model->config;
    sequence->route_size = config->layers * config->moe.top_k;
    sequence->routes = NEW(const uint16_t *, sequence->length);
    sweep->has_routes = true;
}

// Every sequence's tokens and roles go as one message.
static void broadcast_tokens(Sweep *sweep) {
    size_t bytes = 0;
    for (const Sequence *s = sweep->sequences.items; s < ARRAY_END(sweep->sequences); s++)
        bytes += s->length * (sizeof *s->tokens + 1);
    char *flat = NEW(char, bytes), *at = flat;
    for (const Sequence *s = sweep->sequences.items; world_rank() == 0 && s < ARRAY_END(sweep->sequences);
         s++)
        at = mempcpy(mempcpy(at, s->tokens, s->length * sizeof *s->tokens), s->roles, s->length);
    world_broadcast(flat, bytes);
    for (Sequence *s = sweep->sequences.items; world_rank() > 0 && s < ARRAY_END(sweep->sequences); s++) {
        size_t size = s->length * sizeof *s->tokens;
        s->tokens = memcpy(NEW(int32_t, s->length), at, size);
        s->roles = memcpy(NEW(uint8_t, s->length), at + size, s->length);
        s->routes = NULL;
        at += size + s->length;
    }
    free(flat);
}

// Rank 0 sorts the sequences, since their routes count, and gives them to the others with the allowed sets.
static void share_batch(Sweep *sweep) {
    sweep->is_shared = true;
    packing_sort(sweep->sequences.items, (int)sweep->sequences.count);
    if (world_size() == 1) return;
    AllowedSets *allowed = &sweep->allowed;
    size_t sizes[] = {sweep->sequences.count, allowed->count, allowed->words.count, sweep->has_routes};
    world_broadcast(sizes, sizeof sizes);
    while (sweep->sequences.count < sizes[0]) ARRAY_PUSH(sweep->sequences, (Sequence){0});
    allowed->count = (int)sizes[1];
    while (allowed->words.count < sizes[2]) ARRAY_PUSH(allowed->words, 0);
    sweep->has_routes = sizes[3];
    world_broadcast(allowed->words.items, sizes[2] * ARRAY_ITEM_SIZE(allowed->words));
    world_broadcast(sweep->sequences.items, sizes[0] * sizeof(Sequence)); // with rank 0's pointers, for now
    broadcast_tokens(sweep);
}

// A target's gradient is its slope, d logp / d hidden, times a number that the loss gives later. So unless
// the loss uses entropy, the slopes can be taken beside the scores, and the logits are computed only once.
static void take_slopes(Sweep *sweep) {
    ScoreGradient *ones = NEW(ScoreGradient, sweep->targets.count);
    for (int i = 0; i < sweep->targets.count; i++) ones[i].logp = 1;
    Mark mark = sweep->pass.device->top;
    const ScoreGradient *gradients =
        workspace_upload(sweep->pass.device, TEMPORARY, ones, sweep->targets.count * sizeof *ones);
    head_backward(&sweep->pass, &sweep->targets, sweep->d_targets, sweep->hidden, gradients);
    workspace_return(sweep->pass.device, TEMPORARY, mark);
    free(ones);
}

// Fills in d_targets, and returns the weights that its rows still need, if any.
static const float *targets_backward(Sweep *sweep, const ScoreGradient *gradients) {
    Device *device = sweep->pass.device;
    size_t count = sweep->targets.count;
    bool uses_entropy = !gradients; // a rehearsal takes the path that needs more
    for (size_t i = 0; gradients && i < count; i++) uses_entropy |= gradients[i].entropy != 0;
    if (gradients) sweep->adapter->loss_used_entropy = uses_entropy;
    if (uses_entropy) {
        gradients = workspace_upload(device, TEMPORARY, gradients, count * sizeof *gradients);
        head_backward(&sweep->pass, &sweep->targets, sweep->d_targets, sweep->hidden, gradients);
        return NULL;
    }
    if (!sweep->has_slopes) take_slopes(sweep);
    float *d_logp = NEW(float, count);
    for (size_t i = 0; i < count; i++) d_logp[i] = gradients[i].logp;
    const float *weights = workspace_upload(device, TEMPORARY, d_logp, count * sizeof *d_logp);
    free(d_logp);
    return weights;
}

static void find_likeliest(Sweep *sweep) {
    const Packing *p = &sweep->packing;
    Choice *choices = NEW(Choice, p->choices.count);
    for (size_t i = 0; i < p->choices.count; i++) {
        choices[i] = p->choices.items[i];
        choices[i].top_k = 1;
        choices[i].top_p = 1;
    }
    sweep->greedy = targets_upload(sweep->pass.device, (int)p->choices.count, p->target_rows.items, choices,
                                   &sweep->allowed);
    head_sample(&sweep->pass, &sweep->greedy, sweep->hidden);
    free(choices);
}

static Scan upload_scan(const Pass *pass, const Packing *p) {
    ScanPlan plan = {0};
    if (model_state_bytes(pass->model, STATE_PER_SEQUENCE))
        scan_add_trie(&plan, p->rows.positions.items, p->viewers_end, pass->rows);
    Scan scan = scan_upload(&plan, pass->device, &pass->layout);
    scan_free(&plan);
    return scan;
}

// A replica's ranks each get a part of its routes, so that rank 0 sends every route once. A stand-in is
// alone.
static Share routes_share(const Mesh *mesh) {
    const MeshGroup *replica = &mesh->groups[GROUP_TENSOR];
    return replica->communicator ? replica->place : (Share){0, 1};
}

// As Pass has them. A layer at a time stays in the processor's cache. Gathering only moves bytes, so they
// travel as F32.
static int32_t *upload_routes(Sweep *sweep) {
    const Pass *pass = &sweep->pass;
    const ModelConfig *config = &sweep->model->config;
    Share share = routes_share(&sweep->model->mesh);
    int top_k = config->moe.top_k, rows = pass->rows / share.count;
    size_t stride = (size_t)pass->rows * top_k, count = (size_t)rows * top_k;
    int32_t *routes = workspace_take(pass->device, KEPT, config->layers * stride * sizeof *routes);
    if (pass->device->rehearsing) return routes;
    int32_t *picks = NEW(int32_t, count);
    for (int layer = 0; layer < config->layers; layer++) {
        if (!config->moe.runs_in[layer]) continue;
        Tensor all = tensor_matrix(routes + layer * stride, DTYPE_F32, pass->rows, top_k),
               own = tensor_rows(all, share.index * rows, rows);
        routes_unpack(picks, sweep->routes, rows, layer, config);
        RUN(pass->device, upload, own.data, picks, count * sizeof *picks);
        if (share.count > 1) exchange_gather_into(pass, GROUP_TENSOR, all, own);
    }
    free(picks);
    return routes;
}

static void run_forward(Sweep *sweep) {
    Device *device = &sweep->model->device;
    const Packing *p = &sweep->packing;
    sweep->pass = (Pass){sweep->model, device, sweep->adapter ? sweep->adapter->loras : NULL};
    sweep->pass.chunk_rows = sweep->chunk_rows;
    rows_upload(&p->rows, &sweep->pass);
    sweep->pass.layout.viewers_end =
        workspace_upload(device, KEPT, p->viewers_end, sweep->pass.rows * sizeof(int32_t));
    sweep->pass.scan = upload_scan(&sweep->pass, p);
    if (sweep->has_routes) sweep->pass.routes = upload_routes(sweep);
    sweep->targets = targets_upload(device, (int)p->choices.count, p->target_rows.items, p->choices.items,
                                    &sweep->allowed);
    if (sweep->options.slope_products)
        sweep->targets.products = workspace_take(device, KEPT, p->choices.count * sizeof(SlopeProducts));
    sweep->hidden =
        stack_forward(&sweep->pass, &sweep->model->trunk, sweep->options.training ? &sweep->tape : NULL);
    if (sweep->options.training)
        sweep->d_targets = pass_tensor(&sweep->pass, TEMPORARY, sweep->targets.count, 1, sweep->hidden.cols);
    sweep->has_slopes = sweep->adapter && sweep->options.training && !sweep->adapter->loss_used_entropy;
    if (sweep->has_slopes)
        take_slopes(sweep);
    else
        head_score(&sweep->pass, &sweep->targets, sweep->hidden);
    if (sweep->options.likeliest) find_likeliest(sweep);
}

static void run_backward(Sweep *sweep, const ScoreGradient *gradients) {
    Device *device = &sweep->model->device;
    const Packing *p = &sweep->packing;
    const int32_t *targets_by_row =
        workspace_upload(device, TEMPORARY, p->targets_by_row, p->choices.count * sizeof(int32_t));
    const int32_t *row_starts =
        workspace_upload(device, TEMPORARY, p->row_starts, (sweep->pass.rows + 1) * sizeof(int32_t));
    sweep->targets.products = NULL; // the forward pass gave them
    const float *weights = targets_backward(sweep, gradients);
    Tensor d_hidden = sweep->hidden; // which nothing reads any more
    pass_zero(&sweep->pass, d_hidden);
    RUN(device, sum_rows, d_hidden, sweep->d_targets, targets_by_row, row_starts, weights, true);
    workspace_return(device, TEMPORARY, (Mark){0});
    stack_backward(&sweep->pass, &sweep->model->trunk, &sweep->tape, d_hidden);
}

static size_t dry_run(Sweep *sweep, int recomputed) {
    Device *device = &sweep->model->device;
    sweep->tape.recomputed = recomputed;
    workspace_rehearse(device);
    if (sweep->packing.rows.tokens.count) run_forward(sweep);
    if (sweep->packing.rows.tokens.count && sweep->options.training) run_backward(sweep, NULL);
    return workspace_rehearsed(device);
}

// Whether the micro-batch fits on every rank when that many blocks are recomputed.
static bool fits(Sweep *sweep, int recomputed) {
    sweep->workspace_bytes = world_max((int64_t)dry_run(sweep, recomputed));
    return workspace_fits(&sweep->model->device, sweep->workspace_bytes);
}

static int trained_blocks(const Sweep *sweep) {
    return sweep->tape.count - sweep->tape.first_trained;
}

// Recomputes as few blocks as the memory and the options allow.
static bool choose_recomputation(Sweep *sweep) {
    int blocks = trained_blocks(sweep);
    Recompute recompute = sweep->options.training ? sweep->options.recompute : RECOMPUTE_NEVER;
    if (recompute == RECOMPUTE_ALWAYS) return fits(sweep, blocks);
    if (fits(sweep, 0)) return true;
    if (recompute == RECOMPUTE_NEVER || !fits(sweep, blocks)) return false;
    int too_few = 0, enough = blocks;
    while (enough - too_few > 1) {
        int middle = (too_few + enough) / 2;
        *(fits(sweep, middle) ? &enough : &too_few) = middle;
    }
    return fits(sweep, enough);
}

// With its padding. A replica's ranks divide them.
static int rows_of(const Sweep *sweep, Portion portion) {
    return (int)round_up(MAX(portion.rows, sweep->padded_rows), sweep->model->mesh.sizes.tp);
}

// Rank 0 packs each rank's routes in turn, and its own last, in a buffer that is kept between micro-batches.
static void deal_routes(Sweep *sweep) {
    const Mesh *mesh = &sweep->model->mesh;
    const ModelConfig *config = &sweep->model->config;
    const Sequence *first = sweep->sequences.items + sweep->done + sweep->member_count;
    int parts = routes_share(mesh).count, most_rows = 0;
    for (int replica = 0; replica < mesh->sequences.count; replica++)
        most_rows = MAX(most_rows, rows_of(sweep, sweep->portions[replica]));
    sweep->routes = memory_resize(sweep->routes, routes_packed_size(most_rows / parts, config), 1);
    const uint16_t **of_row = NEW(const uint16_t *, most_rows);
    for (int replica = mesh->sequences.count - 1; replica >= 0; replica--) {
        Portion portion = sweep->portions[replica];
        int rows = rows_of(sweep, portion) / parts;
        first -= portion.sequences;
        if (world_rank() == 0) packing_list_routes(of_row, first, portion.sequences, parts * rows);
        for (int part = parts - 1; part >= 0; part--) {
            if (world_rank() == 0) routes_pack(sweep->routes, of_row + (size_t)part * rows, rows, config);
            world_pass(replica * parts + part, sweep->routes, routes_packed_size(rows, config));
        }
    }
    free(of_row);
}

// Deals the next sequences out among the replicas, and packs this one's. Returns the largest of each count.
static Portion deal_micro_batch(Sweep *sweep, int limit) {
    const Mesh *mesh = &sweep->model->mesh;
    const Sequence *first = sweep->sequences.items + sweep->done;
    int left = (int)(sweep->sequences.count - sweep->done);
    const Sequence *own_first = first;
    Portion largest = {0};
    sweep->member_count = sweep->target_count = 0;
    for (int replica = 0; replica < mesh->sequences.count; replica++) {
        int sharers = mesh->sequences.count - replica;
        Portion all = packing_portion(first, left, MIN((int64_t)sharers * limit, INT32_MAX / 2));
        Portion portion = packing_portion(first, left, (MAX(all.rows, all.targets) + sharers - 1) / sharers);
        sweep->portions[replica] = portion;
        if (replica == mesh->sequences.index) {
            own_first = first;
            sweep->first_target = sweep->target_count;
        }
        largest = (Portion){MAX(largest.sequences, portion.sequences), MAX(largest.rows, portion.rows),
                            MAX(largest.targets, portion.targets)};
        sweep->member_count += portion.sequences;
        sweep->target_count += portion.targets;
        first += portion.sequences;
        left -= portion.sequences;
    }
    packing_free(&sweep->packing);
    bool in_step = mesh->groups[GROUP_FEED].place.count > 1; // replicas that share experts need equal rows
    sweep->padded_rows = in_step ? largest.rows : 0;
    Portion own = sweep->portions[mesh->sequences.index];
    sweep->packing = packing_build(own_first, own.sequences, rows_of(sweep, own));
    return largest;
}

// The time of a row of this micro-batch without recomputation, beside a row's in an endless one. Each reads
// the weights and the whole gradient, and the next must compute again what prefix it shares with this one.
static double row_cost(const Sweep *sweep, int rows) {
    size_t next = sweep->done + sweep->member_count;
    int repeated = next < sweep->sequences.count ? sweep->sequences.items[next].shared : 0;
    return (rows + overhead_share * sweep->model->device.batch_rows) / MAX(rows - repeated, 1);
}

// Packs the micro-batch that is fastest among those that fit: a smaller one needs less recomputation, but has
// more overhead. If none fits, it leaves the smallest.
static bool choose_micro_batch(Sweep *sweep) {
    int best_limit = 0;
    double least = INFINITY;
    for (int limit = sweep->options.row_limit;;) {
        Portion largest = deal_micro_batch(sweep, limit);
        double cost = row_cost(sweep, largest.rows);
        if (cost >= least) break;
        if (choose_recomputation(sweep)) {
            bool is_settled = !sweep->tape.recomputed || sweep->options.recompute == RECOMPUTE_ALWAYS;
            if (is_settled || (!best_limit && largest.sequences == 1)) return true;
            cost *= 1 + recomputation_share * sweep->tape.recomputed / trained_blocks(sweep);
            if (cost < least) best_limit = limit;
            least = MIN(least, cost);
        }
        if (largest.sequences == 1) break;
        limit = (int)((int64_t)MIN(MAX(largest.rows, largest.targets), limit) * 3 / 4);
    }
    if (!best_limit) return false;
    deal_micro_batch(sweep, best_limit);
    return choose_recomputation(sweep);
}

// The last resort is smaller chunks within a sequence.
static bool plan_micro_batch(Sweep *sweep, Error *error) {
    Device *device = &sweep->model->device;
    sweep->chunk_rows = device->batch_rows;
    if (choose_micro_batch(sweep)) return true;
    while (sweep->chunk_rows > device->batch_rows / 8) {
        sweep->chunk_rows /= 2;
        if (choose_recomputation(sweep)) return true;
    }
    const Sequence *longest = sweep->sequences.items + sweep->done;
    for (const Sequence *s = longest, *end = s + sweep->member_count; s < end; s++)
        longest = s->inputs > longest->inputs ? s : longest;
    return FAIL(error,
                "out of %s memory: sequence %d, of %d tokens, needs %.3g GiB and %.3g GiB are free; "
                "use shorter sequences or a smaller adapter",
                device->backend->name, longest->index + 1, longest->length, GIB(sweep->workspace_bytes),
                GIB(workspace_room(device)));
}

static bool start_forward(Sweep *sweep, Error *error) {
    Device *device = &sweep->model->device;
    if (!world_agree(workspace_begin(device, sweep->workspace_bytes, "a micro-batch", error), error))
        return false;
    if (sweep->packing.rows.tokens.count) run_forward(sweep);
    sweep->epoch = device->epoch;
    return true;
}

static void *gather_from_device(Device *device, const void *values, size_t bytes) {
    char *own = NEW(char, bytes);
    if (bytes) RUN(device, download, own, values, bytes);
    void *all = world_gather_on_first(own, bytes);
    free(own);
    return all;
}

// Collects every replica's members and scores. A replica's first rank speaks for it.
static void gather_results(Sweep *sweep) {
    Device *device = &sweep->model->device;
    const Packing *p = &sweep->packing;
    bool speaks = sweep->model->mesh.groups[GROUP_TENSOR].place.index == 0;
    size_t targets = speaks ? p->choices.count : 0;
    free(sweep->members);
    free(sweep->scores);
    free(sweep->products);
    free(sweep->likeliest);
    sweep->members = world_gather_on_first(p->members.items, speaks ? p->members.count * sizeof(int32_t) : 0);
    sweep->scores = gather_from_device(device, sweep->targets.scores, targets * sizeof(Score));
    sweep->likeliest = sweep->options.likeliest
                           ? gather_from_device(device, sweep->greedy.scores, targets * sizeof(Score))
                           : NULL;
    sweep->products = sweep->options.slope_products ? gather_from_device(device, sweep->targets.products,
                                                                         targets * sizeof(SlopeProducts))
                                                    : NULL;
}

static bool next_micro_batch(Sweep *sweep, Error *error) {
    if (sweep->options.training && !adapter_require(sweep->adapter, GRADIENT, error)) return false;
    if (!plan_micro_batch(sweep, error)) return false;
    if (sweep->has_routes) deal_routes(sweep);
    if (!start_forward(sweep, error)) return false;
    gather_results(sweep);
    sweep->done += sweep->member_count;
    return world_agree(device_wait(&sweep->model->device, error), error);
}

bool sweep_forward(Sweep *sweep, Error *error) {
    if (!sweep->is_shared) share_batch(sweep);
    bool over = sweep->done == sweep->sequences.count, ran = !over && next_micro_batch(sweep, error);
    if (!ran) sweep->member_count = sweep->target_count = 0;
    return over || ran;
}

bool sweep_backward(Sweep *sweep, const ScoreGradient *gradients, Error *error) {
    Device *device = &sweep->model->device;
    if (!sweep->target_count) return true;
    if (!adapter_require(sweep->adapter, GRADIENT, error)) return false;
    if (world_max(sweep->epoch != device->epoch) && !start_forward(sweep, error)) return false;
    if (sweep->packing.rows.tokens.count) run_backward(sweep, gradients + sweep->first_target);
    device->epoch++;
    return world_agree(device_wait(device, error), error);
}
