// Multi-head latent attention, as in DeepSeek-V3, with the optional sparse indexer of GLM-5.2.
//
// It always runs absorbed: each head's key matrix is applied to its query, and its value matrix to its
// output, so all heads read one compressed key. Training and decoding therefore round alike.
#include <math.h>
#include <string.h>

#include "host/blocks/block.h"
#include "host/model/linear.h"

enum { MAX_HEAD_COLS = 1 << 14 };
enum { KEYS, INDEX_KEYS }; // its states: the latent and then the rotary key, and an indexer's key

typedef struct {
    int heads, cols, top_k;
    bool rope_interleaved;
    const Linear *query, *key, *head_weights;
    const Vector *key_gain, *key_bias;
} Indexer;

typedef struct {
    int query_latent, latent, plain_cols, value_cols; // a query or key head is plain_cols + rope_cols
    bool rope_interleaved;
    float scale;
    const Linear *query_down, *query_up, *latent_down, *output;
    const Linear *key_up, *value_up; // the two parts of kv_b_proj, a matrix for each head
    const Vector *query_norm, *latent_norm;
    bool is_sparse;
    Indexer indexer; // a sparse block without one reuses the latest selection
} Mla;

// Declaration

static Indexer declare_indexer(Scope scope, const Mla *mla) {
    const ModelConfig *c = &scope.model->config;
    Indexer indexer;
    indexer.heads = spec_integer(scope.spec, "index_n_heads", REQUIRED, 1, MAX_HEADS);
    indexer.cols = declare_width(scope, "index_head_dim", c->rope_cols, MAX_HEAD_COLS);
    indexer.top_k = spec_integer(scope.spec, "index_topk", REQUIRED, 1, INT32_MAX);
    indexer.rope_interleaved = spec_flag(scope.spec, "rope_interleave", false);
    indexer.query =
        declare_linear(scope, "wq_b", indexer.heads * indexer.cols, mla->query_latent, SPLIT_NONE, 0);
    indexer.key = declare_linear(scope, "wk", indexer.cols, c->hidden, SPLIT_NONE, 0);
    indexer.head_weights = declare_linear(scope, "weights_proj", indexer.heads, c->hidden, SPLIT_NONE, 0);
    indexer.key_gain = declare_norm(scope, "k_norm", indexer.cols);
    indexer.key_bias = declare_vector(scope, "k_norm_bias", indexer.cols);
    return indexer;
}

static bool follows_indexer(Scope scope) {
    for (int i = 0; i < scope.block; i++) {
        const Block *block = &scope.model->trunk.blocks[i];
        if (block->ops == &mla_block && ((const Mla *)block->own)->is_sparse) return true;
    }
    return false;
}

static void declare_sparsity(Block *block, Scope scope) {
    Mla *mla = block->own;
    const cJSON *indexer = spec_field(scope.spec, "indexer");
    const char *word = cJSON_GetStringValue(indexer);
    mla->is_sparse = indexer != NULL;
    if (!indexer) return;
    if (!word || strcmp(word, "shared") != 0)
        mla->indexer = declare_indexer(scope_within(scope, "indexer", ROLE_INDEXER), mla);
    else if (!follows_indexer(scope))
        REFUSE(scope.spec, "layer %d has no indexer, and no earlier layer to share one with", block->layer);
}

static void declare(Block *block, Scope scope) {
    const ModelConfig *c = &scope.model->config;
    Mla *mla = block->own;
    int heads = spec_integer(scope.spec, "num_attention_heads", REQUIRED, 1, MAX_HEADS);
    mla->query_latent = declare_width(scope, "q_lora_rank", 1, MAX_WIDTH);
    mla->latent = declare_width(scope, "kv_lora_rank", 1, MAX_HEAD_COLS);
    mla->plain_cols = declare_width(scope, "qk_nope_head_dim", 1, MAX_HEAD_COLS);
    mla->value_cols = declare_width(scope, "v_head_dim", 1, MAX_HEAD_COLS);
    mla->rope_interleaved = spec_flag(scope.spec, "rope_interleave", false);
    int head_cols = mla->plain_cols + c->rope_cols;
    mla->scale = 1 / sqrtf((float)head_cols) * c->rope_score_gain;

    scope.role = ROLE_ATTENTION;
    mla->query_down = declare_linear(scope, "q_a_proj", mla->query_latent, c->hidden, SPLIT_NONE, 0);
    mla->latent_down =
        declare_linear(scope, "kv_a_proj", mla->latent + c->rope_cols, c->hidden, SPLIT_NONE, 0);
    declare_fused(scope, 2);
    mla->query_norm = declare_norm(scope, "q_a_norm", mla->query_latent);
    mla->latent_norm = declare_norm(scope, "kv_a_norm", mla->latent);
    mla->query_up =
        declare_linear(scope, "q_b_proj", heads * head_cols, mla->query_latent, SPLIT_ROWS, heads);
    const Module *up =
        declare_by_head(scope, "kv_b_proj", heads, mla->plain_cols, mla->value_cols, mla->latent);
    mla->key_up = &up->parts[0];
    mla->value_up = &up->parts[1];
    mla->output = declare_output(scope, "o_proj", heads * mla->value_cols);
    declare_sparsity(block, scope);
}

