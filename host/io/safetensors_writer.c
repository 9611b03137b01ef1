#include "host/io/safetensors_writer.h"

#include <string.h>

void tensor_writer_declare(TensorWriter *writer, const char *name, const char *dtype, int dims,
                           const int64_t *shape) {
    StoredTensor tensor = {.name = string_copy(name), .dims = dims, .bytes = stored_dtype_size(dtype)};
    snprintf(tensor.dtype, sizeof tensor.dtype, "%s", dtype);
    for (int i = 0; i < dims; i++) tensor.bytes *= tensor.shape[i] = shape[i];
    if (writer->tensors.count) {
        const StoredTensor *last = &writer->tensors.items[writer->tensors.count - 1];
        size_t filled = last->offset + last->bytes;
        bool next_shard = writer->shard_limit && filled + tensor.bytes > writer->shard_limit;
        tensor.file = last->file + next_shard;
        tensor.offset = next_shard ? 0 : (int64_t)filled;
    }
    ARRAY_PUSH(writer->tensors, tensor);
}

static int shard_count(const TensorWriter *writer) {
    return writer->tensors.items[writer->tensors.count - 1].file + 1;
}

static char *shard_name(const TensorWriter *writer, int shard) {
    if (shard_count(writer) == 1) return string_format("model.safetensors");
    return string_format("model-%05d-of-%05d.safetensors", shard + 1, shard_count(writer));
}

static void add_sizes(cJSON *entry, const char *key, const int64_t *sizes, int count) {
    cJSON *list = cJSON_AddArrayToObject(entry, key);
    for (int i = 0; i < count; i++) cJSON_AddItemToArray(list, cJSON_CreateNumber((double)sizes[i]));
}

char *tensor_writer_header(const TensorWriter *writer, int shard, size_t *size) {
    cJSON *header = cJSON_CreateObject();
    cJSON_AddStringToObject(cJSON_AddObjectToObject(header, "__metadata__"), "format", "pt");
    for (size_t i = writer->appended; i < writer->tensors.count && writer->tensors.items[i].file == shard;
         i++) {
        const StoredTensor *tensor = &writer->tensors.items[i];
        cJSON *entry = cJSON_AddObjectToObject(header, tensor->name);
        cJSON_AddStringToObject(entry, "dtype", tensor->dtype);
        add_sizes(entry, "shape", tensor->shape, tensor->dims);
        add_sizes(entry, "data_offsets", (int64_t[]){tensor->offset, tensor->offset + (int64_t)tensor->bytes},
                  2);
    }
    char *text = cJSON_PrintUnformatted(header), *bytes = NULL;
    cJSON_Delete(header);
    if (text) {
        uint64_t length = round_up(strlen(text), 8); // spaces pad it, so that the data is aligned
        bytes = string_format("%8s%-*s", "", (int)length, text);
        memcpy(bytes, &length, sizeof length);
        *size = sizeof length + length;
    }
    free(text);
    return bytes;
}

static bool begin_shard(TensorWriter *writer, int shard, Error *error) {
    size_t size;
    char *name = shard_name(writer, shard), *header = tensor_writer_header(writer, shard, &size);
    char *path = writer->shard_limit ? string_format("%s/%s", writer->path, name) : string_copy(writer->path);
    bool begun = header ? atomic_file_open(&writer->file, path, error)
                        : FAIL(error, "can't write %s: out of memory", path);
    if (begun) fwrite(header, 1, size, writer->file.stream);
    free(name);
    free(header);
    free(path);
    return begun;
}

static bool write_index(const TensorWriter *writer, Error *error) {
    cJSON *index = cJSON_CreateObject(), *metadata = cJSON_AddObjectToObject(index, "metadata");
    cJSON *map = cJSON_AddObjectToObject(index, "weight_map");
    size_t total = 0;
    for (size_t i = 0; i < writer->tensors.count; i++) {
        const StoredTensor *tensor = &writer->tensors.items[i];
        char *name = shard_name(writer, tensor->file);
        cJSON_AddStringToObject(map, tensor->name, name);
        free(name);
        total += tensor->bytes;
    }
    cJSON_AddNumberToObject(metadata, "total_size", (double)total);
    char *path = string_format("%s/model.safetensors.index.json", writer->path);
    bool written = file_write_json(path, index, error);
    free(path);
    cJSON_Delete(index);
    return written;
}

bool tensor_writer_append(TensorWriter *writer, const void *bytes, Error *error) {
    const StoredTensor *tensor = &writer->tensors.items[writer->appended];
    if (!writer->file.stream && !begin_shard(writer, tensor->file, error)) return false;
    bool written = fwrite(bytes, 1, tensor->bytes, writer->file.stream) == tensor->bytes;
    bool last = ++writer->appended == writer->tensors.count;
    // Committing is also what reports a failed write.
    if ((!written || last || tensor[1].file != tensor->file) && !atomic_file_commit(&writer->file, error))
        return false;
    return !last || shard_count(writer) == 1 || write_index(writer, error);
}

void tensor_writer_free(TensorWriter *writer) {
    atomic_file_discard(&writer->file);
    for (size_t i = 0; i < writer->tensors.count; i++) free(writer->tensors.items[i].name);
    free(writer->tensors.items);
}
