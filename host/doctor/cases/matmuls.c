// Matmuls, weight gradients, and seeding and quantizing weights.
#include "host/doctor/harness.h"
#include "kernels/chain.h"
#include "kernels/numbers.h"

// Tensor cores truncate as they add, so their error grows with the length of the sum.
#define TENSOR_CORE_SUM ((Tolerance){2e-5, 1e-4})
// cuBLASLt rounds after each of their four terms.
#define TWO_MATMULS ((Tolerance){4.5e-3, 2e-2})

typedef enum { PLAIN, BY_HEAD, SHARED_BY_HEADS, GROUPED } Pairing;
static const char *const PAIRINGS[] = {"plain", "by-head", "shared", "grouped"};

typedef struct {
    Pairing pairing;
    int count; // of heads or groups
    int rows, weight_rows, weight_cols, rank;
    DType type;
    bool transposed, accumulate, f32_out, repeated_row, exact, gathers;
} Shape;

static int heads_of(const Shape *s) {
    return s->pairing == BY_HEAD || s->pairing == SHARED_BY_HEADS ? s->count : 1;
}

static int matrices_of(const Shape *s) {
    return s->pairing == BY_HEAD || s->pairing == GROUPED ? s->count : 1;
}

// Very uneven, with every fifth group empty.
static RowStarts random_groups(Run *run, const Shape *s) {
    if (s->pairing != GROUPED) return NULL;
    int32_t *starts = host_array(run, (s->count + 1) * sizeof *starts);
    for (int row = 0; row < s->rows; row++) {
        int group = random_below(run, 1 + random_below(run, s->count));
        starts[1 + (group % 5 == 2 ? s->count - 1 : group)]++;
    }
    for (int group = 0; group < s->count; group++) starts[group + 1] += starts[group];
    return uploaded_array(run, starts, (s->count + 1) * sizeof *starts);
}

static const int32_t *random_picks(Run *run, int count, int limit) {
    int32_t *picks = host_array(run, count * sizeof *picks);
    for (int i = 0; i < count; i++) picks[i] = random_below(run, limit);
    return uploaded_array(run, picks, count * sizeof *picks);
}

static Weight bf16_weight(Run *run, int count, int rows, int cols) {
    void *data = poisoned_array(run, (size_t)count * rows * cols * sizeof(uint16_t));
    fill_random(run, tensor_matrix(data, DTYPE_BF16, count * rows, cols), 0.1f);
    return (Weight){data, DTYPE_BF16, count, rows, cols};
}

// Any codes, with scale bytes from `least_scale` to 0x7E.
static Weight nvfp4_weight(Run *run, int count, int rows, int cols, int least_scale, float tensor_scale) {
    size_t size = (size_t)rows * cols, blocks = size / NVFP4_BLOCK;
    uint8_t *codes = host_array(run, count * size / 2), *scales = host_array(run, count * blocks);
    float *tensor_scales = host_array(run, count * sizeof(float));
    for (size_t i = 0; i < count * size / 2; i++) codes[i] = random_below(run, 256);
    for (size_t i = 0; i < count * blocks; i++)
        scales[i] = least_scale + random_below(run, 0x7F - least_scale);
    for (int i = 0; i < count; i++) tensor_scales[i] = tensor_scale * (1 + (float)(i % 7) / 10);
    codes = uploaded_array(run, codes, count * size / 2);
    scales = uploaded_array(run, scales, count * blocks);

    Weight weight = {
        poisoned_array(run, count * run->ops->nvfp4_bytes(rows, cols)), DTYPE_NVFP4, count, rows, cols,
        uploaded_array(run, tensor_scales, count * sizeof(float))};
    for (int i = 0; i < count; i++)
        run->ops->nvfp4_store(run->backend, weight, i, codes + i * size / 2, scales + i * blocks);
    return weight;
}

