#include "host/train/sweep.h"

Sweep *sweep_create(Model *model, Adapter *adapter, SweepOptions options) {
    Sweep *sweep = NEW(Sweep, 1);
    *sweep = (Sweep){model_retain(model), adapter ? adapter_retain(adapter) : NULL, options};
    if (!options.row_limit) sweep->options.row_limit = model->device.batch_rows;
    if (adapter && options.training)
        sweep->tape = (DecoderTape){NEW(BlockTape, 2 * (size_t)model->config.layers), adapter->first_block};
    return sweep;
}

void sweep_free(Sweep *sweep) {
    for (size_t i = 0; i < sweep->sequences.count; i++) {
        free(sweep->sequences.items[i].tokens);
        free(sweep->sequences.items[i].choices);
    }
    free(sweep->sequences.items);
    free(sweep->allowed.words.items);
    packing_free(&sweep->packing);
    free(sweep->scores);
    free(sweep->tape.blocks);
    if (sweep->adapter) adapter_release(sweep->adapter);
    model_release(sweep->model);
    free(sweep);
}

Sequence *sweep_add_sequence(Sweep *sweep, int length) {
    int index = (int)sweep->sequences.count;
    ARRAY_PUSH(sweep->sequences, (Sequence){index, length, NEW(int32_t, length), NEW(Choice, length)});
    return &sweep->sequences.items[index];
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

static void run_forward(Sweep *sweep) {
    Device *device = &sweep->model->device;
    const Packing *p = &sweep->packing;
    sweep->pass = (Pass){sweep->model, device, sweep->adapter ? sweep->adapter->loras : NULL};
    rows_upload(&p->rows, &sweep->pass);
    sweep->pass.layout.viewers_end =
        workspace_upload(device, KEPT, p->viewers_end, sweep->pass.rows * sizeof(int32_t));
    sweep->targets = targets_upload(device, (int)p->choices.count, p->target_rows.items, p->choices.items,
                                    &sweep->allowed);
    sweep->hidden = decoder_forward(&sweep->pass, sweep->options.training ? &sweep->tape : NULL);
    if (sweep->options.training)
        sweep->d_targets = pass_tensor(&sweep->pass, TEMPORARY, sweep->targets.count, 1, sweep->hidden.cols);
    sweep->has_slopes = sweep->adapter && sweep->options.training && !sweep->adapter->loss_used_entropy;
    if (sweep->has_slopes)
        take_slopes(sweep);
    else
        head_score(&sweep->pass, &sweep->targets, sweep->hidden);
}

static void run_backward(Sweep *sweep, const ScoreGradient *gradients) {
    Device *device = &sweep->model->device;
    const Packing *p = &sweep->packing;
    const int32_t *targets_by_row =
        workspace_upload(device, TEMPORARY, p->targets_by_row, p->choices.count * sizeof(int32_t));
    const int32_t *row_starts =
        workspace_upload(device, TEMPORARY, p->row_starts, (sweep->pass.rows + 1) * sizeof(int32_t));
    const float *weights = targets_backward(sweep, gradients);
    Tensor d_hidden = sweep->hidden; // which nothing reads any more
    pass_zero(&sweep->pass, d_hidden);
    RUN(device, sum_rows, d_hidden, sweep->d_targets, targets_by_row, row_starts, weights);
    workspace_return(device, TEMPORARY, (Mark){0});
    decoder_backward(&sweep->pass, &sweep->tape, d_hidden);
}

// Whether the micro-batch fits when the blocks below `first_taped` are recomputed.
static bool fits(Sweep *sweep, int first_taped) {
    Device *device = &sweep->model->device;
    sweep->tape.first_taped = first_taped;
    workspace_rehearse(device);
    run_forward(sweep);
    if (sweep->options.training) run_backward(sweep, NULL);
    sweep->workspace_bytes = workspace_rehearsed(device);
    return workspace_fits(device, sweep->workspace_bytes);
}

// Recomputes as few blocks as it can, and only where `may_recompute` or the options force it.
static bool choose_recomputation(Sweep *sweep, bool may_recompute) {
    int blocks = 2 * sweep->model->config.layers;
    Recompute recompute = sweep->options.training ? sweep->options.recompute : RECOMPUTE_NEVER;
    if (recompute == RECOMPUTE_ALWAYS) return fits(sweep, blocks);
    if (fits(sweep, 0)) return true;
    if (recompute == RECOMPUTE_NEVER || !may_recompute || !fits(sweep, blocks)) return false;
    int too_few = 0, enough = blocks;
    while (enough - too_few > 1) {
        int middle = (too_few + enough) / 2;
        *(fits(sweep, middle) ? &enough : &too_few) = middle;
    }
    return fits(sweep, enough);
}

// Smaller micro-batches cost less than recomputation, until they get too small to fill the device.
static bool plan_micro_batch(Sweep *sweep, Error *error) {
    Device *device = &sweep->model->device;
    const Sequence *next = sweep->sequences.items + sweep->done;
    for (;;) {
        int count =
            packing_count_within(next, (int)(sweep->sequences.count - sweep->done), sweep->options.row_limit);
        packing_free(&sweep->packing);
        sweep->packing = packing_build(next, count);
        int size = (int)MAX(sweep->packing.rows.tokens.count, sweep->packing.choices.count);
        if (!size || choose_recomputation(sweep, count == 1 || size <= device->batch_rows / 4)) return true;
        if (count == 1)
            return FAIL(error,
                        "out of %s memory: sequence %d, of %d tokens, needs %.3g GiB and %.3g GiB are free; "
                        "use shorter sequences or a smaller adapter",
                        device->backend->name, next->index + 1, next->length, GIB(sweep->workspace_bytes),
                        GIB(workspace_room(device)));
        sweep->options.row_limit = (int)((int64_t)size * 3 / 4);
    }
}

static bool start_forward(Sweep *sweep, Error *error) {
    Device *device = &sweep->model->device;
    if (!workspace_begin(device, sweep->workspace_bytes, "a micro-batch", error)) return false;
    run_forward(sweep);
    sweep->epoch = device->epoch;
    return true;
}

bool sweep_forward(Sweep *sweep, Error *error) {
    Packing *p = &sweep->packing;
    if (!sweep->done) packing_sort(sweep->sequences.items, (int)sweep->sequences.count);
    packing_free(p);
    if (sweep->done == sweep->sequences.count) return true;
    if (sweep->options.training && !adapter_require(sweep->adapter, GRADIENT, error)) return false;
    if (!plan_micro_batch(sweep, error)) return false;
    sweep->done += p->members.count;
    sweep->scores = memory_resize(sweep->scores, p->choices.count, sizeof(Score));
    if (!p->choices.count) return true;
    if (!start_forward(sweep, error)) return false;
    RUN(&sweep->model->device, download, sweep->scores, sweep->targets.scores,
        p->choices.count * sizeof(Score));
    return device_wait(&sweep->model->device, error);
}

bool sweep_backward(Sweep *sweep, const ScoreGradient *gradients, Error *error) {
    Device *device = &sweep->model->device;
    if (!sweep->packing.choices.count) return true;
    if (!adapter_require(sweep->adapter, GRADIENT, error)) return false;
    if (sweep->epoch != device->epoch && !start_forward(sweep, error)) return false;
    run_backward(sweep, gradients);
    device->epoch++;
    return device_wait(device, error);
}
