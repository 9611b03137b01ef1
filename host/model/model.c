// Declares each architecture's tensors, under the names that Hugging Face checkpoints use.
#include "host/model/model.h"

#include <stdio.h>

// Where the next tensors go.
typedef struct {
    Model *model;
    int layer;
    Name path; // empty, or ending in a dot
    Role role;
    bool bias;
} Scope;

static Scope within(Scope scope, const char *child, Role role) {
    Scope inner = {scope.model, scope.layer, .role = role};
    snprintf(inner.path.text, sizeof inner.path.text, "%.128s%s.", scope.path.text, child);
    return inner;
}

static Vector *add_vector(Scope scope, const char *leaf, const char *suffix, int size, float seeded_value) {
    Vector *vector = NEW(Vector, 1);
    vector->name = string_format("%s%s%s", scope.path.text, leaf, suffix);
    vector->size = size;
    vector->values = tensor_matrix(NULL, DTYPE_F32, 1, size);
    vector->seeded_value = seeded_value;
    ARRAY_PUSH(scope.model->vectors, vector);
    return vector;
}

static const Vector *add_norm(Scope scope, const char *leaf, int size) {
    return add_vector(scope, leaf, ".weight", size, 1);
}

static Module *add_module(Scope scope, const char *leaf, int rows, int cols, Split split) {
    Module *module = NEW(Module, 1);
    *module = (Module){
        .parent = string_format("%s", scope.path.text),
        .leaf = leaf,
        .role = scope.role,
        .layer = scope.layer,
        .matrices = scope.role == ROLE_EXPERT ? scope.model->config.moe.router.experts : 1,
        .rows = rows,
        .cols = cols,
        .split = split,
        .next_fused = module,
    };
    module->held = (Slice){0, module->matrices, 0, rows, 0, cols};
    ARRAY_PUSH(scope.model->modules, module);
    return module;
}

static Linear *add_part(Model *model, Module *module, int count, int first_row, int rows) {
    Linear *linear = &module->parts[module->part_count++];
    *linear = (Linear){
        .id = model->linear_count++,
        .module = module,
        .weight = {.count = count, .rows = rows, .cols = module->cols},
        .first_row = first_row,
        .row_step = module->rows * module->matrices / count,
    };
    return linear;
}

static const Linear *add_linear(Scope scope, const char *leaf, int rows, int cols, Split split) {
    Module *module = add_module(scope, leaf, rows, cols, split);
    Linear *linear = add_part(scope.model, module, module->matrices, 0, rows);
    if (scope.bias) {
        Vector *bias = add_vector(scope, leaf, ".bias", rows, 0);
        bias->is_linear_bias = true;
        linear->bias = bias;
    }
    return linear;
}

static void fuse_latest(Model *model, int count) {
    Module **latest = model->modules.items + model->modules.count - count;
    for (int i = 0; i < count; i++) latest[i]->next_fused = latest[(i + 1) % count];
}

static Gqa declare_gqa(Scope scope, const ModelConfig *c) {
    Gqa gqa = {0};
    scope.bias = c->attention_bias;
    gqa.query = add_linear(scope, "q_proj", c->heads * c->rope_cols, c->hidden, SPLIT_ROWS);
    gqa.key = add_linear(scope, "k_proj", c->gqa.key_heads * c->rope_cols, c->hidden, SPLIT_ROWS);
    gqa.value = add_linear(scope, "v_proj", c->gqa.key_heads * c->rope_cols, c->hidden, SPLIT_ROWS);
    fuse_latest(scope.model, 3);
    gqa.output = add_linear(scope, "o_proj", c->hidden, c->heads * c->rope_cols, SPLIT_COLS);
    if (c->gqa.normed) {
        gqa.query_norm = add_norm(scope, "q_norm", c->rope_cols);
        gqa.key_norm = add_norm(scope, "k_norm", c->rope_cols);
    }
    return gqa;
}

static Indexer declare_indexer(Scope scope, const ModelConfig *c) {
    Indexer indexer;
    indexer.query =
        add_linear(scope, "wq_b", c->indexer.heads * c->indexer.cols, c->mla.query_latent, SPLIT_NONE);
    indexer.key = add_linear(scope, "wk", c->indexer.cols, c->hidden, SPLIT_NONE);
    indexer.head_weights = add_linear(scope, "weights_proj", c->indexer.heads, c->hidden, SPLIT_NONE);
    indexer.key_gain = add_norm(scope, "k_norm", c->indexer.cols);
    indexer.key_bias = add_vector(scope, "k_norm", ".bias", c->indexer.cols, 0);
    return indexer;
}

