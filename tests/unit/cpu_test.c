// The CPU's matmuls and attention at sizes that span several panels and blocks: against plain loops in
// double precision, and bit for bit against themselves on other threads and in other batches.
#include <omp.h>
#include <stdlib.h>

#include "host/base/memory.h"
#include "kernels/backend.h"
#include "kernels/numbers.h"
#include "tests/unit/check.h"

static Backend *cpu;
static ARRAY(void *) allocations;

static void *zeros(size_t bytes) {
    ARRAY_PUSH(allocations, NEW(char, bytes));
    return allocations.items[allocations.count - 1];
}

static Tensor noise(DType type, int rows, int heads, int cols) {
    Tensor t = tensor_matrix(zeros(dtype_size(type) * rows * heads * cols), type, rows, heads * cols);
    cpu->ops->fill_noise(cpu, t, draw(0, 1 << 30), 1);
    return tensor_split(t, heads);
}

static float *at(Tensor t, int row, int head, int col) {
    return tensor_at(t, row, head, col);
}

static bool same_bits(Tensor a, Tensor b) {
    return memcmp(a.data, b.data, a.rows * a.row_stride * sizeof(float)) == 0;
}

// Also gives its values.
static Weight noise_weight(Tensor *values, DType type, int rows, int cols) {
    static float tensor_scale = 0.003f;
    Tensor drawn = noise(type == DTYPE_F32 ? DTYPE_F32 : DTYPE_BF16, rows, 1, cols);
    Weight weight = {drawn.data, type, 1, rows, cols, &tensor_scale};
    *values = noise(DTYPE_F32, rows, 1, cols);
    cpu->ops->copy(cpu, *values, drawn);
    if (type != DTYPE_NVFP4) return weight;
    int count = rows * cols;
    uint8_t *codes = zeros(count / 2), *scales = zeros(count / NVFP4_BLOCK);
    for (int i = 0; i < count / 2; i++) codes[i] = (uint8_t)draw(0, 255);
    for (int i = 0; i < count / NVFP4_BLOCK; i++)
        scales[i] = (uint8_t)draw(0, i / (cols / NVFP4_BLOCK) % 2 ? 0x7E : 9);
    for (int i = 0; i < count; i++)
        *at(*values, 0, 0, i) =
            e2m1_decode(codes[i / 2] >> i % 2 * 4 & 15) * e4m3_decode(scales[i / NVFP4_BLOCK]) * tensor_scale;
    weight.data = zeros(cpu->ops->nvfp4_bytes(rows, cols));
    cpu->ops->nvfp4_store(cpu, weight, 0, codes, scales);
    return weight;
}

static void check_product(DType type, bool transposed) {
    int rows = draw(1, draw(0, 1) ? 20 : 200), outputs = draw(1, 450);
    int inputs = type == DTYPE_NVFP4 ? NVFP4_BLOCK * draw(1, 52) : draw(1, 830);
    Tensor values;
    Matmul p = {.out = noise(DTYPE_F32, rows, 1, transposed ? inputs : outputs),
                .in = noise(DTYPE_F32, rows, 1, transposed ? outputs : inputs),
                .weight = noise_weight(&values, type, outputs, inputs),
                .scale = 1,
                .transposed = transposed};
    omp_set_num_threads(draw(1, 3));
    cpu->ops->matmul(cpu, &p);
    for (int row = 0; row < rows; row++) {
        for (int col = 0; col < p.out.cols; col++) {
            double sum = 0, size = 0;
            for (int k = 0; k < p.in.cols; k++) {
                double term = (double)*at(p.in, row, 0, k) *
                              *(transposed ? at(values, k, 0, col) : at(values, col, 0, k));
                sum += term;
                size += fabs(term);
            }
            CHECK(fabs(*at(p.out, row, 0, col) - sum) <= 2e-6 * size);
        }
    }
    int first = draw(0, rows - 1);
    Tensor wanted = tensor_rows(p.out, first, draw(1, rows - first));
    p.in = tensor_rows(p.in, first, wanted.rows);
    p.out = noise(DTYPE_F32, wanted.rows, 1, wanted.cols);
    omp_set_num_threads(1);
    cpu->ops->matmul(cpu, &p);
    CHECK(same_bits(p.out, wanted));
}

enum { LENGTH = 430, HEADS = 6, KEY_HEADS = 2, COLS = 20 };

// Rows from `first` to `end` of one sequence.
static Layout layout_of(int first, int end) {
    int32_t *counting = zeros(LENGTH * sizeof *counting);
    for (int i = 0; i < LENGTH; i++) counting[i] = i;
    Segment *segment = zeros(sizeof *segment);
    *segment = (Segment){0, end - first, first, 0};
    return (Layout){1,
                    end - first,
                    end,
                    .segments = segment,
                    .segment_of_row = zeros(LENGTH * sizeof(int32_t)),
                    .positions = counting + first,
                    .pages = counting};
}

typedef struct {
    Tensor queries, keys, values;
} Gradients;

static Gradients gradients_on(int threads, const Attention *a, Tensor d_out) {
    Gradients d = {noise(DTYPE_F32, LENGTH, HEADS, COLS), noise(DTYPE_F32, LENGTH, KEY_HEADS, COLS),
                   noise(DTYPE_F32, LENGTH, KEY_HEADS, COLS)};
    omp_set_num_threads(threads);
    cpu->ops->attention_backward(cpu, d.queries, d.keys, d.values, d_out, a);
    return d;
}

