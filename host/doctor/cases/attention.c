// Attention and its indexer, over tries of sequences as in training and over a paged cache as in sampling.
#include <math.h>
#include <string.h>

#include "host/doctor/harness.h"
#include "kernels/attention.h"

// Weights are rounded to bf16 before they meet the values, and so is the result. The gradients also pass
// through the rounded output and score gradients. Early rows, which average few keys, are up to ten times
// the typical size, and so are their errors.
#define OUTPUT ((Tolerance){3.5e-3, 4e-2})
#define GRADIENT ((Tolerance){7e-3, 0.15})

typedef struct {
    const char *name;
    int segments, min_rows, max_rows;
    bool branching; // each sequence starts with some of the one before it
    int first_rows; // of the first segment, if not 0
    int samples;    // if not 0, so many sequences in turn share most or all of a prompt of `first_rows`
} Shape;

// A layout in host memory.
typedef struct {
    int rows, page_count, segment_count, page_shift;
    Segment *segments;
    int32_t *pages;
} Batch;

static int end_position(Segment segment) {
    return segment.first_position + segment.rows;
}

static Batch draw_trie(Run *run, Shape shape) {
    Batch batch = {.segment_count = shape.segments};
    batch.segments = host_array(run, shape.segments * sizeof(Segment));
    for (int s = 0, length = 0; s < shape.segments; s++) {
        int rows = shape.min_rows + random_below(run, shape.max_rows - shape.min_rows + 1);
        if (s == 0 && shape.first_rows) rows = shape.first_rows;
        bool branches = shape.branching && random_below(run, 8);
        int shared = !branches              ? 0
                     : random_below(run, 3) ? length - random_below(run, length / 2 + 1)
                                            : length;
        if (shape.samples && s % shape.samples == 0) {
            rows += shape.first_rows;
        } else if (shape.samples) {
            shared = shape.first_rows - (random_below(run, 6) ? 0 : random_below(run, shape.first_rows / 2));
            if (shared > length) shared = length;
        }
        batch.segments[s] = (Segment){batch.rows, rows, shared, batch.page_count};
        length = shared + rows;
        batch.rows += rows;
        batch.page_count += length;
    }
    batch.pages = host_array(run, batch.page_count * sizeof(int32_t));
    for (int s = 0; s < shape.segments; s++) {
        Segment segment = batch.segments[s];
        int32_t *pages = batch.pages + segment.first_page;
        for (int p = 0; p < end_position(segment); p++)
            pages[p] = p < segment.first_position ? batch.pages[batch.segments[s - 1].first_page + p]
                                                  : segment.first_row + p - segment.first_position;
    }
    return batch;
}

static Layout upload_layout(Run *run, const Batch *batch) {
    size_t bytes = batch->rows * sizeof(int32_t);
    int32_t *segment_of_row = host_array(run, bytes), *positions = host_array(run, bytes);
    int32_t *viewers_end = host_array(run, bytes);
    Layout layout = {.segment_count = batch->segment_count, .page_shift = batch->page_shift};
    for (int s = 0; s < batch->segment_count; s++) {
        Segment segment = batch->segments[s];
        for (int r = 0; r < segment.rows; r++) {
            segment_of_row[segment.first_row + r] = s;
            positions[segment.first_row + r] = segment.first_position + r;
        }
        for (int p = 0; p < end_position(segment) && !batch->page_shift; p++)
            viewers_end[batch->pages[segment.first_page + p]] = segment.first_row + segment.rows;
        if (segment.rows > layout.max_rows) layout.max_rows = segment.rows;
        if (end_position(segment) > layout.max_keys) layout.max_keys = end_position(segment);
    }
    layout.segments = uploaded_array(run, batch->segments, batch->segment_count * sizeof(Segment));
    layout.pages = uploaded_array(run, batch->pages, batch->page_count * sizeof(int32_t));
    layout.segment_of_row = uploaded_array(run, segment_of_row, bytes);
    layout.positions = uploaded_array(run, positions, bytes);
    layout.viewers_end = batch->page_shift ? NULL : uploaded_array(run, viewers_end, bytes);
    return layout;
}

// A few rows from each segment of a trie, as a sampler would meet them. Pages are in reverse order, whole
// ones are shared with the segment before, and cache rows after a segment's end are NaN.
typedef struct {
    Batch batch;
    int32_t *trie_row, *trie_row_of_key; // -1 for an unused cache row
    int key_rows;
} Replay;

