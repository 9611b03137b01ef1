#include "host/model/declare.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

#include "host/base/name_map.h"
#include "host/blocks/block.h"

enum { MAX_BLOCKS = 4 * MAX_LAYERS };

Scope scope_within(Scope scope, const char *key, Role role) {
    scope.spec = spec_table(scope.spec, key);
    scope.role = role;
    return scope;
}

static int lowest_bit(int value) {
    return value & -value;
}

static void note_width(Model *model, const char *field, int width) {
    if (!model->least_aligned.field || lowest_bit(width) < lowest_bit(model->least_aligned.width))
        model->least_aligned = (Width){field, width};
}

int declare_width(Scope scope, const char *key, int low, int high) {
    int width = spec_integer(scope.spec, key, REQUIRED, low, high);
    note_width(scope.model, key, width);
    return width;
}

// A tensor is given as a name, or as a table of its name and options. A plain name leaves `options` empty.
static const char *read_name(Scope scope, const char *key, Spec *options) {
    bool is_table = cJSON_IsObject(spec_field(scope.spec, key));
    *options = is_table ? spec_table(scope.spec, key) : (Spec){NULL, scope.spec.error};
    return is_table ? spec_name(*options, "name") : spec_name(scope.spec, key);
}

static Vector *add_vector(Scope scope, const char *name, const char *suffix, int size) {
    Vector *vector = NEW(Vector, 1);
    *vector = (Vector){string_format("%s%s%s", scope.path.text, name, suffix), size,
                       .values = tensor_matrix(NULL, DTYPE_F32, 1, size), .scale = 1};
    ARRAY_PUSH(scope.model->vectors, vector);
    return vector;
}

const Vector *declare_vector(Scope scope, const char *key, int size) {
    return add_vector(scope, spec_name(scope.spec, key), "", size);
}

const Vector *declare_per_head(Scope scope, const char *key, const Linear *heads_of) {
    Vector *vector = add_vector(scope, spec_name(scope.spec, key), "", heads_of->module->heads);
    vector->cut_as = heads_of->module;
    return vector;
}

const Vector *declare_filters(Scope scope, const char *key, int channels, int taps) {
    Vector *filters = add_vector(scope, spec_name(scope.spec, key), ".weight", channels * taps);
    filters->taps = taps;
    filters->seeded_value = 1 / sqrtf((float)taps);
    return filters;
}

static Vector *add_norm(Scope scope, const char *key, int size) {
    Spec options;
    Vector *gain = add_vector(scope, read_name(scope, key, &options), ".weight", size);
    gain->offset = spec_number(options, "offset");
    gain->seeded_value = 1 - gain->offset;
    return gain;
}

const Vector *declare_norm(Scope scope, const char *key, int size) {
    return add_norm(scope, key, size);
}

static Module *add_module(Scope scope, const char *name, int rows, int cols, Split split, int heads) {
    const char *dot = strrchr(name, '.'), *leaf = dot ? dot + 1 : name;
    Module *module = NEW(Module, 1);
    *module = (Module){
        .parent = string_format("%s%.*s", scope.path.text, (int)(leaf - name), name),
        .leaf = string_copy(leaf),
        .role = scope.role,
        .block = scope.block,
        .matrices = scope.role == ROLE_EXPERT ? scope.model->config.moe.experts : 1,
        .rows = rows,
        .cols = cols,
        .split = split,
        .heads = heads,
        .heads_field = scope.heads_field,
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
        .row_step = module->rows / (count / module->matrices),
        .scale = 1,
    };
    return linear;
}

static void add_bias(Scope scope, Linear *linear, const char *name, const char *suffix) {
    linear->bias = add_vector(scope, name, suffix, linear->module->rows);
    linear->bias->bias_of = linear->bias->cut_as = linear->module;
    linear->bias->values.rows = linear->module->matrices;
}

Linear *declare_linear(Scope scope, const char *key, int rows, int cols, Split split, int heads) {
    Spec options;
    const char *name = read_name(scope, key, &options);
    Module *module = add_module(scope, name, rows, cols, split, heads);
    Linear *linear = add_part(scope.model, module, module->matrices, 0, rows);
    if (!spec_flag(options, "bias", false)) return linear;
    if (scope.role == ROLE_EXPERT)
        REFUSE(scope.spec, "%s can't have a bias of its own: experts' biases are named under stacked", key);
    if (!role_takes_adapter(scope.role) && scope.role != ROLE_ROUTER)
        REFUSE(scope.spec, "%s can't have a bias: only attention, MLPs and routers can", key);
    add_bias(scope, linear, name, ".bias");
    return linear;
}

