// A small model's description, as a family file would give it: a dense layer, and then a mixture if it has
// experts.
#pragma once

#include "host/model/declare.h"

typedef struct {
    int vocabulary, heads, key_heads; // MLA without key heads
    int mlp_cols, experts, expert_cols;
} Sizes;

#define JSON(...) #__VA_ARGS__

// clang-format off
#define SWIGLU(path) "\"intermediate_size\": %d, \"gate_proj\": \"" path ".gate_proj\", " \
    "\"up_proj\": \"" path ".up_proj\", \"down_proj\": \"" path ".down_proj\""

static inline Model *declare_sized(Sizes s, Error *error) {
    char *attention = s.key_heads
        ? string_format(JSON("kind": "gqa", "num_attention_heads": %d, "num_key_value_heads": %d, "head_dim": 16,
                             "q_proj": "q", "k_proj": "k", "v_proj": "v"), s.heads, s.key_heads)
        : string_format(JSON("kind": "mla", "num_attention_heads": %d, "q_lora_rank": 16, "kv_lora_rank": 16,
                             "qk_nope_head_dim": 8, "v_head_dim": 16, "q_a_proj": "qa", "q_a_norm": "qn",
                             "q_b_proj": "qb", "kv_a_proj": "ka", "kv_a_norm": "kn", "kv_b_proj": "kb"), s.heads);
    char *mixture = string_format(
        JSON(, {"kind": "moe", "layer": 1, "norm": "norm", "scoring_func": "softmax", "n_routed_experts": %d,
                "num_experts_per_tok": 1, "router": "mlp.gate", "experts":) "{" SWIGLU("mlp.experts") "}}",
        s.experts, s.expert_cols);
    char *description = string_format(
        "{" JSON("vocab_size": %d, "hidden_size": 32, "rms_norm_eps": 1e-6, "rope": {"dim": 8}, "embedding": "embed",
                 "layers": "model.layers", "norm": "norm", "head": "head", "blocks":)
        "[" JSON({%s, "layer": 0, "norm": "first_norm", "o_proj": "o"},)
        "{" JSON("kind": "mlp", "layer": 0, "norm": "second_norm",) SWIGLU("mlp") "}%s]}",
        s.vocabulary, attention, s.mlp_cols, s.experts ? mixture : "");
    Model *model = model_declare(description, error);
    free(attention);
    free(mixture);
    free(description);
    return model;
}
    // clang-format on
