// Writing a checkpoint's tensors, with NVFP4 in ModelOpt's layout.
#pragma once

#include "host/base/progress.h"
#include "host/io/safetensors_writer.h"
#include "host/weights/source.h"

// Set the first three fields. An export makes two passes: one declares the tensors, and one writes them.
typedef struct {
    const Model *model;
    const WeightSource *source;
    TensorWriter writer;

    Device device; // the CPU, so that a staged matrix is in host memory
    bool *dropped; // for each tensor of the source
    bool writing;
    Progress progress;
} Export;

// Puts the tensors that stand for one matrix of the module with that index, if it changes.
typedef bool PutMatrix(Export *e, int module, int matrix, Error *error);

// The source's tensors that are neither replaced nor dropped are copied, except that FP8 becomes BF16.
bool export_run(Export *e, PutMatrix *put_matrix, const char *activity, Error *error);

// Drops the source's tensors for the matrix, whatever its format. A stack goes whole.
void export_drop(Export *e, const StoredMatrix *matrix);
void export_drop_tensor(Export *e, const StoredTensor *tensor); // NULL is allowed

// `values` are BF16 or F32, and are read only when it is writing.
bool export_put_values(Export *e, const char *name, DType type, int dims, const int64_t *shape,
                       const void *values, Error *error);

// Writes the source's tensors into `folder`, quantizing the modules that ask for it. The experts of a
// stack that changes get tensors of their own.
bool model_export(const Model *model, const WeightSource *source, const char *folder, size_t shard_limit,
                  Error *error);
