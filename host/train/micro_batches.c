#include "host/train/micro_batches.h"

#include <math.h>
#include <string.h>

#include "host/dist/world.h"
#include "host/model/exchange.h"
#include "host/train/route.h"

// A micro-batch's fixed cost, as a share of Device.batch_rows, and the share that recomputing every block
// adds to a step. Both are rough, from GLM-5.2 on an H200.
static const double overhead_share = 0.08, recomputation_share = 0.35;

MicroBatches *micro_batches_create(Model *model, Adapter *adapter, MicroBatchOptions options) {
    MicroBatches *loop = NEW(MicroBatches, 1);
    *loop = (MicroBatches){model_retain(model), adapter ? adapter_retain(adapter) : NULL, options};
    loop->portions = NEW(Portion, model->mesh.sequences.count);
    if (!options.row_limit) loop->options.row_limit = model->device.batch_rows;
    if (adapter && options.training) loop->tape = stack_tape_create(&model->trunk, adapter->first_block);
    return loop;
}

void micro_batches_free(MicroBatches *loop) {
    for (size_t i = 0; i < loop->sequences.count; i++) {
        free(loop->sequences.items[i].tokens);
        free(loop->sequences.items[i].roles);
        free(loop->sequences.items[i].routes);
    }
    free(loop->sequences.items);
    free(loop->allowed.words.items);
    packing_free(&loop->packing);
    free(loop->portions);
    free(loop->routes);
    free(loop->members);
    free(loop->scores);
    free(loop->products);
    free(loop->likeliest);
    stack_tape_free(&loop->tape);
    if (loop->adapter) adapter_release(loop->adapter);
    model_release(loop->model);
    free(loop);
}

Sequence *micro_batches_add_sequence(MicroBatches *loop, int length) {
    int index = (int)loop->sequences.count;
    ARRAY_PUSH(loop->sequences, (Sequence){index, length, NEW(int32_t, length), NEW(uint8_t, length)});
    return &loop->sequences.items[index];
}

void micro_batches_add_routes(MicroBatches *loop, Sequence *sequence) {
    const ModelConfig *config = &loop->model->config;
    sequence->route_size = config->layers * config->moe.top_k;
    sequence->routes = NEW(const uint16_t *, sequence->length);
    loop->has_routes = true;
}

// Every sequence's tokens and roles go as one message.
static void broadcast_tokens(MicroBatches *loop) {
    size_t bytes = 0;
    for (const Sequence *s = loop->sequences.items; s < ARRAY_END(loop->sequences); s++)
        bytes += s->length * (sizeof *s->tokens + 1);
    char *flat = NEW(char, bytes), *at = flat;
    for (const Sequence *s = loop->sequences.items; world_rank() == 0 && s < ARRAY_END(loop->sequences); s++)
        at = mempcpy(mempcpy(at, s->tokens, s->length * sizeof *s->tokens), s->roles, s->length);
    world_broadcast(flat, bytes);
    for (Sequence *s = loop->sequences.items; world_rank() > 0 && s < ARRAY_END(loop->sequences); s++) {
        size_t size = s->length * sizeof *s->tokens;
        s->tokens = memcpy(NEW(int32_t, s->length), at, size);
        s->roles = memcpy(NEW(uint8_t, s->length), at + size, s->length);
        s->routes = NULL;
        at += size + s->length;
    }
    free(flat);
}

// Rank 0 sorts the sequences, since the order depends on their routes, and broadcasts them and the allowed
// sets.
static void share_batch(MicroBatches *loop) {
    loop->is_shared = true;
    packing_sort(loop->sequences.items, (int)loop->sequences.count);
    if (world_size() == 1) return;
    AllowedSets *allowed = &loop->allowed;
    size_t sizes[] = {loop->sequences.count, allowed->count, allowed->words.count, loop->has_routes};
    world_broadcast(sizes, sizeof sizes);
    while (loop->sequences.count < sizes[0]) ARRAY_PUSH(loop->sequences, (Sequence){0});
    allowed->count = (int)sizes[1];
    while (allowed->words.count < sizes[2]) ARRAY_PUSH(allowed->words, 0);
    loop->has_routes = sizes[3];
    world_broadcast(allowed->words.items, sizes[2] * ARRAY_ITEM_SIZE(allowed->words));
    world_broadcast(loop->sequences.items, sizes[0] * sizeof(Sequence)); // with rank 0's pointers, for now
    broadcast_tokens(loop);
}