static Mla declare_mla(Scope scope, const ModelConfig *c) {
    Mla mla = {0};
    Scope biased = scope;
    biased.bias = c->attention_bias;
    int plain = c->mla.plain_cols, value = c->mla.value_cols;
    mla.query_down = add_linear(biased, "q_a_proj", c->mla.query_latent, c->hidden, SPLIT_NONE);
    mla.latent_down =
        add_linear(biased, "kv_a_proj_with_mqa", c->mla.latent + c->rope_cols, c->hidden, SPLIT_NONE);
    fuse_latest(scope.model, 2);
    mla.query_norm = add_norm(scope, "q_a_layernorm", c->mla.query_latent);
    mla.latent_norm = add_norm(scope, "kv_a_layernorm", c->mla.latent);
    mla.query_up =
        add_linear(scope, "q_b_proj", c->heads * (plain + c->rope_cols), c->mla.query_latent, SPLIT_ROWS);
    Module *up = add_module(scope, "kv_b_proj", c->heads * (plain + value), c->mla.latent, SPLIT_ROWS);
    mla.key_up = add_part(scope.model, up, c->heads, 0, plain);
    mla.value_up = add_part(scope.model, up, c->heads, plain, value);
    mla.output = add_linear(biased, "o_proj", c->hidden, c->heads * value, SPLIT_COLS);
    if (c->indexer.runs_in[scope.layer])
        mla.indexer = declare_indexer(within(scope, "indexer", ROLE_INDEXER), c);
    return mla;
}

static Mlp declare_mlp(Scope scope, const ModelConfig *c, int cols) {
    Mlp mlp;
    scope.bias = c->mlp_bias;
    mlp.gate = add_linear(scope, "gate_proj", cols, c->hidden, SPLIT_ROWS);
    mlp.up = add_linear(scope, "up_proj", cols, c->hidden, SPLIT_ROWS);
    fuse_latest(scope.model, 2);
    mlp.down = add_linear(scope, "down_proj", c->hidden, cols, SPLIT_COLS);
    return mlp;
}

static void declare_layer(Layer *layer, Scope scope, const ModelConfig *c) {
    layer->attention_norm = add_norm(scope, "input_layernorm", c->hidden);
    Scope attention = within(scope, "self_attn", ROLE_ATTENTION), mlp = within(scope, "mlp", ROLE_MLP);
    if (c->attention == ATTENTION_MLA)
        layer->mla = declare_mla(attention, c);
    else
        layer->gqa = declare_gqa(attention, c);
    layer->mlp_norm = add_norm(scope, "post_attention_layernorm", c->hidden);
    if (!c->moe.runs_in[scope.layer]) {
        layer->mlp = declare_mlp(mlp, c, c->mlp_cols);
        return;
    }
    layer->moe.router =
        add_linear(within(scope, "mlp", ROLE_ROUTER), "gate", c->moe.router.experts, c->hidden, SPLIT_NONE);
    if (!c->moe.router.softmax)
        layer->moe.router_bias =
            add_vector(mlp, "gate", ".e_score_correction_bias", c->moe.router.experts, 0);
    layer->moe.experts = declare_mlp(within(mlp, "experts", ROLE_EXPERT), c, c->moe.expert_cols);
    if (c->moe.shared_cols)
        layer->mlp = declare_mlp(within(mlp, "shared_experts", ROLE_SHARED_EXPERT), c, c->moe.shared_cols);
}

Model *model_declare(const char *config_path, Error *error) {
    Model *model = model_retain(NEW(Model, 1));
    const ModelConfig *c = &model->config;
    if (!config_read(&model->config, config_path, error)) {
        model_release(model);
        return NULL;
    }
    Scope root = {model, .layer = -1, .role = ROLE_HEAD}, body = within(root, "model", ROLE_EMBEDDING);
    model->embedding = add_linear(body, "embed_tokens", c->vocabulary, c->hidden, SPLIT_VOCABULARY);
    model->layers = NEW(Layer, c->layers);
    for (int layer = 0; layer < c->layers; layer++) {
        Scope scope = {model, layer};
        snprintf(scope.path.text, sizeof scope.path.text, "model.layers.%d.", layer);
        declare_layer(&model->layers[layer], scope, c);
    }
    model->final_norm = add_norm(body, "norm", c->hidden);
    model->head = c->tied_head ? model->embedding
                               : add_linear(root, "lm_head", c->vocabulary, c->hidden, SPLIT_VOCABULARY);
    return model;
}

Model *model_retain(Model *model) {
    model->owners++;
    return model;
}

void model_release(Model *model) {
    if (--model->owners) return;
    mesh_disconnect(&model->mesh);
    device_release(&model->device, model->weights, model->weight_bytes);
    device_release(&model->device, model->drawn_routes.picks, model->drawn_routes.bytes);
    device_close(&model->device);
    for (size_t i = 0; i < model->modules.count; i++) {
        free(model->modules.items[i]->parent);
        free(model->modules.items[i]);
    }
    for (size_t i = 0; i < model->vectors.count; i++) {
        free(model->vectors.items[i]->name);
        free(model->vectors.items[i]);
    }
    free(model->modules.items);
    free(model->vectors.items);
    free(model->layers);
    free(model);
}

Name module_name(const Module *module, int matrix, const char *prefix, const char *suffix) {
    Name name;
    if (module->role == ROLE_EXPERT)
        snprintf(name.text, sizeof name.text, "%s%s%d.%s%s", prefix, module->parent, matrix, module->leaf,
                 suffix);
    else
        snprintf(name.text, sizeof name.text, "%s%s%s%s", prefix, module->parent, module->leaf, suffix);
    return name;
}

double model_parameter_count(const Model *model) {
    double count = 0;
    for (size_t i = 0; i < model->modules.count; i++) {
        const Module *module = model->modules.items[i];
        count += (double)module->held.matrices * module->held.rows * module->held.cols;
    }
    return count;
}
