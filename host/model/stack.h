// A stack of blocks, each of which adds f(norm(h)) to h. This is the only place for their norms, the residual
// stream, the sum over ranks, and recomputation.
//
// Except in sampling steps of few rows, a replica's ranks divide the residual stream by rows (sequence
// parallelism). A block's sum over ranks is then a reduce-scatter, and an all-gather follows the next norm.
#pragma once

#include "host/model/pass.h"

typedef struct {
    Tensor input;
    void *own;     // its kind's tape
    bool is_taped; // or else it keeps only its input, and runs again during the backward pass
} BlockTape;

// What the backward pass needs of the forward one.
typedef struct {
    int count;
    BlockTape *blocks;
    int first_trained; // the lowest block with an adapter; nothing below it needs a gradient
    int recomputed;    // how many of the trained blocks keep no tape
} StackTape;

StackTape stack_tape_create(const Stack *stack, int first_trained);
void stack_tape_free(StackTape *tape); // a zeroed one is allowed

// What a sampling step should pad its rows to, so that the ranks can divide them.
int stack_padded_rows(const Mesh *mesh, int rows);

// Returns the last hidden state, [rows, hidden]. `tape` is NULL when no backward pass follows.
Tensor stack_forward(Pass *pass, const Stack *stack, StackTape *tape);

// Adds to the adapter's gradient. It overwrites `d_hidden`, and uses up the tape.
void stack_backward(Pass *pass, const Stack *stack, StackTape *tape, Tensor d_hidden);