// A target's gradient is d logp / d hidden, times a number that the loss gives later. Unless the loss uses
// entropy, that can be computed along with the scores, and the logits are computed only once.
static void take_logp_gradients(MicroBatches *loop) {
    ScoreGradient *ones = NEW(ScoreGradient, loop->targets.count);
    for (int i = 0; i < loop->targets.count; i++) ones[i].logp = 1;
    Mark mark = loop->pass.device->top;
    const ScoreGradient *gradients =
        workspace_upload(loop->pass.device, TEMPORARY, ones, loop->targets.count * sizeof *ones);
    head_backward(&loop->pass, &loop->targets, loop->d_targets, loop->hidden, gradients);
    workspace_return(loop->pass.device, TEMPORARY, mark);
    free(ones);
}

// Fills in d_targets, and returns the weights that its rows still need, if any.
static const float *targets_backward(MicroBatches *loop, const ScoreGradient *gradients) {
    Device *device = loop->pass.device;
    size_t count = loop->targets.count;
    bool uses_entropy = !gradients; // a dry run takes the path that needs more memory
    for (size_t i = 0; gradients && i < count; i++) uses_entropy |= gradients[i].entropy != 0;
    if (gradients) loop->adapter->loss_used_entropy = uses_entropy;
    if (uses_entropy) {
        gradients = workspace_upload(device, TEMPORARY, gradients, count * sizeof *gradients);
        head_backward(&loop->pass, &loop->targets, loop->d_targets, loop->hidden, gradients);
        return NULL;
    }
    if (!loop->has_logp_gradients) take_logp_gradients(loop);
    float *d_logp = NEW(float, count);
    for (size_t i = 0; i < count; i++) d_logp[i] = gradients[i].logp;
    const float *weights = workspace_upload(device, TEMPORARY, d_logp, count * sizeof *d_logp);
    free(d_logp);
    return weights;
}

