#include "host/sample/batch.h"

#include <string.h>

#include "host/model/stack.h"

// 1, 2, 3, 4, 6, 8, 12 ... 128, and then multiples of 64, where a row's arithmetic starts to count.
int steady_rows(int rows) {
    int step = 1;
    while (step < 64 && rows > 4 * step) step *= 2;
    return (int)round_up(rows, step);
}

int steady_keys(int keys) {
    int bound = 256;
    while (bound < keys && bound < 1 << 30) bound *= 2;
    return MAX(bound, keys);
}

static int replica_of(const Step *step, int chunk) {
    return step->chunks.items[chunk].sequence->home;
}

static int drafts_of(const Step *step, int chunk) {
    return step->chunks.items[chunk].sequence->draft_count;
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
            for (size_t word = 0; word < count; word++) ARRAY_PUSH(sets->words, words[word]);
            sets->count++;
        }
        request->choice.allowed_set = sets->count - 1;
    }
}

static StepShape shape_of(const Step *step, int replicas, bool may_be_steady) {
    StepShape shape = {step->chunks.items->sequence->prompt->variant,
                       .is_steady = may_be_steady && step->picks.count == step->chunks.count};
    int *rows = NEW(int, 2 * (size_t)replicas), *draws = rows + replicas;
    for (int i = 0; i < (int)step->chunks.count; i++) {
        const Chunk *chunk = &step->chunks.items[i];
        rows[replica_of(step, i)] += chunk->count + drafts_of(step, i);
        shape.max_keys = MAX(shape.max_keys, chunk->first + chunk->count + drafts_of(step, i));
        shape.is_steady &= chunk->count == 1;
    }
    for (const Pick *pick = step->picks.items; pick < step->picks.items + step->picks.count; pick++) {
        draws[replica_of(step, pick->chunk)] += 1 + drafts_of(step, pick->chunk);
        shape.with_likeliest |= pick->sequence->prompt->request->with_likeliest;
    }
    for (int i = 0; i < replicas; i++) {
        shape.rows = MAX(shape.rows, rows[i]);
        shape.draws = MAX(shape.draws, draws[i]);
    }
    free(rows);
    shape.is_steady &= shape.draws <= shape.rows;
    if (shape.is_steady) {
        shape.rows = shape.draws = steady_rows(shape.rows);
        shape.max_keys = steady_keys(shape.max_keys);
    }
    return shape;
}

// The leading positions whose keys lie in the same pages for both.
static int shared_keys(const Sequence *a, const Sequence *b) {
    size_t page = 0;
    while (page < MIN(a->pages.count, b->pages.count) && a->pages.items[page] == b->pages.items[page]) page++;
    return (int)page * PAGE_ROWS;
}

static void add_segment(Batch *batch, const Sequence *sequence, int first, int count, int shared) {
    int known = sequence_known(sequence);
    int32_t *tokens = NEW(int32_t, count);
    for (int i = 0, position = first; i < count; i++, position++) {
        bool is_on_device = position >= known && !sequence->draft_count;
        if (!is_on_device)
            tokens[i] =
                position < known ? sequence_token(sequence, position) : sequence->drafts[position - known];
        ARRAY_PUSH(batch->sources, is_on_device ? sequence->slot : -1);
        ARRAY_PUSH(batch->cache_rows, sequence_cache_row(sequence, position));
    }
    rows_add_segment(&batch->rows, tokens, count, first, sequence->pages.items);
    (void)shared; // SHARED
    free(tokens);
}

// A draft's row is a segment of its own, so that a step with drafts has the shape of one with more sequences.
static void add_chunk(Batch *batch, const Chunk *chunk, const Sequence *previous) {
    const Sequence *sequence = chunk->sequence;
    add_segment(batch, sequence, chunk->first, chunk->count, previous ? shared_keys(sequence, previous) : 0);
    for (int i = 0, position = chunk->first + chunk->count; i < sequence->draft_count; i++, position++)
        add_segment(batch, sequence, position, 1, position);
}

