// Where a model's weights come from, a checkpoint or a seed, and how one matrix reaches a device.
#pragma once

#include "host/weights/format.h"

typedef struct {
    TensorFiles *files; // NULL to draw the weights from `seed`
    uint64_t seed;
    bool (*is_cancelled)(void); // optional; asked between modules
    BlockSize fp8_block;
} WeightSource;

// Opens the folder's files, which the caller closes whether or not it succeeds.
bool source_open(WeightSource *source, const Model *model, const char *folder, Error *error);

// Whether the folder has a tensor called `head` that differs from the embedding. False if it can't be read.
bool source_has_own_head(const Model *model, const char *folder, const char *head);

StoredMatrix source_matrix(const WeightSource *source, const Module *module, int matrix); // it has files

// One matrix in the device's workspace, in a checkpoint's layout.
typedef struct {
    Tensor values; // BF16 or F32; absent for NVFP4
    uint8_t *codes, *scales;
    float tensor_scale;
} StagedMatrix;

// Checks that every tensor is there with the right shape, and that none would be silently left out.
bool source_check(const WeightSource *source, const Model *model, Error *error);

// NVFP4, BF16, or F32 for a matrix stored as F32, F16 or FP8. These follow source_check.
DType source_stored_type(const WeightSource *source, const Module *module);
DType source_staged_type(const WeightSource *source, const Module *module);

// The held slice of a matrix from the files, with the tensor scale for quantizing it if the module asks. Any
// thread may call it. `host` is as for stored_read.
bool source_read(HostMatrix *host, const WeightSource *source, const Module *module, int matrix,
                 Error *error);

// Brings that to the workspace, or draws it there if the source is a seed, and quantizes it if the module
// asks. It stays until the next call.
bool source_stage(StagedMatrix *staged, const WeightSource *source, Device *device, const Module *module,
                  int matrix, const HostMatrix *host, Error *error);

// Warns that reading has rounded that many weights, unless there are none.
void source_report_rounding(size_t rounded);

// Whether the module's format stores input scales.
bool source_has_input_scales(const WeightSource *source, const Module *module);

// The tensor scale that calibration chose for a matrix's input.
bool source_input_scale(float *scale, const WeightSource *source, const Module *module, int matrix,
                        Error *error);

// A vector's held values in host memory, to be freed.
float *source_vector(const WeightSource *source, const Vector *vector, Error *error);
