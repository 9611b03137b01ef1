// Multi-head latent attention with a sparse indexer, as in GLM-5.2.
//
// It always runs absorbed: each head's key matrix is applied to its query, and its value matrix to its
// output, so all heads read one compressed key. Training and decoding therefore round alike.
#pragma once

#include "host/model/linear.h"

typedef struct {
    Selection selection; // set by the caller; a layer with an indexer fills it in
    bool selected;       // it is filled in, so a recomputation needn't run the indexer
    LinearTape query_down, query_up, latent_down, key_up, value_up, output;
    Tensor raw_query_latent, raw_latent; // before their norms
    Attention attention;
} MlaTape;

// x and out: [rows, hidden]
void mla_forward(const Pass *pass, MlaTape *tape, Tensor out, const Mla *mla, const LayerCache *cache,
                 Tensor x);
void mla_backward(const Pass *pass, const MlaTape *tape, Tensor d_x, const Mla *mla, Tensor d_out);
