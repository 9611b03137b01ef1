// Grouped-query attention, as in Llama and Qwen3.
#pragma once

#include "host/model/linear.h"

typedef struct {
    LinearTape query, key, value, output;
    Tensor raw_queries, raw_keys; // before their norms, if there are any
    Attention attention;
} GqaTape;

// x and out: [rows, hidden]
void gqa_forward(const Pass *pass, GqaTape *tape, Tensor out, const Gqa *gqa, const LayerCache *cache,
                 Tensor x);
void gqa_backward(const Pass *pass, const GqaTape *tape, Tensor d_x, const Gqa *gqa, Tensor d_out);