static Replay draw_replay(Run *run, const Batch *trie, int max_rows) {
    enum { PAGE_SHIFT = 4, PAGE = 1 << PAGE_SHIFT };
    int all_pages = trie->page_count / PAGE + trie->segment_count;
    Replay replay = {{.segment_count = trie->segment_count, .page_shift = PAGE_SHIFT},
                     .key_rows = all_pages * PAGE};
    Batch *batch = &replay.batch;
    batch->segments = host_array(run, trie->segment_count * sizeof(Segment));
    batch->pages = host_array(run, all_pages * sizeof(int32_t));
    replay.trie_row = host_array(run, trie->rows * sizeof(int32_t));
    replay.trie_row_of_key = host_array(run, replay.key_rows * sizeof(int32_t));
    memset(replay.trie_row_of_key, -1, replay.key_rows * sizeof(int32_t));
    for (int s = 0; s < trie->segment_count; s++) {
        Segment whole = trie->segments[s];
        int skipped = random_below(run, whole.rows), left = whole.rows - skipped;
        Segment part = {batch->rows, left < max_rows ? left : max_rows, whole.first_position + skipped,
                        batch->page_count};
        Segment before = s > 0 ? batch->segments[s - 1] : (Segment){0};
        part.shared_keys = MIN(whole.first_position, end_position(before)) / PAGE * PAGE;
        part.settled_keys = s % 3 == 1 ? 0 : part.first_position;
        batch->segments[s] = part;
        for (int r = 0; r < part.rows; r++) replay.trie_row[batch->rows++] = whole.first_row + skipped + r;
        for (int p = 0; p < end_position(part); p++) {
            batch->page_count += p % PAGE == 0;
            int page = batch->pages[batch->page_count - 1] = p < part.shared_keys
                                                                 ? batch->pages[before.first_page + p / PAGE]
                                                                 : all_pages - batch->page_count;
            replay.trie_row_of_key[page * PAGE + p % PAGE] = trie->pages[whole.first_page + p];
        }
    }
    return replay;
}

// Rows of 4-byte values, or poison for row -1.
static void *picked_rows(Run *run, const void *values, size_t width, const int32_t *rows, int count) {
    char *picked = memset(host_array(run, count * width * 4), 0xFF, count * width * 4);
    for (int r = 0; r < count; r++)
        if (rows[r] >= 0)
            memcpy(picked + r * width * 4, (const char *)values + rows[r] * width * 4, width * 4);
    return picked;
}

static Tensor picked_tensor(Run *run, Tensor t, const int32_t *rows, int count) {
    Tensor picked = typed_tensor(run, t.type, count, t.heads, t.cols);
    write_tensor(run, picked, picked_rows(run, read_tensor(run, t), (size_t)t.heads * t.cols, rows, count));
    return picked;
}

// Scratch space is capped, so that large cases take several passes.
static Scratch scratch_of(Run *run, size_t bytes) {
    bytes = MIN(bytes, (size_t)48 << 20);
    return (Scratch){poisoned_array(run, bytes), bytes};
}

// Attention

typedef struct {
    int heads, key_heads, key_cols;
    int latent; // values are this many of the keys' columns, or their own if 0
    int selected;
    Shape shape;
    int window;
    bool has_sinks;
} AttentionCase;

// Entries that a row doesn't use are far out of range.
static int32_t *draw_selection(Run *run, const Batch *trie, int count) {
    size_t bytes = (size_t)trie->rows * count * sizeof(int32_t);
    int32_t *selection = memset(host_array(run, bytes), 0x7F, bytes), *row = selection;
    for (int s = 0; s < trie->segment_count; s++)
        for (int keys = trie->segments[s].first_position + 1; keys <= end_position(trie->segments[s]);
             keys++) {
            for (int p = 0, taken = 0; p < keys; p++)
                if (random_below(run, keys - p) < count - taken) row[taken++] = p;
            row += count;
        }
    return selection;
}

// The sinks range from taking no attention to taking nearly all of it.
static const float *sinks_of(Run *run, int heads) {
    float *sinks = host_array(run, heads * sizeof *sinks);
    for (int head = 0; head < heads; head++) sinks[head] = head == 1 ? -200 : (float)(head * 5 % 9);
    return uploaded_array(run, sinks, heads * sizeof *sinks);
}

static void attend(Run *run, const AttentionCase *c, Attention *a) {
    a->out = poisoned_tensor(run, a->queries.rows, a->queries.heads, a->values.cols);
    a->log_sum = poisoned_array(run, (size_t)a->queries.rows * a->queries.heads * sizeof(float));
    a->window = c->window;
    a->sinks = c->has_sinks ? sinks_of(run, c->heads) : NULL;
    a->scratch = scratch_of(run, attention_scratch_bytes(a));
    run->ops->attention(run->backend, a);
}

