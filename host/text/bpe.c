#include "host/text/bpe.h"

#include "host/io/json_fields.h"

enum { NONE = -1 };

typedef struct {
    int32_t pair[2], merged;
} Merge;

// A word is a linked list of symbols. A merge keeps the left one and sets the right one's id to NONE.
typedef struct {
    int32_t id, previous, next;
    uint32_t end;
} Symbol;

struct Bpe {
    const Vocabulary *vocabulary;
    Merge *merges; // by rank
    NameMap ranks; // keyed by the bytes of a merge's pair
    int32_t byte_ids[256], unknown_id;
    bool ignore_merges, fuse_unknown;

    // Scratch space, kept from word to word.
    TextBuffer name;
    ARRAY(Symbol) symbols;
    ARRAY(uint64_t) queue; // a min-heap of rank << 32 | left symbol
};

// A merge is written "left right" or ["left", "right"].
static bool merge_halves(const cJSON *json, Text halves[2]) {
    if (cJSON_IsString(json)) {
        const char *space = strchr(json->valuestring, ' ');
        if (!space) return false;
        halves[0] = (Text){json->valuestring, space - json->valuestring};
        halves[1] = text_of_string(space + 1);
        return true;
    }
    if (!cJSON_IsArray(json) || cJSON_GetArraySize(json) != 2) return false;
    for (int i = 0; i < 2; i++) {
        const char *half = cJSON_GetStringValue(cJSON_GetArrayItem(json, i));
        if (!half) return false;
        halves[i] = text_of_string(half);
    }
    return true;
}

static bool require_token(const Bpe *bpe, int32_t *id, Text name, Error *error) {
    *id = vocabulary_find(bpe->vocabulary, name);
    return *id != NONE || FAIL(error, "'%.*s' is not in the vocabulary", (int)name.size, name.bytes);
}

static bool read_merge(Bpe *bpe, Merge *merge, const cJSON *json, Error *error) {
    Text halves[2];
    if (!merge_halves(json, halves)) return FAIL(error, "expected two tokens");
    bpe->name.count = 0;
    for (int i = 0; i < 2; i++) {
        if (!require_token(bpe, &merge->pair[i], halves[i], error)) return false;
        text_append(&bpe->name, halves[i]);
    }
    return require_token(bpe, &merge->merged, text_of_buffer(&bpe->name), error);
}

static bool read_merges(Bpe *bpe, const cJSON *json, Error *error) {
    if (!cJSON_IsArray(json)) return FAIL(error, "model.merges must be a list");
    bpe->merges = NEW(Merge, cJSON_GetArraySize(json));
    int rank = 0;
    const cJSON *item;
    cJSON_ArrayForEach(item, json) {
        if (cJSON_IsString(item) && string_starts_with(item->valuestring, "#version")) continue;
        Merge *merge = &bpe->merges[rank];
        if (!read_merge(bpe, merge, item, error)) return FAIL_IN(error, "merge %d", rank + 1);
        name_map_put(&bpe->ranks, (const char *)merge->pair, sizeof merge->pair, rank++);
    }
    return true;
}

static bool read_settings(Bpe *bpe, const cJSON *json, Error *error) {
    if (cJSON_GetNumberValue(field(json, "dropout")) > 0) return FAIL(error, "BPE dropout is not supported");
    if (field_flag(json, "byte_fallback", false)) return FAIL(error, "byte_fallback is not supported");
    const char *affixes[] = {"continuing_subword_prefix", "end_of_word_suffix"};
    for (size_t i = 0; i < COUNT_OF(affixes); i++)
        if (*field_string(json, affixes[i])) return FAIL(error, "%s is not supported", affixes[i]);
    bpe->ignore_merges = field_flag(json, "ignore_merges", false);
    bpe->fuse_unknown = field_flag(json, "fuse_unk", false);
    const char *unknown = field_string(json, "unk_token");
    bpe->unknown_id = *unknown ? vocabulary_find(bpe->vocabulary, text_of_string(unknown)) : NONE;
    return true;
}

// The id of the token that is exactly these bytes, or NONE.
static int32_t find_bytes(Bpe *bpe, Text bytes) {
    bpe->name.count = 0;
    vocabulary_spell(&bpe->name, bytes);
    return vocabulary_find(bpe->vocabulary, text_of_buffer(&bpe->name));
}

