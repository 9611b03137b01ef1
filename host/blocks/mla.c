// Multi-head latent attention, as in DeepSeek-V3, with the optional sparse indexer of GLM-5.2.
//
// It always runs absorbed: each head's key matrix is applied to its query, and its value matrix to its
// output, so all heads read one compressed key. Training and decoding therefore round alike.
#include <math.h>
#include <string.h>

#include "host/blocks/block.h"
#include "host/model/by_rows.h"
#include "host/model/exchange.h"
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
    bool by_rows;
    LinearTape query_down, query_up, latent_down, key_up, value_up, output;
    Tensor raw_latents; // before their norms
    Attention attention;
} MlaTape;

static const float index_norm_epsilon = 1e-6f;

// Takes room for the indexer's choice, unless no row has enough keys to need one. It writes over the latest
// choice if no backward pass will read either.
static void begin(Pass *pass, const Block *block, void *tape, bool is_kept) {
    const Mla *mla = block->own;
    int top_k = mla->indexer.top_k, rows = attends_by_rows(pass, true) ? by_rows_count(pass) : pass->rows;
    if (top_k && pass->layout.max_keys <= top_k)
        pass->selection = (Selection){0};
    else if (top_k && (is_kept || pass->selection.count != top_k))
        pass->selection =
            (Selection){workspace_take(pass->device, KEPT, sizeof(int32_t) * rows * top_k), top_k};
    Selection selection = mla->is_sparse ? pass->selection : (Selection){0};
    *(MlaTape *)tape =
        (MlaTape){.selection = selection, .by_rows = attends_by_rows(pass, selection.count > 0)};
}

static Layout layout_of(const Pass *pass, const MlaTape *tape) {
    return tape->by_rows ? by_rows_layout(pass) : pass->layout;
}

// x and query_latent have the own rows. The indexer's positive scale factors can't change which keys are
// best, so they are left out.
static void indexer_forward(const Pass *pass, const MlaTape *tape, const Indexer *indexer,
                            const Tensor *cache, Tensor x, Tensor query_latent) {
    if (!tape->selection.count && !cache) return;
    const ModelConfig *c = &pass->model->config;
    Device *device = pass->device;
    Mark mark = device->top;
    Tensor angles = pass_own_rows(pass, pass->angles);

    Tensor keys = pass_tensor(pass, TEMPORARY, x.rows, 1, indexer->cols),
           rotary = tensor_cols(keys, 0, c->rope_cols);
    linear_apply(pass, keys, indexer->key, x);
    RUN(device, layer_norm, keys, keys, vector_floats(indexer->key_gain), vector_floats(indexer->key_bias),
        index_norm_epsilon);
    RUN(device, rope, rotary, rotary, angles, indexer->rope_interleaved, false);
    keys = pass_all_keys(pass, cache, exchange_all_rows(pass, TEMPORARY, keys));

    if (tape->selection.count) {
        Tensor queries = pass_tensor(pass, TEMPORARY, x.rows, indexer->heads, indexer->cols);
        Tensor weights = workspace_tensor(device, TEMPORARY, DTYPE_F32, x.rows, 1, indexer->heads);
        Layout layout = layout_of(pass, tape);
        rotary = tensor_cols(queries, 0, c->rope_cols);
        linear_apply(pass, tensor_join(queries), indexer->query, query_latent);
        RUN(device, rope, rotary, rotary, angles, indexer->rope_interleaved, false);
        linear_apply(pass, weights, indexer->head_weights, x);
        RUN(device, select_keys, tape->selection, queries, weights, keys, &layout);
    }
    workspace_return(device, TEMPORARY, mark);
}

static int head_count(const Mla *mla) {
    return mla->key_up->weight.count;
}

// The last columns of a query or a key, which carry its position. They have all the rows, or the own ones.
static void rope(const Pass *pass, const Mla *mla, Tensor out, Tensor in, bool inverse) {
    int cols = pass->model->config.rope_cols;
    Tensor angles = in.rows < pass->rows ? pass_own_rows(pass, pass->angles) : pass->angles;
    RUN(pass->device, rope, tensor_cols(out, out.cols - cols, cols), tensor_cols(in, in.cols - cols, cols),
        angles, mla->rope_interleaved, inverse);
}