static void check_backward(Run *run, const AttentionCase *c, Attention *a) {
    a->scratch = scratch_of(run, attention_backward_scratch_bytes(a));
    int rows = a->queries.rows, key_rows = a->keys.rows;
    Tensor d_out = random_tensor(run, rows, c->heads, a->values.cols, 1);
    Tensor d_queries = poisoned_tensor(run, rows, c->heads, c->key_cols), d_keys[2], d_values = {0};
    if (!c->latent) d_values = poisoned_tensor(run, key_rows, c->key_heads, c->key_cols);
    for (int i = 0; i < 2; i++) {
        d_keys[i] = poisoned_tensor(run, key_rows, c->key_heads, c->key_cols);
        run->ops->attention_backward(run->backend, d_queries, d_keys[i], d_values, d_out, a);
    }
    expect_close(run, "d_queries", d_queries, GRADIENT);
    expect_close(run, "d_keys", d_keys[0], GRADIENT);
    if (!c->latent) expect_close(run, "d_values", d_values, GRADIENT);
    expect_identical(run, "d_keys again", d_keys[1], d_keys[0]);
}

static void check_replay(Run *run, const AttentionCase *c, const Attention *trained, const int32_t *selection,
                         Replay replay) {
    int rows = replay.batch.rows;
    for (const Segment *s = replay.batch.segments;
         c->window && s < replay.batch.segments + replay.batch.segment_count; s++)
        for (int page = 0; (page + 1) << replay.batch.page_shift <= s->first_position + 1 - c->window; page++)
            replay.batch.pages[s->first_page + page] = 1 << 26; // freed, and far out of range
    Attention a = {.layout = upload_layout(run, &replay.batch), .scale = trained->scale};
    a.queries = picked_tensor(run, trained->queries, replay.trie_row, rows);
    a.keys = picked_tensor(run, trained->keys, replay.trie_row_of_key, replay.key_rows);
    a.values = c->latent ? tensor_cols(a.keys, 0, c->latent)
                         : picked_tensor(run, trained->values, replay.trie_row_of_key, replay.key_rows);
    if (c->selected) {
        void *picked = picked_rows(run, selection, c->selected, replay.trie_row, rows);
        a.selection = (Selection){uploaded_array(run, picked, (size_t)rows * c->selected * sizeof(int32_t)),
                                  c->selected};
    }
    attend(run, c, &a);
    expect_identical(run, "out from a cache", a.out, picked_tensor(run, trained->out, replay.trie_row, rows));
}

// Most of the rows as queries alone, as on a rank that attends for its part of the batch.
static void check_part(Run *run, const AttentionCase *c, const Attention *whole) {
    Attention a = *whole;
    int first = a.layout.first_query = a.queries.rows / 5, rows = a.queries.rows * 2 / 3;
    a.queries = tensor_rows(a.queries, first, rows);
    if (c->selected) a.selection.positions += (size_t)first * c->selected;
    attend(run, c, &a);
    expect_identical(run, "out for a part of the rows", a.out, tensor_rows(whole->out, first, rows));
    check_backward(run, c, &a);
}

static void check_full_selection(Run *run, const AttentionCase *c, const Attention *selective,
                                 int first_segment_rows) {
    Attention a = *selective;
    int rows = a.selection.count < first_segment_rows ? a.selection.count : first_segment_rows;
    a.selection = (Selection){0};
    attend(run, c, &a);
    expect_identical(run, "rows that select every key", tensor_rows(selective->out, 0, rows),
                     tensor_rows(a.out, 0, rows));
}

static void attention_case(Run *run, const void *parameters) {
    const AttentionCase *c = parameters;
    Batch trie = draw_trie(run, c->shape);
    Attention a = {.layout = upload_layout(run, &trie), .scale = 1.5f / sqrtf((float)c->key_cols)};
    a.queries = random_tensor(run, trie.rows, c->heads, c->key_cols, 1);
    a.keys = random_tensor(run, trie.rows, c->key_heads, c->key_cols, 1);
    a.values = c->latent ? tensor_cols(a.keys, 0, c->latent)
                         : random_tensor(run, trie.rows, c->key_heads, c->key_cols, 1);
    int32_t *selection = c->selected ? draw_selection(run, &trie, c->selected) : NULL;
    if (selection)
        a.selection = (Selection){
            uploaded_array(run, selection, (size_t)trie.rows * c->selected * sizeof(int32_t)), c->selected};

    attend(run, c, &a);
    expect_close(run, "out", a.out, OUTPUT);
    expect_floats(run, "log_sum", a.log_sum, (size_t)trie.rows * c->heads, FP32_ROUNDING);
    check_backward(run, c, &a);
    check_part(run, c, &a);
    check_replay(run, c, &a, selection, draw_replay(run, &trie, 1));
    check_replay(run, c, &a, selection, draw_replay(run, &trie, 3));
    check_replay(run, c, &a, selection, draw_replay(run, &trie, 70));
    if (selection) check_full_selection(run, c, &a, trie.segments[0].rows);
}

