#include "host/io/fingerprint.h"

#include <inttypes.h>
#include <openssl/sha.h>
#include <stdio.h>
#include <string.h>

#include "host/io/safetensors.h"

// Each read is a round trip on a network disk, so the number of reads is bounded, as well as their bytes.
enum { SAMPLED_BYTES = 64 << 20, SAMPLED_TENSORS = 2048, WINDOWS = 2 };

static uint64_t hash(const void *bytes, size_t size) {
    unsigned char digest[SHA256_DIGEST_LENGTH];
    uint64_t first;
    memcpy(&first, SHA256(bytes, size, digest), sizeof first);
    return first;
}

static uint64_t combine(uint64_t a, uint64_t b) {
    return hash((uint64_t[]){a, b}, 2 * sizeof a);
}

static uint64_t hash_header(const StoredTensor *tensor) {
    uint64_t names =
        combine(hash(tensor->name, strlen(tensor->name)), hash(tensor->dtype, strlen(tensor->dtype)));
    return combine(names, hash(tensor->shape, tensor->dims * sizeof *tensor->shape));
}

// Mixes in the whole tensor if it is within `allowance`, and otherwise the middle of each of its halves.
static bool add_bytes(uint64_t *value, const TensorFiles *files, const StoredTensor *tensor, size_t allowance,
                      Error *error) {
    int windows = tensor->bytes <= allowance ? 1 : WINDOWS;
    size_t part = tensor->bytes / windows;
    for (int i = 0; i < windows; i++) {
        StoredTensor window = *tensor;
        window.bytes = MIN(part, allowance / windows);
        window.offset += (int64_t)(i * part + (part - window.bytes) / 2);
        void *bytes = tensor_files_read(files, &window, error);
        if (!bytes) return false;
        *value = combine(*value, hash(bytes, window.bytes));
        free(bytes);
    }
    return true;
}

bool fingerprint_model(char text[FINGERPRINT_TEXT_SIZE], const char *folder, Error *error) {
    TensorFiles *files = tensor_files_open_model(folder, error);
    if (!files) return false;
    size_t count = files->tensors.count, total = 0;
    for (size_t i = 0; i < count; i++) total += files->tensors.items[i].bytes;
    bool is_small = total <= SAMPLED_BYTES, read = true;
    size_t one_in = is_small ? 1 : (count + SAMPLED_TENSORS - 1) / SAMPLED_TENSORS;
    size_t allowance = is_small ? total : SAMPLED_BYTES / MAX(MIN(count, SAMPLED_TENSORS), 1);
    uint64_t sum = 0; // which doesn't depend on the tensors' order
    for (size_t i = 0; read && i < count; i++) {
        const StoredTensor *tensor = &files->tensors.items[i];
        uint64_t value = hash_header(tensor);
        if (value % one_in == 0) read = add_bytes(&value, files, tensor, allowance, error);
        sum += value;
    }
    snprintf(text, FINGERPRINT_TEXT_SIZE, "%016" PRIx64, sum);
    tensor_files_close(files);
    return read;
}
