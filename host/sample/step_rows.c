#include "host/sample/step_rows.h"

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

RowShape row_shape_of(const Chunk *chunks, size_t count, Homes homes, Padding padding) {
    int replicas = homes.mesh->sequences.count;
    int *rows = NEW(int, (1 + (size_t)homes.count) * replicas), *home_rows = rows + replicas;
    RowShape shape = {padding};
    for (const Chunk *chunk = chunks; chunk < chunks + count; chunk++) {
        int home = chunk->sequence->home, replica = replica_of(homes, home);
        rows[replica] += chunk_rows(chunk);
        home_rows[home] += chunk_rows(chunk);
        shape.rows = MAX(shape.rows, rows[replica]);
        shape.max_keys = MAX(shape.max_keys, chunk->first + chunk_rows(chunk));
        if (homes.count > 1) shape.home_rows = MAX(shape.home_rows, home_rows[home]);
    }
    free(rows);
    if (padding == PAD_STEADY)
        shape = (RowShape){padding, steady_rows(shape.rows), steady_keys(shape.max_keys),
                           steady_rows(shape.home_rows)};
    shape.rows = stack_padded_rows(homes.mesh, shape.rows);
    return shape;
}

// The leading positions whose keys lie in the same pages for both.
static int shared_keys(const Sequence *a, const Sequence *b) {
    size_t page = 0;
    while (page < MIN(a->pages.count, b->pages.count) && a->pages.items[page] == b->pages.items[page]) page++;
    return (int)page * PAGE_ROWS;
}

// The rows that this rank attends for.
static Rows *attended(StepRows *step, Homes homes) {
    return homes.count > 1 ? &step->home : &step->rows;
}

static void add_window_segment(WindowRows *rows, int window, const Sequence *sequence, Segment segment) {
    int first_seen = MAX(segment.first_position + 1 - window, 0), end = segment.first_position + segment.rows;
    size_t pages = pages_for(end) - first_seen / PAGE_ROWS;
    segment.first_page = (int32_t)rows->pages.count - first_seen / PAGE_ROWS;
    ARRAY_PUSH(rows->segments, segment);
    ARRAY_APPEND(rows->pages, window_pages_from(sequence, first_seen), pages);
    for (int position = segment.first_position; position < end; position++)
        ARRAY_PUSH(rows->cache_rows, window_cache_row(sequence, position));
}

static void add_segment(StepRows *step, Homes homes, const Chunk *chunk, int first, int count, int shared) {
    const Sequence *sequence = chunk->sequence;
    bool is_held = is_held_home(homes, sequence->home);
    for (int position = first; position < first + count; position++)
        ARRAY_PUSH(step->cache_rows,
                   is_held ? sequence_cache_row(sequence, position) : homes.spare_page * PAGE_ROWS);
    if (homes.count > 1) rows_add_segment(&step->rows, NULL, count, first, &homes.spare_page);
    if (!is_held) return;
    Rows *rows = attended(step, homes);
    rows_add_segment(rows, NULL, count, first, sequence->pages.items);
    Segment *segment = &rows->segments.items[rows->segments.count - 1];
    segment->settled_keys = chunk->settled;
    if (homes.size.window) add_window_segment(&step->window, homes.size.window, sequence, *segment);
    segment->shared_keys = MIN(shared, first);
}

// Each draft writes a state of its own, so that the sequence can go on from any.
static void add_runs(ScanPlan *scan, const Chunk *chunk) {
    const States *states = &chunk->sequence->states;
    scan_add_run(scan, chunk->first, chunk->count, -1, states->present, states->written[0]);
    for (int i = 0; i < chunk->drafts; i++)
        scan_add_run(scan, chunk->first + chunk->count + i, 1, (int32_t)scan->previous.count - 1,
                     states->written[i], states->written[i + 1]);
}

// A draft's row is a segment of its own, so that a step with drafts has the shape of one with more sequences.
static void add_chunks(StepRows *step, const Chunk *chunks, size_t count, Homes homes) {
    const Sequence *previous = NULL; // that this rank attends for
    for (const Chunk *chunk = chunks; chunk < chunks + count; chunk++) {
        const Sequence *sequence = chunk->sequence;
        if (!is_own_home(homes, sequence->home)) continue;
        bool is_held = is_held_home(homes, sequence->home);
        add_segment(step, homes, chunk, chunk->first, chunk->count,
                    is_held && previous ? shared_keys(sequence, previous) : 0);
        for (int position = chunk->first + chunk->count; position < chunk->first + chunk_rows(chunk);
             position++)
            add_segment(step, homes, chunk, position, 1, position);
        if (recurrent_states(homes.size)) add_runs(&step->scan, chunk);
        if (is_held) previous = sequence;
    }
}

