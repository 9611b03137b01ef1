#include "host/model/config.h"

#include <math.h>
#include <string.h>

#include "host/base/memory.h"
#include "host/io/file.h"

enum { REQUIRED = -1, MAX_WIDTH = 1 << 20, MAX_HEADS = 1024, MAX_EXPERTS = 1024 };

// Reads the fields of one JSON object. After a fault it returns harmless values, and keeps the first message.
typedef struct {
    const cJSON *object;
    Error *error;
} Fields;

#define REFUSE(fields, ...) ((fields).error->message[0] ? (void)0 : error_set((fields).error, __VA_ARGS__))

static const cJSON *field(Fields f, const char *name) {
    const cJSON *item = cJSON_GetObjectItemCaseSensitive(f.object, name);
    return cJSON_IsNull(item) ? NULL : item;
}

static int integer(Fields f, const char *name, int fallback, int low, int high) {
    const cJSON *item = field(f, name);
    if (!item && fallback != REQUIRED) return fallback;
    double value = cJSON_GetNumberValue(item);
    if (value >= low && value <= high && value == floor(value)) return (int)value;
    if (item)
        REFUSE(f, "%s must be an integer from %d to %d", name, low, high);
    else
        REFUSE(f, "%s is missing", name);
    return MAX(low, 1);
}

static int width(Fields f, const char *name) {
    return integer(f, name, REQUIRED, 1, MAX_WIDTH);
}

static float positive(Fields f, const char *name, float fallback) {
    const cJSON *item = field(f, name);
    float value = item ? (float)cJSON_GetNumberValue(item) : fallback;
    if (value > 0 && isfinite(value)) return value;
    REFUSE(f, "%s must be a positive number", name);
    return 1;
}

static bool flag(Fields f, const char *name, bool fallback) {
    const cJSON *item = field(f, name);
    if (item && !cJSON_IsBool(item)) REFUSE(f, "%s must be true or false", name);
    return item ? cJSON_IsTrue(item) : fallback;
}

static const char *text(Fields f, const char *name, const char *fallback) {
    const cJSON *item = field(f, name);
    if (item && !cJSON_IsString(item)) REFUSE(f, "%s must be a string", name);
    return item && cJSON_IsString(item) ? item->valuestring : fallback;
}

static void require_text(Fields f, const char *name, const char *supported) {
    const char *value = text(f, name, supported);
    if (strcmp(value, supported) != 0)
        REFUSE(f, "%s '%s' isn't supported, only '%s'", name, value, supported);
}

// Reads a list with one of two words for each layer, if it is there. A longer list belongs to a model that
// was cut down by lowering num_hidden_layers.
static bool layer_list(bool *out, int layers, Fields f, const char *name, const char *yes, const char *no) {
    const cJSON *list = field(f, name);
    if (!list) return false;
    const cJSON *item = cJSON_IsArray(list) ? list->child : NULL;
    for (int layer = 0; layer < layers; layer++, item = item ? item->next : NULL) {
        const char *word = cJSON_GetStringValue(item);
        out[layer] = word && strcmp(word, yes) == 0;
        if (!out[layer] && !(word && strcmp(word, no) == 0))
            REFUSE(f, "%s must list '%s' or '%s' for each of the %d layers", name, yes, no, layers);
    }
    return true;
}

// Llama 3 slows the long wavelengths by `factor`, keeps the short ones, and blends between them.
static float llama3_frequency(float frequency, Fields rope) {
    float factor = positive(rope, "factor", REQUIRED), low = positive(rope, "low_freq_factor", REQUIRED);
    float high = positive(rope, "high_freq_factor", REQUIRED);
    float turns =
        positive(rope, "original_max_position_embeddings", REQUIRED) * frequency / (float)(2 * M_PI);
    float kept = turns <= low ? 0 : turns >= high ? 1 : (turns - low) / (high - low);
    return (1 - kept) * frequency / factor + kept * frequency;
}

