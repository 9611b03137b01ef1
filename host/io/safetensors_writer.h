// Writing safetensors without holding the data: declare every tensor, then append them in the same order.
#pragma once

#include "host/io/file.h"
#include "host/io/safetensors.h"

// Zero it and set `path` to begin.
typedef struct {
    const char *path;
    // With a limit, `path` is a model's folder, which gets model.safetensors, or shards and their index.
    size_t shard_limit;

    ARRAY(StoredTensor) tensors;
    size_t appended;
    AtomicFile file;
} TensorWriter;

void tensor_writer_declare(TensorWriter *writer, const char *name, const char *dtype, int dims,
                           const int64_t *shape);
// The shard's header, with its length prefix, to be freed. NULL if memory runs out.
char *tensor_writer_header(const TensorWriter *writer, int shard, size_t *size);
bool tensor_writer_append(TensorWriter *writer, const void *bytes, Error *error);
void tensor_writer_free(TensorWriter *writer); // a file appears once its last tensor is appended
