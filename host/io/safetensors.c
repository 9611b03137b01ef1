#include "host/io/safetensors.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <sys/stat.h>
#include <unistd.h>

#include "host/io/file.h"
#include "host/io/json_fields.h"
#include "host/io/json_limits.h"
#include "kernels/numbers.h"

enum { HEADER_LIMIT = 100000000 }; // the format's own

size_t stored_dtype_size(const char *dtype) {
    static const struct {
        const char *name;
        size_t size;
    } known[] = {{"BOOL", 1}, {"U8", 1},   {"I8", 1},  {"F8_E4M3", 1}, {"F8_E5M2", 1},
                 {"F16", 2},  {"BF16", 2}, {"I16", 2}, {"U16", 2},     {"F32", 4},
                 {"I32", 4},  {"U32", 4},  {"F64", 8}, {"I64", 8},     {"U64", 8}};
    for (size_t i = 0; i < COUNT_OF(known); i++)
        if (strcmp(dtype, known[i].name) == 0) return known[i].size;
    return 0;
}

static bool read_at(int descriptor, void *out, size_t bytes, int64_t offset, Error *error) {
    for (size_t done = 0; done < bytes;) {
        ssize_t got = pread(descriptor, (char *)out + done, bytes - done, offset + (int64_t)done);
        if (got < 0 && errno == EINTR) continue;
        if (got <= 0) return FAIL(error, "%s", got ? strerror(errno) : "the file is cut short");
        done += got;
    }
    return true;
}

// A JSON list of at most `limit` whole numbers. Returns how many, or -1.
static int read_sizes(int64_t *out, const cJSON *list, int limit) {
    if (!cJSON_IsArray(list)) return -1;
    int count = 0;
    for (const cJSON *item = list->child; item; item = item->next) {
        double value = cJSON_GetNumberValue(item);
        if (count == limit || !(value >= 0 && value <= 0x1p53 && value == floor(value))) return -1;
        out[count++] = (int64_t)value;
    }
    return count;
}

static bool parse_entry(StoredTensor *tensor, const cJSON *entry, int64_t data_bytes, Error *error) {
    const char *dtype = cJSON_GetStringValue(field(entry, "dtype"));
    int64_t offsets[2];
    tensor->dims = read_sizes(tensor->shape, field(entry, "shape"), STORED_MAX_DIMS);
    if (!dtype || tensor->dims < 0 || read_sizes(offsets, field(entry, "data_offsets"), 2) != 2 ||
        offsets[0] > offsets[1])
        return FAIL(error, "needs a valid dtype, data_offsets and shape, of at most %d dimensions",
                    STORED_MAX_DIMS);
    double needed = (double)stored_dtype_size(dtype);
    if (needed == 0) return FAIL(error, "has the unknown dtype %s", dtype);
    for (int i = 0; i < tensor->dims; i++) needed *= (double)tensor->shape[i];
    if (needed != (double)(offsets[1] - offsets[0]))
        return FAIL(error, "its shape needs %.0f bytes, but its data_offsets span %" PRId64, needed,
                    offsets[1] - offsets[0]);
    if (offsets[1] > data_bytes)
        return FAIL(error, "its data ends past the end of the file, which is cut short");
    snprintf(tensor->dtype, sizeof tensor->dtype, "%s", dtype);
    tensor->offset += offsets[0];
    tensor->bytes = offsets[1] - offsets[0];
    return true;
}

static int compare_offsets(const void *left, const void *right) {
    const StoredTensor *a = *(const StoredTensor *const *)left, *b = *(const StoredTensor *const *)right;
    return (a->offset > b->offset) - (a->offset < b->offset);
}

