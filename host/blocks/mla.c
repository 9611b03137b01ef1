// Multi-head latent attention, as in DeepSeek-V3, with the optional sparse indexer of GLM-5.2.
//
// It always runs absorbed: each head's key matrix is applied to its query, and its value matrix to its
// output, so all heads read one compressed key. Training and decoding therefore round alike.
#include <math.h>
#include <string.h>

#include "host/blocks/attend.h"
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
    model_add_state(
        model, (StateSpec){STATE_PER_TOKEN, mla->latent + model->config.rope_cols, .is_replicated = true});
    if (mla->indexer.query)
        model_add_state(model, (StateSpec){STATE_PER_TOKEN, mla->indexer.cols, .is_replicated = true});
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

// Allocates the indexer's selection, unless no row has over top_k keys. It reuses the last selection's memory
// if no backward pass will read either.
static void begin(Pass *pass, const Block *block, void *tape, bool is_kept) {
    const Mla *mla = block->own;
    int top_k = mla->indexer.top_k, rows = by_rows_count(pass);
    if (top_k && pass->layout.max_keys <= top_k)
        pass->selection = (Selection){0};
    else if (top_k && (is_kept || pass->selection.count != top_k))
        pass->selection =
            (Selection){workspace_take(pass->device, KEPT, sizeof(int32_t) * rows * top_k), top_k};
    Selection selection = mla->is_sparse ? pass->selection : (Selection){0};
    *(MlaTape *)tape =
        (MlaTape){.selection = selection, .by_rows = attends_by_rows(pass, selection.count > 0)};
}

static bool force_selection(const Pass *pass, const Block *block, Selection selection) {
    ForcedSelections forced = pass->model->forced_selections;
    if (forced.top_k != selection.count || forced.rows < pass->rows || pass->states ||
        pass->layout.segment_count > 1)
        return false;
    RUN(pass->device, upload, selection.positions,
        forced.positions + (size_t)block->layer * forced.rows * forced.top_k,
        sizeof(int32_t) * pass->rows * forced.top_k);
    return true;
}

static Layout layout_of(const Pass *pass, const MlaTape *tape) {
    return tape->by_rows ? by_rows_layout(pass) : pass->layout;
}

// An indexer's inputs. Its positive scale factors are left out, since they can't change the top k.
typedef struct {
    Tensor keys;             // absent if nothing needs them
    Tensor queries, weights; // of the rows that this rank attends for; absent if there is nothing to select
} Index;

static Index take_index(const Pass *pass, const MlaTape *tape, const Indexer *indexer, int rows) {
    Index index = {0};
    if (!indexer->query || tape->selected) return index;
    if (tape->selection.count || pass->states)
        index.keys = pass_tensor(pass, TEMPORARY, rows, 1, indexer->cols);
    if (!tape->selection.count) return index;
    index.queries = pass_tensor(pass, TEMPORARY, by_rows_count(pass), indexer->heads, indexer->cols);
    index.weights = workspace_tensor(pass->device, TEMPORARY, DTYPE_F32, rows, 1, indexer->heads);
    return index;
}

static NormRope index_rope(const Indexer *indexer, Tensor t, Tensor angles) {
    return (NormRope){t, t, .angles = angles, .interleaved = indexer->rope_interleaved};
}

static int head_count(const Mla *mla) {
    return mla->key_up->weight.count;
}

// RoPE on the last columns of a query or a key. `in` has all the rows, or this rank's own.
static NormRope rope_of(const Pass *pass, const Mla *mla, Tensor out, Tensor in) {
    int cols = pass->model->config.rope_cols;
    return (NormRope){tensor_cols(out, out.cols - cols, cols), tensor_cols(in, in.cols - cols, cols),
                      .angles = in.rows < pass->rows ? pass_own_rows(pass, pass->angles) : pass->angles,
                      .interleaved = mla->rope_interleaved};
}

