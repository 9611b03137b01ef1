// Reading safetensors: one file, or a Hugging Face folder's shards.
#pragma once

#include <stdint.h>

#include "host/base/memory.h"
#include "host/base/name_map.h"

enum { STORED_MAX_DIMS = 8 };

typedef struct {
    char *name;
    char dtype[16]; // the file's word for it: "BF16", "F32", "U8", "F8_E4M3"...
    int dims;
    int64_t shape[STORED_MAX_DIMS];
    size_t bytes;
    int file;
    int64_t offset;
    size_t row_pitch; // in the file, if it is a block of a wider tensor; else 0
    bool used;        // set by tensor_files_take
} StoredTensor;

typedef struct {
    char *path;
    int descriptor;
} TensorFile;

typedef struct {
    char *path; // of the file or folder
    ARRAY(TensorFile) files;
    ARRAY(StoredTensor) tensors;
    NameMap by_name;
} TensorFiles;

TensorFiles *tensor_files_open(const char *path, Error *error);
// Opens model.safetensors, or the shards that model.safetensors.index.json names.
TensorFiles *tensor_files_open_model(const char *folder, Error *error);
void tensor_files_close(TensorFiles *files); // NULL is allowed

// Replaces the prefix `from` by `to` in every tensor's name.
bool tensor_files_rename(TensorFiles *files, const char *from, const char *to, Error *error);

StoredTensor *tensor_files_find(const TensorFiles *files, const char *name); // NULL if absent

// Marks the tensor as used. It must exist and have the shape [rows, cols]; [cols] if `rows` is 0; or one
// element if both are 0.
const StoredTensor *tensor_files_take(TensorFiles *files, const char *name, int rows, int cols, Error *error);

// A sub-matrix that can be read by itself. The rows of a 3-D tensor count through all its matrices, and a
// vector has one row.
StoredTensor stored_block(const StoredTensor *tensor, int64_t first_row, int rows, int first_col, int cols);

bool tensor_files_read_into(void *out, const TensorFiles *files, const StoredTensor *tensor, Error *error);
// The stored bytes, to be freed.
void *tensor_files_read(const TensorFiles *files, const StoredTensor *tensor, Error *error);
// The values of an F32, F16 or BF16 tensor, to be freed. They must be finite.
float *tensor_files_read_floats(const TensorFiles *files, const StoredTensor *tensor, Error *error);

// Bytes per element, or 0 for an unknown dtype.
size_t stored_dtype_size(const char *dtype);