// YaRN does the same, but blends by the pair's index, between the pairs that turn beta_fast and beta_slow
// times.
static float yarn_frequency(float frequency, int pair, int cols, float theta, Fields rope) {
    float length = positive(rope, "original_max_position_embeddings", REQUIRED),
          per_turn = (float)cols / (2 * logf(theta));
    float low = per_turn * logf(length / (float)(2 * M_PI) / positive(rope, "beta_fast", 32));
    float high = per_turn * logf(length / (float)(2 * M_PI) / positive(rope, "beta_slow", 1));
    if (flag(rope, "truncate", true)) {
        low = floorf(low);
        high = ceilf(high);
    }
    low = fmaxf(low, 0);
    high = fminf(high, (float)cols - 1);
    float slowed = fminf(fmaxf(((float)pair - low) / (high == low ? 0.001f : high - low), 0), 1);
    return slowed * frequency / positive(rope, "factor", REQUIRED) + (1 - slowed) * frequency;
}

// YaRN also sharpens attention: in the rotary columns alone, or in MLA's whole score by mscale_all_dim.
static void read_yarn_gains(ModelConfig *c, Fields rope) {
    float growth = 0.1f * logf(fmaxf(positive(rope, "factor", REQUIRED), 1));
    float own = (float)cJSON_GetNumberValue(field(rope, "mscale")),
          all = (float)cJSON_GetNumberValue(field(rope, "mscale_all_dim"));
    c->rope_magnitude = positive(rope, "attention_factor",
                                 own > 0 && all > 0 ? (1 + own * growth) / (1 + all * growth) : 1 + growth);
    if (c->attention == ATTENTION_MLA && all > 0)
        c->attention_scale *= (1 + all * growth) * (1 + all * growth);
}

static void read_rope(ModelConfig *c, Fields f) {
    Fields rope = {field(f, "rope_scaling") ? field(f, "rope_scaling") : field(f, "rope_parameters"),
                   f.error};
    float theta = positive(rope, "rope_theta", positive(f, "rope_theta", 10000));
    const char *type = text(rope, "rope_type", text(rope, "type", "default"));
    if (positive(rope, "partial_rotary_factor", positive(f, "partial_rotary_factor", 1)) != 1)
        REFUSE(f, "partial_rotary_factor isn't supported");
    if (c->rope_cols % 2 || c->rope_cols < 2 || c->rope_cols > 2 * MAX_ROPE_PAIRS) {
        REFUSE(f, "the rotary width is %d; it must be even, from 2 to %d", c->rope_cols, 2 * MAX_ROPE_PAIRS);
        return;
    }
    c->attention_scale = 1 / sqrtf((float)(c->mla.plain_cols + c->rope_cols));
    c->rope_magnitude = 1;
    if (strcmp(type, "yarn") == 0) read_yarn_gains(c, rope);
    for (int pair = 0; pair < c->rope_cols / 2; pair++) {
        float frequency = 1 / powf(theta, (float)(2 * pair) / (float)c->rope_cols);
        if (strcmp(type, "llama3") == 0)
            frequency = llama3_frequency(frequency, rope);
        else if (strcmp(type, "yarn") == 0)
            frequency = yarn_frequency(frequency, pair, c->rope_cols, theta, rope);
        else if (strcmp(type, "linear") == 0)
            frequency /= positive(rope, "factor", REQUIRED);
        else if (strcmp(type, "default") != 0)
            REFUSE(f, "rope_type '%s' isn't supported, only 'default', 'linear', 'llama3' and 'yarn'", type);
        c->rope_frequencies[pair] = frequency;
    }
}

static void read_gqa(ModelConfig *c, Fields f, int default_head_cols) {
    c->attention = ATTENTION_GQA;
    c->rope_cols = integer(f, "head_dim", default_head_cols, 2, 2 * MAX_ROPE_PAIRS);
    c->gqa.key_heads = integer(f, "num_key_value_heads", c->heads, 1, MAX_HEADS);
    if (c->heads % c->gqa.key_heads)
        REFUSE(f, "num_attention_heads (%d) must be a multiple of num_key_value_heads (%d)", c->heads,
               c->gqa.key_heads);
}

static void read_llama(ModelConfig *c, Fields f) {
    read_gqa(c, f, c->hidden / c->heads);
    c->mlp_bias = flag(f, "mlp_bias", false);
}