static double dot(const float *a, const float *b) {
    double sum = 0;
    for (int i = 0; i < COLS; i++) sum += (double)a[i] * b[i];
    return sum;
}

static void subtract(float *from, double factor, const float *values) {
    for (int i = 0; i < COLS; i++) from[i] -= (float)(factor * values[i]);
}

// Takes what one query should have given out of the results.
static void subtract_query(const Attention *a, Gradients d, Tensor d_out, int row, int head) {
    const float *query = at(a->queries, row, head, 0), *d_row = at(d_out, row, head, 0);
    int key_head = head / (HEADS / KEY_HEADS);
    double masses[LENGTH], sum = 0, pull = 0;
    for (int key = 0; key <= row; key++) {
        sum += masses[key] = exp(a->scale * dot(query, at(a->keys, key, key_head, 0)));
        pull += masses[key] * dot(d_row, at(a->values, key, key_head, 0));
    }
    for (int key = 0; key <= row; key++) {
        const float *value = at(a->values, key, key_head, 0);
        double weight = masses[key] / sum, d_score = a->scale * weight * (dot(d_row, value) - pull / sum);
        subtract(at(a->out, row, head, 0), weight, value);
        subtract(at(d.queries, row, head, 0), d_score, at(a->keys, key, key_head, 0));
        subtract(at(d.keys, key, key_head, 0), d_score, query);
        subtract(at(d.values, key, key_head, 0), weight, d_row);
    }
}

static bool near_zero(Tensor t) {
    for (int i = 0; i < t.rows * t.heads * t.cols; i++)
        if (!(fabsf(*at(t, 0, 0, i)) < 1e-4f)) return false;
    return true;
}

static void check_attention(void) {
    Attention a = {.out = noise(DTYPE_F32, LENGTH, HEADS, COLS),
                   .log_sum = zeros(sizeof(float) * LENGTH * HEADS),
                   .queries = noise(DTYPE_F32, LENGTH, HEADS, COLS),
                   .keys = noise(DTYPE_F32, LENGTH, KEY_HEADS, COLS),
                   .values = noise(DTYPE_F32, LENGTH, KEY_HEADS, COLS),
                   .layout = layout_of(0, LENGTH),
                   .scale = 0.25f};
    omp_set_num_threads(3);
    cpu->ops->attention(cpu, &a);
    omp_set_num_threads(1);
    for (int first = 0, rows = 1; first < LENGTH; first += rows, rows = draw(0, 1) ? 1 : draw(2, 40)) {
        Attention part = a;
        rows = MIN(rows, LENGTH - first);
        part.layout = layout_of(first, first + rows);
        part.queries = tensor_rows(a.queries, first, rows);
        part.out = noise(DTYPE_F32, rows, HEADS, COLS);
        part.log_sum = NULL;
        cpu->ops->attention(cpu, &part);
        CHECK(same_bits(part.out, tensor_rows(a.out, first, rows)));
    }
    Tensor d_out = noise(DTYPE_F32, LENGTH, HEADS, COLS);
    Gradients d = gradients_on(1, &a, d_out), other = gradients_on(3, &a, d_out);
    CHECK(same_bits(d.queries, other.queries) && same_bits(d.keys, other.keys) &&
          same_bits(d.values, other.values));
    for (int row = 0; row < LENGTH; row++)
        for (int head = 0; head < HEADS; head++) subtract_query(&a, d, d_out, row, head);
    CHECK(near_zero(a.out));
    CHECK(near_zero(d.queries) && near_zero(d.keys) && near_zero(d.values));
}

// The vector quantizer gives the scalar one's bytes: for ties, both zeros, and scales past either end.
static void check_quantizing(DType type) {
    enum { ROWS = 64, WIDTH = 256, BLOCKS = ROWS * WIDTH / NVFP4_BLOCK };
    Tensor values = noise(DTYPE_F32, ROWS, 1, WIDTH), in = noise(type, ROWS, 1, WIDTH);
    for (int row = 0; row < ROWS; row++) {
        for (int col = 0; col < WIDTH; col++) {
            float *value = at(values, row, 0, col);
            if (row % 2) *value = col % NVFP4_BLOCK ? copysignf((float)draw(0, 24) / 4, *value) : E2M1_MAX;
            *value *= row ? ldexpf(1, 12 - row / 2) : 0;
        }
    }
    cpu->ops->copy(cpu, in, values);
    cpu->ops->copy(cpu, values, in);
    uint8_t codes[BLOCKS][NVFP4_BLOCK / 2], scales[BLOCKS], expected[NVFP4_BLOCK / 2];
    cpu->ops->nvfp4_quantize(cpu, *codes, scales, in, 0.5f);
    for (size_t i = 0; i < BLOCKS; i++) {
        CHECK(scales[i] == nvfp4_encode_block(expected, (float *)values.data + i * NVFP4_BLOCK, 0.5f));
        CHECK(memcmp(codes[i], expected, sizeof expected) == 0);
    }
}

int main(void) {
    cpu = cpu_backend_open();
    for (int round = 0; round < 48; round++) check_product((DType)(round % 3), round % 2);
    check_attention();
    check_quantizing(DTYPE_F32);
    check_quantizing(DTYPE_BF16);
    CHECK(!cpu->ops->wait(cpu));
    cpu->ops->close(cpu);
    for (size_t i = 0; i < allocations.count; i++) free(allocations.items[i]);
    free(allocations.items);
    return check_status();
}