static void rope_backward(const Pass *pass, const Mla *mla, Tensor d_in, Tensor d_out) {
    NormRope rope = rope_of(pass, mla, d_in, d_out);
    rope.inverse = true;
    RUN(pass->device, norm_rope, &rope, 1);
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

// The projections that every rank holds whole run on the own rows. Returns the latents of all the rows, and
// leaves the indexer's keys for all of them too.
static Tensor latents_forward(const Pass *pass, MlaTape *tape, Index *index, const Mla *mla, Tensor x) {
    const Indexer *indexer = &mla->indexer;
    float epsilon = pass->model->config.norm_epsilon;
    Lifetime lifetime = pass_input_of(pass, mla->query_up);
    Tensor raw = tape->raw_latents = take_latents(pass, mla, pass_taped(pass), x.rows);
    Tensor latents = take_latents(pass, mla, pass->divides_rows ? TEMPORARY : lifetime, x.rows);
    MatmulChain chain = {0};
    tape->query_down = linear_apply(pass, &chain, query_part(mla, raw), mla->query_down, x);
    tape->latent_down = linear_apply(pass, &chain, key_part(mla, raw), mla->latent_down, x);
    if (tensor_present(index->keys)) linear_apply(pass, &chain, index->keys, indexer->key, x);
    if (tensor_present(index->weights)) linear_apply(pass, &chain, index->weights, indexer->head_weights, x);
    linear_run(pass, &chain);

    NormRope parts[] = {
        {query_part(mla, latents), query_part(mla, raw), .gain = vector_floats(mla->query_norm),
         .epsilon = epsilon},
        {tensor_cols(latents, mla->query_latent, mla->latent),
         tensor_cols(raw, mla->query_latent, mla->latent), .gain = vector_floats(mla->latent_norm),
         .epsilon = epsilon},
        rope_of(pass, mla, latents, raw),
        index_rope(indexer, index->keys, pass_own_rows(pass, pass->angles)),
    };
    if (tensor_present(index->keys)) {
        parts[3].gain = vector_floats(indexer->key_gain);
        parts[3].bias = vector_floats(indexer->key_bias);
        parts[3].epsilon = index_norm_epsilon;
    }
    RUN(pass->device, norm_rope, parts, tensor_present(index->keys) ? 4 : 3);
    if (tensor_present(index->keys)) index->keys = exchange_all_rows(pass, TEMPORARY, index->keys);
    if (tensor_present(index->weights)) index->weights = by_rows_from_own(pass, index->weights);
    return exchange_all_rows(pass, lifetime, latents);
}

// `d` is this rank's term of the gradient of all the rows' latents.
static void latents_backward(const Pass *pass, const MlaTape *tape, Tensor d_x, const Mla *mla, Tensor d) {
    float epsilon = pass->model->config.norm_epsilon;
    if (pass->divides_rows) d = exchange_own_sum(pass, d);
    Tensor d_query = query_part(mla, d), d_latent = tensor_cols(d, mla->query_latent, mla->latent);
    rope_backward(pass, mla, d, d);
    RUN(pass->device, rms_norm_backward, d_query, d_query, query_part(mla, tape->raw_latents),
        vector_floats(mla->query_norm), epsilon, false);
    RUN(pass->device, rms_norm_backward, d_latent, d_latent,
        tensor_cols(tape->raw_latents, mla->query_latent, mla->latent), vector_floats(mla->latent_norm),
        epsilon, false);
    linear_backward(pass, &tape->query_down, d_x, OVERWRITE, d_query);
    linear_backward(pass, &tape->latent_down, d_x, ADD, key_part(mla, d));
}

// Sets the tape's queries, [rows, heads, latent + rope] for the rows and heads that this rank attends for,
// and its keys, which go to the cache if there is one. So do the indexer's.
static void queries_forward(const Pass *pass, MlaTape *tape, Index *index, const Block *block,
                            Tensor latents) {
    const Mla *mla = block->own;
    int rope_cols = pass->model->config.rope_cols;
    Tensor heads = pass_tensor(pass, pass_input_of(pass, mla->key_up), pass->rows, head_count(mla),
                               mla->plain_cols + rope_cols);
    Tensor queries = pass_tensor(pass, tape->by_rows ? TEMPORARY : pass_taped(pass), pass->rows,
                                 head_count(mla), mla->latent + rope_cols);
    Tensor query_latent = query_part(mla, latents), keys = key_part(mla, latents);
    MatmulChain chain = {0};
    tape->query_up = linear_apply(pass, &chain, tensor_join(heads), mla->query_up, query_latent);
    if (tensor_present(index->queries))
        linear_apply(pass, &chain, tensor_join(index->queries), mla->indexer.query,
                     by_rows_pick(pass, query_latent));
    tape->key_up = (LinearTape){mla->key_up, tensor_cols(heads, 0, mla->plain_cols), .transposed = true};
    linear_link(pass, &chain, &tape->key_up, tensor_cols(queries, 0, mla->latent));
    linear_run(pass, &chain);

    NormRope parts[MAX_NORM_ROPES] = {rope_of(pass, mla, queries, heads)};
    int count = 1;
    if (tensor_present(index->queries))
        parts[count++] = index_rope(&mla->indexer, index->queries, by_rows_pick(pass, pass->angles));
    if (pass->states) {
        parts[count] = (NormRope){*block_state(pass, block, KEYS), keys, pass->cache_rows};
        keys = parts[count++].out;
    } else if (pass->taping) { // the keys are far smaller than the latents
        parts[count] = (NormRope){pass_like(pass, KEPT, keys), keys};
        keys = parts[count++].out;
    }
    if (pass->states && tensor_present(index->keys)) {
        parts[count] = (NormRope){*block_state(pass, block, INDEX_KEYS), index->keys, pass->cache_rows};
        index->keys = parts[count++].out;
    }
    RUN(pass->device, norm_rope, parts, count);
    tape->attention.keys = keys;
    tape->attention.queries = tape->by_rows ? heads_to_rows(pass, pass_taped(pass), queries) : queries;
}

static void queries_backward(const Pass *pass, const MlaTape *tape, Tensor d_latent, const Mla *mla,
                             Tensor d_queries) {
    if (tape->by_rows) d_queries = rows_to_heads(pass, TEMPORARY, d_queries);
    Tensor d_heads = pass_tensor(pass, TEMPORARY, pass->rows, head_count(mla),
                                 mla->plain_cols + pass->model->config.rope_cols);
    rope_backward(pass, mla, d_heads, d_queries);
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
    MatmulChain chain = {0};
    tape->value_up = linear_apply(pass, &chain, values, mla->value_up, attended);
    tape->output = linear_apply(pass, &chain, out, mla->output, tensor_join(values));
    linear_run(pass, &chain);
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
    Attention *attention = &tape->attention;
    *attention =
        (Attention){.layout = layout_of(pass, tape), .selection = tape->selection, .scale = mla->scale};
    Index index = take_index(pass, tape, &mla->indexer, x.rows);
    queries_forward(pass, tape, &index, block, latents_forward(pass, tape, &index, mla, x));
    if (tensor_present(index.queries) && !force_selection(pass, block, tape->selection)) {
        Scratch scratch = borrow_scratch(pass, select_keys_scratch_bytes(index.queries, &attention->layout));
        RUN(pass->device, select_keys, tape->selection, index.queries, index.weights, index.keys,
            &attention->layout, scratch);
    }
    tape->selected = true;

    Tensor queries = attention->queries;
    attention->values = tensor_cols(attention->keys, 0, mla->latent);
    attention->out = pass_tensor(pass, taped, queries.rows, queries.heads, mla->latent);
    attention->log_sum = workspace_take(pass->device, taped, sizeof(float) * queries.rows * queries.heads);
    attend(pass, *attention);
    output_forward(pass, tape, out, mla);
}

static void backward(const Pass *pass, const Block *block, const void *own_tape, Tensor d_x, Tensor d_out) {
    const Mla *mla = block->own;
    const MlaTape *tape = own_tape;
    Tensor d_latents = take_latents(pass, mla, TEMPORARY, pass->rows);
    Tensor d_queries = pass_like(pass, TEMPORARY, tape->attention.queries);
    Mark mark = pass->device->top;
    Tensor d_attended = output_backward(pass, tape, mla, d_out);
    attend_backward(pass, d_queries, key_part(mla, d_latents), (Tensor){0}, d_attended, tape->attention);
    workspace_return(pass->device, TEMPORARY, mark);
    queries_backward(pass, tape, query_part(mla, d_latents), mla, d_queries);
    latents_backward(pass, tape, d_x, mla, d_latents);
}

const BlockOps mla_block = {"mla",   sizeof(Mla), sizeof(MlaTape),       declare, add_states, begin,
                            forward, backward,    .takes_own_rows = true};