static void add_states(const Block *block, Model *model) {
    const Mla *mla = block->own;
    model_add_state(model, (StateSpec){STATE_PER_TOKEN, mla->latent + model->config.rope_cols});
    if (mla->indexer.query) model_add_state(model, (StateSpec){STATE_PER_TOKEN, mla->indexer.cols});
}

// Passes

typedef struct {
    Selection selection; // a block with an indexer fills it in
    bool selected;       // it is filled in, so a recomputation needn't run the indexer
    LinearTape query_down, query_up, latent_down, key_up, value_up, output;
    Tensor raw_query_latent, raw_latent; // before their norms
    Attention attention;
} MlaTape;

static const float index_norm_epsilon = 1e-6f;

// Takes room for the indexer's choice, unless no row has enough keys to need one. It writes over the latest
// choice if no backward pass will read either.
static void begin(Pass *pass, const Block *block, void *tape, bool is_kept) {
    const Mla *mla = block->own;
    int top_k = mla->indexer.top_k;
    if (top_k && pass->layout.max_keys <= top_k)
        pass->selection = (Selection){0};
    else if (top_k && (is_kept || pass->selection.count != top_k))
        pass->selection =
            (Selection){workspace_take(pass->device, KEPT, sizeof(int32_t) * pass->rows * top_k), top_k};
    *(MlaTape *)tape = (MlaTape){.selection = mla->is_sparse ? pass->selection : (Selection){0}};
}

