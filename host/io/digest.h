#pragma once

#include <stddef.h>

#include "host/base/error.h"

enum { DIGEST_TEXT_SIZE = 129 };

// The hash, in hexadecimal, of `prefix` followed by the file's bytes. `algorithm` is "sha1", "sha256" or
// another of OpenSSL's.
bool digest_file(char text[DIGEST_TEXT_SIZE], const char *algorithm, const void *prefix, size_t prefix_size,
                 const char *path, Error *error);