static Matmul random_matmul(Run *run, const Shape *s) {
    int heads = heads_of(s), count = matrices_of(s);
    int in_cols = s->transposed ? s->weight_rows : s->weight_cols,
        out_cols = s->transposed ? s->weight_cols : s->weight_rows;
    run->backend->exact |= s->exact;
    Matmul p = {.scale = 0.7f, .transposed = s->transposed, .accumulate = s->accumulate};
    p.row_starts = random_groups(run, s);
    p.in = random_tensor(run, s->rows, heads, in_cols, 1);
    if (s->repeated_row) p.in.row_stride = 0;
    p.weight = s->type == DTYPE_NVFP4 ? nvfp4_weight(run, count, s->weight_rows, s->weight_cols, 0x68, 1e-4f)
                                      : bf16_weight(run, count, s->weight_rows, s->weight_cols);
    if (s->rank) {
        p.low = random_tensor(run, s->rows, heads, s->rank, 1);
        p.low_weight =
            bf16_weight(run, count, s->transposed ? s->rank : out_cols, s->transposed ? out_cols : s->rank);
    }
    p.out =
        typed_tensor(run, s->f32_out ? DTYPE_F32 : run->backend->activation_type, s->rows, heads, out_cols);
    if (s->accumulate) fill_random(run, p.out, 1);
    return p;
}

static void matmul_case(Run *run, const void *shape) {
    const Shape *s = shape;
    Matmul p = random_matmul(run, s);
    run->ops->matmul(run->backend, &p);
    bool in_cublas = s->type == DTYPE_BF16 && s->pairing != GROUPED && !s->exact;
    Tolerance rounding = s->accumulate || (s->rank && in_cublas) ? TWO_ROUNDINGS : BF16_ROUNDING;
    expect_close(run, "out", p.out, s->f32_out ? TENSOR_CORE_SUM : rounding);
}

// Two gradients that add up in one output. They differ in depth and in scale, which may be zero.
static void sum_case(Run *run, const void *shape) {
    Shape deeper = *(const Shape *)shape;
    *(deeper.transposed ? &deeper.weight_rows : &deeper.weight_cols) += 80;
    MatmulChain chain = {{{random_matmul(run, shape)}, {random_matmul(run, &deeper)}}, 2};
    Matmul *first = &chain.links[0].matmul, *second = &chain.links[1].matmul;
    first->is_gradient = second->is_gradient = second->accumulate = true;
    second->out = first->out;
    second->row_starts = first->row_starts;
    for (int i = 0; i < 2; i++) {
        second->scale = i ? 0 : 0.3f;
        run->ops->matmul_chain(run->backend, &chain);
        expect_close(run, "out", first->out, TWO_MATMULS);
    }
}

// A row alone, or among a few, gets the bits that it gets in a large batch.
static void invariance_case(Run *run, const void *shape) {
    Matmul whole = random_matmul(run, shape);
    run->ops->matmul(run->backend, &whole);
    for (int rows = 1; rows < whole.in.rows; rows = 3 * rows + 2) {
        int first = random_below(run, whole.in.rows - rows);
        Matmul part = whole;
        part.in = tensor_rows(whole.in, first, rows);
        if (tensor_present(whole.low)) part.low = tensor_rows(whole.low, first, rows);
        part.out = typed_tensor(run, whole.out.type, rows, whole.out.heads, whole.out.cols);
        run->ops->matmul(run->backend, &part);
        expect_identical(run, "part", part.out, tensor_rows(whole.out, first, rows));
    }
}

// Multiplying the identity reads the weights back: every code under every scale, without any error.
static void decoding_case(Run *run, const void *transposed) {
    enum { SIZE = 320 };
    float *identity = host_array(run, sizeof(float[SIZE][SIZE]));
    for (int i = 0; i < SIZE; i++) identity[i * SIZE + i] = 1;
    Matmul p = {.out = poisoned_tensor(run, SIZE, 1, SIZE),
                .in = poisoned_tensor(run, SIZE, 1, SIZE),
                .weight = nvfp4_weight(run, 1, SIZE, SIZE, 0, 1),
                .scale = 1,
                .transposed = *(const bool *)transposed};
    write_tensor(run, p.in, identity);
    run->ops->matmul(run->backend, &p);
    expect_close(run, "weights", p.out, EXACT);
}

