// bench_attention [FILTER] times attention, the indexer, the router and the output head on a GPU, at
// the shapes of GLM-5.2, Qwen3-30B-A3B, gpt-oss and Granite 3.1 1B, and on random data. tests/ops checks
// their results.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "kernels/attention.h"

enum { VOCABULARY = 154880, EXPERTS = 256, TOP_K = 8, INDEX_HEADS = 32, INDEX_COLS = 128, SELECTED = 2048 };

static Backend *gpu;
static const char *filter = "";
static void *blocks[64];
static int block_count;

static void stop_on(const char *failure) {
    if (!failure) return;
    fprintf(stderr, "bench_attention: %s\n", failure);
    exit(1);
}

static void *device_array(size_t bytes) {
    void *memory = blocks[block_count++] = gpu->ops->allocate(gpu, bytes);
    stop_on(memory ? NULL : "out of GPU memory");
    return memory;
}

static void release_arrays(void) {
    while (block_count) gpu->ops->release(gpu, blocks[--block_count]);
}

static void *host_array(size_t bytes) {
    void *memory = calloc(bytes, 1);
    stop_on(memory ? NULL : "out of memory");
    return memory;
}

static void *moved_to_device(void *host, size_t bytes) {
    void *memory = device_array(bytes);
    gpu->ops->upload(gpu, memory, host, bytes);
    free(host);
    return memory;
}

static Scratch scratch_of(size_t bytes) {
    return (Scratch){device_array(bytes), bytes};
}

static Tensor random_tensor(DType type, int rows, int heads, int cols) {
    Tensor t = tensor_matrix(device_array(dtype_size(type) * rows * heads * cols), type, rows, heads * cols);
    gpu->ops->fill_noise(gpu, t, block_count, 1);
    return tensor_split(t, heads);
}

