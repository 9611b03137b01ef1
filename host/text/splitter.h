// The pre-tokenizer: regular expressions, applied in turn, that cut text into the words that BPE sees.
#pragma once

#include <cjson/cJSON.h>

#include "host/text/unicode.h"

typedef struct Splitter Splitter;

// Reads the "pre_tokenizer" of tokenizer.json.
Splitter *splitter_create(const cJSON *json, Error *error);
void splitter_free(Splitter *splitter);

// Bounds the work on a text of this size, which the calls of splitter_split that follow share.
void splitter_begin(Splitter *splitter, size_t bytes);

// `end` is the offset in the whole text that follows the word.
typedef void WordVisitor(void *context, Text word, size_t end);

// Fails only if an expression passes those bounds.
bool splitter_split(Splitter *splitter, Text text, WordVisitor *visit, void *context, Error *error);