static void plain_and_transposed(Case *body, const char *name, Shape s) {
    for (int way = 0; way < 2; way++) {
        s.transposed = way;
        run_case(body, &s, "%s/%s/%s%d/%dx%dx%d/rank%d%s%s%s%s%s", name,
                 s.type == DTYPE_NVFP4 ? "nvfp4" : "bf16", PAIRINGS[s.pairing], s.count, s.rows,
                 s.weight_rows, s.weight_cols, s.rank, way ? "/transposed" : "", s.accumulate ? "/add" : "",
                 s.f32_out ? "/f32" : "", s.repeated_row ? "/repeated" : "", s.exact ? "/exact" : "");
    }
}

void matmul_cases(void) {
    static const bool ways[] = {false, true};
    run_case(decoding_case, &ways[0], "matmul/nvfp4/decoding");
    run_case(decoding_case, &ways[1], "matmul/nvfp4/decoding/transposed");

    static const Shape of_both_types[] = {
        {PLAIN, 1, 1, 8, 16},
        {PLAIN, 1, 37, 40, 48, 8},
        {PLAIN, 1, 300, 1536, 576},
        {PLAIN, 1, 250, 4096, 512, 16},
        {PLAIN, 1, 4099, 576, 1536, 64},
        {PLAIN, 1, 21000, 64, 64, 8, .accumulate = true},
        {PLAIN, 1, 77, 328, 208, .f32_out = true},
        {PLAIN, 1, 77, 328, 208, .f32_out = true, .accumulate = true},
        {PLAIN, 1, 20, 72, 80, .repeated_row = true},
        {BY_HEAD, 5, 1, 24, 32},
        {BY_HEAD, 40, 131, 192, 512, 16},
        {SHARED_BY_HEADS, 3, 50, 136, 80, 8, .accumulate = true},
        {GROUPED, 1, 5, 64, 64},
        {GROUPED, 8, 3000, 32, 64, 8},
        {GROUPED, 256, 128, 264, 144, 64},
        {GROUPED, 70, 9000, 520, 400, 136},
        {GROUPED, 33, 2500, 1000, 64, .accumulate = true},
        {GROUPED, 4, 700, 2048, 6144, 64},
    };
    for (size_t i = 0; i < 2 * COUNT_OF(of_both_types); i++) {
        Shape s = of_both_types[i / 2];
        s.type = i % 2 ? DTYPE_NVFP4 : DTYPE_BF16;
        plain_and_transposed(matmul_case, "matmul", s);
        s.exact = true;
        if (s.type == DTYPE_BF16 && s.pairing != GROUPED) plain_and_transposed(matmul_case, "matmul", s);
    }

    static const Shape sums[] = {
        {PLAIN, 1, 700, 256, 592, 64, DTYPE_BF16},
        {PLAIN, 1, 37, 48, 64, 0, DTYPE_NVFP4},
        {GROUPED, 12, 2500, 192, 528, 32, DTYPE_NVFP4},
        {GROUPED, 5, 300, 72, 136, 8, DTYPE_BF16},
    };
    for (size_t i = 0; i < COUNT_OF(sums); i++) plain_and_transposed(sum_case, "matmul_sum", sums[i]);

    // A vocabulary, a router and a LoRA's factors
    for (int exact = 0; exact < 2; exact++) {
        plain_and_transposed(matmul_case, "matmul",
                             (Shape){PLAIN, 1, 33, 259, 64, 0, DTYPE_BF16, .f32_out = true, .exact = exact});
        plain_and_transposed(matmul_case, "matmul",
                             (Shape){PLAIN, 1, 900, 6, 40, 0, DTYPE_BF16, .exact = exact});
    }
    plain_and_transposed(matmul_case, "matmul", (Shape){GROUPED, 16, 4000, 64, 2048, 0, DTYPE_BF16});
    plain_and_transposed(matmul_case, "matmul", (Shape){GROUPED, 6, 200, 8, 40, 0, DTYPE_BF16});

    plain_and_transposed(invariance_case, "invariance", (Shape){PLAIN, 1, 7000, 768, 768, 64, DTYPE_NVFP4});
    plain_and_transposed(invariance_case, "invariance",
                         (Shape){PLAIN, 1, 7000, 768, 768, 0, DTYPE_NVFP4, .f32_out = true});
    static const Shape in_bf16[] = {
        {PLAIN, 1, 3000, 1536, 1024, 64, DTYPE_BF16, .exact = true},
        {PLAIN, 1, 2000, 4104, 768, 0, DTYPE_BF16, .f32_out = true, .exact = true},
        {BY_HEAD, 8, 900, 192, 512, 16, DTYPE_BF16, .exact = true},
    };
    for (size_t i = 0; i < COUNT_OF(in_bf16); i++)
        plain_and_transposed(invariance_case, "invariance", in_bf16[i]);
}

