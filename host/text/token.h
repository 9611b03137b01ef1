// A token, and where it lies in the text that was encoded.
#pragma once

#include <stdint.h>

#include "host/base/memory.h"

typedef struct {
    int32_t id;
    uint32_t end; // the offset that follows its last byte
} Token;

typedef ARRAY(Token) Tokens;
