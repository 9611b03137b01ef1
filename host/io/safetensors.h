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

// Gives each tensor whose name starts with `from` the start `to`.
bool tensor_files_rename(TensorFiles *files, const char *from, const char *to, Error *error);

StoredTensor *tensor_files_find(const TensorFiles *files, const char *name); // NULL if absent

// The tensor, which must exist and have this shape: [rows, cols], [cols] if `rows` is 0, or one element if
// both are.
const StoredTensor *tensor_files_take(TensorFiles *files, const char *name, int rows, int cols, Error *error);

// A block of a matrix or of a stack's rows, or with one row, a range of a vector. Reading it reads little
// else.
StoredTensor stored_block(const StoredTensor *tensor, int64_t first_row, int rows, int first_col, int cols);

bool tensor_files_read_into(void *out, const TensorFiles *files, const StoredTensor *tensor, Error *error);
// The stored bytes, to be freed.
void *tensor_files_read(const TensorFiles *files, const StoredTensor *tensor, Error *error);
// The values of an F32, F16 or BF16 tensor, to be freed. They must be finite.
float *tensor_files_read_floats(const TensorFiles *files, const StoredTensor *tensor, Error *error);

// 0 for a dtype whose size we don't know.
size_t stored_dtype_size(const char *dtype);