// Overlapping tensors would let a small file fill any amount of memory.
static bool check_disjoint(const TensorFiles *files, size_t first, Error *error) {
    ARRAY(const StoredTensor *) sorted = {0};
    for (size_t i = first; i < files->tensors.count; i++)
        if (files->tensors.items[i].bytes) ARRAY_PUSH(sorted, &files->tensors.items[i]);
    if (sorted.items) qsort(sorted.items, sorted.count, ARRAY_ITEM_SIZE(sorted), compare_offsets);
    bool disjoint = true;
    for (size_t i = 1; disjoint && i < sorted.count; i++) {
        const StoredTensor *a = sorted.items[i - 1], *b = sorted.items[i];
        disjoint = a->offset + (int64_t)a->bytes <= b->offset ||
                   FAIL(error, "tensors %s and %s overlap", a->name, b->name);
    }
    free(sorted.items);
    return disjoint;
}

static bool add_entries(TensorFiles *files, const cJSON *header, int64_t data_start, int64_t data_bytes,
                        Error *error) {
    if (!cJSON_IsObject(header)) return FAIL(error, "its header isn't a JSON object");
    size_t first = files->tensors.count;
    for (const cJSON *entry = header->child; entry; entry = entry->next) {
        if (strcmp(entry->string, "__metadata__") == 0) continue;
        StoredTensor tensor = {.file = (int)files->files.count - 1, .offset = data_start};
        if (!parse_entry(&tensor, entry, data_bytes, error))
            return FAIL_IN(error, "tensor %s", entry->string);
        const StoredTensor *earlier = tensor_files_find(files, entry->string);
        if (earlier)
            return FAIL(error, "tensor %s is also in %s", entry->string,
                        files->files.items[earlier->file].path);
        tensor.name = string_copy(entry->string);
        name_map_put(&files->by_name, tensor.name, strlen(tensor.name), (int)files->tensors.count);
        ARRAY_PUSH(files->tensors, tensor);
    }
    return check_disjoint(files, first, error);
}

static bool read_header(TensorFiles *files, int descriptor, Error *error) {
    struct stat status;
    uint64_t size;
    if (fstat(descriptor, &status)) return FAIL(error, "%s", strerror(errno));
    if (!read_at(descriptor, &size, sizeof size, 0, error)) return false;
    int64_t data_start = (int64_t)(sizeof size + size);
    if (size > HEADER_LIMIT)
        return FAIL(error, "not a safetensors file: its header would take %" PRIu64 " bytes", size);
    char *text = NEW(char, size + 1);
    bool read = read_at(descriptor, text, size, sizeof size, error) && json_within_limits(text, size, error);
    cJSON *header = read ? cJSON_Parse(text) : NULL;
    read = read && add_entries(files, header, data_start, status.st_size - data_start, error);
    cJSON_Delete(header);
    free(text);
    return read;
}

static bool add_file(TensorFiles *files, const char *path, Error *error) {
    TensorFile file = {string_copy(path), open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK)};
    bool opened = file.descriptor >= 0 || FAIL(error, "%s", strerror(errno));
    ARRAY_PUSH(files->files, file);
    return (opened && read_header(files, file.descriptor, error)) || FAIL_IN(error, "can't read %s", path);
}

static bool add_shard(TensorFiles *files, const char *name, Error *error) {
    if (strchr(name, '/'))
        return FAIL(error, "the index of %s names a shard outside it: %s", files->path, name);
    char *path = string_format("%s/%s", files->path, name);
    bool added = add_file(files, path, error);
    free(path);
    return added;
}

static bool add_shards(TensorFiles *files, const char *index_path, Error *error) {
    cJSON *index = file_read_json(index_path, error);
    if (!index) return false;
    const cJSON *map = field(index, "weight_map");
    bool added = cJSON_IsObject(map) || FAIL(error, "%s has no weight_map", index_path);
    NameMap seen = {0};
    for (const cJSON *entry = added ? map->child : NULL; added && entry; entry = entry->next) {
        const char *shard = cJSON_GetStringValue(entry);
        if (!shard) {
            added = FAIL(error, "%s: the shard of %s isn't a file name", index_path, entry->string);
        } else if (name_map_get(&seen, shard, strlen(shard)) < 0) {
            name_map_put(&seen, shard, strlen(shard), 0);
            added = add_shard(files, shard, error);
        }
    }
    name_map_free(&seen);
    cJSON_Delete(index);
    return added;
}