static void add_draws(Batch *batch, const Sequence *sequence, int drafts) {
    int index = (int)sequence->tokens.count + sequence->pending - 1;
    for (int i = 0; i <= drafts; i++) {
        ARRAY_PUSH(batch->draw_rows, (int32_t)batch->rows.tokens.count - 1 - drafts + i);
        ARRAY_PUSH(batch->choices, request_choice(sequence, index + i));
    }
}

static void add_replica(Batch *batch, const Step *step, int replica) {
    const Sequence *previous = NULL;
    size_t pick = 0;
    for (int i = 0; i < (int)step->chunks.count; i++) {
        bool is_own = replica_of(step, i) == replica;
        if (is_own) {
            add_chunk(batch, &step->chunks.items[i], previous);
            previous = step->chunks.items[i].sequence;
        }
        for (; pick < step->picks.count && step->picks.items[pick].chunk == i; pick++)
            if (is_own) add_draws(batch, step->picks.items[pick].sequence, drafts_of(step, i));
    }
    for (const Copy *copy = step->copies.items; copy < step->copies.items + step->copies.count; copy++) {
        if (copy->home != replica) continue;
        ARRAY_PUSH(batch->copy_from, copy->from);
        ARRAY_PUSH(batch->copy_to, copy->to);
    }
}

static void pad_rows(Batch *batch, int count, int32_t spare_page) {
    Rows *rows = &batch->rows;
    while ((int)rows->tokens.count < count) {
        rows_add_segment(rows, &(int32_t){0}, 1, 0, &spare_page);
        ARRAY_PUSH(batch->sources, -1);
        ARRAY_PUSH(batch->cache_rows, spare_page * PAGE_ROWS);
    }
    if (!batch->shape.is_steady) return;
    rows->max_keys = batch->shape.max_keys;
    while (rows->pages.count < rows->segments.count * pages_for(rows->max_keys)) ARRAY_PUSH(rows->pages, 0);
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

// A replica's first rank speaks for it.
static void assign_slots(const Step *step, const Mesh *mesh, StepShape shape) {
    int *drawn = NEW(int, mesh->sequences.count);
    for (const Pick *pick = step->picks.items; pick < step->picks.items + step->picks.count; pick++) {
        int replica = replica_of(step, pick->chunk);
        pick->sequence->slot = replica * mesh->sizes.tp * report_slots(shape) + 1 + drawn[replica];
        drawn[replica] += 1 + drafts_of(step, pick->chunk);
    }
    free(drawn);
}

void batch_fill(Batch *batch, const Step *step, const Mesh *mesh, int32_t spare_page, bool may_be_steady) {
    rows_clear(&batch->rows);
    batch->rows.page_shift = PAGE_SHIFT;
    batch->cache_rows.count = batch->sources.count = batch->copy_from.count = batch->copy_to.count = 0;
    batch->draw_rows.count = batch->choices.count = 0;
    gather_allowed_sets(&batch->allowed, step);
    batch->shape = shape_of(step, mesh->sequences.count, may_be_steady);
    batch->shape.allowed_sets = batch->allowed.count;
    add_replica(batch, step, mesh->sequences.index);
    // Replicas that share experts need equal rows.
    bool is_equal = batch->shape.is_steady || mesh->groups[GROUP_FEED].place.count > 1;
    pad_rows(batch, stack_padded_rows(mesh, is_equal ? batch->shape.rows : (int)batch->rows.tokens.count),
             spare_page);
    pad_draws(batch);
    assign_slots(step, mesh, batch->shape);
}

void batch_free(Batch *batch) {
    rows_free(&batch->rows);
    free(batch->cache_rows.items);
    free(batch->sources.items);
    free(batch->copy_from.items);
    free(batch->copy_to.items);
    free(batch->draw_rows.items);
    free(batch->choices.items);
    free(batch->allowed.words.items);
}
