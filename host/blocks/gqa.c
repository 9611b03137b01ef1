// Grouped-query attention, as in Llama, Qwen3 and gpt-oss. Its state is each token's keys, then its values.
#include <math.h>

#include "host/blocks/attend.h"
#include "host/blocks/block.h"
#include "host/model/linear.h"

typedef struct {
    int head_cols; // the first rope_cols of them carry the position
    bool rope_interleaved;
    bool is_gated; // q_proj gives each head's query, and then a gate for its output
    float scale;
    int window; // the latest positions that a row sees, or 0 for all
    const Linear *query, *key, *value, *output;
    const Vector *query_norm, *key_norm, *sinks; // optional
} Gqa;

static int query_cols(const Gqa *gqa) {
    return (gqa->is_gated ? 2 : 1) * gqa->head_cols;
}

// Declaration

static void declare(Block *block, Scope scope) {
    const ModelConfig *c = &scope.model->config;
    Gqa *gqa = block->own;
    Spec spec = scope.spec;
    int heads = spec_integer(spec, "num_attention_heads", REQUIRED, 1, MAX_HEADS),
        key_heads = spec_integer(spec, "num_key_value_heads", heads, 1, MAX_HEADS),
        cols = declare_width(scope, "head_dim", c->rope_cols, 2 * MAX_ROPE_PAIRS);
    if (heads % key_heads)
        REFUSE(spec, "num_attention_heads (%d) must be a multiple of num_key_value_heads (%d)", heads,
               key_heads);
    gqa->head_cols = cols;
    gqa->rope_interleaved = spec_flag(spec, "rope_interleave", false);
    gqa->is_gated = spec_flag(spec, "output_gate", false);
    gqa->scale = spec_positive(spec, "attention_multiplier", 1 / sqrtf((float)cols));
    if (spec_field(spec, "sliding_window"))
        gqa->window = spec_integer(spec, "sliding_window", REQUIRED, 1, MAX_WIDTH);

    scope.role = ROLE_ATTENTION;
    gqa->query = declare_linear(scope, "q_proj", heads * query_cols(gqa), c->hidden, SPLIT_ROWS, heads);
    gqa->key = declare_linear(scope, "k_proj", key_heads * cols, c->hidden, SPLIT_KEY_HEADS, key_heads);
    gqa->value = declare_linear(scope, "v_proj", key_heads * cols, c->hidden, SPLIT_KEY_HEADS, key_heads);
    declare_fused(scope, 3);
    gqa->output = declare_output(scope, "o_proj", heads * cols);
    if (spec_field(spec, "q_norm")) gqa->query_norm = declare_norm(scope, "q_norm", cols);
    if (spec_field(spec, "k_norm")) gqa->key_norm = declare_norm(scope, "k_norm", cols);
    if (spec_field(spec, "sinks")) gqa->sinks = declare_per_head(scope, "sinks", gqa->query);
}

static void add_states(const Block *block, Model *model) {
    const Gqa *gqa = block->own;
    model_add_state(model,
                    (StateSpec){gqa->window ? STATE_WINDOW : STATE_PER_TOKEN, 2 * gqa->key->weight.rows});
    model->window = MAX(model->window, gqa->window);
}

// Passes

typedef struct {
    LinearTape query, key, value, output;
    Tensor raw_queries, raw_keys; // before their norms, if there are any
    Tensor gates;
    Attention attention;
} GqaTape;

static NormRope rope_of(const Pass *pass, const Gqa *gqa, Tensor out, Tensor in, const Vector *norm) {
    return (NormRope){out,
                      in,
                      .gain = norm ? vector_floats(norm) : NULL,
                      .epsilon = pass->model->config.norm_epsilon,
                      .angles = pass->angles,
                      .interleaved = gqa->rope_interleaved};
}

static void heads_backward(const Pass *pass, const Gqa *gqa, Tensor d_heads, Tensor raw, const Vector *norm) {
    NormRope rope = rope_of(pass, gqa, d_heads, d_heads, NULL);
    rope.inverse = true;
    RUN(pass->device, norm_rope, &rope, 1);
    if (norm)
        RUN(pass->device, rms_norm_backward, d_heads, d_heads, raw, vector_floats(norm), rope.epsilon, false);
}