static TensorFiles *tensor_files_new(const char *path) {
    TensorFiles *files = NEW(TensorFiles, 1);
    files->path = string_copy(path);
    return files;
}

TensorFiles *tensor_files_open(const char *path, Error *error) {
    TensorFiles *files = tensor_files_new(path);
    if (add_file(files, path, error)) return files;
    tensor_files_close(files);
    return NULL;
}

TensorFiles *tensor_files_open_model(const char *folder, Error *error) {
    TensorFiles *files = tensor_files_new(folder);
    char *single = string_format("%s/model.safetensors", folder),
         *index = string_format("%s.index.json", single);
    bool opened =
        file_exists(single) ? add_file(files, single, error)
        : file_exists(index)
            ? add_shards(files, index, error)
            : FAIL(error, "%s has neither model.safetensors nor model.safetensors.index.json", folder);
    free(single);
    free(index);
    if (opened) return files;
    tensor_files_close(files);
    return NULL;
}

void tensor_files_close(TensorFiles *files) {
    if (!files) return;
    for (size_t i = 0; i < files->files.count; i++) {
        if (files->files.items[i].descriptor >= 0) close(files->files.items[i].descriptor);
        free(files->files.items[i].path);
    }
    for (size_t i = 0; i < files->tensors.count; i++) free(files->tensors.items[i].name);
    free(files->files.items);
    free(files->tensors.items);
    name_map_free(&files->by_name);
    free(files->path);
    free(files);
}

bool tensor_files_rename(TensorFiles *files, const char *from, const char *to, Error *error) {
    name_map_free(&files->by_name);
    for (size_t i = 0; i < files->tensors.count; i++) {
        char *old = files->tensors.items[i].name, *name = old;
        if (string_starts_with(old, from)) {
            files->tensors.items[i].name = name = string_format("%s%s", to, old + strlen(from));
            free(old);
        }
        if (tensor_files_find(files, name))
            return FAIL(error, "%s has tensor %s under two names", files->path, name);
        name_map_put(&files->by_name, name, strlen(name), (int)i);
    }
    return true;
}

StoredTensor *tensor_files_find(const TensorFiles *files, const char *name) {
    int index = name_map_get(&files->by_name, name, strlen(name));
    return index < 0 ? NULL : &files->tensors.items[index];
}

typedef struct {
    char text[STORED_MAX_DIMS * 20];
} ShapeText;

static ShapeText shape_text(const int64_t *shape, int dims) {
    ShapeText out = {""};
    for (int i = 0, used = 0; i < dims; i++)
        used += snprintf(out.text + used, sizeof out.text - used, "%s%" PRId64, i ? ", " : "", shape[i]);
    return out;
}

const StoredTensor *tensor_files_take(TensorFiles *files, const char *name, int rows, int cols,
                                      Error *error) {
    StoredTensor *tensor = tensor_files_find(files, name);
    if (!tensor) {
        error_set(error, "%s: tensor %s is missing", files->path, name);
        return NULL;
    }
    int dims = (rows > 0) + (cols > 0);
    const int64_t both[] = {rows, cols}, *shape = both + 2 - dims;
    if (dims ? tensor->dims != dims || memcmp(tensor->shape, shape, dims * sizeof *shape) != 0
             : tensor->bytes != stored_dtype_size(tensor->dtype)) {
        error_set(error, "%s: tensor %s has shape [%s], expected [%s]", files->path, name,
                  shape_text(tensor->shape, tensor->dims).text, shape_text(shape, dims).text);
        return NULL;
    }
    tensor->used = true;
    return tensor;
}

StoredTensor stored_block(const StoredTensor *tensor, int64_t first_row, int rows, int first_col, int cols) {
    StoredTensor block = *tensor;
    size_t size = stored_dtype_size(tensor->dtype), pitch = tensor->shape[tensor->dims - 1] * size;
    block.dims = 2;
    block.shape[0] = rows;
    block.shape[1] = cols;
    block.bytes = size * rows * cols;
    block.offset += (int64_t)(first_row * pitch + first_col * size);
    block.row_pitch = cols * size < pitch ? pitch : 0;
    return block;
}

