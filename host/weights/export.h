// Writing a checkpoint's tensors, with NVFP4 in ModelOpt's layout.
#pragma once

#include "host/base/progress.h"
#include "host/io/safetensors_writer.h"
#include "host/weights/source.h"

// Set the first three to begin. The matrices are walked twice: to declare the tensors, and then to write
// them.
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

// The source's tensors that are neither replaced nor dropped are copied.
bool export_run(Export *e, PutMatrix *put_matrix, const char *activity, Error *error);

// It replaces the source's tensor of that name, if there is one. Without rows it is a scalar.
bool export_put(Export *e, Name name, const char *dtype, int rows, int cols, const void *bytes, Error *error);
void export_drop(Export *e, Name name);

// Writes the source's tensors into `folder`, quantizing the modules that ask for it. Every other tensor of a
// checkpoint is copied as it is.
bool model_export(const Model *model, const WeightSource *source, const char *folder, size_t shard_limit,
                  Error *error);
