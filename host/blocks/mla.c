#include "host/blocks/mla.h"

static const float index_norm_epsilon = 1e-6f;

// The indexer's positive scale factors can't change which keys are best, so they are left out.
static void indexer_forward(const Pass *pass, Selection selection, const Indexer *indexer,
                            const LayerCache *cache, Tensor x, Tensor query_latent) {
    if (!selection.count && !cache) return;
    const ModelConfig *c = &pass->model->config;
    Device *device = pass->device;
    Mark mark = device->top;

    Tensor keys = pass_tensor(pass, TEMPORARY, x.rows, 1, c->indexer.cols),
           turned = tensor_cols(keys, 0, c->rope_cols);
    linear_apply(pass, keys, indexer->key, x);
    RUN(device, layer_norm, keys, keys, vector_floats(indexer->key_gain), vector_floats(indexer->key_bias),
        index_norm_epsilon);
    RUN(device, rope, turned, turned, pass->angles, c->indexer.rope_interleaved, false);
    keys = pass_all_keys(pass, cache ? &cache->index_keys : NULL, keys);

    if (selection.count) {
        Tensor queries = pass_tensor(pass, TEMPORARY, x.rows, c->indexer.heads, c->indexer.cols);
        Tensor weights = workspace_tensor(device, TEMPORARY, DTYPE_F32, x.rows, 1, c->indexer.heads);
        turned = tensor_cols(queries, 0, c->rope_cols);
        linear_apply(pass, tensor_join(queries), indexer->query, query_latent);
        RUN(device, rope, turned, turned, pass->angles, c->indexer.rope_interleaved, false);
        linear_apply(pass, weights, indexer->head_weights, x);
        RUN(device, select_keys, selection, queries, weights, keys, &pass->layout);
    }
    workspace_return(device, TEMPORARY, mark);
}

static int head_count(const Mla *mla) {
    return mla->key_up->weight.count;
}

// The last columns of a query or a key, which carry its position.
static Tensor rotary_part(const Pass *pass, Tensor t) {
    int cols = pass->model->config.rope_cols;
    return tensor_cols(t, t.cols - cols, cols);
}

static void turn(const Pass *pass, Tensor out, Tensor in, bool inverse) {
    RUN(pass->device, rope, rotary_part(pass, out), rotary_part(pass, in), pass->angles,
        pass->model->config.rope_interleaved, inverse);
}

// Returns [rows, heads, latent + rope].
static Tensor queries_forward(const Pass *pass, MlaTape *tape, const Mla *mla, const LayerCache *cache,
                              Tensor x) {
    const ModelConfig *c = &pass->model->config;
    tape->raw_query_latent = pass_tensor(pass, pass_taped(pass), x.rows, 1, c->mla.query_latent);
    tape->query_down = linear_apply(pass, tape->raw_query_latent, mla->query_down, x);
    Tensor query_latent = pass_like(pass, pass_input_of(pass, mla->query_up), tape->raw_query_latent);
    RUN(pass->device, rms_norm, query_latent, tape->raw_query_latent, vector_floats(mla->query_norm),
        c->norm_epsilon);
    if (mla->indexer.query && !tape->selected)
        indexer_forward(pass, tape->selection, &mla->indexer, cache, x, query_latent);
    tape->selected = true;

    Tensor heads = pass_tensor(pass, pass_input_of(pass, mla->key_up), x.rows, head_count(mla),
                               c->mla.plain_cols + c->rope_cols);
    tape->query_up = linear_apply(pass, tensor_join(heads), mla->query_up, query_latent);
    Tensor queries =
        pass_tensor(pass, pass_taped(pass), x.rows, head_count(mla), c->mla.latent + c->rope_cols);
    tape->key_up = (LinearTape){mla->key_up, tensor_cols(heads, 0, c->mla.plain_cols), .transposed = true};
    linear_forward(pass, &tape->key_up, tensor_cols(queries, 0, c->mla.latent));
    turn(pass, queries, heads, false);
    return queries;
}

