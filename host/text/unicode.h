// UTF-8 text. Only unicode_is_valid and unicode_repair take text that may be ill-formed.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include "host/base/memory.h"

// Borrowed bytes, which may hold NULs.
typedef struct {
    const char *bytes;
    size_t size;
} Text;

typedef ARRAY(char) TextBuffer;
typedef ARRAY(uint32_t) Offsets;

static inline Text text_slice(Text text, size_t start, size_t end) {
    return (Text){text.bytes + start, end - start};
}

static inline Text text_of_string(const char *string) {
    return (Text){string, strlen(string)};
}

static inline Text text_of_buffer(const TextBuffer *buffer) {
    return (Text){buffer->items ? buffer->items : "", buffer->count};
}

void text_append(TextBuffer *buffer, Text text);
void unicode_append(TextBuffer *buffer, int32_t character);

// The character that starts, or ends, at `*offset`, which moves over it.
int32_t unicode_next(Text text, size_t *offset);
int32_t unicode_previous(Text text, size_t *offset);

// \s and \w of Unicode regular expressions.
bool unicode_is_space(int32_t character);
bool unicode_is_word(int32_t character);

bool unicode_is_valid(Text text);

// Appends `text` with U+FFFD for each ill-formed sequence, counted as Python and Rust count them.
void unicode_repair(TextBuffer *repaired, Text text);

// Appends the NFC form of `text`. `origins` gets, for each new byte, the offset in `text` that follows it:
// exact at ASCII characters and wherever nothing changed.
void unicode_compose(TextBuffer *composed, Offsets *origins, Text text);
