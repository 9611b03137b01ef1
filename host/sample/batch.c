#include "host/sample/batch.h"

#include <string.h>

#include "host/model/stack.h"

enum { ONE_PAGE_SHIFT = 30 }; // no sequence has a second page of that size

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

static int home_of(const Step *step, int chunk) {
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

static StepShape shape_of(const Step *step, int replicas, int homes, bool may_be_steady) {
    StepShape shape = {step->chunks.items->sequence->prompt->variant,
                       .is_steady = may_be_steady && step->picks.count == step->chunks.count};
    int *rows = NEW(int, (2 + (size_t)homes) * replicas), *draws = rows + replicas,
        *home_rows = draws + replicas;
    for (int i = 0; i < (int)step->chunks.count; i++) {
        const Chunk *chunk = &step->chunks.items[i];
        rows[home_of(step, i) / homes] += chunk->count + drafts_of(step, i);
        home_rows[home_of(step, i)] += chunk->count + drafts_of(step, i);
        if (homes > 1) shape.home_rows = MAX(shape.home_rows, home_rows[home_of(step, i)]);
        shape.max_keys = MAX(shape.max_keys, chunk->first + chunk->count + drafts_of(step, i));
        shape.is_steady &= chunk->count == 1;
    }
    for (const Pick *pick = step->picks.items; pick < step->picks.items + step->picks.count; pick++) {
        draws[home_of(step, pick->chunk) / homes] += 1 + drafts_of(step, pick->chunk);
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
        shape.home_rows = steady_rows(shape.home_rows);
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

// Whether this rank holds the keys of a home of its replica.
static bool holds(const Batch *batch, const Mesh *mesh, int home) {
    return batch->homes == 1 || home % batch->homes == mesh->groups[GROUP_TENSOR].place.index;
}

// The rows that this rank attends for.
static Rows *attended(Batch *batch) {
    return batch->homes > 1 ? &batch->home : &batch->rows;
}

static void add_segment(Batch *batch, const Sequence *sequence, bool is_held, int first, int count,
                        int shared) {
    int known = sequence_known(sequence);
    int32_t *tokens = NEW(int32_t, count);
    for (int i = 0, position = first; i < count; i++, position++) {
        bool is_on_device = position >= known && !sequence->draft_count;
        if (!is_on_device)
            tokens[i] =
                position < known ? sequence_token(sequence, position) : sequence->drafts[position - known];
        ARRAY_PUSH(batch->sources, is_on_device ? sequence->slot : -1);
        ARRAY_PUSH(batch->cache_rows,
                   is_held ? sequence_cache_row(sequence, position) : batch->spare_page * PAGE_ROWS);
    }
    if (batch->homes > 1) rows_add_segment(&batch->rows, tokens, count, first, &batch->spare_page);
    if (is_held) {
        Rows *rows = attended(batch);
        rows_add_segment(rows, tokens, count, first, sequence->pages.items);
        rows->segments.items[rows->segments.count - 1].shared_keys = MIN(shared, first);
    }
    free(tokens);
}

// A draft's row is a segment of its own, so that a step with drafts has the shape of one with more sequences.
// `previous` has the last chunk that this rank attends for.
static void add_chunk(Batch *batch, const Chunk *chunk, bool is_held, const Sequence *previous) {
    const Sequence *sequence = chunk->sequence;
    add_segment(batch, sequence, is_held, chunk->first, chunk->count,
                is_held && previous ? shared_keys(sequence, previous) : 0);
    for (int i = 0, position = chunk->first + chunk->count; i < sequence->draft_count; i++, position++)
        add_segment(batch, sequence, is_held, position, 1, position);
}

static void add_draws(Batch *batch, const Sequence *sequence, int drafts) {
    int index = (int)sequence->tokens.count + sequence->pending - 1;
    for (int i = 0; i <= drafts; i++) {
        ARRAY_PUSH(batch->draw_rows, (int32_t)batch->rows.tokens.count - 1 - drafts + i);
        ARRAY_PUSH(batch->choices, request_choice(sequence, index + i));
    }
}

static void add_replica(Batch *batch, const Step *step, const Mesh *mesh) {
    const Sequence *previous = NULL;
    size_t pick = 0;
    for (int i = 0; i < (int)step->chunks.count; i++) {
        bool is_own = home_of(step, i) / batch->homes == mesh->sequences.index;
        if (is_own) {
            bool is_held = holds(batch, mesh, home_of(step, i));
            add_chunk(batch, &step->chunks.items[i], is_held, previous);
            if (is_held) previous = step->chunks.items[i].sequence;
        }
        for (; pick < step->picks.count && step->picks.items[pick].chunk == i; pick++)
            if (is_own) add_draws(batch, step->picks.items[pick].sequence, drafts_of(step, i));
    }
    for (const Copy *copy = step->copies.items; copy < step->copies.items + step->copies.count; copy++) {
        if (copy->home / batch->homes != mesh->sequences.index || !holds(batch, mesh, copy->home)) continue;
        ARRAY_PUSH(batch->copy_from, copy->from);
        ARRAY_PUSH(batch->copy_to, copy->to);
    }
}

static void pad_rows(const Batch *batch, Rows *rows, int count) {
    while ((int)rows->tokens.count < count) rows_add_segment(rows, &(int32_t){0}, 1, 0, &batch->spare_page);
    if (!batch->shape.is_steady) return;
    rows->max_keys = batch->shape.max_keys;
    size_t pages = ((rows->max_keys - 1) >> rows->page_shift) + 1;
    while (rows->pages.count < rows->segments.count * pages) ARRAY_PUSH(rows->pages, 0);
}

// A home's rows take its slots in their order. Padding, on either side, goes with the first of the other.
static void assign_homes(Batch *batch, const Step *step, int replica) {
    int count = batch->shape.home_rows, *taken = NEW(int, batch->homes);
    for (int slot = 0; slot < batch->homes * count; slot++) ARRAY_PUSH(batch->row_of_slot, 0);
    for (int i = 0; i < (int)step->chunks.count; i++) {
        int home = home_of(step, i) % batch->homes, rows = step->chunks.items[i].count + drafts_of(step, i);
        for (; home_of(step, i) / batch->homes == replica && rows > 0; rows--) {
            int slot = home * count + taken[home]++;
            batch->row_of_slot.items[slot] = (int32_t)batch->slot_of_row.count;
            ARRAY_PUSH(batch->slot_of_row, slot);
        }
    }
    free(taken);
    while (batch->slot_of_row.count < batch->rows.tokens.count) ARRAY_PUSH(batch->slot_of_row, 0);
    pad_rows(batch, &batch->home, count);
    batch->home.max_keys = batch->rows.max_keys;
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
static void assign_slots(const Step *step, const Mesh *mesh, int homes, StepShape shape) {
    int *drawn = NEW(int, mesh->sequences.count);
    for (const Pick *pick = step->picks.items; pick < step->picks.items + step->picks.count; pick++) {
        int replica = home_of(step, pick->chunk) / homes;
        pick->sequence->slot = replica * mesh->sizes.tp * report_slots(shape) + 1 + drawn[replica];
        drawn[replica] += 1 + drafts_of(step, pick->chunk);
    }
    free(drawn);
}

void batch_fill(Batch *batch, const Step *step, const Mesh *mesh, int homes, int32_t spare_page,
                bool may_be_steady) {
    rows_clear(&batch->rows);
    rows_clear(&batch->home);
    batch->homes = homes;
    batch->spare_page = spare_page;
    batch->rows.page_shift = ONE_PAGE_SHIFT;
    attended(batch)->page_shift = PAGE_SHIFT;
    batch->row_of_slot.count = batch->slot_of_row.count = 0;
    batch->cache_rows.count = batch->sources.count = batch->copy_from.count = batch->copy_to.count = 0;
    batch->draw_rows.count = batch->choices.count = 0;
    gather_allowed_sets(&batch->allowed, step);
    batch->shape = shape_of(step, mesh->sequences.count, homes, may_be_steady);
    batch->shape.allowed_sets = batch->allowed.count;
    add_replica(batch, step, mesh);
    // Replicas that share experts need equal rows.
    bool is_equal = batch->shape.is_steady || mesh->groups[GROUP_FEED].place.count > 1;
    int rows = stack_padded_rows(mesh, is_equal ? batch->shape.rows : (int)batch->rows.tokens.count);
    pad_rows(batch, &batch->rows, rows);
    while ((int)batch->sources.count < rows) {
        ARRAY_PUSH(batch->sources, -1);
        ARRAY_PUSH(batch->cache_rows, spare_page * PAGE_ROWS);
    }
    if (homes > 1) assign_homes(batch, step, mesh->sequences.index);
    pad_draws(batch);
    assign_slots(step, mesh, homes, batch->shape);
}

Slots batch_upload_slots(const Batch *batch, Device *device) {
    Slots slots = {batch->shape.home_rows};
    if (!slots.count) return slots;
    slots.layout = rows_upload_layout(&batch->home, device);
    slots.row_of_slot = UPLOAD_ARRAY(device, batch->row_of_slot);
    slots.slot_of_row = UPLOAD_ARRAY(device, batch->slot_of_row);
    return slots;
}

void batch_free(Batch *batch) {
    rows_free(&batch->rows);
    rows_free(&batch->home);
    free(batch->row_of_slot.items);
    free(batch->slot_of_row.items);
    free(batch->cache_rows.items);
    free(batch->sources.items);
    free(batch->copy_from.items);
    free(batch->copy_to.items);
    free(batch->draw_rows.items);
    free(batch->choices.items);
    free(batch->allowed.words.items);
}
