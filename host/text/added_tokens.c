#include "host/text/added_tokens.h"

// The node that `byte` leads to from `parent`, or 0. Node 0 is the empty text.
static int32_t find_child(const AddedTokens *added, int32_t parent, uint8_t byte) {
    if (parent == 0) return added->roots[byte];
    int32_t child = added->nodes.items[parent].first_child;
    while (child && added->nodes.items[child].byte != byte) child = added->nodes.items[child].sibling;
    return child;
}

static int32_t add_child(AddedTokens *added, int32_t parent, uint8_t byte) {
    int32_t child = (int32_t)added->nodes.count;
    ARRAY_PUSH(added->nodes, (TrieNode){.byte = byte});
    int32_t *link = parent == 0 ? &added->roots[byte] : &added->nodes.items[parent].first_child;
    added->nodes.items[child].sibling = *link;
    *link = child;
    return child;
}

void added_tokens_put(AddedTokens *added, Text text, AddedToken token) {
    if (added->nodes.count == 0) ARRAY_PUSH(added->nodes, (TrieNode){0});
    int32_t node = 0;
    for (size_t i = 0; i < text.size; i++) {
        int32_t child = find_child(added, node, text.bytes[i]);
        node = child ? child : add_child(added, node, text.bytes[i]);
    }
    added->nodes.items[node].ends_token = true;
    added->nodes.items[node].token = token;
}

void added_tokens_free(AddedTokens *added) {
    free(added->nodes.items);
}

// The longest token that starts at `start`, or NULL. Sets `end` if there is one.
static const AddedToken *longest_at(const AddedTokens *added, Text text, size_t start, size_t *end) {
    const AddedToken *longest = NULL;
    int32_t node = 0;
    for (size_t i = start; i < text.size && (node = find_child(added, node, text.bytes[i])); i++) {
        if (!added->nodes.items[node].ends_token) continue;
        longest = &added->nodes.items[node].token;
        *end = i + 1;
    }
    return longest;
}

const AddedToken *added_tokens_get(const AddedTokens *added, Text text) {
    size_t end = 0;
    const AddedToken *token = longest_at(added, text, 0, &end);
    return end == text.size ? token : NULL;
}

static bool touches_word(Text text, size_t start, size_t end) {
    return (start > 0 && unicode_is_word(unicode_previous(text, &start))) ||
           (end < text.size && unicode_is_word(unicode_next(text, &end)));
}

static size_t skip_spaces_back(Text text, size_t offset, size_t floor) {
    for (size_t ahead = offset; offset > floor && unicode_is_space(unicode_previous(text, &ahead));)
        offset = ahead;
    return offset;
}

static size_t skip_spaces(Text text, size_t offset) {
    for (size_t ahead = offset; offset < text.size && unicode_is_space(unicode_next(text, &ahead));)
        offset = ahead;
    return offset;
}

bool added_tokens_next(const AddedTokens *added, Text text, AddedMatch *match) {
    for (size_t start = match->resume, end; start < text.size; start = end) {
        end = start + 1;
        const AddedToken *token = longest_at(added, text, start, &end);
        if (!token || (token->single_word && touches_word(text, start, end))) continue;
        *match = (AddedMatch){.token = token,
                              .start = token->lstrip ? skip_spaces_back(text, start, match->end) : start,
                              .end = token->rstrip ? skip_spaces(text, MAX(end, match->end)) : end,
                              .resume = end};
        return true;
    }
    return false;
}
