#include "host/sample/batch.h"

#include <string.h>

static const Chunk *chunk_of(const Step *step, const Pick *pick) {
    return &step->chunks.items[pick->chunk];
}

static int mtp_drafts_of(const Chunk *chunk) {
    return chunk->sequence->drafter == DRAFTER_MTP ? chunk->drafts : 0;
}

// Requests with equal sets that come one after another share a row.
static void gather_allowed_sets(AllowedSets *sets, const Step *step) {
    sets->words.count = sets->count = 0;
    for (size_t i = 0; i < step->picks.count; i++)
        step->picks.items[i].sequence->prompt->request->choice.allowed_set = -1;
    for (size_t i = 0; i < step->picks.count; i++) {
        Request *request = step->picks.items[i].sequence->prompt->request;
        const uint32_t *words = request->allowed.words.items;
        size_t count = request->allowed.words.count;
        if (!count || request->choice.allowed_set >= 0) continue;
        if (!sets->count || memcmp(sets->words.items + sets->words.count - count, words, 4 * count) != 0) {
            ARRAY_APPEND(sets->words, words, count);
            sets->count++;
        }
        request->choice.allowed_set = sets->count - 1;
    }
}

// A step is steady if each chunk is one row with a draw of its own. Expert parallelism needs equal row
// counts.
static Padding padding_of(const Step *step, const Mesh *mesh, bool may_be_steady) {
    bool is_steady = may_be_steady && step->picks.count == step->chunks.count;
    for (size_t i = 0; is_steady && i < step->chunks.count; i++)
        is_steady = step->chunks.items[i].count == 1 && step->picks.items[i].chunk == (int)i;
    return is_steady                                             ? PAD_STEADY
           : mesh->groups[GROUP_EXPERT_PARALLEL].place.count > 1 ? PAD_EQUAL
                                                                 : PAD_LEAST;
}

// Also lists the drafting sequences, each at the row whose state gives its first draft.
static StepShape shape_of(Batch *batch, const Step *step, Homes homes, Padding padding) {
    StepShape shape = {step->chunks.items->sequence->prompt->variant,
                       row_shape_of(step->chunks.items, step->chunks.count, homes, padding),
                       .allowed_sets = batch->allowed.count};
    int *draws = NEW(int, homes.mesh->sequences.count);
    for (const Pick *pick = step->picks.items; pick < ARRAY_END(step->picks); pick++) {
        int replica = replica_of(homes, chunk_of(step, pick)->sequence->home);
        draws[replica] += 1 + chunk_of(step, pick)->drafts;
        shape.draws = MAX(shape.draws, draws[replica]);
        shape.with_likeliest |= pick->sequence->prompt->request->with_likeliest;
    }
    free(draws);
    if (padding == PAD_STEADY) shape.draws = shape.rows.rows;

    batch->drafting.count = 0;
    for (const Chunk *chunk = step->chunks.items; chunk < ARRAY_END(step->chunks); chunk++) {
        shape.with_mtp |= chunk->sequence->prompt->with_mtp;
        shape.mtp_drafts = MAX(shape.mtp_drafts, mtp_drafts_of(chunk));
        if (mtp_drafts_of(chunk)) ARRAY_PUSH(batch->drafting, (Chunk){chunk->sequence, chunk->first - 1, 1});
    }
    if (!shape.mtp_drafts) return shape;
    shape.drafting =
        row_shape_of(batch->drafting.items, batch->drafting.count, homes, MAX(padding, PAD_EQUAL));
    shape.drafting.max_keys = shape.rows.max_keys;
    return shape;
}

// Where the report of the home's replica starts. It is that of the replica's first rank.
static int32_t report_of(Homes homes, int home, StepShape shape) {
    return replica_of(homes, home) * homes.mesh->sizes.tp * report_slots(shape);
}

static void assign_draft_slots(const Batch *batch, Homes homes) {
    int *rows = NEW(int, homes.mesh->sequences.count);
    for (size_t i = 0; i < batch->drafting.count; i++) {
        Sequence *sequence = batch->drafting.items[i].sequence;
        sequence->draft_slot = report_of(homes, sequence->home, batch->shape) +
                               first_draft_slot(batch->shape) + rows[replica_of(homes, sequence->home)]++;
    }
    free(rows);
}