static void too_wide_case(Run *run, const void *parameters) {
    Batch trie = draw_trie(run, *(const Shape *)parameters);
    Attention a = {.layout = upload_layout(run, &trie), .scale = 1};
    a.queries = a.keys = random_tensor(run, trie.rows, 1, 264, 1);
    a.values = random_tensor(run, trie.rows, 1, 264, 1);
    attend(run, &(AttentionCase){0}, &a);
    const char *failure = run->ops->wait(run->backend);
    expect_true(run, "only the GPU refuses the width, and names it",
                strcmp(run->backend->name, "cuda") ? !failure : failure && strstr(failure, "264 columns"));
}

static const Shape SHORT = {"short", 1, 9, 9}, FEW = {"separate", 3, 60, 200},
                   TRIE = {"trie", 7, 1, 150, true}, TWIGS = {"twigs", 300, 1, 12, true};

static void add_attention_case(AttentionCase c) {
    run_case(attention_case, &c, "attention %s %d/%d heads, %d/%d cols, window %d%s, %d selected, %s",
             c.latent ? "latent" : "grouped", c.heads, c.key_heads, c.key_cols, c.latent, c.window,
             c.has_sinks ? ", sinks" : "", c.selected, c.shape.name);
}

void attention_cases(void) {
    const AttentionCase widths[] = {
        {9, 3, 64},
        {8, 4, 128},
        {2, 2, 48},
        {5, 1, 80},
        {4, 2, 256},
        {8, 1, 256},
        {3, 3, 136},
        {72, 1, 8},
        {4, 1, 48, 32},
        {6, 1, 48, 32, 5},
        {8, 1, 96, 64, 24},
        {16, 1, 160, 128, 70},
        {6, 1, 328, 264},
        {8, 1, 576, 512, 24},
        {80, 1, 24, 16, 24},
        {8, 1, 64, .has_sinks = true},
        {16, 2, 64, .window = 128, true},
        {6, 2, 40, .window = 5},
        {3, 3, 8, .window = 2},
        {4, 2, 128, .window = 66},
        {2, 2, 136, .has_sinks = true},
        {2, 1, 256, .window = 33, true},
    };
    const Shape shapes[] = {SHORT, FEW, TRIE, TWIGS};
    for (size_t w = 0; w < COUNT_OF(widths); w++)
        for (size_t s = 0; s < COUNT_OF(shapes); s++) {
            AttentionCase c = widths[w];
            c.shape = shapes[s];
            add_attention_case(c);
        }
    const AttentionCase large[] = {
        {64, 1, 576, 512, 0, {"large trie", 3, 100, 180, true}},
        {64, 1, 576, 512, 270, {"large sequence", 1, 330, 330}},
        {4, 1, 256, 0, 0, {"large sequence", 1, 530, 530}},
        {2, 2, 16, 0, 0, {"large, of several spans", 9, 300, 1500, true}},
        {8, 1, 128, 0, 0, {"large, with shared prompts", 40, 1, 12, false, 1030, 21}},
        {6, 2, 64, 0, 0, {"large, with shared prompts", 150, 1, 9, false, 1020, 70}},
        {8, 1, 576, 512, 200, {"large, with shared prompts", 20, 1, 9, false, 300, 20}},
        // Their replays take clusters of each size, and go round the rings of keys and of scores.
        {8, 1, 576, 512, 0, {"large, decoded", 10, 1, 9, false, 200, 10}},
        {2, 1, 272, 264, 0, {"large, decoded", 10, 1, 9, false, 1100, 10}},
        {1, 1, 272, 264, 0, {"large, decoded", 36, 1, 40, false, 700, 36}},
        {2, 1, 136, 0, 0, {"large, decoded", 14, 3, 9, false, 1100, 14}},
        {12, 1, 72, 0, 0, {"large, decoded", 16, 1, 9, false, 900, 16}, 0, true},
        {2, 1, 72, 0, 0, {"large, decoded", 10, 1, 9, false, 1100, 10}, 700},
        // Too many heads for clusters. Their replays sum the values by one panel, and by two.
        {40, 1, 272, 264, 140, {"large, spread", 8, 1, 9, false, 150, 8}},
        {16, 1, 576, 512, 140, {"large, spread", 20, 1, 9, false, 150, 20}},
        {8, 1, 64, 0, 0, {"large, with shared prompts", 40, 1, 12, false, 1030, 21}, 0, true},
        {8, 1, 64, 0, 0, {"large, with shared prompts", 16, 100, 200, false, 300, 8}, 128, true},
        {4, 1, 16, 0, 0, {"large, of several spans", 9, 300, 1500, true}, 131},
        {8, 1, 64, 0, 0, {"large, with shared prompts", 40, 1, 12, false, 1030, 21}, 600, true},
        {64, 1, 16, 0, 0, {"large, in several passes", 700, 1, 24, true, 600}, 128},
        {1, 1, 8, 0, 0, {"large, of 70,000 segments", 70000, 1, 2}},
        {64, 1, 16, 8, 0, {"large, in several passes", 700, 1, 24, true, 600}},
        {64, 1, 16, 8, 520, {"large, in several passes", 500, 1, 24, true, 600}},
    };
    for (size_t i = 0; i < COUNT_OF(large); i++) add_attention_case(large[i]);
    run_case(too_wide_case, &SHORT, "attention too wide");
}

