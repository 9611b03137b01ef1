// A rank's share of a LoRA adapter and its optimizer. Every factor is a slice of the same few flat buffers.
// Every rank makes each call that can fail.
#pragma once

#include "host/adapter/peft_config.h"
#include "host/device/host_copy.h"
#include "host/model/pass.h"

// The buffers, which are fp32 except for BF16 moments. MASTERS are the master weights. The others are
// allocated on first use, so that an adapter that only scores or samples takes no memory for them.
typedef enum { MASTERS, GRADIENT, ADAM_MEAN, ADAM_VARIANCE, BUFFER_KINDS } BufferKind;

// Where a Linear's factors start in every buffer. The parts of one module share A.
typedef struct {
    size_t a, b;
} FactorOffsets;

typedef struct {
    bool shared_outer; // a layer's experts share the factors that face the hidden state
    DType moment_type;
    bool offloads; // the moments may move to host memory, to make room for the KV cache
} AdapterShape;

typedef struct {
    Model *model;
    AdapterShape shape;
    int first_block; // the lowest block with a target module
    Lora *loras;     // by Linear.id, as are the offsets
    FactorOffsets *offsets;

    size_t count;
    size_t ends[GROUP_KINDS]; // the factors are ordered by the group that holds equal copies of them
    void *buffers[BUFFER_KINDS];
    HostCopy offloaded[BUFFER_KINDS];
    bool is_gradient_clear, has_lent;
    uint16_t *rounded;      // the masters in bf16, which is what the model computes with
    bool loss_used_entropy; // in the last micro-batch; a guess at the next, which affects only speed
    int64_t version;        // changes whenever the masters do
    uint64_t serial;        // above 0, and never that of another adapter
    int owners;
} Adapter;

// An adapter of zeros with these shapes, by the modules' index. At least one must have a rank.
Adapter *adapter_create(Model *model, const LoraShape *shapes, AdapterShape shape, Error *error);
// A copy of what the model computes with, and no buffers: it can score and sample, but not train.
Adapter *adapter_snapshot(const Adapter *source, Error *error);
Adapter *adapter_retain(Adapter *adapter);
void adapter_release(Adapter *adapter);

static inline const Lora *adapter_lora(const Adapter *adapter, const Module *module) {
    return &adapter->loras[module->parts[0].id];
}

static inline bool adapter_targets(const Adapter *adapter, const Module *module) {
    return adapter_lora(adapter, module)->rank > 0;
}

static inline DType buffer_type(const Adapter *adapter, BufferKind kind) {
    return kind >= ADAM_MEAN ? adapter->shape.moment_type : DTYPE_F32;
}

// Whether one copy of this factor serves all the module's experts.
static inline bool factor_is_shared(const Adapter *adapter, const Module *module, bool is_b) {
    return adapter->shape.shared_outer && module->role == ROLE_EXPERT &&
           is_b == (module->split == SPLIT_COLS);
}

// The ranks that hold equal copies of a factor, and so must add up their gradients for it.
GroupKind factor_holders(const Adapter *adapter, const Module *module, bool is_b);

// Draws each A at random. B stays zero, so the model is unchanged.
bool adapter_seed(Adapter *adapter, uint64_t seed, Error *error);

bool adapter_require(Adapter *adapter, BufferKind kind, Error *error); // zeroed if it is new
void adapter_discard(Adapter *adapter, BufferKind kind);               // any but the masters
void adapter_round_masters(Adapter *adapter);                          // after they are written

// Lends the KV cache the device memory that sampling doesn't need: a gradient of zeros, and the moments if
// they may be offloaded. Returns whether it freed any. adapter_require brings them back.
bool adapter_lend(Adapter *adapter);

typedef struct {
    int64_t adam_step; // counts from 1, or is 0 for plain SGD
    double lr, max_grad_norm, weight_decay, beta1, beta2, epsilon;
} StepOptions;

// Updates the masters and clears the gradient. `grad_norm` is from before clipping. A gradient that isn't
// finite is cleared without an update, and is an error.
bool adapter_step(Adapter *adapter, const StepOptions *options, double *grad_norm, Error *error);