// No kernel reads the page numbers that pad a steady table.
static void pad_rows(Rows *rows, int count, Homes homes, RowShape shape) {
    while ((int)rows->tokens.count < count) rows_add_segment(rows, NULL, 1, 0, &homes.spare_page);
    if (shape.padding != PAD_STEADY) return;
    rows->max_keys = shape.max_keys;
    size_t pages = rows->segments.count * (((rows->max_keys - 1) >> rows->page_shift) + 1);
    if (pages > rows->pages.capacity) {
        rows->pages.items = memory_resize(rows->pages.items, pages, sizeof(int32_t));
        rows->pages.capacity = pages;
    }
    memset(rows->pages.items + rows->pages.count, 0, (pages - rows->pages.count) * sizeof(int32_t));
    rows->pages.count = pages;
}

static void pad_window(WindowRows *window, int rows, CacheSize size, Padding padding) {
    int32_t spare_page = window_pages(size);
    for (int row = (int)window->cache_rows.count; row < rows; row++) {
        ARRAY_PUSH(window->segments, (Segment){row, 1, 0, (int32_t)window->pages.count});
        ARRAY_PUSH(window->pages, spare_page);
        ARRAY_PUSH(window->cache_rows, spare_page * PAGE_ROWS);
    }
    while (padding == PAD_STEADY && window->pages.count < (size_t)rows * window_share(size.window))
        ARRAY_PUSH(window->pages, spare_page);
}

// A home's rows take its slots in their order. Padding, on either side, goes with the first of the other.
static void assign_slots(StepRows *step, const Chunk *chunks, size_t count, Homes homes, RowShape shape) {
    int *taken = NEW(int, homes.count);
    for (int slot = 0; slot < homes.count * shape.home_rows; slot++) ARRAY_PUSH(step->row_of_slot, 0);
    for (const Chunk *chunk = chunks; chunk < chunks + count; chunk++) {
        int home = chunk->sequence->home % homes.count;
        for (int i = 0; is_own_home(homes, chunk->sequence->home) && i < chunk_rows(chunk); i++) {
            int slot = home * shape.home_rows + taken[home]++;
            step->row_of_slot.items[slot] = (int32_t)step->slot_of_row.count;
            ARRAY_PUSH(step->slot_of_row, slot);
        }
    }
    free(taken);
    while (step->slot_of_row.count < step->rows.tokens.count) ARRAY_PUSH(step->slot_of_row, 0);
    pad_rows(&step->home, shape.home_rows, homes, shape);
    step->home.max_keys = step->rows.max_keys;
}

void step_rows_fill(StepRows *step, const Chunk *chunks, size_t count, Homes homes, RowShape shape) {
    rows_clear(&step->rows);
    rows_clear(&step->home);
    scan_clear(&step->scan);
    step->rows.page_shift = ONE_PAGE_SHIFT;
    attended(step, homes)->page_shift = PAGE_SHIFT;
    step->cache_rows.count = step->sources.count = step->row_of_slot.count = step->slot_of_row.count = 0;
    step->window.segments.count = step->window.pages.count = step->window.cache_rows.count = 0;
    add_chunks(step, chunks, count, homes);
    int rows =
        shape.padding == PAD_LEAST ? stack_padded_rows(homes.mesh, (int)step->rows.tokens.count) : shape.rows;
    pad_rows(&step->rows, rows, homes, shape);
    while ((int)step->cache_rows.count < rows) ARRAY_PUSH(step->cache_rows, homes.spare_page * PAGE_ROWS);
    while ((int)step->sources.count < rows) ARRAY_PUSH(step->sources, -1);
    while (recurrent_states(homes.size) && (int)step->scan.previous.count < rows)
        scan_add_run(&step->scan, 0, 1, -1, NO_STATE, NO_STATE);
    if (homes.size.window) pad_window(&step->window, rows, homes.size, shape.padding);
    if (homes.count > 1) assign_slots(step, chunks, count, homes, shape);
}

const int32_t *step_rows_upload(const StepRows *step, Pass *pass) {
    Device *device = pass->device;
    rows_upload(&step->rows, pass);
    pass->scan = scan_upload(&step->scan, device, &pass->layout);
    pass->cache_rows = UPLOAD_ARRAY(device, step->cache_rows);
    if (pass->model->window) {
        pass->window_layout = pass->layout;
        pass->window_layout.segments = UPLOAD_ARRAY(device, step->window.segments);
        pass->window_layout.pages = UPLOAD_ARRAY(device, step->window.pages);
        pass->window_rows = UPLOAD_ARRAY(device, step->window.cache_rows);
    }
    pass->slots = (Slots){(int)step->home.tokens.count};
    if (pass->slots.count) {
        pass->slots.layout = rows_upload_layout(&step->home, device);
        pass->slots.row_of_slot = UPLOAD_ARRAY(device, step->row_of_slot);
        pass->slots.slot_of_row = UPLOAD_ARRAY(device, step->slot_of_row);
    }
    return UPLOAD_ARRAY(device, step->sources);
}

void step_rows_free(StepRows *step) {
    rows_free(&step->rows);
    rows_free(&step->home);
    scan_free(&step->scan);
    free(step->window.segments.items);
    free(step->window.pages.items);
    free(step->window.cache_rows.items);
    free(step->cache_rows.items);
    free(step->sources.items);
    free(step->row_of_slot.items);
    free(step->slot_of_row.items);
}
