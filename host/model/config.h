// A model's shape, from config.json.
#pragma once

#include "host/base/error.h"
#include "kernels/backend.h"

enum { MAX_LAYERS = 1024, MAX_ROPE_PAIRS = 512 };

typedef enum { ATTENTION_GQA, ATTENTION_MLA } AttentionKind;

typedef struct {
    char model_type[32];
    int vocabulary, hidden, layers, max_positions;
    float norm_epsilon;
    bool tied_head;

    AttentionKind attention;
    int heads;
    bool attention_bias;
    int rope_cols;
    bool rope_interleaved;
    float rope_frequencies[MAX_ROPE_PAIRS], rope_magnitude;
    float attention_scale;
    struct {
        int key_heads;
        bool normed; // each query and key head has an RMS norm
    } gqa;           // its heads are rope_cols wide
    struct {
        int query_latent, latent, plain_cols, value_cols; // a query or key head is plain_cols + rope_cols
    } mla;
    struct {
        int heads, cols, top_k;
        bool rope_interleaved;
        bool runs_in[MAX_LAYERS]; // the other layers reuse the latest selection
    } indexer;

    int mlp_cols;
    bool mlp_bias;
    struct {
        int expert_cols, shared_cols; // no shared expert if that is 0
        Router router;                // without its bias, and holding no expert
        bool runs_in[MAX_LAYERS];
    } moe;
} ModelConfig;

bool config_read(ModelConfig *config, const char *path, Error *error);