static void find_likeliest(MicroBatches *loop) {
    const Packing *p = &loop->packing;
    Choice *choices = NEW(Choice, p->choices.count);
    for (size_t i = 0; i < p->choices.count; i++) {
        choices[i] = p->choices.items[i];
        choices[i].top_k = 1;
        choices[i].top_p = 1;
    }
    loop->greedy = targets_upload(loop->pass.device, (int)p->choices.count, p->target_rows.items, choices,
                                  &loop->allowed);
    head_sample(&loop->pass, &loop->greedy, loop->hidden);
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

// Each of a replica's ranks gets a part of its routes, so rank 0 sends each once. A stand-in takes them all.
static Share routes_share(const Mesh *mesh) {
    const MeshGroup *replica = &mesh->groups[GROUP_TENSOR];
    return replica->communicator ? replica->place : (Share){0, 1};
}

// Uploads Pass.routes a layer at a time, which fits in the CPU's cache. The all-gather takes them as F32.
static int32_t *upload_routes(MicroBatches *loop) {
    const Pass *pass = &loop->pass;
    const ModelConfig *config = &loop->model->config;
    Share share = routes_share(&loop->model->mesh);
    int top_k = config->moe.top_k, rows = pass->rows / share.count;
    size_t stride = (size_t)pass->rows * top_k, count = (size_t)rows * top_k;
    int32_t *routes = workspace_take(pass->device, KEPT, config->layers * stride * sizeof *routes);
    if (pass->device->in_dry_run) return routes;
    int32_t *picks = NEW(int32_t, count);
    for (int layer = 0; layer < config->layers; layer++) {
        if (!config->moe.runs_in[layer]) continue;
        Tensor all = tensor_matrix(routes + layer * stride, DTYPE_F32, pass->rows, top_k),
               own = tensor_rows(all, share.index * rows, rows);
        routes_unpack(picks, loop->routes, rows, layer, config);
        RUN(pass->device, upload, own.data, picks, count * sizeof *picks);
        if (share.count > 1) exchange_gather_into(pass, GROUP_TENSOR, all, own);
    }
    free(picks);
    return routes;
}

static void run_forward(MicroBatches *loop) {
    Device *device = &loop->model->device;
    const Packing *p = &loop->packing;
    loop->pass = (Pass){loop->model, device, loop->adapter ? loop->adapter->loras : NULL};
    loop->pass.chunk_rows = loop->chunk_rows;
    rows_upload(&p->rows, &loop->pass);
    loop->pass.layout.viewers_end =
        workspace_upload(device, KEPT, p->viewers_end, loop->pass.rows * sizeof(int32_t));
    loop->pass.scan = upload_scan(&loop->pass, p);
    if (loop->has_routes) loop->pass.routes = upload_routes(loop);
    loop->targets =
        targets_upload(device, (int)p->choices.count, p->target_rows.items, p->choices.items, &loop->allowed);
    if (loop->options.gradient_products)
        loop->targets.products = workspace_take(device, KEPT, p->choices.count * sizeof(GradientProducts));
    loop->hidden =
        stack_forward(&loop->pass, &loop->model->trunk, loop->options.training ? &loop->tape : NULL);
    if (loop->options.training)
        loop->d_targets = pass_tensor(&loop->pass, TEMPORARY, loop->targets.count, 1, loop->hidden.cols);
    loop->has_logp_gradients = loop->adapter && loop->options.training && !loop->adapter->loss_used_entropy;
    if (loop->has_logp_gradients)
        take_logp_gradients(loop);
    else
        head_score(&loop->pass, &loop->targets, loop->hidden);
    if (loop->options.likeliest) find_likeliest(loop);
}

static void run_backward(MicroBatches *loop, const ScoreGradient *gradients) {
    Device *device = &loop->model->device;
    const Packing *p = &loop->packing;
    const int32_t *targets_by_row =
        workspace_upload(device, TEMPORARY, p->targets_by_row, p->choices.count * sizeof(int32_t));
    const int32_t *row_starts =
        workspace_upload(device, TEMPORARY, p->row_starts, (loop->pass.rows + 1) * sizeof(int32_t));
    loop->targets.products = NULL; // the forward pass gave them
    const float *weights = targets_backward(loop, gradients);
    Tensor d_hidden = loop->hidden; // which nothing reads any more
    RUN(device, sum_rows, d_hidden, loop->d_targets, targets_by_row, row_starts, weights, false);
    workspace_return(device, TEMPORARY, (Mark){0});
    stack_backward(&loop->pass, &loop->model->trunk, &loop->tape, d_hidden);
}

static size_t dry_run(MicroBatches *loop, int recomputed) {
    Device *device = &loop->model->device;
    loop->tape.recomputed = recomputed;
    dry_run_begin(device);
    if (loop->packing.rows.tokens.count) run_forward(loop);
    if (loop->packing.rows.tokens.count && loop->options.training) run_backward(loop, NULL);
    return dry_run_end(device);
}

// Whether the micro-batch fits on every rank when that many blocks are recomputed.
static bool fits(MicroBatches *loop, int recomputed) {
    loop->workspace_bytes = world_max((int64_t)dry_run(loop, recomputed));
    return workspace_fits(&loop->model->device, loop->workspace_bytes);
}

static int trained_blocks(const MicroBatches *loop) {
    return loop->tape.count - loop->tape.first_trained;
}

// Recomputes as few blocks as the memory and the options allow.
static bool choose_recomputation(MicroBatches *loop) {
    int blocks = trained_blocks(loop);
    Recompute recompute = loop->options.training ? loop->options.recompute : RECOMPUTE_NEVER;
    if (recompute == RECOMPUTE_ALWAYS) return fits(loop, blocks);
    if (fits(loop, 0)) return true;
    if (recompute == RECOMPUTE_NEVER || !fits(loop, blocks)) return false;
    int too_few = 0, enough = blocks;
    while (enough - too_few > 1) {
        int middle = (too_few + enough) / 2;
        *(fits(loop, middle) ? &enough : &too_few) = middle;
    }
    return fits(loop, enough);
}

// A portion's rows with padding, to a multiple of tp so that a replica's ranks can divide them.
static int rows_of(const MicroBatches *loop, Portion portion) {
    return (int)round_up(MAX(portion.rows, loop->padded_rows), loop->model->mesh.sizes.tp);
}

// Rank 0 packs each rank's routes in turn, and its own last, in a buffer that is kept between micro-batches.
static void deal_routes(MicroBatches *loop) {
    const Mesh *mesh = &loop->model->mesh;
    const ModelConfig *config = &loop->model->config;
    const Sequence *first = loop->sequences.items + loop->done + loop->member_count;
    int parts = routes_share(mesh).count, most_rows = 0;
    for (int replica = 0; replica < mesh->sequences.count; replica++)
        most_rows = MAX(most_rows, rows_of(loop, loop->portions[replica]));
    loop->routes = memory_resize(loop->routes, routes_packed_size(most_rows / parts, config), 1);
    const uint16_t **of_row = NEW(const uint16_t *, most_rows);
    for (int replica = mesh->sequences.count - 1; replica >= 0; replica--) {
        Portion portion = loop->portions[replica];
        int rows = rows_of(loop, portion) / parts;
        first -= portion.sequences;
        if (world_rank() == 0) packing_list_routes(of_row, first, portion.sequences, parts * rows);
        for (int part = parts - 1; part >= 0; part--) {
            if (world_rank() == 0) routes_pack(loop->routes, of_row + (size_t)part * rows, rows, config);
            world_pass(replica * parts + part, loop->routes, routes_packed_size(rows, config));
        }
    }
    free(of_row);
}

// Deals the next sequences out among the replicas, and packs this one's. Returns the largest of each count.
static Portion deal_micro_batch(MicroBatches *loop, int limit) {
    const Mesh *mesh = &loop->model->mesh;
    const Sequence *first = loop->sequences.items + loop->done;
    int left = (int)(loop->sequences.count - loop->done);
    const Sequence *own_first = first;
    Portion largest = {0};
    loop->member_count = loop->target_count = 0;
    for (int replica = 0; replica < mesh->sequences.count; replica++) {
        int sharers = mesh->sequences.count - replica;
        Portion all = packing_portion(first, left, MIN((int64_t)sharers * limit, INT32_MAX / 2));
        Portion portion = packing_portion(first, left, (MAX(all.rows, all.targets) + sharers - 1) / sharers);
        loop->portions[replica] = portion;
        if (replica == mesh->sequences.index) {
            own_first = first;
            loop->first_target = loop->target_count;
        }
        largest = (Portion){MAX(largest.sequences, portion.sequences), MAX(largest.rows, portion.rows),
                            MAX(largest.targets, portion.targets)};
        loop->member_count += portion.sequences;
        loop->target_count += portion.targets;
        first += portion.sequences;
        left -= portion.sequences;
    }
    packing_free(&loop->packing);
    bool in_step =
        mesh->groups[GROUP_EXPERT_PARALLEL].place.count > 1; // replicas that share experts need equal rows
    loop->padded_rows = in_step ? largest.rows : 0;
    Portion own = loop->portions[mesh->sequences.index];
    loop->packing = packing_build(own_first, own.sequences, rows_of(loop, own));
    return largest;
}

// The time of a row of this micro-batch without recomputation, where a row of an endless one takes 1. Each
// micro-batch reads the weights and the whole gradient, and the next recomputes any prefix that they share.
static double row_cost(const MicroBatches *loop, int rows) {
    size_t next = loop->done + loop->member_count;
    int repeated = next < loop->sequences.count ? loop->sequences.items[next].shared : 0;
    return (rows + overhead_share * loop->model->device.batch_rows) / MAX(rows - repeated, 1);
}

// Packs the micro-batch that is fastest among those that fit: a smaller one needs less recomputation, but has
// more overhead. If none fits, it leaves the smallest.
static bool choose_micro_batch(MicroBatches *loop) {
    int best_limit = 0;
    double least = INFINITY;
    for (int limit = loop->options.row_limit;;) {
        Portion largest = deal_micro_batch(loop, limit);
        double cost = row_cost(loop, largest.rows);
        if (cost >= least) break;
        if (choose_recomputation(loop)) {
            bool is_settled = !loop->tape.recomputed || loop->options.recompute == RECOMPUTE_ALWAYS;
            if (is_settled || (!best_limit && largest.sequences == 1)) return true;
            cost *= 1 + recomputation_share * loop->tape.recomputed / trained_blocks(loop);
            if (cost < least) best_limit = limit;
            least = MIN(least, cost);
        }
        if (largest.sequences == 1) break;
        limit = (int)((int64_t)MIN(MAX(largest.rows, largest.targets), limit) * 3 / 4);
    }
    if (!best_limit) return false;
    deal_micro_batch(loop, best_limit);
    return choose_recomputation(loop);
}

// If no micro-batch fits, the last resort is to give row-wise blocks fewer rows at a time.
static bool plan_micro_batch(MicroBatches *loop, Error *error) {
    Device *device = &loop->model->device;
    loop->chunk_rows = device->batch_rows;
    if (choose_micro_batch(loop)) return true;
    while (loop->chunk_rows > device->batch_rows / 8) {
        loop->chunk_rows /= 2;
        if (choose_recomputation(loop)) return true;
    }
    const Sequence *longest = loop->sequences.items + loop->done;
    for (const Sequence *s = longest, *end = s + loop->member_count; s < end; s++)
        longest = s->inputs > longest->inputs ? s : longest;
    return FAIL(error,
                "out of %s memory: sequence %d, of %d tokens, needs %.3g GiB and %.3g GiB are free; "
                "use shorter sequences or a smaller adapter",
                device->backend->name, longest->index + 1, longest->length, GIB(loop->workspace_bytes),
                GIB(workspace_room(device)));
}

static bool start_forward(MicroBatches *loop, Error *error) {
    Device *device = &loop->model->device;
    if (!world_agree(workspace_begin(device, loop->workspace_bytes, "a micro-batch", error), error))
        return false;
    if (loop->packing.rows.tokens.count) run_forward(loop);
    loop->epoch = device->epoch;
    return true;
}

static void *gather_from_device(Device *device, const void *values, size_t bytes) {
    char *own = NEW(char, bytes);
    if (bytes) RUN(device, download, own, values, bytes);
    void *all = world_gather_on_first(own, bytes);
    free(own);
    return all;
}

// Gathers every replica's members and scores on rank 0, from the replica's first rank.
static void gather_results(MicroBatches *loop) {
    Device *device = &loop->model->device;
    const Packing *p = &loop->packing;
    bool is_first = loop->model->mesh.groups[GROUP_TENSOR].place.index == 0;
    size_t targets = is_first ? p->choices.count : 0;
    free(loop->members);
    free(loop->scores);
    free(loop->products);
    free(loop->likeliest);
    loop->members =
        world_gather_on_first(p->members.items, is_first ? p->members.count * sizeof(int32_t) : 0);
    loop->scores = gather_from_device(device, loop->targets.scores, targets * sizeof(Score));
    loop->likeliest = loop->options.likeliest
                          ? gather_from_device(device, loop->greedy.scores, targets * sizeof(Score))
                          : NULL;
    loop->products = loop->options.gradient_products ? gather_from_device(device, loop->targets.products,
                                                                          targets * sizeof(GradientProducts))
                                                     : NULL;
}

static bool next_micro_batch(MicroBatches *loop, Error *error) {
    if (loop->options.training && !adapter_require(loop->adapter, GRADIENT, error)) return false;
    if (!plan_micro_batch(loop, error)) return false;
    if (loop->has_routes) deal_routes(loop);
    if (!start_forward(loop, error)) return false;
    gather_results(loop);
    loop->done += loop->member_count;
    return world_agree(device_wait(&loop->model->device, error), error);
}

bool micro_batches_forward(MicroBatches *loop, Error *error) {
    if (!loop->is_shared) share_batch(loop);
    bool over = loop->done == loop->sequences.count, ran = !over && next_micro_batch(loop, error);
    if (!ran) loop->member_count = loop->target_count = 0;
    return over || ran;
}

bool micro_batches_backward(MicroBatches *loop, const ScoreGradient *gradients, Error *error) {
    Device *device = &loop->model->device;
    if (!loop->target_count) return true;
    if (!adapter_require(loop->adapter, GRADIENT, error)) return false;
    if (world_max(loop->epoch != device->epoch) && !start_forward(loop, error)) return false;
    if (loop->packing.rows.tokens.count) run_backward(loop, gradients + loop->first_target);
    device->epoch++;
    return world_agree(device_wait(device, error), error);
}
