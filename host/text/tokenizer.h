// A tokenizer.json with a byte-level BPE model. It gives the ids of Hugging Face's tokenizers, without the
// special tokens that a post-processor would add.
#pragma once

#include "host/text/token.h"
#include "host/text/unicode.h"

typedef struct Tokenizer Tokenizer;

Tokenizer *tokenizer_load(const char *path, Error *error);
Tokenizer *tokenizer_retain(Tokenizer *tokenizer); // NULL is allowed in both
void tokenizer_release(Tokenizer *tokenizer);

// Appends the tokens of `text`. Ill-formed UTF-8 is read as U+FFFD, and offsets count the repaired text.
bool tokenizer_encode(Tokenizer *tokenizer, Tokens *tokens, Text text, Error *error);

// The same, but added tokens such as <|im_end|> are encoded as ordinary text.
bool tokenizer_encode_plain(Tokenizer *tokenizer, Tokens *tokens, Text text, Error *error);

// Appends the text of the ids, as valid UTF-8. An id without a token, as padded models have, adds nothing.
void tokenizer_decode(const Tokenizer *tokenizer, TextBuffer *text, const int32_t *ids, size_t count);

// A token's raw bytes, which may be part of a character. Empty for an id without a token.
const char *tokenizer_token_bytes(const Tokenizer *tokenizer, int32_t id, size_t *size);

// The id of an added token or a vocabulary entry, as tokenizer.json spells it, or -1.
int32_t tokenizer_find(const Tokenizer *tokenizer, Text name);

// Whether the id is an added token, and one that is marked special.
bool tokenizer_is_added(const Tokenizer *tokenizer, int32_t id);
bool tokenizer_is_special(const Tokenizer *tokenizer, int32_t id);

// The tokens that open a plain text, such as BOS. tokenizer_encode never adds them.
const Tokens *tokenizer_start(const Tokenizer *tokenizer);