static void queries_backward(const Pass *pass, const MlaTape *tape, Tensor d_x, const Mla *mla,
                             Tensor d_queries) {
    const ModelConfig *c = &pass->model->config;
    Tensor d_heads =
        pass_tensor(pass, TEMPORARY, d_queries.rows, head_count(mla), c->mla.plain_cols + c->rope_cols);
    turn(pass, d_heads, d_queries, true);
    linear_backward(pass, &tape->key_up, tensor_cols(d_heads, 0, c->mla.plain_cols), OVERWRITE,
                    tensor_cols(d_queries, 0, c->mla.latent));
    Tensor d_latent = pass_like(pass, TEMPORARY, tape->raw_query_latent);
    linear_backward(pass, &tape->query_up, d_latent, OVERWRITE, tensor_join(d_heads));
    RUN(pass->device, rms_norm_backward, d_latent, d_latent, tape->raw_query_latent,
        vector_floats(mla->query_norm), c->norm_epsilon, false);
    linear_backward(pass, &tape->query_down, d_x, OVERWRITE, d_latent);
}

// Returns [rows, latent + rope].
static Tensor keys_forward(const Pass *pass, MlaTape *tape, const Mla *mla, Tensor x) {
    const ModelConfig *c = &pass->model->config;
    Tensor raw = pass_tensor(pass, pass_taped(pass), x.rows, 1, c->mla.latent + c->rope_cols);
    Tensor keys = pass_like(pass, pass_taped(pass), raw);
    tape->latent_down = linear_apply(pass, raw, mla->latent_down, x);
    tape->raw_latent = tensor_cols(raw, 0, c->mla.latent);
    RUN(pass->device, rms_norm, tensor_cols(keys, 0, c->mla.latent), tape->raw_latent,
        vector_floats(mla->latent_norm), c->norm_epsilon);
    turn(pass, keys, raw, false);
    return keys;
}

static void keys_backward(const Pass *pass, const MlaTape *tape, Tensor d_x, const Mla *mla, Tensor d_keys) {
    const ModelConfig *c = &pass->model->config;
    Tensor d_latent = tensor_cols(d_keys, 0, c->mla.latent);
    turn(pass, d_keys, d_keys, true);
    RUN(pass->device, rms_norm_backward, d_latent, d_latent, tape->raw_latent,
        vector_floats(mla->latent_norm), c->norm_epsilon, false);
    linear_backward(pass, &tape->latent_down, d_x, ADD, d_keys);
}

void mla_forward(const Pass *pass, MlaTape *tape, Tensor out, const Mla *mla, const LayerCache *cache,
                 Tensor x) {
    const ModelConfig *c = &pass->model->config;
    Tensor queries = queries_forward(pass, tape, mla, cache, x);
    Tensor keys = pass_all_keys(pass, cache ? &cache->keys : NULL, keys_forward(pass, tape, mla, x));
    Tensor attended = pass_tensor(pass, pass_taped(pass), x.rows, head_count(mla), c->mla.latent);
    tape->attention = (Attention){
        .out = attended,
        .log_sum = workspace_take(pass->device, pass_taped(pass), sizeof(float) * x.rows * head_count(mla)),
        .queries = queries,
        .keys = keys,
        .values = tensor_cols(keys, 0, c->mla.latent),
        .layout = pass->layout,
        .selection = tape->selection,
        .scale = c->attention_scale,
    };
    RUN(pass->device, attention, &tape->attention);

    Tensor values =
        pass_tensor(pass, pass_input_of(pass, mla->output), x.rows, head_count(mla), c->mla.value_cols);
    tape->value_up = linear_apply(pass, values, mla->value_up, attended);
    tape->output = linear_apply(pass, out, mla->output, tensor_join(values));
}

void mla_backward(const Pass *pass, const MlaTape *tape, Tensor d_x, const Mla *mla, Tensor d_out) {
    const ModelConfig *c = &pass->model->config;
    const Attention *attention = &tape->attention;
    Tensor d_queries = pass_like(pass, TEMPORARY, attention->queries),
           d_keys = pass_like(pass, TEMPORARY, attention->keys);

    Mark mark = pass->device->top;
    Tensor d_values = pass_tensor(pass, TEMPORARY, d_out.rows, head_count(mla), c->mla.value_cols);
    Tensor d_attended = pass_like(pass, TEMPORARY, attention->out);
    linear_backward(pass, &tape->output, tensor_join(d_values), OVERWRITE, d_out);
    linear_backward(pass, &tape->value_up, d_attended, OVERWRITE, d_values);
    RUN(pass->device, attention_backward, d_queries, d_keys, (Tensor){0}, d_attended, attention);
    workspace_return(pass->device, TEMPORARY, mark);

    queries_backward(pass, tape, d_x, mla, d_queries);
    keys_backward(pass, tape, d_x, mla, d_keys);
}