Linear *declare_output(Scope scope, const char *key, int cols) {
    Linear *linear = declare_linear(scope, key, scope.model->config.hidden, cols, SPLIT_COLS, 0);
    linear->scale = scope.output_scale;
    if (linear->bias) linear->bias->scale = scope.output_scale;
    return linear;
}

const Module *declare_by_head(Scope scope, const char *key, int heads, int first, int second, int cols) {
    Module *module =
        add_module(scope, spec_name(scope.spec, key), heads * (first + second), cols, SPLIT_ROWS, heads);
    add_part(scope.model, module, heads, 0, first);
    add_part(scope.model, module, heads, first, second);
    return module;
}

static Module **latest_modules(const Model *model, int count) {
    return model->modules.items + model->modules.count - count;
}

void declare_fused(Scope scope, int count) {
    Module **latest = latest_modules(scope.model, count);
    for (int i = 0; i < count; i++) {
        latest[i]->next_fused = latest[(i + 1) % count];
        latest[i]->fused_index = i;
    }
}

void declare_stacked(Scope scope, const char *key, int count) {
    const char *name = spec_name(scope.spec, key);
    Name bias;
    snprintf(bias.text, sizeof bias.text, "%s_bias", key);
    Module **latest = latest_modules(scope.model, count);
    for (int i = 0; i < count; i++) {
        latest[i]->stack = (Stacking){string_format("%s%s", scope.path.text, name), count,
                                      spec_flag(scope.spec, "interleaved", false),
                                      spec_flag(scope.spec, "transposed", false)};
        if (spec_field(scope.spec, bias.text))
            add_bias(scope, latest[i]->parts, spec_name(scope.spec, bias.text), "");
    }
}

static void declare_ignored(Scope scope) {
    for (const cJSON *item = spec_list(scope.spec, "ignored"); item; item = item->next) {
        const char *glob = cJSON_GetStringValue(item);
        if (glob)
            ARRAY_PUSH(scope.model->ignored, string_format("%s%s", scope.path.text, glob));
        else
            REFUSE(scope.spec, "ignored must be a list of strings");
    }
}

// How the checkpoint holds the tensors.
static void declare_storage(Scope scope) {
    Model *model = scope.model;
    declare_ignored(scope);
    for (cJSON *item = spec_list(scope.spec, "renamed"); item; item = item->next) {
        Spec names = {item, scope.spec.error};
        ARRAY_PUSH(model->renamed, (Renaming){string_copy(spec_text(names, "from", NULL)),
                                              string_copy(spec_text(names, "to", NULL))});
    }
    Spec block = {spec_field(scope.spec, "fp8_block"), scope.spec.error};
    model->fp8_block = (BlockSize){spec_integer(block, "rows", 128, 1, MAX_WIDTH),
                                   spec_integer(block, "cols", 128, 1, MAX_WIDTH)};
}

static void declare_block(Block *block, Scope scope) {
    Model *model = scope.model;
    block->ops = block_kind(scope.spec);
    block->layer = spec_integer(scope.spec, "layer", REQUIRED, 0, MAX_LAYERS - 1);
    if (!block->ops) return;
    model->config.layers = MAX(model->config.layers, block->layer + 1);
    snprintf(scope.path.text, sizeof scope.path.text, "%s%d.", model->layer_path, block->layer);
    block->norm = declare_norm(scope, "norm", model->config.hidden);
    block->own = memory_zeroed(1, block->ops->bytes);
    block->ops->declare(block, scope);
    declare_ignored(scope);
    spec_refuse_unread(scope.spec);
}

static void declare_blocks(Stack *stack, Scope scope) {
    cJSON *item = spec_list(scope.spec, "blocks");
    int count = cJSON_GetArraySize(spec_field(scope.spec, "blocks"));
    if (count < 1 || count > MAX_BLOCKS) REFUSE(scope.spec, "blocks must list 1 to %d blocks", MAX_BLOCKS);
    stack->blocks = NEW(Block, MIN(count, MAX_BLOCKS));
    for (; item && !spec_failed(scope.spec); item = item->next) {
        scope.spec.object = item;
        scope.block = stack == &scope.model->trunk ? stack->count : -1;
        declare_block(&stack->blocks[stack->count++], scope);
        if (spec_failed(scope.spec)) error_prefix(scope.spec.error, "block %d", stack->count);
    }
}

