// bench_attention [FILTER] times attention, the indexer, the router and the output head on a GPU, at
// GLM-5.2's shapes and on random data. tests/ops checks their results.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "kernels/backend.h"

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

// Warms up, then repeats the call for about 50 ms. `work` is in operations or bytes.
#define TIME(name, what, work, unit, call)                                                                   \
    do {                                                                                                     \
        double seconds = 1;                                                                                  \
        for (int round = 0; round < 3; round++) {                                                            \
            int repeats = round < 2 ? 1 : 1 + (int)(0.05 / seconds);                                         \
            double start = finished_at();                                                                    \
            for (int i = 0; i < repeats; i++) (call);                                                        \
            seconds = (finished_at() - start) / repeats;                                                     \
        }                                                                                                    \
        printf("%-34s %-22s %9.3f ms %8.2f %s\n", name, what, 1e3 * seconds, 1e-12 * (work) / seconds,       \
               unit);                                                                                        \
    } while (0)

typedef struct {
    const char *name;
    int heads, key_heads, key_cols, value_cols;
    // Each sequence has `length` positions, and the last `rows` of them are in the batch.
    int sequences, length, rows;
} Workload;

static Layout make_layout(const Workload *w) {
    size_t row_bytes = sizeof(int32_t) * w->sequences * w->rows;
    int page_shift = w->rows == w->length ? 0 : 4, pages_each = w->length >> page_shift;
    Segment *segments = host_array(w->sequences * sizeof *segments);
    int32_t *pages = host_array(sizeof *pages * w->sequences * pages_each);
    int32_t *segment_of_row = host_array(row_bytes), *positions = host_array(row_bytes),
            *viewers_end = host_array(row_bytes);
    for (int page = 0; page < w->sequences * pages_each; page++) pages[page] = page;
    for (int s = 0; s < w->sequences; s++) {
        segments[s] = (Segment){s * w->rows, w->rows, w->length - w->rows, s * pages_each};
        for (int r = 0; r < w->rows; r++) {
            segment_of_row[s * w->rows + r] = s;
            positions[s * w->rows + r] = w->length - w->rows + r;
            viewers_end[s * w->rows + r] = (s + 1) * w->rows;
        }
    }
    return (Layout){w->sequences,
                    w->rows,
                    w->length,
                    page_shift,
                    moved_to_device(segments, w->sequences * sizeof *segments),
                    moved_to_device(segment_of_row, row_bytes),
                    moved_to_device(positions, row_bytes),
                    moved_to_device(pages, sizeof *pages * w->sequences * pages_each),
                    moved_to_device(viewers_end, row_bytes)};
}

// Of a query row and a key, if rows see at most `limit` keys.
static double count_pairs(const Workload *w, int limit) {
    double pairs = 0;
    for (int keys = w->length - w->rows + 1; keys <= w->length; keys++) pairs += keys < limit ? keys : limit;
    return pairs * w->sequences;
}

static Selection time_indexer(const Workload *w, const Layout *layout) {
    int rows = w->sequences * w->rows;
    Selection selection = {device_array(sizeof(int32_t) * rows * SELECTED), SELECTED};
    Tensor queries = random_tensor(DTYPE_BF16, rows, INDEX_HEADS, INDEX_COLS);
    Tensor weights = random_tensor(DTYPE_F32, rows, 1, INDEX_HEADS);
    Tensor keys = random_tensor(DTYPE_BF16, w->sequences * w->length, 1, INDEX_COLS);
    TIME(w->name, "select_keys", 2 * count_pairs(w, w->length) * INDEX_HEADS * INDEX_COLS, "TFLOP/s",
         gpu->ops->select_keys(gpu, selection, queries, weights, keys, layout));
    return selection;
}

static void time_attention(const Workload *w) {
    int rows = w->sequences * w->rows, key_rows = w->sequences * w->length;
    bool latent = w->value_cols < w->key_cols;
    Attention a = {.layout = make_layout(w), .scale = 1.0f / 16};
    if (latent && w->length > SELECTED) a.selection = time_indexer(w, &a.layout);
    a.out = random_tensor(DTYPE_BF16, rows, w->heads, w->value_cols);
    a.log_sum = device_array(sizeof(float) * rows * w->heads);
    a.queries = random_tensor(DTYPE_BF16, rows, w->heads, w->key_cols);
    a.keys = random_tensor(DTYPE_BF16, key_rows, w->key_heads, w->key_cols);
    a.values = latent ? tensor_cols(a.keys, 0, w->value_cols)
                      : random_tensor(DTYPE_BF16, key_rows, w->key_heads, w->value_cols);
    double per_col = 2 * count_pairs(w, a.selection.count ? SELECTED : w->length) * w->heads;
    TIME(w->name, "attention", per_col * (w->key_cols + w->value_cols), "TFLOP/s",
         gpu->ops->attention(gpu, &a));
    if (w->rows < w->length) return;

    Tensor d_out = random_tensor(DTYPE_BF16, rows, w->heads, w->value_cols);
    Tensor d_queries = random_tensor(DTYPE_BF16, rows, w->heads, w->key_cols);
    Tensor d_keys = random_tensor(DTYPE_BF16, rows, w->key_heads, w->key_cols);
    Tensor d_values = latent ? (Tensor){0} : random_tensor(DTYPE_BF16, rows, w->key_heads, w->value_cols);
    TIME(w->name, "attention_backward", per_col * (3 * w->key_cols + 2 * w->value_cols), "TFLOP/s",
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
    static const Workload workloads[] = {
        {"train 8 x 1,024", 64, 1, 576, 512, 8, 1024, 1024},
        {"train 4,096", 64, 1, 576, 512, 1, 4096, 4096},
        {"train 32,768", 64, 1, 576, 512, 1, 32768, 32768},
        {"decode 16 at 704", 64, 1, 576, 512, 16, 704, 1},
        {"decode 64 at 704", 64, 1, 576, 512, 64, 704, 1},
        {"decode 16 at 32,768", 64, 1, 576, 512, 16, 32768, 1},
        {"grouped 32/8 x 128, 4 x 2,048", 32, 8, 128, 128, 4, 2048, 2048},
        {"grouped 9/3 x 64, 8 x 1,024", 9, 3, 64, 64, 8, 1024, 1024},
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
