// A frozen model: its layers, and the checkpoint tensors that they come from.
#pragma once

#include "host/base/memory.h"
#include "host/device/device.h"
#include "host/dist/mesh.h"
#include "host/model/config.h"

typedef enum {
    ROLE_EMBEDDING,
    ROLE_HEAD,
    ROLE_ROUTER,
    ROLE_INDEXER,
    ROLE_ATTENTION,
    ROLE_MLP,
    ROLE_SHARED_EXPERT,
    ROLE_EXPERT,
} Role;

static inline bool role_takes_adapter(Role role) {
    return role >= ROLE_ATTENTION;
}

// A one-dimensional tensor of the checkpoint.
typedef struct {
    char *name;
    int size, first; // this rank holds `values.cols` of them, from `first` on
    Tensor values;   // one row; F32, except that a linear layer's bias has the activation type
    bool is_linear_bias;
    float seeded_value;
} Vector;

typedef struct Module Module;

// How the ranks cut a matrix. A block's first matrices are cut by rows and its last by columns, so that each
// rank ends with a term of the block's output.
typedef enum { SPLIT_NONE, SPLIT_ROWS, SPLIT_COLS, SPLIT_VOCABULARY } Split;

typedef struct {
    int first_matrix, matrices, first_row, rows, first_col, cols;
} Slice;

// What a layer multiplies by: rows of a module's matrix, or of each expert's.
typedef struct {
    int id; // below Model.linear_count
    const Module *module;
    Weight weight;
    int first_row, row_step; // head i of a stack starts at row first_row + i * row_step of the held slice
    Vector *bias;
    bool quantizes_input; // W4A4
    float *input_scales;  // then [weight.count], or NULL if each row takes its own
} Linear;

// A matrix [rows, cols] of the checkpoint, "PARENT.LEAF.weight", or one for each expert,
// "PARENT.E.LEAF.weight". It is what LoRA targets and quantization choose among.
struct Module {
    char *parent; // empty, or ending in a dot
    const char *leaf;
    Role role;
    int layer; // -1 outside the layers
    int matrices, rows, cols;
    Split split;
    Slice held;         // by this rank
    bool quantize;      // make it NVFP4 if it isn't stored so
    Module *next_fused; // a ring of the modules that servers fuse, which need equal tensor scales
    int part_count;
    Linear parts[2];
};

typedef struct {
    const Linear *query, *key, *value, *output;
    const Vector *query_norm, *key_norm; // optional
} Gqa;

typedef struct {
    const Linear *query, *key, *head_weights; // NULL in a layer that reuses a selection
    const Vector *key_gain, *key_bias;
} Indexer;

typedef struct {
    const Linear *query_down, *query_up, *latent_down, *output;
    const Linear *key_up, *value_up; // the two parts of kv_b_proj, a matrix for each head
    const Vector *query_norm, *latent_norm;
    Indexer indexer;
} Mla;

typedef struct {
    const Linear *gate, *up, *down;
} Mlp;

typedef struct {
    const Linear *router;      // NULL in a dense layer
    const Vector *router_bias; // optional
    Mlp experts;
} Moe;

typedef struct {
    const Vector *attention_norm, *mlp_norm;
    union {
        Gqa gqa;
        Mla mla;
    };
    Mlp mlp; // the dense MLP, or the shared experts if there are any
    Moe moe;
} Layer;

// Whether NVFP4 matrices take their inputs in NVFP4 too, and under which tensor scales.
typedef enum {
    INPUTS_PLAIN,
    INPUT_SCALES_AUTO, // stored ones, except for a matrix that is quantized while loading
    INPUT_SCALES_STORED,
    INPUT_SCALES_DYNAMIC,
} InputQuantization;

typedef struct {
    int32_t *picks; // [layers, rows, top_k], as Router.forced
    int rows;
    size_t bytes;
} ForcedRoutes;

typedef struct {
    ModelConfig config;
    InputQuantization inputs;
    const Linear *embedding, *head;
    Layer *layers;
    const Vector *final_norm;

    ARRAY(Module *) modules;
    ARRAY(Vector *) vectors;
    int linear_count;

    // These are set by model_load.
    Mesh mesh;
    Device device;
    void *weights; // one allocation, which every weight points into
    size_t weight_bytes;
    float *rope_frequencies;
    ForcedRoutes drawn_routes; // a benchmark's, for the rows of every pass that brings none

    int owners;
} Model;

// The model that a config.json describes, without weights.
Model *model_declare(const char *config_path, Error *error);
Model *model_retain(Model *model);
void model_release(Model *model);                 // the last owner frees it
double model_parameter_count(const Model *model); // of the matrices that this rank holds

typedef struct {
    char text[256];
} Name;

// The module's name for one of its matrices, between `prefix` and `suffix`.
Name module_name(const Module *module, int matrix, const char *prefix, const char *suffix);

// The matrices of a Linear's stack that come from each matrix of its module: its heads, or 1.
static inline int linear_slices(const Linear *linear) {
    return linear->weight.count / linear->module->held.matrices;
}

static inline const float *vector_floats(const Vector *vector) {
    return vector->values.data;
}