static double finished_at(void) {
    stop_on(gpu->ops->wait(gpu));
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

// Warms up, then repeats the call for about 50 ms. The call does `count` times the `work`, which is in
// operations or bytes.
#define TIME_EACH(name, what, work, unit, count, call)                                                       \
    do {                                                                                                     \
        double seconds = 1;                                                                                  \
        for (int round = 0; round < 3; round++) {                                                            \
            int repeats = round < 2 ? 1 : 1 + (int)(0.05 / seconds);                                         \
            double start = finished_at();                                                                    \
            for (int i = 0; i < repeats; i++) (call);                                                        \
            seconds = (finished_at() - start) / repeats;                                                     \
        }                                                                                                    \
        seconds /= (count);                                                                                  \
        printf("%-36s %-22s %10.1f us %8.2f %s\n", name, what, 1e6 * seconds, 1e-12 * (work) / seconds,      \
               unit);                                                                                        \
    } while (0)

#define TIME(name, what, work, unit, call) TIME_EACH(name, what, work, unit, 1, call)

typedef struct {
    int heads, key_heads, key_cols, value_cols, window;
} Heads;

// Each prompt has `samples` continuations of `own` positions. Decoding takes the last position of each, and
// training the last 1 / `parts` of all the rows.
typedef struct {
    const char *name;
    Heads heads;
    int prompts, prompt, samples, own;
    int parts; // 0 for decoding
} Workload;

typedef struct {
    Layout layout;
    int rows, key_rows;
    double pairs, selected_pairs; // of a query row and a key
} Batch;

enum { PAGE_SHIFT = 4 };

static Batch make_batch(const Workload *w) {
    int shift = w->parts ? 0 : PAGE_SHIFT, count = w->prompts * w->samples, length = w->prompt + w->own;
    int prompt_pages = w->prompt >> shift, pages_each = ((length - 1) >> shift) + 1;
    int group_pages = prompt_pages + w->samples * (pages_each - prompt_pages);
    Batch batch = {.key_rows = w->prompts * group_pages << shift};
    int rows = w->parts ? batch.key_rows : count, first_query = w->parts ? rows - rows / w->parts : 0;
    size_t row_bytes = sizeof(int32_t) * rows;
    Segment *segments = host_array(count * sizeof *segments);
    int32_t *pages = host_array(sizeof *pages * count * pages_each);
    int32_t *segment_of_row = host_array(row_bytes), *positions = host_array(row_bytes),
            *viewers_end = host_array(row_bytes);
    for (int s = 0, row = 0; s < count; s++) {
        int sample = s % w->samples, shared = sample ? w->prompt : 0, first = w->parts ? shared : length - 1;
        segments[s] = (Segment){row, length - first, first, s * pages_each, shared, w->parts ? 0 : first};
        for (int p = 0; p < pages_each; p++) {
            int page = s / w->samples * group_pages + p +
                       (p < prompt_pages ? 0 : sample * (pages_each - prompt_pages));
            pages[s * pages_each + p] = page;
            if (w->parts) viewers_end[page] = row + segments[s].rows;
        }
        for (int keys = first + 1; keys <= length; keys++, row++) {
            segment_of_row[row] = s;
            positions[row] = keys - 1;
            if (row < first_query) continue;
            batch.pairs += w->heads.window && w->heads.window < keys ? w->heads.window : keys;
            batch.selected_pairs += keys < SELECTED ? keys : SELECTED;
        }
    }
    batch.rows = rows - first_query;
    batch.layout = (Layout){count,
                            w->parts ? length : 1,
                            length,
                            shift,
                            moved_to_device(segments, count * sizeof *segments),
                            moved_to_device(segment_of_row, row_bytes),
                            moved_to_device(positions, row_bytes),
                            moved_to_device(pages, sizeof *pages * count * pages_each),
                            moved_to_device(viewers_end, row_bytes),
                            first_query};
    if (!w->parts) batch.layout.viewers_end = NULL;
    return batch;
}

// Decoding is timed as it runs: in one graph, over the caches of more layers than L2 holds.
static int count_layers(const Workload *w, size_t cache_bytes) {
    size_t layers = ((size_t)256 << 20) / cache_bytes + 4;
    return w->parts ? 1 : layers < 256 ? (int)layers : 256;
}

static Tensor of_layer(Tensor caches, const Batch *batch, int layer) {
    return tensor_rows(caches, layer * batch->key_rows, batch->key_rows);
}

#define TIME_LAYERS(name, what, bytes, layers, call)                                                         \
    do {                                                                                                     \
        Graph *graph;                                                                                        \
        gpu->ops->begin_capture(gpu);                                                                        \
        for (int layer = 0; layer < (layers); layer++) (call);                                               \
        stop_on(gpu->ops->end_capture(gpu, &graph));                                                         \
        TIME_EACH(name, what, bytes, "TB/s", layers, gpu->ops->launch_graph(gpu, graph));                    \
        gpu->ops->release_graph(gpu, graph);                                                                 \
    } while (0)

static Selection time_indexer(const Workload *w, const Batch *batch) {
    size_t bytes = sizeof(uint16_t) * batch->key_rows * INDEX_COLS;
    int layers = count_layers(w, bytes);
    Selection selection = {device_array(sizeof(int32_t) * batch->rows * SELECTED), SELECTED};
    Tensor queries = random_tensor(DTYPE_BF16, batch->rows, INDEX_HEADS, INDEX_COLS);
    Tensor weights = random_tensor(DTYPE_F32, batch->rows, 1, INDEX_HEADS);
    Tensor keys = random_tensor(DTYPE_BF16, layers * batch->key_rows, 1, INDEX_COLS);
    Scratch scratch = scratch_of(select_keys_scratch_bytes(queries, &batch->layout));
    if (w->parts)
        TIME(w->name, "select_keys", 2 * batch->pairs * INDEX_HEADS * INDEX_COLS, "TFLOP/s",
             gpu->ops->select_keys(gpu, selection, queries, weights, keys, &batch->layout, scratch));
    else
        TIME_LAYERS(w->name, "select_keys", bytes, layers,
                    gpu->ops->select_keys(gpu, selection, queries, weights, of_layer(keys, batch, layer),
                                          &batch->layout, scratch));
    return selection;
}

static void attend_in_layer(Attention a, const Batch *batch, int layer) {
    a.keys = of_layer(a.keys, batch, layer);
    a.values = of_layer(a.values, batch, layer);
    gpu->ops->attention(gpu, &a);
}

static void time_attention(const Workload *w) {
    Heads h = w->heads;
    Batch batch = make_batch(w);
    bool latent = h.value_cols < h.key_cols;
    int rows = batch.rows, cache_cols = h.key_heads * (h.key_cols + (latent ? 0 : h.value_cols));
    size_t key_bytes = sizeof(uint16_t) * cache_cols;
    int layers = count_layers(w, key_bytes * batch.key_rows);
    Attention a = {.layout = batch.layout, .scale = 1.0f / 16, .window = h.window};
    if (latent && a.layout.max_keys > SELECTED) a.selection = time_indexer(w, &batch);
    a.out = random_tensor(DTYPE_BF16, rows, h.heads, h.value_cols);
    a.log_sum = device_array(sizeof(float) * rows * h.heads);
    a.queries = random_tensor(DTYPE_BF16, rows, h.heads, h.key_cols);
    Tensor cache = random_tensor(DTYPE_BF16, layers * batch.key_rows, 1, cache_cols);
    int value_width = h.key_heads * h.value_cols;
    a.keys = tensor_split(tensor_cols(cache, 0, h.key_heads * h.key_cols), h.key_heads);
    a.values =
        tensor_split(tensor_cols(cache, latent ? 0 : cache_cols - value_width, value_width), h.key_heads);
    a.scratch = scratch_of(attention_scratch_bytes(&a));
    if (!w->parts) {
        double keys_read = a.selection.count ? batch.selected_pairs : h.window ? batch.pairs : batch.key_rows;
        TIME_LAYERS(w->name, "attention", keys_read * key_bytes, layers, attend_in_layer(a, &batch, layer));
        return;
    }

    double per_col = 2 * (a.selection.count ? batch.selected_pairs : batch.pairs) * h.heads;
    TIME(w->name, "attention", per_col * (h.key_cols + h.value_cols), "TFLOP/s",
         gpu->ops->attention(gpu, &a));
    a.scratch = scratch_of(attention_backward_scratch_bytes(&a));
    Tensor d_out = random_tensor(DTYPE_BF16, rows, h.heads, h.value_cols);
    Tensor d_queries = random_tensor(DTYPE_BF16, rows, h.heads, h.key_cols);
    Tensor d_keys = random_tensor(DTYPE_BF16, batch.key_rows, h.key_heads, h.key_cols);
    Tensor d_values =
        latent ? (Tensor){0} : random_tensor(DTYPE_BF16, batch.key_rows, h.key_heads, h.value_cols);
    TIME(w->name, "attention_backward", per_col * (3 * h.key_cols + 2 * h.value_cols), "TFLOP/s",
         gpu->ops->attention_backward(gpu, d_queries, d_keys, d_values, d_out, &a));
}

static void time_router(const char *name, int tokens) {
    size_t bytes = sizeof(int32_t) * tokens * TOP_K;
    Router router = {EXPERTS, TOP_K, 1, 1, true, 2.5f, random_tensor(DTYPE_F32, 1, 1, EXPERTS).data};
    Routing routing = {device_array(bytes), device_array(bytes), device_array(bytes), device_array(bytes),
                       device_array(sizeof(int32_t) * (EXPERTS + 1))};
    Tensor logits = random_tensor(DTYPE_F32, tokens, 1, EXPERTS),
           d_logits = random_tensor(DTYPE_BF16, tokens, 1, EXPERTS);
    double count = (double)tokens * EXPERTS;
    TIME(name, "route", 4 * count, "TB/s", gpu->ops->route(gpu, &routing, logits, &router));
    TIME(name, "route_backward", 2 * count, "TB/s",
         gpu->ops->route_backward(gpu, d_logits, routing.row_weights, &routing, logits, &router));
}

static Choices same_choices(int rows, int top_k, float top_p) {
    Choice *choices = host_array(rows * sizeof *choices);
    for (int r = 0; r < rows; r++) choices[r] = (Choice){r, -1, 1, top_k, top_p, (float)r / (float)rows};
    return (Choices){moved_to_device(choices, rows * sizeof *choices)};
}

static void time_head(const char *name, int rows) {
    Tensor logits = random_tensor(DTYPE_F32, rows, 1, VOCABULARY),
           d_logits = random_tensor(DTYPE_BF16, rows, 1, VOCABULARY);
    Score *scores = device_array(rows * sizeof *scores);
    const ScoreGradient *gradients = random_tensor(DTYPE_F32, rows, 1, 2).data;
    Choices whole = same_choices(rows, 0, 1), cut = same_choices(rows, 50, 0.9f);
    double count = (double)rows * VOCABULARY;
    TIME(name, "log_softmax", 4 * count, "TB/s", gpu->ops->log_softmax(gpu, scores, logits, whole));
    TIME(name, "log_softmax_backward", 6 * count, "TB/s",
         gpu->ops->log_softmax_backward(gpu, d_logits, gradients, scores, logits, whole));
    TIME(name, "sample", 4 * count, "TB/s", gpu->ops->sample(gpu, scores, logits, whole));
    TIME(name, "sample, top-k and -p", 4 * count, "TB/s", gpu->ops->sample(gpu, scores, logits, cut));
}

int main(int argc, char **argv) {
    const Heads glm = {64, 1, 576, 512}, glm_eighth = {8, 1, 576, 512}, qwen = {32, 4, 128, 128},
                granite = {16, 8, 64, 64}, sliding = {64, 8, 64, 64, 128};
    const Workload workloads[] = {
        {"MLA decode 1 x 512, 8 heads", glm_eighth, 1, 512, 1, 8},
        {"MLA decode 16 x 512, 8 heads", glm_eighth, 16, 512, 1, 8},
        {"MLA decode 128 x 512, 8 heads", glm_eighth, 128, 512, 1, 8},
        {"MLA decode 8 x 16 x 512, 8 heads", glm_eighth, 8, 512, 16, 8},
        {"MLA decode 8 x 16 x 1,280, 8 heads", glm_eighth, 8, 512, 16, 768},
        {"MLA decode 1 x 512", glm, 1, 512, 1, 8},
        {"MLA decode 16 x 512", glm, 16, 512, 1, 8},
        {"MLA decode 32 x 512", glm, 32, 512, 1, 8},
        {"MLA decode 16 x 16,000", glm, 16, 16000, 1, 8},
        {"MLA train 1/8 of 16 x (512 + 1,536)", glm, 1, 512, 16, 1536, 8},
        {"MLA train 1/8 of 8,192", glm, 1, 0, 1, 8192, 8},
        {"MLA train 1/8 of 32,768", glm, 1, 0, 1, 32768, 8},
        {"MLA train 1/8 of 131,072", glm, 1, 0, 1, 131072, 8},
        {"GQA decode 1 x 512", qwen, 1, 512, 1, 8},
        {"GQA decode 16 x 512", qwen, 16, 512, 1, 8},
        {"GQA decode 128 x 512", qwen, 128, 512, 1, 8},
        {"GQA decode 1 x 32,768", qwen, 1, 32768, 1, 8},
        {"GQA decode 1 x 16 x 512", qwen, 1, 512, 16, 8},
        {"GQA decode 8 x 16 x 512", qwen, 8, 512, 16, 8},
        {"GQA decode 32 x 16 x 512", qwen, 32, 512, 16, 8},
        {"GQA decode 8 x 16 x 8,192", qwen, 8, 8192, 16, 8},
        {"GQA decode 1,024 x 512, Granite", granite, 1024, 512, 1, 8},
        {"GQA decode 64 x 16 x 256, Granite", granite, 64, 128, 16, 128},
        {"GQA train 8 x 1,024", qwen, 8, 0, 1, 1024, 1},
        {"GQA train 16 x (512 + 1,536)", qwen, 1, 512, 16, 1536, 1},
        {"GQA train 8,192", qwen, 1, 0, 1, 8192, 1},
        {"GQA train 32,768", qwen, 1, 0, 1, 32768, 1},
        {"GQA train 32 x (128 + 256), Granite", granite, 2, 128, 16, 256, 1},
        {"Window decode 1 x 512", sliding, 1, 512, 1, 8},
        {"Window decode 8 x 16 x 512", sliding, 8, 512, 16, 8},
        {"Window train 16 x (512 + 1,536)", sliding, 1, 512, 16, 1536, 1},
        {"Window train 32,768", sliding, 1, 0, 1, 32768, 1},
    };
    static const struct {
        const char *name;
        void (*time)(const char *name, int rows);
        int rows;
    } others[] = {{"router, 16 tokens", time_router, 16},
                  {"router, 8,192 tokens", time_router, 8192},
                  {"head, 16 rows", time_head, 16},
                  {"head, 2,048 rows", time_head, 2048}};
    if (argc > 1) filter = argv[1];
    char why[256];
    gpu = cuda_backend_open(0, why, sizeof why);
    stop_on(gpu ? NULL : why);
    setvbuf(stdout, NULL, _IOLBF, 0);
    printf("%s, with the %s kernels\n", gpu->description, gpu->kernels);
    for (size_t i = 0; i < sizeof workloads / sizeof *workloads; i++) {
        if (strstr(workloads[i].name, filter)) time_attention(&workloads[i]);
        release_arrays();
    }
    for (size_t i = 0; i < sizeof others / sizeof *others; i++) {
        if (strstr(others[i].name, filter)) others[i].time(others[i].name, others[i].rows);
        release_arrays();
    }
    gpu->ops->close(gpu);
    return 0;
}
