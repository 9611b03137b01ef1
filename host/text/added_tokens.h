// Added tokens, such as <|im_end|>, which are cut out of the text before it is split into words.
#pragma once

#include "host/text/unicode.h"

typedef struct {
    int32_t id;
    bool special;
    bool single_word;    // matches only where no word character touches it
    bool lstrip, rstrip; // swallows the white space on that side
} AddedToken;

typedef struct {
    int32_t first_child, sibling; // 0 for none
    uint8_t byte;
    bool ends_token;
    AddedToken token;
} TrieNode;

// A trie of their texts. Empty when zeroed.
typedef struct {
    int32_t roots[256]; // by first byte
    ARRAY(TrieNode) nodes;
} AddedTokens;

// `text` is not empty.
void added_tokens_put(AddedTokens *added, Text text, AddedToken token);
void added_tokens_free(AddedTokens *added);

// The token whose text is exactly `text`, or NULL.
const AddedToken *added_tokens_get(const AddedTokens *added, Text text);

// Zeroed, it is at the start of a text.
typedef struct {
    const AddedToken *token;
    size_t start, end; // with the white space that it swallows
    size_t resume;     // where the search goes on
} AddedMatch;

// Moves `match` to the next token: the leftmost, and of those the longest. False if there is none.
bool added_tokens_next(const AddedTokens *added, Text text, AddedMatch *match);