static void read_qwen3_attention(ModelConfig *c, Fields f, int default_head_cols) {
    read_gqa(c, f, default_head_cols);
    c->gqa.normed = true;
    if (flag(f, "use_sliding_window", false)) REFUSE(f, "use_sliding_window isn't supported");
}

static void read_qwen3(ModelConfig *c, Fields f) {
    read_qwen3_attention(c, f, 128);
}

static void read_qwen3_moe(ModelConfig *c, Fields f) {
    read_qwen3_attention(c, f, c->hidden / c->heads);
    int experts = integer(f, field(f, "num_local_experts") ? "num_local_experts" : "num_experts", REQUIRED, 1,
                          MAX_EXPERTS);
    int top_k = integer(f, "num_experts_per_tok", REQUIRED, 1, experts);
    c->moe.router =
        (Router){experts, top_k, 1, 1, flag(f, "norm_topk_prob", false), .scale = 1, .softmax = true};
    c->moe.expert_cols = width(f, "moe_intermediate_size");
    int every = integer(f, "decoder_sparse_step", 1, 1, MAX_LAYERS);
    for (int layer = 0; layer < c->layers; layer++) c->moe.runs_in[layer] = (layer + 1) % every == 0;
    const cJSON *dense = field(f, "mlp_only_layers");
    for (const cJSON *item = dense ? dense->child : NULL; item; item = item->next)
        if (item->valueint >= 0 && item->valueint < c->layers) c->moe.runs_in[item->valueint] = false;
}

static void read_mla(ModelConfig *c, Fields f) {
    c->attention = ATTENTION_MLA;
    c->rope_cols = integer(f, "qk_rope_head_dim", REQUIRED, 2, 2 * MAX_ROPE_PAIRS); // head_dim isn't it
    c->rope_interleaved = flag(f, "rope_interleave", true);
    c->mla.query_latent = width(f, "q_lora_rank");
    c->mla.latent = integer(f, "kv_lora_rank", REQUIRED, 1, 1 << 14);
    c->mla.plain_cols = integer(f, "qk_nope_head_dim", REQUIRED, 1, 1 << 14);
    c->mla.value_cols = integer(f, "v_head_dim", REQUIRED, 1, 1 << 14);
}

static void read_indexer(ModelConfig *c, Fields f) {
    c->indexer.heads = integer(f, "index_n_heads", REQUIRED, 1, MAX_HEADS);
    c->indexer.cols = integer(f, "index_head_dim", REQUIRED, c->rope_cols, 1 << 14);
    c->indexer.top_k = integer(f, "index_topk", REQUIRED, 1, INT32_MAX);
    c->indexer.rope_interleaved = flag(f, "indexer_rope_interleave", true);
    bool *runs_in = c->indexer.runs_in;
    const char *pattern = cJSON_GetStringValue(field(f, "index_topk_pattern"));
    if (layer_list(runs_in, c->layers, f, "indexer_types", "full", "shared")) {
        // The list overrides the other two forms.
    } else if (pattern) {
        if (strspn(pattern, "FS") < (size_t)c->layers)
            REFUSE(f, "index_topk_pattern needs F or S for each layer");
        for (int layer = 0; layer < c->layers && pattern[layer]; layer++)
            runs_in[layer] = pattern[layer] == 'F';
    } else if (!layer_list(runs_in, c->layers, f, "index_topk_pattern", "full", "shared")) {
        int every = integer(f, "index_topk_freq", 1, 1, MAX_LAYERS);
        int offset = integer(f, "index_skip_topk_offset", 2, 0, MAX_LAYERS);
        for (int layer = 0; layer < c->layers; layer++)
            runs_in[layer] = MAX(layer - offset + 1, 0) % every == 0;
    }
    if (!runs_in[0]) REFUSE(f, "layer 0 has no indexer, and no earlier layer to share one with");
}

