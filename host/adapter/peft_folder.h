// Reading a PEFT folder as a pair of factors for each module and expert, however it stores the experts:
//
//   per expert    experts.E.up_proj    A [r, in], B [out, r]
//   stacked       experts.up_proj      A [N, r, in], B [N, out, r]; a shared factor has 1 for N
//   fused         experts, and experts.base_layer if there are two
//                                      A [N r, in], B [out, r N]; gate and up are one matrix with one A
#pragma once

#include "host/adapter/peft_config.h"
#include "host/io/safetensors.h"
#include "host/model/model.h"

#define KEY_START "base_model.model."

// One factor of one matrix: A [rank, module cols] or B [module rows, rank].
typedef struct {
    const Module *module;
    int matrix;
    bool is_b;
} Factor;

static inline Name factor_key(Factor factor) {
    return module_name(factor.module, factor.matrix, KEY_START,
                       factor.is_b ? ".lora_B.weight" : ".lora_A.weight");
}

static inline Slice factor_extent(Factor factor, int rank) {
    return (Slice){.rows = factor.is_b ? factor.module->rows : rank,
                   .cols = factor.is_b ? rank : factor.module->cols};
}

// A key that belongs to all of a layer's experts. `middle` is empty, or ends in a dot.
Name stack_key(const Module *module, const char *middle, bool is_b);

// A layer's gate and up are one fused parameter, and its down another.
static inline bool is_down(const Module *module) {
    return module->split == SPLIT_COLS;
}

typedef struct PeftFolder PeftFolder;

// `path` is a safetensors file, with adapter_config.json beside it.
PeftFolder *peft_folder_open(const char *path, Error *error);
void peft_folder_close(PeftFolder *folder); // NULL is allowed

// For each module, by index, the least shape that holds all its matrices, with rank 0 if it has no factors.
// It fails on a factor that is missing or misshapen, and on a key that belongs to no module.
bool peft_folder_survey(LoraShape *shapes, PeftFolder *folder, const Model *model, Error *error);

// Whether one stored copy of the factor serves all the module's experts.
bool peft_folder_shares(PeftFolder *folder, Factor factor);

// A block of the factor, to be freed, as it is in an adapter of this shape: padded with zeros to its rank,
// and with B making up for a difference in scale.
float *peft_folder_read(PeftFolder *folder, Factor factor, LoraShape shape, Slice block, Error *error);