static void forward(const Pass *pass, const Block *block, void *own_tape, Tensor out, Tensor x) {
    const Gqa *gqa = block->own;
    GqaTape *tape = own_tape;
    Lifetime taped = pass_taped(pass);
    int width = gqa->key->weight.rows, key_heads = width / gqa->head_cols,
        heads = gqa->query->weight.rows / query_cols(gqa);

    Tensor queries = pass_tensor(pass, taped, x.rows, heads, gqa->head_cols);
    Tensor fresh = pass_tensor(pass, taped, x.rows, 1, 2 * width),
           fresh_values = tensor_cols(fresh, width, width);
    Tensor fresh_keys = tensor_split(tensor_cols(fresh, 0, width), key_heads);
    Tensor projected = gqa->is_gated || (gqa->query_norm && pass->taping)
                           ? pass_tensor(pass, taped, x.rows, heads, query_cols(gqa))
                           : queries;
    tape->raw_queries = tensor_cols(projected, 0, gqa->head_cols);
    tape->gates = tensor_cols(projected, gqa->head_cols, projected.cols - gqa->head_cols);
    tape->raw_keys = gqa->key_norm && pass->taping ? pass_like(pass, KEPT, fresh_keys) : fresh_keys;
    MatmulChain chain = {0};
    tape->query = linear_apply(pass, &chain, tensor_join(projected), gqa->query, x);
    tape->key = linear_apply(pass, &chain, tensor_join(tape->raw_keys), gqa->key, x);
    tape->value = linear_apply(pass, &chain, fresh_values, gqa->value, x);
    linear_run(pass, &chain);

    const Tensor *cache = block_state(pass, block, 0);
    const int32_t *cache_rows = gqa->window ? pass->window_rows : pass->cache_rows;
    Tensor all = cache ? *cache : fresh, values = tensor_cols(all, width, width);
    Tensor keys = tensor_split(tensor_cols(all, 0, width), key_heads);
    NormRope parts[] = {rope_of(pass, gqa, queries, tape->raw_queries, gqa->query_norm),
                        rope_of(pass, gqa, keys, tape->raw_keys, gqa->key_norm),
                        {tensor_split(values, key_heads), tensor_split(fresh_values, key_heads), cache_rows}};
    parts[1].out_rows = cache ? cache_rows : NULL;
    RUN(pass->device, norm_rope, parts, cache ? 3 : 2);

    Tensor attended = pass_like(pass, taped, queries);
    tape->attention = (Attention){
        .out = attended,
        .log_sum = workspace_take(pass->device, taped, sizeof(float) * x.rows * heads),
        .queries = queries,
        .keys = keys,
        .values = tensor_split(values, key_heads),
        .layout = cache && gqa->window ? pass->window_layout : pass->layout,
        .scale = gqa->scale,
        .window = gqa->window,
        .sinks = gqa->sinks ? vector_floats(gqa->sinks) : NULL,
    };
    attend(pass, tape->attention);
    Tensor gated = gqa->is_gated && pass->taping ? pass_like(pass, pass_input_of(pass, gqa->output), attended)
                                                 : attended;
    if (gqa->is_gated) RUN(pass->device, sigmoid_gate, gated, attended, tape->gates);
    tape->output = linear_forward(pass, out, gqa->output, tensor_join(gated));
}

static void backward(const Pass *pass, const Block *block, const void *own_tape, Tensor d_x, Tensor d_out) {
    const Gqa *gqa = block->own;
    const GqaTape *tape = own_tape;
    const Attention *attention = &tape->attention;
    Tensor d_attended = pass_like(pass, TEMPORARY, attention->out);
    linear_backward(pass, &tape->output, tensor_join(d_attended), OVERWRITE, d_out);

    Tensor d_projected = pass_tensor(pass, TEMPORARY, d_out.rows, d_attended.heads, query_cols(gqa));
    Tensor d_queries = tensor_cols(d_projected, 0, gqa->head_cols);
    if (gqa->is_gated)
        RUN(pass->device, sigmoid_gate_backward, d_attended,
            tensor_cols(d_projected, gqa->head_cols, gqa->head_cols), d_attended, attention->out,
            tape->gates);
    Tensor d_keys = pass_like(pass, TEMPORARY, attention->keys);
    Tensor d_values = pass_like(pass, TEMPORARY, attention->values);
    attend_backward(pass, d_queries, d_keys, d_values, d_attended, *attention);

    linear_backward(pass, &tape->value, d_x, OVERWRITE, tensor_join(d_values));
    heads_backward(pass, gqa, d_keys, tape->raw_keys, gqa->key_norm);
    linear_backward(pass, &tape->key, d_x, ADD, tensor_join(d_keys));
    heads_backward(pass, gqa, d_queries, tape->raw_queries, gqa->query_norm);
    linear_backward(pass, &tape->query, d_x, ADD, tensor_join(d_projected));
}

const BlockOps gqa_block = {"gqa",      sizeof(Gqa),        sizeof(GqaTape),     declare,
                            add_states, .forward = forward, .backward = backward};