// An MLP with an adapter, as a chain: `shape` is its gate's.
typedef struct {
    Shape shape;
    bool shared_outer;
    bool is_clamped; // and each expert has biases of its own
} ChainShape;

// Its inner rows are rounded too, which the CPU's are not.
#define THREE_MATMULS ((Tolerance){8e-3, 6e-2})

// Adds a projection of `in`, with the inputs that `first` describes, and returns its link.
static ChainLink *add_projection(Run *run, MatmulChain *chain, const ChainShape *c, ChainLink first,
                                 bool is_down) {
    const Shape *s = &c->shape;
    int count = matrices_of(s), in_cols = first.matmul.in.cols,
        cols = is_down ? s->weight_cols : s->weight_rows;
    ChainLink link = first;
    if (s->rank) {
        first.matmul.weight = bf16_weight(run, c->shared_outer && !is_down ? 1 : count, s->rank, in_cols);
        first.matmul.out = link.matmul.low = poisoned_tensor(run, s->rows, 1, s->rank);
        if (first.matmul.weight.count < count)
            first.matmul.row_starts = uploaded_array(run, (int32_t[]){0, s->rows}, sizeof(int32_t[2]));
        chain->links[chain->count++] = first;
        link.matmul.low_weight = bf16_weight(run, c->shared_outer && is_down ? 1 : count, cols, s->rank);
    }
    link.matmul.weight = s->type == DTYPE_NVFP4 ? nvfp4_weight(run, count, cols, in_cols, 0x68, 1e-4f)
                                                : bf16_weight(run, count, cols, in_cols);
    link.matmul.out = poisoned_tensor(run, s->rows, 1, cols);
    chain->links[chain->count] = link;
    return &chain->links[chain->count++];
}

static Tensor add_mlp(Run *run, MatmulChain *chain, const ChainShape *c, Tensor tokens) {
    const Shape *s = &c->shape;
    ChainLink in = {{.in = tokens, .row_starts = random_groups(run, s), .scale = 0.7f}};
    if (s->pairing == GROUPED) {
        in.source = tokens;
        in.source_rows = random_picks(run, s->rows, tokens.rows);
        in.matmul.in = poisoned_tensor(run, s->rows, 1, tokens.cols);
    }
    ChainLink *gate = add_projection(run, chain, c, in, false),
              *up = add_projection(run, chain, c, in, false);
    gate->bias = random_tensor(run, 1, 1, s->weight_rows, 1);
    up->gate = gate->matmul.out;
    up->hidden = poisoned_tensor(run, s->rows, 1, s->weight_rows);
    float *weights = host_array(run, s->rows * sizeof *weights);
    for (int row = 0; row < s->rows; row++) weights[row] = 0.25f * (float)(1 + row % 4);
    if (s->pairing == GROUPED) up->row_weights = uploaded_array(run, weights, s->rows * sizeof *weights);
    ChainLink hidden = {{.in = up->hidden, .row_starts = in.matmul.row_starts, .scale = 1}};
    ChainLink *down = add_projection(run, chain, c, hidden, true);
    if (!c->is_clamped) return down->matmul.out;
    up->clamp = (Clamp){1.5f, 1.702f};
    up->row_weights = NULL;
    up->bias = random_tensor(run, matrices_of(s), 1, s->weight_rows, 1);
    down->bias = random_tensor(run, matrices_of(s), 1, tokens.cols, 0.1f);
    return down->matmul.out;
}

