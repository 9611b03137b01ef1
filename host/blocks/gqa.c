#include "host/blocks/gqa.h"

// Projects x to `heads` [rows, heads, cols], norms them if there is a `norm`, and turns them.
static LinearTape heads_forward(const Pass *pass, Tensor heads, Tensor *raw, const Linear *linear,
                                const Vector *norm, Tensor x) {
    const ModelConfig *c = &pass->model->config;
    *raw = norm ? pass_like(pass, pass_taped(pass), heads) : heads;
    LinearTape tape = linear_apply(pass, tensor_join(*raw), linear, x);
    if (norm) RUN(pass->device, rms_norm, heads, *raw, vector_floats(norm), c->norm_epsilon);
    RUN(pass->device, rope, heads, heads, pass->angles, c->rope_interleaved, false);
    return tape;
}

static void heads_backward(const Pass *pass, const LinearTape *tape, Tensor d_x, Tensor d_heads, Tensor raw,
                           const Vector *norm) {
    const ModelConfig *c = &pass->model->config;
    RUN(pass->device, rope, d_heads, d_heads, pass->angles, c->rope_interleaved, true);
    if (norm)
        RUN(pass->device, rms_norm_backward, d_heads, d_heads, raw, vector_floats(norm), c->norm_epsilon,
            false);
    linear_backward(pass, tape, d_x, ADD, tensor_join(d_heads));
}

void gqa_forward(const Pass *pass, GqaTape *tape, Tensor out, const Gqa *gqa, const LayerCache *cache,
                 Tensor x) {
    const ModelConfig *c = &pass->model->config;
    Lifetime taped = pass_taped(pass);
    int width = gqa->key->weight.rows, key_heads = width / c->rope_cols,
        heads = gqa->query->weight.rows / c->rope_cols;

    Tensor queries = pass_tensor(pass, taped, x.rows, heads, c->rope_cols);
    Tensor fresh = pass_tensor(pass, taped, x.rows, 1, 2 * width);
    Tensor fresh_keys = tensor_split(tensor_cols(fresh, 0, width), key_heads);
    tape->query = heads_forward(pass, queries, &tape->raw_queries, gqa->query, gqa->query_norm, x);
    tape->key = heads_forward(pass, fresh_keys, &tape->raw_keys, gqa->key, gqa->key_norm, x);
    tape->value = linear_apply(pass, tensor_cols(fresh, width, width), gqa->value, x);

    Tensor all = pass_all_keys(pass, cache ? &cache->keys : NULL, fresh);
    Tensor attended = pass_like(pass, taped, queries);
    tape->attention = (Attention){
        .out = attended,
        .log_sum = workspace_take(pass->device, taped, sizeof(float) * x.rows * heads),
        .queries = queries,
        .keys = tensor_split(tensor_cols(all, 0, width), key_heads),
        .values = tensor_split(tensor_cols(all, width, width), key_heads),
        .layout = pass->layout,
        .scale = c->attention_scale,
    };
    RUN(pass->device, attention, &tape->attention);
    tape->output = linear_apply(pass, out, gqa->output, tensor_join(attended));
}

void gqa_backward(const Pass *pass, const GqaTape *tape, Tensor d_x, const Gqa *gqa, Tensor d_out) {
    const Attention *attention = &tape->attention;
    Tensor d_attended = pass_like(pass, TEMPORARY, attention->out);
    linear_backward(pass, &tape->output, tensor_join(d_attended), OVERWRITE, d_out);

    Tensor d_queries = pass_like(pass, TEMPORARY, attention->queries);
    Tensor d_keys = pass_like(pass, TEMPORARY, attention->keys);
    Tensor d_values = pass_like(pass, TEMPORARY, attention->values);
    RUN(pass->device, attention_backward, d_queries, d_keys, d_values, d_attended, attention);

    linear_backward(pass, &tape->value, d_x, OVERWRITE, tensor_join(d_values));
    heads_backward(pass, &tape->key, d_x, d_keys, tape->raw_keys, gqa->key_norm);
    heads_backward(pass, &tape->query, d_x, d_queries, tape->raw_queries, gqa->query_norm);
}