static void read_moe(ModelConfig *c, Fields f) {
    Router *router = &c->moe.router;
    require_text(f, "scoring_func", "sigmoid");
    router->experts = integer(f, "n_routed_experts", REQUIRED, 1, MAX_EXPERTS);
    router->groups = integer(f, "n_group", 1, 1, MAX(router->experts / 2, 1));
    router->top_groups = integer(f, "topk_group", 1, 1, router->groups);
    if (router->experts % router->groups) REFUSE(f, "n_routed_experts must be a multiple of n_group");
    router->top_k =
        integer(f, "num_experts_per_tok", REQUIRED, 1, router->experts / router->groups * router->top_groups);
    router->normalize = flag(f, "norm_topk_prob", true);
    router->scale = positive(f, "routed_scaling_factor", 2.5f);
    c->moe.expert_cols = width(f, "moe_intermediate_size");
    c->moe.shared_cols = c->moe.expert_cols * integer(f, "n_shared_experts", 1, 1, 64);
    if (layer_list(c->moe.runs_in, c->layers, f, "mlp_layer_types", "sparse", "dense")) return;
    for (int layer = integer(f, "first_k_dense_replace", 3, 0, INT32_MAX); layer < c->layers; layer++)
        c->moe.runs_in[layer] = true;
}

static void read_deepseek_v3(ModelConfig *c, Fields f) {
    read_mla(c, f);
    read_moe(c, f);
}

static void read_glm_moe_dsa(ModelConfig *c, Fields f) {
    read_deepseek_v3(c, f);
    read_indexer(c, f);
}

static const struct {
    const char *model_type;
    void (*read)(ModelConfig *, Fields);
    float default_norm_epsilon;
} families[] = {
    {"glm_moe_dsa", read_glm_moe_dsa, 1e-5f},
    {"deepseek_v3", read_deepseek_v3, 1e-6f},
    {"llama", read_llama, 1e-6f},
    {"qwen3", read_qwen3, 1e-6f},
    {"qwen3_moe", read_qwen3_moe, 1e-6f},
};

static void read_quantization(Fields f) {
    Fields quantization = {field(f, "quantization_config"), f.error};
    const char *method = text(quantization, "quant_method", "modelopt");
    if (strcmp(method, "compressed-tensors") == 0)
        require_text(quantization, "format", "nvfp4-pack-quantized");
    else if (strcmp(method, "modelopt") != 0)
        REFUSE(f, "quant_method '%s' isn't supported, only NVFP4 from 'modelopt' or 'compressed-tensors'",
               method);
    else if (!strstr(text(quantization, "quant_algo", "NVFP4"), "NVFP4"))
        require_text(quantization, "quant_algo", "NVFP4");
}

static void read_fields(ModelConfig *c, Fields f) {
    const char *type = text(f, "model_type", "");
    size_t family = 0;
    while (family < COUNT_OF(families) && strcmp(type, families[family].model_type) != 0) family++;
    if (family == COUNT_OF(families)) {
        REFUSE(f,
               "unknown architecture: model_type is '%s', and qhost runs glm_moe_dsa, deepseek_v3, llama, "
               "qwen3 and qwen3_moe",
               type);
        return;
    }
    *c = (ModelConfig){0};
    snprintf(c->model_type, sizeof c->model_type, "%s", type);
    c->vocabulary = width(f, "vocab_size");
    c->hidden = width(f, "hidden_size");
    c->layers = integer(f, "num_hidden_layers", REQUIRED, 1, MAX_LAYERS);
    c->max_positions = integer(f, "max_position_embeddings", 1 << 24, 1, 1 << 24);
    c->norm_epsilon = positive(f, "rms_norm_eps", families[family].default_norm_epsilon);
    c->tied_head = flag(f, "tie_word_embeddings", false);
    c->heads = integer(f, "num_attention_heads", REQUIRED, 1, MAX_HEADS);
    c->attention_bias = flag(f, "attention_bias", false);
    c->mlp_cols = width(f, "intermediate_size");
    require_text(f, "hidden_act", "silu");
    families[family].read(c, f);
    read_rope(c, f);
    read_quantization(f);
}

bool config_read(ModelConfig *config, const char *path, Error *error) {
    cJSON *json = file_read_json(path, error);
    if (!json) return false;
    error->message[0] = '\0';
    read_fields(config, (Fields){json, error});
    cJSON_Delete(json);
    return !error->message[0] || FAIL_IN(error, "%s", path);
}