// Experts beside a shared one, or two dense MLPs. The chain gives the bits of its links, run after run.
static void chain_case(Run *run, const void *parameters) {
    ChainShape experts = *(const ChainShape *)parameters, shared = experts;
    int rows = experts.shape.pairing == PLAIN ? experts.shape.rows : (experts.shape.rows + 3) / 4;
    shared.shape = (Shape){PLAIN, 1, rows, 40, experts.shape.weight_cols, 8, DTYPE_BF16};
    run->backend->exact = true;
    MatmulChain chain = {0};
    Tensor tokens = random_tensor(run, shared.shape.rows, 1, shared.shape.weight_cols, 1);
    Tensor outs[] = {add_mlp(run, &chain, &shared, tokens), add_mlp(run, &chain, &experts, tokens)},
           copies[2];
    for (int repeat = 0; repeat < 3; repeat++) {
        fill_random(run, tokens, 0.5f);
        run->ops->matmul_chain(run->backend, &chain);
    }
    for (int i = 0; i < 2; i++) {
        expect_close(run, "out", outs[i], THREE_MATMULS);
        copies[i] = poisoned_tensor(run, outs[i].rows, 1, outs[i].cols);
        run->ops->copy(run->backend, copies[i], outs[i]);
    }
    // A gradient takes the kernel for many rows.
    for (int i = 0; i < chain.count; i++)
        chain.links[i].matmul.is_gradient = chain.links[i].matmul.row_starts;
    chain_run_links(run->backend, &chain);
    for (int i = 0; i < 2; i++) expect_identical(run, "link by link", copies[i], outs[i]);
}

// A router's logits with a bias, which a chain adds in fp32.
static void biased_logits_case(Run *run, const void *shape) {
    MatmulChain chain = {{{random_matmul(run, shape)}}, 1};
    Tensor out = chain.links[0].matmul.out;
    chain.links[0].bias = tensor_cols(random_tensor(run, 1, 1, 64, 1), 0, out.cols);
    run->ops->matmul_chain(run->backend, &chain);
    expect_close(run, "out", out, TENSOR_CORE_SUM);
    chain.links[0].matmul.out = typed_tensor(run, DTYPE_F32, out.rows, 1, out.cols);
    chain_run_links(run->backend, &chain);
    expect_identical(run, "link by link", out, chain.links[0].matmul.out);
}

void chain_cases(void) {
    static const Shape routers[] = {
        {PLAIN, 1, 3, 32, 2880, 0, DTYPE_BF16, .f32_out = true, .exact = true},
        {PLAIN, 1, 130, 11, 64, 0, DTYPE_BF16, .f32_out = true, .exact = true},
    };
    for (const Shape *s = routers; s < routers + COUNT_OF(routers); s++)
        run_case(biased_logits_case, s, "chain/biased-logits/%dx%d", s->rows, s->weight_rows);

    static const ChainShape cases[] = {
        {{GROUPED, 8, 1, 48, 128, 8, DTYPE_NVFP4}},
        {{GROUPED, 32, 8, 512, 2048, 64, DTYPE_NVFP4}},
        {{GROUPED, 128, 500, 192, 704, 32, DTYPE_NVFP4}},
        {{GROUPED, 20, 400, 320, 448, 24, DTYPE_NVFP4}, .shared_outer = true},
        {{GROUPED, 7, 90, 56, 192, 0, DTYPE_BF16}},
        {{GROUPED, 4, 900, 64, 128, 16, DTYPE_NVFP4}},
        {{GROUPED, 4, 24, 320, 2880, 32, DTYPE_NVFP4}, .is_clamped = true},
        {{GROUPED, 32, 500, 192, 320, 16, DTYPE_NVFP4}, .is_clamped = true},
        {{GROUPED, 4, 900, 64, 128, 16, DTYPE_NVFP4}, .is_clamped = true},
        // So many tiles that they are two panels wide, some with half of their columns.
        {{GROUPED, 120, 700, 256, 640, 24, DTYPE_NVFP4}},
        {{GROUPED, 100, 2000, 384, 448, 128, DTYPE_NVFP4}, .shared_outer = true},
        {{GROUPED, 110, 900, 320, 512, 16, DTYPE_NVFP4}, .is_clamped = true},
        {{GROUPED, 64, 200, 192, 256, 256, DTYPE_NVFP4}},
        // The most and the fewest experts of one launch, and experts in bf16.
        {{GROUPED, 512, 300, 64, 192, 8, DTYPE_NVFP4}},
        {{GROUPED, 1, 20, 64, 192, 8, DTYPE_NVFP4}},
        {{GROUPED, 160, 400, 192, 320, 16, DTYPE_BF16}},
        // Without groups: tiles of one row, of some, and of the most.
        {{PLAIN, 1, 1, 1536, 1024, 16, DTYPE_BF16}},
        {{PLAIN, 1, 27, 320, 448, 64, DTYPE_NVFP4}},
        {{PLAIN, 1, 100, 8192, 128, 8, DTYPE_BF16}, .is_clamped = true},
        // Too many experts for one launch, and a rank that ends within a step.
        {{GROUPED, 520, 300, 64, 64, 8, DTYPE_NVFP4}},
        {{GROUPED, 8, 40, 64, 128, 72, DTYPE_NVFP4}, .shared_outer = true},
    };
    for (const ChainShape *c = cases; c < cases + COUNT_OF(cases); c++)
        run_case(chain_case, c, "chain/%d-experts/%dx%dx%d/rank%d", c->shape.count, c->shape.rows,
                 c->shape.weight_rows, c->shape.weight_cols, c->shape.rank);
}