// Between them, a node's ranks read every column of these rows, so whole rows are prefetched.
static bool read_each_row(int descriptor, char *out, const StoredTensor *block, Error *error) {
    size_t rows = block->shape[0], width = block->bytes / rows, pitch = block->row_pitch;
    posix_fadvise(descriptor, block->offset, (off_t)(rows * pitch), POSIX_FADV_WILLNEED);
    for (size_t row = 0; row < rows; row++)
        if (!read_at(descriptor, out + row * width, width, block->offset + (int64_t)(row * pitch), error))
            return false;
    return true;
}

// Where the gaps between rows are short, it reads through them, since a system call for each row costs more.
static bool read_block(int descriptor, char *out, const StoredTensor *block, Error *error) {
    size_t rows = block->shape[0], width = block->bytes / rows, pitch = block->row_pitch,
           run = MAX((1 << 20) / pitch, 1);
    if (pitch - width >= 2048) return read_each_row(descriptor, out, block, error);
    char *wide = NEW(char, run *pitch);
    bool read = true;
    for (size_t first = 0; read && first < rows; first += run) {
        size_t count = MIN(run, rows - first);
        read = read_at(descriptor, wide, (count - 1) * pitch + width,
                       block->offset + (int64_t)(first * pitch), error);
        for (size_t row = 0; row < count; row++)
            memcpy(out + (first + row) * width, wide + row * pitch, width);
    }
    free(wide);
    return read;
}

bool tensor_files_read_into(void *out, const TensorFiles *files, const StoredTensor *tensor, Error *error) {
    const TensorFile *file = &files->files.items[tensor->file];
    return (tensor->row_pitch ? read_block(file->descriptor, out, tensor, error)
                              : read_at(file->descriptor, out, tensor->bytes, tensor->offset, error)) ||
           FAIL_IN(error, "can't read %s from %s", tensor->name, file->path);
}

void *tensor_files_read(const TensorFiles *files, const StoredTensor *tensor, Error *error) {
    void *bytes = memory_resize(NULL, tensor->bytes, 1);
    if (tensor_files_read_into(bytes, files, tensor, error)) return bytes;
    free(bytes);
    return NULL;
}

static float f16_decode(uint16_t half) {
    uint32_t sign = (uint32_t)(half >> 15) << 31, rest = (uint32_t)(half & 0x7FFF) << 13;
    if ((half & 0x7C00) == 0x7C00) return float_from_bits(sign | 0x7F800000 | rest);
    return float_from_bits(sign | rest) * 0x1p112f; // the difference of the two exponent biases
}

float *tensor_files_read_floats(const TensorFiles *files, const StoredTensor *tensor, Error *error) {
    bool is_f16 = strcmp(tensor->dtype, "F16") == 0, is_f32 = strcmp(tensor->dtype, "F32") == 0;
    if (!is_f16 && !is_f32 && strcmp(tensor->dtype, "BF16") != 0) {
        error_set(error, "%s: tensor %s has dtype %s, expected BF16, F16 or F32", files->path, tensor->name,
                  tensor->dtype);
        return NULL;
    }
    void *stored = tensor_files_read(files, tensor, error);
    if (!stored) return NULL;
    size_t count = tensor->bytes / stored_dtype_size(tensor->dtype);
    float *values = stored;
    if (!is_f32) {
        const uint16_t *halves = stored;
        values = memory_resize(NULL, count, sizeof *values);
        for (size_t i = 0; i < count; i++)
            values[i] = is_f16 ? f16_decode(halves[i]) : bf16_decode(halves[i]);
        free(stored);
    }
    for (size_t i = 0; i < count; i++) {
        if (isfinite(values[i])) continue;
        error_set(error, "%s: tensor %s holds a value that isn't finite", files->path, tensor->name);
        free(values);
        return NULL;
    }
    return values;
}