Bpe *bpe_create(const cJSON *json, const Vocabulary *vocabulary, Error *error) {
    Bpe *bpe = NEW(Bpe, 1);
    bpe->vocabulary = vocabulary;
    for (int byte = 0; byte < 256; byte++)
        bpe->byte_ids[byte] = find_bytes(bpe, (Text){&(char){(char)byte}, 1});
    if (read_settings(bpe, json, error) && read_merges(bpe, field(json, "merges"), error)) return bpe;
    bpe_free(bpe);
    return NULL;
}

void bpe_free(Bpe *bpe) {
    if (!bpe) return;
    free(bpe->merges);
    name_map_free(&bpe->ranks);
    free(bpe->name.items);
    free(bpe->symbols.items);
    free(bpe->queue.items);
    free(bpe);
}

static void queue_push(Bpe *bpe, uint64_t entry) {
    ARRAY_PUSH(bpe->queue, entry);
    uint64_t *heap = bpe->queue.items;
    size_t hole = bpe->queue.count - 1;
    for (; hole > 0 && heap[(hole - 1) / 2] > entry; hole = (hole - 1) / 2) heap[hole] = heap[(hole - 1) / 2];
    heap[hole] = entry;
}

static uint64_t queue_pop(Bpe *bpe) {
    uint64_t *heap = bpe->queue.items;
    size_t count = --bpe->queue.count, hole = 0;
    uint64_t least = heap[0], last = heap[count];
    for (size_t child = 1; child < count; hole = child, child = 2 * child + 1) {
        child += child + 1 < count && heap[child + 1] < heap[child];
        if (heap[child] >= last) break;
        heap[hole] = heap[child];
    }
    heap[hole] = last;
    return least;
}

// Queues the merge of symbol `left` with its successor, if there is one.
static void queue_merge(Bpe *bpe, int32_t left) {
    const Symbol *symbols = bpe->symbols.items;
    if (left == NONE || symbols[left].next == NONE) return;
    int32_t pair[2] = {symbols[left].id, symbols[symbols[left].next].id};
    int rank = name_map_get(&bpe->ranks, (const char *)pair, sizeof pair);
    if (rank >= 0) queue_push(bpe, (uint64_t)rank << 32 | (uint32_t)left);
}

// A byte without a token becomes the unknown token, or is dropped if there is none.
static void start_symbols(Bpe *bpe, Text word, size_t end) {
    bpe->symbols.count = 0;
    bool after_unknown = false;
    for (size_t i = 0; i < word.size; i++) {
        int32_t id = bpe->byte_ids[(uint8_t)word.bytes[i]], index = (int32_t)bpe->symbols.count;
        bool unknown = id == NONE, fused = unknown && after_unknown && bpe->fuse_unknown;
        after_unknown = unknown;
        if (unknown) id = bpe->unknown_id;
        if (id == NONE || fused) continue;
        ARRAY_PUSH(bpe->symbols, (Symbol){id, index - 1, NONE, end - (word.size - i - 1)});
        if (index > 0) bpe->symbols.items[index - 1].next = index;
        queue_merge(bpe, index - 1);
    }
}

static void apply_merges(Bpe *bpe) {
    Symbol *symbols = bpe->symbols.items;
    while (bpe->queue.count > 0) {
        uint64_t entry = queue_pop(bpe);
        const Merge *merge = &bpe->merges[entry >> 32];
        int32_t index = (int32_t)(uint32_t)entry;
        Symbol *left = &symbols[index];
        bool stale =
            left->id != merge->pair[0] || left->next == NONE || symbols[left->next].id != merge->pair[1];
        if (stale) continue;
        Symbol *right = &symbols[left->next];
        *left = (Symbol){merge->merged, left->previous, right->next, right->end};
        right->id = NONE;
        if (left->next != NONE) symbols[left->next].previous = index;
        queue_merge(bpe, left->previous);
        queue_merge(bpe, index);
    }
}

void bpe_encode(Bpe *bpe, Tokens *tokens, Text word, size_t end) {
    int32_t whole = bpe->ignore_merges ? find_bytes(bpe, word) : NONE;
    if (whole != NONE) {
        ARRAY_PUSH(*tokens, (Token){whole, end});
        return;
    }
    start_symbols(bpe, word, end);
    apply_merges(bpe);
    for (size_t i = 0; i < bpe->symbols.count; i++) {
        const Symbol *symbol = &bpe->symbols.items[i];
        if (symbol->id != NONE) ARRAY_PUSH(*tokens, (Token){symbol->id, symbol->end});
    }
}