static void declare_mtp(Scope scope) {
    Model *model = scope.model;
    Mtp *mtp = &model->mtp;
    size_t modules = model->modules.count, vectors = model->vectors.count;
    int hidden = model->config.hidden, layers = model->config.layers;
    declare_blocks(&mtp->stack, scope);
    model->config.layers = layers; // routes are the trunk's alone
    if (!spec_failed(scope.spec) && mtp->stack.blocks->layer < layers)
        REFUSE(scope.spec, "mtp's blocks must be in a layer after the model's last");
    snprintf(scope.path.text, sizeof scope.path.text, "%s%d.", model->layer_path, layers);
    mtp->token_norm = declare_norm(scope, "enorm", hidden);
    mtp->state_norm = declare_norm(scope, "hnorm", hidden);
    mtp->projection = declare_linear(scope, "eh_proj", hidden, 2 * hidden, SPLIT_NONE, 0);
    mtp->stack.final_norm = declare_norm(scope, "norm", hidden);
    mtp->stack.norm_epsilon = model->config.norm_epsilon;
    mtp->reads_no_drafts = spec_flag(scope.spec, "index_share_for_mtp_iteration", false);
    mtp->modules = model->modules.count - modules;
    mtp->vectors = model->vectors.count - vectors;
    for (size_t i = modules; i < model->modules.count; i++) model->modules.items[i]->is_mtp = true;
}

// Two tensors of one name would load the same values, and their adapters would overwrite each other.
static void refuse_repeated_names(Scope scope) {
    const Model *model = scope.model;
    size_t modules = model->modules.count, count = modules + model->vectors.count;
    Name *names = NEW(Name, count);
    NameMap seen = {0};
    for (size_t i = 0; i < count; i++) {
        char *name = names[i].text;
        const Vector *vector = i < modules ? NULL : model->vectors.items[i - modules];
        if (vector && is_stacked_bias(vector) && vector->bias_of->fused_index) continue;
        if (vector)
            snprintf(name, sizeof names[i].text, "%s", vector->name);
        else
            names[i] = module_name(model->modules.items[i], 0, "", ".weight");
        if (name_map_get(&seen, name, strlen(name)) >= 0) REFUSE(scope.spec, "%s is declared twice", name);
        name_map_put(&seen, name, strlen(name), 0);
    }
    name_map_free(&seen);
    free(names);
}

// Granite's multipliers are folded away here. The residual stream is kept divided by embedding_multiplier,
// which changes only the norms' epsilon, and logits_scaling goes into the final norm's gain.
static void declare_model(Scope scope) {
    Model *model = scope.model;
    ModelConfig *c = &model->config;
    Spec spec = scope.spec;
    c->vocabulary = spec_integer(spec, "vocab_size", REQUIRED, 1, MAX_WIDTH);
    c->hidden = declare_width(scope, "hidden_size", 1, MAX_WIDTH);
    c->max_positions = spec_integer(spec, "max_position_embeddings", 1 << 24, 1, 1 << 24);
    c->norm_epsilon = spec_positive(spec, "rms_norm_eps", REQUIRED);
    config_read_rope(c, spec_table(spec, "rope"));
    note_width(model, "the rotary width", c->rope_cols);
    model->layer_path = string_format("%s.", spec_name(spec, "layers"));

    float embedding_scale = spec_positive(spec, "embedding_multiplier", 1);
    scope.output_scale = spec_positive(spec, "residual_multiplier", 1) / embedding_scale;
    model->trunk.norm_epsilon = c->norm_epsilon / (embedding_scale * embedding_scale);

    scope.role = ROLE_EMBEDDING;
    model->head = model->embedding =
        declare_linear(scope, "embedding", c->vocabulary, c->hidden, SPLIT_VOCABULARY, 0);
    declare_blocks(&model->trunk, scope);
    Vector *final_norm = add_norm(scope, "norm", c->hidden);
    final_norm->scale = 1 / spec_positive(spec, "logits_scaling", 1);
    model->trunk.final_norm = final_norm;
    scope.role = ROLE_HEAD;
    if (!spec_flag(spec, "tie_word_embeddings", false))
        model->head = declare_linear(scope, "head", c->vocabulary, c->hidden, SPLIT_VOCABULARY, 0);
    else if (spec_field(spec, "head"))
        ARRAY_PUSH(model->ignored, string_format("%s.weight", spec_name(spec, "head")));
    if (spec_field(spec, "mtp") && !spec_failed(spec)) declare_mtp(scope_within(scope, "mtp", ROLE_HEAD));
    declare_storage(scope);
    spec_refuse_unread(spec);
    refuse_repeated_names(scope);
}

Model *model_declare(const char *description, Error *error) {
    Model *model = model_retain(NEW(Model, 1));
    Spec spec = spec_parse(description, error);
    declare_model((Scope){spec, model, .block = -1});
    cJSON_Delete(spec.object);
    if (!spec_failed(spec)) return model;
    model_release(model);
    return NULL;
}