// An emulation rounds the quantized input to bf16, and the native form rounds before and after its scales.
#define W4A4_ROUNDING ((Tolerance){4e-3, 2e-2})

typedef struct {
    Shape shape;
    bool dynamic, shared_low;
} W4a4;

static void w4a4_case(Run *run, const void *parameters) {
    const W4a4 *c = parameters;
    Matmul p = random_matmul(run, &c->shape);
    if (c->shared_low) p.low_weight.count = 1;
    float *scales = host_array(run, p.weight.count * sizeof *scales);
    for (int i = 0; i < p.weight.count; i++) scales[i] = 0.0007f * (float)(1 + i % 5); // the least saturates
    const float *input_scales =
        c->dynamic ? NULL : uploaded_array(run, scales, p.weight.count * sizeof *scales);
    char why[256] = "";
    if (run->ops->start_w4a4) run->ops->start_w4a4(run->backend, why, sizeof why);
    expect_true(run, *why ? why : "the chosen form runs", !*why);
    run->ops->w4a4_matmul(run->backend, &p, input_scales, poisoned_tensor(run, p.in.rows, 1, p.in.cols));
    expect_close(run, "out", p.out, W4A4_ROUNDING);
}

static void pack_case(Run *run, const void *dynamic) {
    enum { ROWS = 259, COLS = 1104 };
    size_t scale_bytes = swizzled_scale_bytes(ROWS, COLS);
    PackedRows out = {poisoned_array(run, ROWS * COLS / 2), poisoned_array(run, scale_bytes),
                      poisoned_array(run, ROWS * sizeof(float))};
    const float *scale =
        *(const bool *)dynamic ? NULL : uploaded_array(run, &(float){0.0011f}, sizeof(float));
    run->ops->nvfp4_pack(run->backend, out, random_tensor(run, ROWS, 1, COLS, 1), scale);
    expect_bytes(run, "codes", out.codes, ROWS * COLS / 2);
    expect_bytes(run, "scales", out.scales, scale_bytes);
    expect_floats(run, "tensor scales", out.tensor_scales, ROWS, EXACT);
}

void w4a4_cases(void) {
    static const W4a4 cases[] = {
        {{PLAIN, 1, 1, 8, 16, 0, DTYPE_NVFP4}},
        {{PLAIN, 1, 700, 328, 1568, 16, DTYPE_NVFP4}},
        {{PLAIN, 1, 77, 259, 96, 0, DTYPE_NVFP4, .f32_out = true}},
        {{GROUPED, 40, 130, 72, 160, 8, DTYPE_NVFP4}},
        {{GROUPED, 6, 3300, 264, 288, 8, DTYPE_NVFP4}, .shared_low = true},
    };
    for (int dynamic = 0; dynamic < 2; dynamic++) {
        const char *scales = dynamic ? "dynamic" : "stored";
        run_case(pack_case, &(bool){dynamic}, "w4a4/pack/%s", scales);
        for (size_t i = 0; i < COUNT_OF(cases); i++) {
            W4a4 c = cases[i];
            c.dynamic = dynamic;
            run_case(w4a4_case, &c, "w4a4/%s%d/%dx%dx%d/%s", PAIRINGS[c.shape.pairing], c.shape.count,
                     c.shape.rows, c.shape.weight_rows, c.shape.weight_cols, scales);
        }
    }
}