// A row's latents stand side by side, so that the ranks gather them at once: the query's, and then its key.
static Tensor take_latents(const Pass *pass, const Mla *mla, Lifetime lifetime, int rows) {
    return pass_tensor(pass, lifetime, rows, 1,
                       mla->query_latent + mla->latent + pass->model->config.rope_cols);
}

static Tensor query_part(const Mla *mla, Tensor latents) {
    return tensor_cols(latents, 0, mla->query_latent);
}

static Tensor key_part(const Mla *mla, Tensor latents) {
    return tensor_cols(latents, mla->query_latent, latents.cols - mla->query_latent);
}

// The projections that every rank holds whole run on the own rows. Returns the latents of all the rows.
static Tensor latents_forward(const Pass *pass, MlaTape *tape, const Block *block, Tensor x) {
    const Mla *mla = block->own;
    float epsilon = pass->model->config.norm_epsilon;
    Lifetime lifetime = pass_input_of(pass, mla->query_up);
    Tensor raw = tape->raw_latents = take_latents(pass, mla, pass_taped(pass), x.rows);
    Tensor latents = take_latents(pass, mla, pass->divides_rows ? TEMPORARY : lifetime, x.rows);
    tape->query_down = linear_apply(pass, query_part(mla, raw), mla->query_down, x);
    tape->latent_down = linear_apply(pass, key_part(mla, raw), mla->latent_down, x);
    RUN(pass->device, rms_norm, query_part(mla, latents), query_part(mla, raw),
        vector_floats(mla->query_norm), epsilon);
    RUN(pass->device, rms_norm, tensor_cols(latents, mla->query_latent, mla->latent),
        tensor_cols(raw, mla->query_latent, mla->latent), vector_floats(mla->latent_norm), epsilon);
    rope(pass, mla, latents, raw, false);
    if (mla->indexer.query && !tape->selected)
        indexer_forward(pass, tape, &mla->indexer, block_state(pass, block, INDEX_KEYS), x,
                        query_part(mla, latents));
    tape->selected = true;
    return exchange_all_rows(pass, lifetime, latents);
}

// `d` is this rank's term of the gradient of all the rows' latents.
static void latents_backward(const Pass *pass, const MlaTape *tape, Tensor d_x, const Mla *mla, Tensor d) {
    float epsilon = pass->model->config.norm_epsilon;
    if (pass->divides_rows) d = exchange_own_sum(pass, d);
    Tensor d_query = query_part(mla, d), d_latent = tensor_cols(d, mla->query_latent, mla->latent);
    rope(pass, mla, d, d, true);
    RUN(pass->device, rms_norm_backward, d_query, d_query, query_part(mla, tape->raw_latents),
        vector_floats(mla->query_norm), epsilon, false);
    RUN(pass->device, rms_norm_backward, d_latent, d_latent,
        tensor_cols(tape->raw_latents, mla->query_latent, mla->latent), vector_floats(mla->latent_norm),
        epsilon, false);
    linear_backward(pass, &tape->query_down, d_x, OVERWRITE, d_query);
    linear_backward(pass, &tape->latent_down, d_x, ADD, key_part(mla, d));
}

// Returns [rows, heads, latent + rope], with the rows and heads that this rank attends for.
static Tensor queries_forward(const Pass *pass, MlaTape *tape, const Mla *mla, Tensor query_latent) {
    int rope_cols = pass->model->config.rope_cols;
    Tensor heads = pass_tensor(pass, pass_input_of(pass, mla->key_up), pass->rows, head_count(mla),
                               mla->plain_cols + rope_cols);
    tape->query_up = linear_apply(pass, tensor_join(heads), mla->query_up, query_latent);
    Tensor queries = pass_tensor(pass, tape->by_rows ? TEMPORARY : pass_taped(pass), pass->rows,
                                 head_count(mla), mla->latent + rope_cols);
    tape->key_up = (LinearTape){mla->key_up, tensor_cols(heads, 0, mla->plain_cols), .transposed = true};
    linear_forward(pass, &tape->key_up, tensor_cols(queries, 0, mla->latent));
    rope(pass, mla, queries, heads, false);
    return tape->by_rows ? heads_to_rows(pass, pass_taped(pass), queries) : queries;
}

