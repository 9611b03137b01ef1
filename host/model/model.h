// A frozen model: its blocks, and the checkpoint tensors that they come from.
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

typedef struct Module Module;

// A one-dimensional tensor of the checkpoint, or the biases of a module's experts.
typedef struct {
    char *name;
    int size, first; // this rank holds `values.cols` of them, from `first` on
    Tensor values;   // a row, or one for each held expert; F32, except that a bias has the activation type
    const Module *bias_of; // or NULL. Experts' are stored together, [experts, Stacking.parts * size].
    const Module *cut_as;  // or NULL if every rank holds it whole
    int taps; // or 0: it is a depthwise convolution's weight, stored as [channels, 1, taps] and held by tap
    float seeded_value;
    float offset, scale; // the model uses (offset + stored) * scale
} Vector;

// How the ranks cut a matrix. A block's first matrices are cut by rows and its last by columns, so that each
// rank ends with a term of the block's output. Key heads are cut as rows are, but where there are fewer of
// them than ranks, several ranks hold each.
typedef enum { SPLIT_NONE, SPLIT_ROWS, SPLIT_KEY_HEADS, SPLIT_COLS, SPLIT_VOCABULARY } Split;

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
    float scale;          // of its output, the adapter's term included
    bool quantizes_input; // W4A4
    float *input_scales;  // then [weight.count], or NULL if each row takes its own
} Linear;

// A tensor that may hold every expert of `parts` fused modules: [experts, parts * rows, cols].
typedef struct {
    char *name; // or NULL
    int parts;
    bool is_interleaved; // the modules take turns row by row, as they then do in a fused adapter
    bool is_transposed;  // [experts, cols, parts * rows], unless it is quantized
} Stacking;

// A matrix [rows, cols] of the checkpoint, "PARENT.LEAF.weight", or one for each expert,
// "PARENT.E.LEAF.weight". It is what LoRA targets and quantization choose among.
struct Module {
    char *parent; // empty, or ending in a dot
    char *leaf;
    Role role;
    int block;   // its index in the trunk, or -1
    bool is_mtp; // such modules come last, take no adapter, and are never shown to Lua
    int matrices, rows, cols;
    Split split;
    int heads;               // among its rows, or 0
    const char *heads_field; // that counts them, if it isn't the usual one
    Slice held;              // by this rank
    bool quantize;           // make it NVFP4 if it isn't stored so
    Module *next_fused;      // a ring of the modules that servers fuse, which need equal tensor scales
    int fused_index;         // its place among those
    Stacking stack;
    int part_count;
    Linear parts[2];
};

// What a block remembers of a sequence between the steps of sampling: a row for each token, a row for each
// of the last Model.window tokens, or one row.
typedef enum { STATE_PER_TOKEN, STATE_WINDOW, STATE_PER_SEQUENCE } StateKind;

typedef struct {
    StateKind kind;
    int cols;           // on this rank
    bool is_replicated; // all heads read it, so a replica's ranks may divide it by tokens and attend by rows
    bool is_fp32;       // or else it has the activation type
} StateSpec;

typedef struct BlockOps BlockOps; // host/blocks/block.h

typedef struct {
    const BlockOps *ops;
    int layer;          // which its tensors' names and its routes go by
    const Vector *norm; // of its input
    int first_state;    // in Model.states
    void *own;          // its kind's sizes and tensors
} Block;

typedef struct {
    int count;
    Block *blocks;
    const Vector *final_norm;
    float norm_epsilon; // of that norm and the blocks'
} Stack;

// A multi-token prediction layer, which drafts tokens. Its row i starts from token i + 1 and the normed state
// that predicted it, and predicts token i + 2 through the trunk's head.
typedef struct {
    Stack stack; // empty if the model has none
    const Vector *token_norm, *state_norm;
    const Linear *projection; // of the two, side by side
    bool reads_no_drafts;     // a later draft attends to the same keys as the first
    size_t modules, vectors;  // how many of the model's are its own
} Mtp;

typedef struct {
    const char *field;
    int width;
} Width;

typedef struct {
    int rows, cols;
} BlockSize;

typedef struct {
    char *from, *to;
} Renaming;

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
    int32_t *positions; // in host memory: [layers, rows, top_k], each layer's as a Selection
    int rows, top_k;
} ForcedSelections;

typedef struct {
    ModelConfig config;
    InputQuantization inputs;
    const Linear *embedding, *head;
    Stack trunk;
    Mtp mtp;

    ARRAY(Module *) modules;
    ARRAY(Vector *) vectors;
    int linear_count;
    Width least_aligned;     // the width with the fewest factors of 2
    char *layer_path;        // what a layer's tensors start with, before its number
    ARRAY(char *) ignored;   // globs for the checkpoint's tensors that the model doesn't use
    ARRAY(Renaming) renamed; // other prefixes that its tensors' names may have
    BlockSize fp8_block;     // that one scale covers, in FP8 that has blocks

    // These are set by model_load.
    Mesh mesh;
    ARRAY(StateSpec) states;
    int window; // the longest sliding window of any block, or 0
    Device device;
    void *weights; // one allocation, which every weight points into
    size_t weight_bytes;
    float *rope_frequencies;
    ForcedRoutes drawn_routes;          // a benchmark's, for the rows of every pass that brings none
    ForcedSelections forced_selections; // a reference's, for training or scoring one sequence on one rank

    int owners;
} Model;

Model *model_retain(Model *model);
void model_release(Model *model);                 // the last owner frees it
double model_parameter_count(const Model *model); // of the matrices that this rank holds

void model_drop_mtp(Model *model); // before model_shard

static inline size_t trunk_modules(const Model *model) {
    return model->modules.count - model->mtp.modules;
}

void model_add_state(Model *model, StateSpec state);
DType model_state_type(const Model *model, StateSpec state);
size_t model_state_bytes(const Model *model, StateKind kind); // of a row, on this rank
bool model_can_divide_cache(const Model *model);

typedef struct {
    char text[256];
} Name;

// The module's name for one of its matrices, between `prefix` and `suffix`.
Name module_name(const Module *module, int matrix, const char *prefix, const char *suffix);

// Where a module's row lies among those of the modules that are stacked with it.
static inline int stacked_row(const Module *module, int row) {
    return module->stack.is_interleaved ? row * module->stack.parts + module->fused_index
                                        : module->fused_index * module->rows + row;
}

// The matrices of a Linear's stack that come from each matrix of its module: its heads, or 1.
static inline int linear_slices(const Linear *linear) {
    return linear->weight.count / linear->module->held.matrices;
}

static inline bool is_stacked_bias(const Vector *vector) {
    return vector->bias_of && vector->bias_of->stack.name;
}

static inline const float *vector_floats(const Vector *vector) {
    return vector->values.data;
}