static void assign_draw_slots(const Step *step, Homes homes, StepShape shape) {
    int *draws = NEW(int, homes.mesh->sequences.count);
    for (const Pick *pick = step->picks.items; pick < ARRAY_END(step->picks); pick++) {
        const Chunk *chunk = chunk_of(step, pick);
        int *drawn = &draws[replica_of(homes, chunk->sequence->home)];
        pick->sequence->slot = report_of(homes, chunk->sequence->home, shape) + 1 + *drawn;
        *drawn += 1 + chunk->drafts;
    }
    free(draws);
}

// The draft's slot in this rank's own report.
static int32_t slot_of_draft(const Sequence *sequence, int draft, StepShape shape) {
    return sequence->draft_slot % report_slots(shape) + draft * shape.drafting.rows;
}

// The chunk's rows start at `row`. Beyond the known tokens come a pending one or the drafts.
static void set_tokens(Batch *batch, const Chunk *chunk, int row) {
    const Sequence *sequence = chunk->sequence;
    int32_t *tokens = batch->rows.rows.tokens.items + row, *sources = batch->rows.sources.items + row;
    for (int i = 0, known = sequence_known(sequence); i < chunk_rows(chunk); i++) {
        int position = chunk->first + i;
        if (position < known)
            tokens[i] = sequence_token(sequence, position);
        else if (!chunk->drafts)
            sources[i] = sequence->slot;
        else if (mtp_drafts_of(chunk))
            sources[i] = slot_of_draft(sequence, position - known, batch->shape);
        else
            tokens[i] = sequence->drafts[position - known];
        // As in vLLM, the MTP layer's first row sees no token.
        if (batch->shape.with_mtp)
            batch->next_tokens.items[row + i] =
                position > 0 && position + 1 < known ? sequence_token(sequence, position + 1) : -1;
    }
}

// The chunk's rows end before `end_row`. Where siblings draw from one row, the MTP layer's key for that row
// has the token of the one that ran it. That only affects drafts.
static void add_draws(Batch *batch, const Sequence *sequence, const Chunk *chunk, int end_row) {
    int index = (int)sequence->tokens.count + sequence->pending - 1;
    for (int i = 0, row = end_row - 1 - chunk->drafts; i <= chunk->drafts; i++, row++) {
        if (batch->shape.with_mtp && sequence == chunk->sequence && batch->rows.rows.positions.items[row] > 0)
            batch->next_sources.items[row] = 1 + (int32_t)batch->draw_rows.count;
        ARRAY_PUSH(batch->draw_rows, row);
        ARRAY_PUSH(batch->choices, request_choice(sequence, index + i));
    }
}

static void pad_draws(Batch *batch) {
    while ((int)batch->draw_rows.count < batch->shape.draws) {
        ARRAY_PUSH(batch->draw_rows, 0);
        ARRAY_PUSH(batch->choices, (Choice){.allowed_set = -1, .temperature = 1, .top_p = 1});
    }
    for (int i = 0; batch->shape.with_likeliest && i < batch->shape.draws; i++) {
        Choice greedy = batch->choices.items[i];
        greedy.top_k = 1;
        ARRAY_PUSH(batch->choices, greedy);
        ARRAY_PUSH(batch->draw_rows, batch->draw_rows.items[i]);
    }
}

static void fill_trunk(Batch *batch, const Step *step, Homes homes) {
    step_rows_fill(&batch->rows, step->chunks.items, step->chunks.count, homes, batch->shape.rows);
    batch->draw_rows.count = batch->choices.count = batch->next_tokens.count = batch->next_sources.count = 0;
    for (size_t row = 0; batch->shape.with_mtp && row < batch->rows.sources.count; row++) {
        ARRAY_PUSH(batch->next_tokens, 0);
        ARRAY_PUSH(batch->next_sources, -1);
    }
    size_t pick = 0;
    for (int i = 0, row = 0; i < (int)step->chunks.count; i++) {
        const Chunk *chunk = &step->chunks.items[i];
        bool is_own = is_own_home(homes, chunk->sequence->home);
        if (is_own) set_tokens(batch, chunk, row);
        row += is_own ? chunk_rows(chunk) : 0;
        for (; pick < step->picks.count && step->picks.items[pick].chunk == i; pick++)
            if (is_own) add_draws(batch, step->picks.items[pick].sequence, chunk, row);
    }
    pad_draws(batch);
}

