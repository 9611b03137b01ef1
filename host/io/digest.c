#include "host/io/digest.h"

#include <errno.h>
#include <openssl/evp.h>
#include <stdio.h>
#include <string.h>

static bool add_file(EVP_MD_CTX *state, const char *path, Error *error) {
    FILE *stream = fopen(path, "rb");
    if (!stream) return FAIL(error, "can't read %s: %s", path, strerror(errno));
    char block[1 << 16];
    while (!feof(stream) && !ferror(stream))
        EVP_DigestUpdate(state, block, fread(block, 1, sizeof block, stream));
    bool whole = !ferror(stream) || FAIL(error, "can't read %s: %s", path, strerror(errno));
    fclose(stream);
    return whole;
}

bool digest_file(char text[DIGEST_TEXT_SIZE], const char *algorithm, const void *prefix, size_t prefix_size,
                 const char *path, Error *error) {
    EVP_MD_CTX *state = EVP_MD_CTX_new();
    bool hashed = state && EVP_DigestInit(state, EVP_get_digestbyname(algorithm)) &&
                  EVP_DigestUpdate(state, prefix, prefix_size);
    if (!hashed) error_set(error, "OpenSSL can't compute %s", algorithm);
    hashed = hashed && add_file(state, path, error);

    unsigned char bytes[EVP_MAX_MD_SIZE];
    unsigned count = 0;
    if (hashed) EVP_DigestFinal(state, bytes, &count);
    *text = '\0';
    for (size_t i = 0; i < count; i++) snprintf(text + 2 * i, 3, "%02x", bytes[i]);
    EVP_MD_CTX_free(state);
    return hashed;
}
