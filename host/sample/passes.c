#include "host/sample/passes.h"

#include "host/model/stack.h"
#include "host/sample/cache.h"

static FedPass upload_rows(Pass pass, const StepRows *rows) {
    const int32_t *sources = step_rows_upload(rows, &pass);
    return (FedPass){pass, sources};
}

static void upload_mtp(Passes *p, const Batch *batch) {
    Pass pass = p->trunk.pass;
    Device *device = pass.device;
    pass.loras = NULL;
    pass.tokens = tokens_upload(&pass, batch->next_tokens.items, batch->next_tokens.count);
    p->mtp = (FedPass){pass, UPLOAD_ARRAY(device, batch->next_sources)};
    if (!p->shape.mtp_drafts) return;
    p->state_rows = UPLOAD_ARRAY(device, batch->state_rows);
    p->drafting = (Targets){p->shape.drafting.rows, UPLOAD_ARRAY(device, batch->drafting_rows),
                            .stack = &pass.model->mtp.stack};
    p->drafting.choices = (Choices){UPLOAD_ARRAY(device, batch->draft_choices), p->draws.choices.allowed};
    for (int i = 0; i < p->shape.mtp_drafts - 1; i++) {
        p->drafts[i] = upload_rows(pass, &batch->passes[i].rows);
        p->drafts[i].pass.rope_positions = UPLOAD_ARRAY(device, batch->passes[i].rope_positions);
    }
}

Passes passes_upload(Model *model, const StepMemory *memory, const Batch *batch, const Adapter *adapter) {
    Pass pass = {model, &model->device, adapter ? adapter->loras : NULL, .states = memory->cache};
    if (batch->copy_from.count)
        cache_copy_rows(&pass, batch->copy_from.items, batch->copy_to.items, (int)batch->copy_from.count);
    Passes p = {batch->shape, upload_rows(pass, &batch->rows)};
    p.draws = targets_upload(pass.device, (int)batch->draw_rows.count, batch->draw_rows.items,
                             batch->choices.items, &batch->allowed);
    p.draws.scores = memory->report + 1;
    if (p.shape.with_mtp) upload_mtp(&p, batch);
    return p;
}

static Pass *feed(FedPass *fed, const Score *scores) {
    Pass *pass = &fed->pass;
    Slice held = pass->model->embedding->module->held;
    RUN(pass->device, feed_tokens, (int32_t *)pass->tokens, pass->rows, fed->sources, scores, held.first_row,
        held.rows);
    return pass;
}

// `hidden` is the output of the stack `from`, and this overwrites it.
static Tensor run_mtp(Pass *pass, const Stack *from, Tensor hidden) {
    RUN(pass->device, rms_norm, hidden, hidden, vector_floats(from->final_norm), from->norm_epsilon);
    pass->mtp_input = hidden;
    return stack_forward(pass, &pass->model->mtp.stack, NULL);
}

static void draft(Passes *p, const StepMemory *memory) {
    const Pass *pass = &p->mtp.pass;
    Mark mark = pass->device->top;
    Targets targets = p->drafting;
    targets.scores = memory->report + first_draft_slot(p->shape);
    Tensor hidden = pass_tensor(pass, KEPT, targets.count, 1, memory->mtp_states.cols);
    RUN(pass->device, gather_rows, hidden, memory->mtp_states, p->state_rows);
    for (int i = 0; i < p->shape.mtp_drafts; i++) {
        if (i) hidden = run_mtp(feed(&p->drafts[i - 1], memory->report), targets.stack, hidden);
        head_sample(pass, &targets, hidden);
        targets.scores += targets.count;
    }
    workspace_return(pass->device, KEPT, mark);
}

void passes_run(Passes *p, const StepMemory *memory) {
    if (!p->trunk.pass.rows) return;
    if (p->shape.mtp_drafts) draft(p, memory);
    Pass *pass = feed(&p->trunk, p->shape.mtp_drafts ? memory->report : memory->reports);
    Tensor hidden = stack_forward(pass, &pass->model->trunk, NULL);
    head_sample(pass, &p->draws, hidden);
    if (!p->shape.with_mtp) return;
    hidden = run_mtp(feed(&p->mtp, memory->report), &pass->model->trunk, hidden);
    if (p->shape.draws)
        RUN(pass->device, gather_rows, tensor_rows(memory->mtp_states, 0, p->shape.draws), hidden,
            p->draws.rows);
}