static void queries_backward(const Pass *pass, const MlaTape *tape, Tensor d_latent, const Mla *mla,
                             Tensor d_queries) {
    if (tape->by_rows) d_queries = rows_to_heads(pass, TEMPORARY, d_queries);
    Tensor d_heads = pass_tensor(pass, TEMPORARY, pass->rows, head_count(mla),
                                 mla->plain_cols + pass->model->config.rope_cols);
    rope(pass, mla, d_heads, d_queries, true);
    linear_backward(pass, &tape->key_up, tensor_cols(d_heads, 0, mla->plain_cols), OVERWRITE,
                    tensor_cols(d_queries, 0, mla->latent));
    linear_backward(pass, &tape->query_up, d_latent, OVERWRITE, tensor_join(d_heads));
}

static void output_forward(const Pass *pass, MlaTape *tape, Tensor out, const Mla *mla) {
    tape->value_up = (LinearTape){mla->value_up};
    tape->output = (LinearTape){mla->output};
    if (!tensor_present(out) && !pass_lora(pass, mla->value_up) && !pass_lora(pass, mla->output)) return;
    Tensor attended = tape->attention.out;
    if (tape->by_rows) attended = rows_to_heads(pass, pass_input_of(pass, mla->value_up), attended);
    Tensor values =
        pass_tensor(pass, pass_input_of(pass, mla->output), pass->rows, head_count(mla), mla->value_cols);
    tape->value_up = linear_apply(pass, values, mla->value_up, attended);
    tape->output = linear_apply(pass, out, mla->output, tensor_join(values));
}

// Returns the gradient of the attention's output.
static Tensor output_backward(const Pass *pass, const MlaTape *tape, const Mla *mla, Tensor d_out) {
    Tensor d_values = pass_tensor(pass, TEMPORARY, pass->rows, head_count(mla), mla->value_cols);
    Tensor d_attended = pass_tensor(pass, TEMPORARY, pass->rows, head_count(mla), mla->latent);
    linear_backward(pass, &tape->output, tensor_join(d_values), OVERWRITE, d_out);
    linear_backward(pass, &tape->value_up, d_attended, OVERWRITE, d_values);
    return tape->by_rows ? heads_to_rows(pass, TEMPORARY, d_attended) : d_attended;
}

static void forward(const Pass *pass, const Block *block, void *own_tape, Tensor out, Tensor x) {
    const Mla *mla = block->own;
    MlaTape *tape = own_tape;
    Lifetime taped = pass_taped(pass);
    Tensor latents = latents_forward(pass, tape, block, x);
    Tensor keys = pass_all_keys(pass, block_state(pass, block, KEYS), key_part(mla, latents));
    if (pass->taping) { // the keys are far smaller than the latents
        keys = pass_like(pass, KEPT, keys);
        RUN(pass->device, copy, keys, key_part(mla, latents));
    }
    Tensor queries = queries_forward(pass, tape, mla, query_part(mla, latents));
    Tensor attended = pass_tensor(pass, taped, queries.rows, queries.heads, mla->latent);
    tape->attention = (Attention){
        .out = attended,
        .log_sum = workspace_take(pass->device, taped, sizeof(float) * queries.rows * queries.heads),
        .queries = queries,
        .keys = keys,
        .values = tensor_cols(keys, 0, mla->latent),
        .layout = layout_of(pass, tape),
        .selection = tape->selection,
        .scale = mla->scale,
    };
    RUN(pass->device, attention, &tape->attention);
    output_forward(pass, tape, out, mla);
}

static void backward(const Pass *pass, const Block *block, const void *own_tape, Tensor d_x, Tensor d_out) {
    const Mla *mla = block->own;
    const MlaTape *tape = own_tape;
    Tensor d_latents = take_latents(pass, mla, TEMPORARY, pass->rows);
    Tensor d_queries = pass_like(pass, TEMPORARY, tape->attention.queries);
    Mark mark = pass->device->top;
    Tensor d_attended = output_backward(pass, tape, mla, d_out);
    RUN(pass->device, attention_backward, d_queries, key_part(mla, d_latents), (Tensor){0}, d_attended,
        &tape->attention);
    workspace_return(pass->device, TEMPORARY, mark);
    queries_backward(pass, tape, query_part(mla, d_latents), mla, d_queries);
    latents_backward(pass, tape, d_x, mla, d_latents);
}

const BlockOps mla_block = {"mla",   sizeof(Mla), sizeof(MlaTape),       declare, add_states, begin,
                            forward, backward,    .takes_own_rows = true};
