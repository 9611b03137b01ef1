// What holds for a whole model. Each block keeps its own sizes.
#pragma once

#include "host/model/spec.h"

enum { MAX_LAYERS = 1024, MAX_ROPE_PAIRS = 512 };

typedef struct {
    int vocabulary, hidden, layers, max_positions;
    float norm_epsilon;

    int rope_cols;
    float rope_frequencies[MAX_ROPE_PAIRS], rope_magnitude;
    float rope_score_gain; // YaRN's, on MLA's whole score

    // The shape of a token's route, which all MoE blocks share. `experts` is 0 in a dense model.
    struct {
        int experts, top_k;
        bool runs_in[MAX_LAYERS];
    } moe;
} ModelConfig;

// Sets the rope_ fields from a table like transformers' rope_parameters.
void config_read_rope(ModelConfig *config, Spec rope);
