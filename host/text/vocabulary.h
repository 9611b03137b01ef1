// Tokens by id and by name. A name is as tokenizer.json spells it, with a printable character for each byte.
#pragma once

#include <cjson/cJSON.h>

#include "host/base/name_map.h"
#include "host/text/unicode.h"

typedef struct {
    char *name; // NULL for an id that no token has
    Text bytes; // what it decodes to; in the same allocation as `name`
} VocabularyEntry;

// Empty when zeroed.
typedef struct {
    ARRAY(VocabularyEntry) entries; // by id
    NameMap ids;                    // of the model's own tokens, without the added ones
    int32_t count;                  // of those
} Vocabulary;

// Reads the "vocab" of tokenizer.json's model.
bool vocabulary_read(Vocabulary *vocabulary, const cJSON *json, Error *error);
void vocabulary_free(Vocabulary *vocabulary);

// Makes `id` decode as `name`, which is valid UTF-8. False if the id is taken.
bool vocabulary_define(Vocabulary *vocabulary, int32_t id, const char *name);

// The id of a name, or -1.
int32_t vocabulary_find(const Vocabulary *vocabulary, Text name);

// Appends the name that spells these bytes.
void vocabulary_spell(TextBuffer *name, Text bytes);