static void fill_copies(Batch *batch, const Step *step, Homes homes) {
    batch->copy_from.count = batch->copy_to.count = 0;
    for (const Copy *copy = step->copies.items; copy < ARRAY_END(step->copies); copy++) {
        if (!is_held_home(homes, copy->home)) continue;
        ARRAY_PUSH(batch->copy_from, copy->from);
        ARRAY_PUSH(batch->copy_to, copy->to);
    }
}

// A fixed draft is accepted with the policy's probability of it, so the likeliest is the best.
static void fill_first_drafts(Batch *batch, Homes homes) {
    batch->state_rows.count = batch->drafting_rows.count = batch->draft_choices.count = 0;
    Choice greedy = {.temperature = 1, .top_k = 1, .top_p = 1};
    for (size_t i = 0; i < batch->drafting.count; i++) {
        const Sequence *sequence = batch->drafting.items[i].sequence;
        if (!is_own_home(homes, sequence->home)) continue;
        greedy.allowed_set = sequence->prompt->request->choice.allowed_set;
        ARRAY_PUSH(batch->state_rows, sequence->state_row);
        ARRAY_PUSH(batch->draft_choices, greedy);
    }
    for (int row = 0; row < batch->shape.drafting.rows; row++) {
        ARRAY_PUSH(batch->drafting_rows, row);
        if (row < (int)batch->state_rows.count) continue;
        ARRAY_PUSH(batch->state_rows, 0);
        ARRAY_PUSH(batch->draft_choices, greedy = (Choice){0, -1, 1, 1, 1});
    }
}

// The pass from draft `draft` to the next. A sequence that has had all its drafts stays within its pages.
// Where drafts attend to no drafted token, only their rotary position moves on, and they store no key.
static void fill_draft_pass(Batch *batch, int draft, Homes homes, bool reads_no_drafts) {
    DraftPass *pass = &batch->passes[draft];
    Chunk *first = batch->drafting.items, *end = first + batch->drafting.count;
    for (Chunk *chunk = first; !reads_no_drafts && chunk < end; chunk++)
        chunk->first += draft < chunk->sequence->draft_count;
    step_rows_fill(&pass->rows, first, batch->drafting.count, homes, batch->shape.drafting);
    pass->rope_positions.count = 0;
    for (const Chunk *chunk = first; chunk < end; chunk++) {
        if (!is_own_home(homes, chunk->sequence->home)) continue;
        size_t row = pass->rope_positions.count;
        pass->rows.sources.items[row] = slot_of_draft(chunk->sequence, draft, batch->shape);
        if (reads_no_drafts) pass->rows.cache_rows.items[row] = homes.spare_page * PAGE_ROWS;
        ARRAY_PUSH(pass->rope_positions, sequence_known(chunk->sequence) - 1 + draft);
    }
    while (pass->rope_positions.count < pass->rows.sources.count) ARRAY_PUSH(pass->rope_positions, 0);
}

void batch_fill(Batch *batch, const Step *step, const Model *model, Homes homes, bool may_be_steady) {
    gather_allowed_sets(&batch->allowed, step);
    batch->shape = shape_of(batch, step, homes, padding_of(step, homes.mesh, may_be_steady));
    assign_draft_slots(batch, homes);
    fill_trunk(batch, step, homes);
    fill_copies(batch, step, homes);
    fill_first_drafts(batch, homes);
    for (int draft = 0; draft < batch->shape.mtp_drafts - 1; draft++)
        fill_draft_pass(batch, draft, homes, model->mtp.reads_no_drafts);
    assign_draw_slots(step, homes, batch->shape);
}

void batch_free(Batch *batch) {
    step_rows_free(&batch->rows);
    for (DraftPass *pass = batch->passes; pass < batch->passes + COUNT_OF(batch->passes); pass++) {
        step_rows_free(&pass->rows);
        free(pass->rope_positions.items);
    }
    void *arrays[] = {batch->copy_from.items,     batch->copy_to.items,       batch->draw_rows.items,
                      batch->choices.items,       batch->allowed.words.items, batch->next_tokens.items,
                      batch->next_sources.items,  batch->drafting.items,      batch->state_rows.items,
                      batch->drafting_rows.items, batch->draft_choices.items};
    for (size_t i = 0; i < COUNT_OF(arrays); i++) free(arrays[i]);
}