// The indexer

typedef struct {
    int heads, cols, selected;
    int spread; // inputs are whole numbers up to this, so scores are exact, and often tie if it is small
    Shape shape;
} IndexerCase;

static Tensor whole_numbers(Run *run, Tensor t, int spread) {
    size_t count = (size_t)t.rows * t.heads * t.cols;
    float *values = host_array(run, count * sizeof *values);
    for (size_t i = 0; i < count; i++) values[i] = (float)(random_below(run, 2 * spread + 1) - spread);
    write_tensor(run, t, values);
    return t;
}

static void check_selection(Run *run, const Batch *batch, int count, Tensor queries, Tensor weights,
                            Tensor keys, int first_query) {
    size_t entries = (size_t)queries.rows * count;
    Selection selection = {poisoned_array(run, entries * sizeof(int32_t)), count};
    Layout layout = upload_layout(run, batch);
    layout.first_query = first_query;
    run->ops->select_keys(run->backend, selection, queries, weights, keys, &layout,
                          scratch_of(run, select_keys_scratch_bytes(queries, &layout)));
    expect_ints(run, "selection", selection.positions, entries);
}

static void indexer_case(Run *run, const void *parameters) {
    const IndexerCase *c = parameters;
    Batch trie = draw_trie(run, c->shape);
    Tensor queries = whole_numbers(run, poisoned_tensor(run, trie.rows, c->heads, c->cols), c->spread);
    Tensor keys = whole_numbers(run, poisoned_tensor(run, trie.rows, 1, c->cols), c->spread);
    Tensor weights = whole_numbers(run, typed_tensor(run, DTYPE_F32, trie.rows, 1, c->heads), c->spread);
    check_selection(run, &trie, c->selected, queries, weights, keys, 0);
    int first = trie.rows / 2, rows = trie.rows / 3;
    check_selection(run, &trie, c->selected, tensor_rows(queries, first, rows),
                    tensor_rows(weights, first, rows), keys, first);

    Replay replay = draw_replay(run, &trie, 3);
    check_selection(run, &replay.batch, c->selected,
                    picked_tensor(run, queries, replay.trie_row, replay.batch.rows),
                    picked_tensor(run, weights, replay.trie_row, replay.batch.rows),
                    picked_tensor(run, keys, replay.trie_row_of_key, replay.key_rows), 0);
}

void indexer_cases(void) {
    const IndexerCase cases[] = {
        {1, 8, 5, 1, TRIE},
        {4, 32, 24, 9, TRIE},
        {3, 16, 5, 2, TWIGS},
        {12, 72, 24, 9, FEW},
        {32, 128, 100, 9, TRIE},
        {64, 256, 24, 5, FEW},
        {33, 136, 1, 5, TWIGS},
        {4, 32, 2048, 9, FEW},
        {4, 32, 24, 9, SHORT},
        {32, 128, 2048, 9, {"large", 1, 2500, 2500}},
        {2, 8, 300, 30, {"large, in several passes", 2, 7000, 9000, true}},
    };
    for (const IndexerCase *c = cases; c < cases + COUNT_OF(cases); c++)
        run_case(indexer_case, c, "select_keys %d heads, %d cols, %d selected, %s", c->heads, c->cols,
                 c->selected, c->shape.name);
}