// The indexer's positive scale factors can't change which keys are best, so they are left out.
static void indexer_forward(const Pass *pass, Selection selection, const Indexer *indexer,
                            const Tensor *cache, Tensor x, Tensor query_latent) {
    if (!selection.count && !cache) return;
    const ModelConfig *c = &pass->model->config;
    Device *device = pass->device;
    Mark mark = device->top;

    Tensor keys = pass_tensor(pass, TEMPORARY, x.rows, 1, indexer->cols),
           rotary = tensor_cols(keys, 0, c->rope_cols);
    linear_apply(pass, keys, indexer->key, x);
    RUN(device, layer_norm, keys, keys, vector_floats(indexer->key_gain), vector_floats(indexer->key_bias),
        index_norm_epsilon);
    RUN(device, rope, rotary, rotary, pass->angles, indexer->rope_interleaved, false);
    keys = pass_all_keys(pass, cache, keys);

    if (selection.count) {
        Tensor queries = pass_tensor(pass, TEMPORARY, x.rows, indexer->heads, indexer->cols);
        Tensor weights = workspace_tensor(device, TEMPORARY, DTYPE_F32, x.rows, 1, indexer->heads);
        rotary = tensor_cols(queries, 0, c->rope_cols);
        linear_apply(pass, tensor_join(queries), indexer->query, query_latent);
        RUN(device, rope, rotary, rotary, pass->angles, indexer->rope_interleaved, false);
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

static void rope(const Pass *pass, const Mla *mla, Tensor out, Tensor in, bool inverse) {
    RUN(pass->device, rope, rotary_part(pass, out), rotary_part(pass, in), pass->angles,
        mla->rope_interleaved, inverse);
}

// Returns [rows, heads, latent + rope].
static Tensor queries_forward(const Pass *pass, MlaTape *tape, const Block *block, Tensor x) {
    const Mla *mla = block->own;
    const ModelConfig *c = &pass->model->config;
    tape->raw_query_latent = pass_tensor(pass, pass_taped(pass), x.rows, 1, mla->query_latent);
    tape->query_down = linear_apply(pass, tape->raw_query_latent, mla->query_down, x);
    Tensor query_latent = pass_like(pass, pass_input_of(pass, mla->query_up), tape->raw_query_latent);
    RUN(pass->device, rms_norm, query_latent, tape->raw_query_latent, vector_floats(mla->query_norm),
        c->norm_epsilon);
    if (mla->indexer.query && !tape->selected)
        indexer_forward(pass, tape->selection, &mla->indexer, block_state(pass, block, INDEX_KEYS), x,
                        query_latent);
    tape->selected = true;

    Tensor heads = pass_tensor(pass, pass_input_of(pass, mla->key_up), x.rows, head_count(mla),
                               mla->plain_cols + c->rope_cols);
    tape->query_up = linear_apply(pass, tensor_join(heads), mla->query_up, query_latent);
    Tensor queries = pass_tensor(pass, pass_taped(pass), x.rows, head_count(mla), mla->latent + c->rope_cols);
    tape->key_up = (LinearTape){mla->key_up, tensor_cols(heads, 0, mla->plain_cols), .transposed = true};
    linear_forward(pass, &tape->key_up, tensor_cols(queries, 0, mla->latent));
    rope(pass, mla, queries, heads, false);
    return queries;
}

static void queries_backward(const Pass *pass, const MlaTape *tape, Tensor d_x, const Mla *mla,
                             Tensor d_queries) {
    const ModelConfig *c = &pass->model->config;
    Tensor d_heads =
        pass_tensor(pass, TEMPORARY, d_queries.rows, head_count(mla), mla->plain_cols + c->rope_cols);
    rope(pass, mla, d_heads, d_queries, true);
    linear_backward(pass, &tape->key_up, tensor_cols(d_heads, 0, mla->plain_cols), OVERWRITE,
                    tensor_cols(d_queries, 0, mla->latent));
    Tensor d_latent = pass_like(pass, TEMPORARY, tape->raw_query_latent);
    linear_backward(pass, &tape->query_up, d_latent, OVERWRITE, tensor_join(d_heads));
    RUN(pass->device, rms_norm_backward, d_latent, d_latent, tape->raw_query_latent,
        vector_floats(mla->query_norm), c->norm_epsilon, false);
    linear_backward(pass, &tape->query_down, d_x, OVERWRITE, d_latent);
}

// Returns [rows, latent + rope].
static Tensor keys_forward(const Pass *pass, MlaTape *tape, const Mla *mla, Tensor x) {
    const ModelConfig *c = &pass->model->config;
    Tensor raw = pass_tensor(pass, pass_taped(pass), x.rows, 1, mla->latent + c->rope_cols);
    Tensor keys = pass_like(pass, pass_taped(pass), raw);
    tape->latent_down = linear_apply(pass, raw, mla->latent_down, x);
    tape->raw_latent = tensor_cols(raw, 0, mla->latent);
    RUN(pass->device, rms_norm, tensor_cols(keys, 0, mla->latent), tape->raw_latent,
        vector_floats(mla->latent_norm), c->norm_epsilon);
    rope(pass, mla, keys, raw, false);
    return keys;
}

static void keys_backward(const Pass *pass, const MlaTape *tape, Tensor d_x, const Mla *mla, Tensor d_keys) {
    const ModelConfig *c = &pass->model->config;
    Tensor d_latent = tensor_cols(d_keys, 0, mla->latent);
    rope(pass, mla, d_keys, d_keys, true);
    RUN(pass->device, rms_norm_backward, d_latent, d_latent, tape->raw_latent,
        vector_floats(mla->latent_norm), c->norm_epsilon, false);
    linear_backward(pass, &tape->latent_down, d_x, ADD, d_keys);
}

static void forward(const Pass *pass, const Block *block, void *own_tape, Tensor out, Tensor x) {
    const Mla *mla = block->own;
    MlaTape *tape = own_tape;
    Tensor queries = queries_forward(pass, tape, block, x);
    Tensor keys = pass_all_keys(pass, block_state(pass, block, KEYS), keys_forward(pass, tape, mla, x));
    Tensor attended = pass_tensor(pass, pass_taped(pass), x.rows, head_count(mla), mla->latent);
    tape->attention = (Attention){
        .out = attended,
        .log_sum = workspace_take(pass->device, pass_taped(pass), sizeof(float) * x.rows * head_count(mla)),
        .queries = queries,
        .keys = keys,
        .values = tensor_cols(keys, 0, mla->latent),
        .layout = pass->layout,
        .selection = tape->selection,
        .scale = mla->scale,
    };
    RUN(pass->device, attention, &tape->attention);

    Tensor values =
        pass_tensor(pass, pass_input_of(pass, mla->output), x.rows, head_count(mla), mla->value_cols);
    tape->value_up = linear_apply(pass, values, mla->value_up, attended);
    tape->output = linear_apply(pass, out, mla->output, tensor_join(values));
}

static void backward(const Pass *pass, const Block *block, const void *own_tape, Tensor d_x, Tensor d_out) {
    const Mla *mla = block->own;
    const MlaTape *tape = own_tape;
    const Attention *attention = &tape->attention;
    Tensor d_queries = pass_like(pass, TEMPORARY, attention->queries),
           d_keys = pass_like(pass, TEMPORARY, attention->keys);

    Mark mark = pass->device->top;
    Tensor d_values = pass_tensor(pass, TEMPORARY, d_out.rows, head_count(mla), mla->value_cols);
    Tensor d_attended = pass_like(pass, TEMPORARY, attention->out);
    linear_backward(pass, &tape->output, tensor_join(d_values), OVERWRITE, d_out);
    linear_backward(pass, &tape->value_up, d_attended, OVERWRITE, d_values);
    RUN(pass->device, attention_backward, d_queries, d_keys, (Tensor){0}, d_attended, attention);
    workspace_return(pass->device, TEMPORARY, mark);

    queries_backward(pass, tape, d_x, mla, d_queries);
    keys_backward(pass, tape, d_x, mla, d_keys);
}

const BlockOps mla_block = {"mla",      sizeof(Mla), sizeof(MlaTape), declare,
                            add_states, begin,       forward,         backward};
