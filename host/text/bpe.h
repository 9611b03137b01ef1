// Byte-pair encoding of one word.
#pragma once

#include "host/text/token.h"
#include "host/text/vocabulary.h"

typedef struct Bpe Bpe;

// Reads the merges and settings of tokenizer.json's "model". Borrows the vocabulary.
Bpe *bpe_create(const cJSON *json, const Vocabulary *vocabulary, Error *error);
void bpe_free(Bpe *bpe);

// Appends the tokens of a word that ends at offset `end`, in O(n log n) time.
void bpe_encode(Bpe *bpe, Tokens *tokens, Text word, size_t end);
