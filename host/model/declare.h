// Turning a family's description into a model without weights. Blocks declare their tensors through here.
#pragma once

#include "host/model/model.h"

// `description` is JSON, from lua/qhost/model/declare.lua. Nothing in it is trusted.
Model *model_declare(const char *description, Error *error);

// A table of the description, and where the tensors that it names go.
typedef struct {
    Spec spec;
    Model *model;
    int block; // its index in the trunk, or -1
    Name path; // before each name; empty, or ending in a dot
    Role role;
    float output_scale;      // of a block's term of the residual stream
    const char *heads_field; // for its modules
} Scope;

// The table under `key`, whose matrices have this role.
Scope scope_within(Scope scope, const char *key, Role role);

// A size that kernels take as a width, and so that a GPU needs to be a multiple of 8.
int declare_width(Scope scope, const char *key, int low, int high);

// Each of these reads the tensor's name under `key`.
const Vector *declare_vector(Scope scope, const char *key, int size); // by its whole name
const Vector *declare_norm(Scope scope, const char *key, int size);   // NAME, or { name, offset }
const Vector *declare_filters(Scope scope, const char *key, int channels, int taps); // NAME
// A vector by its whole name, with a value for each head, which the ranks cut as they do `heads_of`.
const Vector *declare_per_head(Scope scope, const char *key, const Linear *heads_of);
// NAME, or { name, bias }. The ranks cut it between its `heads`, or anywhere if that is 0.
Linear *declare_linear(Scope scope, const char *key, int rows, int cols, Split split, int heads);
// A block's last matrix, [hidden, cols], which gives this rank's term of the block's output.
Linear *declare_output(Scope scope, const char *key, int cols);

// A matrix whose every head has `first` rows and then `second`, as two stacks with a matrix for each head.
const Module *declare_by_head(Scope scope, const char *key, int heads, int first, int second, int cols);

// Says that servers run the latest `count` modules as one matrix.
void declare_fused(Scope scope, int count);

// Says that a checkpoint may hold the latest `count` modules' experts in one tensor, named under `key`, and
// that it holds their biases in one, if one is named under KEY_bias.
void declare_stacked(Scope scope, const char *key, int count);
