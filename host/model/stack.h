// The stack of layers. A layer is two blocks, attention and then an MLP, and each block adds f(norm(h)) to h.
#pragma once

#include "host/blocks/gqa.h"
#include "host/blocks/mla.h"
#include "host/blocks/moe.h"

typedef struct {
    Tensor input;
    union {
        GqaTape gqa;
        MlaTape mla;
        struct {
            MlpTape mlp;
            MoeTape moe;
        };
    };
} BlockTape;

// What the backward pass needs of the forward one.
typedef struct {
    BlockTape *blocks; // [2 * layers]
    int first_trained; // the lowest block with an adapter; nothing below it needs a gradient
    int first_taped;   // blocks below it keep only their input, and run again during the backward pass
} DecoderTape;

// Returns the last hidden state, [rows, hidden]. `tape` is NULL when no backward pass follows.
Tensor decoder_forward(Pass *pass, DecoderTape *tape);

// Adds to the adapter's gradient. It overwrites `d_hidden`, and uses up the tape.
void decoder_backward(Pass *pass, DecoderTape *tape, Tensor d_hidden);

// The block that holds a layer's module.
static inline int module_block(const Module *module) {
    return 2 * module->layer + (module->role != ROLE_ATTENTION);
}
