// What adapter_config.json says of each matrix's rank and alpha.
#pragma once

#include "host/base/error.h"

enum { MAX_RANK = 4096 };

typedef struct {
    int rank;
    double alpha;
    float scale;
} LoraShape;

typedef struct PeftConfig PeftConfig;

PeftConfig *peft_config_open(const char *path, Error *error);
void peft_config_close(PeftConfig *config); // NULL is allowed

// `name` is a module's, such as model.layers.0.mlp.up_proj, or a fused parameter's.
bool peft_config_shape(LoraShape *shape, const PeftConfig *config, const char *name, Error *error);

// Whether it is from before PEFT 0.19, whose fused factors had inputs and outputs the other way round.
bool peft_config_swaps_fused(const PeftConfig *config);