static void gradient_case(Run *run, const void *shape) {
    const Shape *s = shape;
    RowStarts starts = random_groups(run, s);
    Tensor d_out = random_tensor(run, s->rows, heads_of(s), s->weight_rows, 1);
    Tensor in = random_tensor(run, s->gathers ? s->rows / 4 : s->rows, heads_of(s), s->weight_cols, 1);
    const int32_t *in_rows = s->gathers ? random_picks(run, s->rows, in.rows) : NULL;
    int count = matrices_of(s);
    run->gap = 0;
    Tensor gradients[2];
    for (int i = 0; i < 2; i++)
        gradients[i] = typed_tensor(run, DTYPE_F32, count, s->weight_rows, s->weight_cols);
    fill_random(run, gradients[0], 1);
    write_tensor(run, gradients[1], read_tensor(run, gradients[0]));
    for (int i = 0; i < 2; i++)
        run->ops->weight_gradient(run->backend, gradients[i].data, count, d_out, in, in_rows, starts);
    expect_close(run, "gradient", gradients[0], TENSOR_CORE_SUM);
    expect_identical(run, "a second run", gradients[1], gradients[0]);
}

void weight_gradient_cases(void) {
    static const Shape shapes[] = {
        {PLAIN, 1, 1, 8, 8},
        {PLAIN, 1, 333, 576, 64},
        {PLAIN, 1, 5001, 8, 72},
        {PLAIN, 1, 2048, 64, 6144},
        {BY_HEAD, 6, 700, 136, 16},
        {SHARED_BY_HEADS, 5, 45, 16, 200},
        {SHARED_BY_HEADS, 3, 1030, 64, 64},
        {GROUPED, 8, 5000, 32, 8},
        {GROUPED, 256, 128, 64, 72},
        {GROUPED, 20, 3000, 2048, 64},
        {GROUPED, 20, 3000, 32, 1256, .gathers = true},
        {GROUPED, 1, 2100, 72, 648, .gathers = true},
    };
    for (const Shape *s = shapes; s < shapes + COUNT_OF(shapes); s++)
        run_case(gradient_case, s, "weight_gradient/%s%d/%dx%dx%d%s", PAIRINGS[s->pairing], s->count, s->rows,
                 s->weight_rows, s->weight_cols, s->gathers ? "/gathered" : "");
}

static void noise_case(Run *run, const void *type) {
    Tensor out = typed_tensor(run, *(const DType *)type, 300, 1, 1001);
    run->ops->fill_noise(run->backend, out, 0xFEDCBA9876543210u, 0.02f);
    expect_close(run, "noise", out, EXACT);
}

// Rows shrink from the largest scale to below the smallest, and the last is zero.
static void quantize_case(Run *run, const void *type) {
    enum { ROWS = 200, COLS = 592, SIZE = ROWS * COLS };
    float *values = host_array(run, SIZE * sizeof *values);
    for (int i = 0; i < SIZE - COLS; i++) values[i] = random_normal(run, ldexpf(1, -i / COLS / 8));
    Tensor in = typed_tensor(run, *(const DType *)type, ROWS, 1, COLS);
    write_tensor(run, in, values);
    uint8_t *codes = poisoned_array(run, SIZE / 2), *scales = poisoned_array(run, SIZE / NVFP4_BLOCK);
    run->ops->nvfp4_quantize(run->backend, codes, scales, in, nvfp4_tensor_scale(3));
    expect_bytes(run, "codes", codes, SIZE / 2);
    expect_bytes(run, "scales", scales, SIZE / NVFP4_BLOCK);
}

void weight_cases(void) {
    static const DType f32 = DTYPE_F32, bf16 = DTYPE_BF16;
    run_case(noise_case, &f32, "weights/noise/f32");
    run_case(noise_case, &bf16, "weights/noise/bf16");
    run_case(quantize_case, &f32, "weights/quantize/f32");
    run_case(quantize_case, &bf16, "weights/quantize/bf16");
}
