#include "host/text/tokenizer.h"

#include "host/io/file.h"
#include "host/io/json_fields.h"
#include "host/text/added_tokens.h"
#include "host/text/bpe.h"
#include "host/text/splitter.h"

enum { TEXT_LIMIT = 64 << 20, ADDED_TOKEN_LIMIT = 1024, ALL_ADDED_LIMIT = 8 << 20 }; // bytes

// Text passes through these in order.
struct Tokenizer {
    AddedTokens added_before_normalizing;
    bool composes; // the normalizer is NFC
    AddedTokens added_after_normalizing;
    Splitter *splitter;
    Bpe *bpe;
    Vocabulary vocabulary;
    Tokens start; // what the post-processor puts before a text
    int owners;
};

static bool read_normalizer(Tokenizer *tokenizer, const cJSON *json, Error *error) {
    if (!json) return true;
    if (field_is(json, "type", "NFC")) return tokenizer->composes = true;
    if (!field_is(json, "type", "Sequence"))
        return FAIL(error, "normalizer '%s' is not supported", field_string(json, "type"));
    const cJSON *parts = field(json, "normalizers"), *part;
    cJSON_ArrayForEach(part, parts) {
        if (!read_normalizer(tokenizer, part, error)) return false;
    }
    return true;
}

static void put_added_token(Tokenizer *tokenizer, const cJSON *json, Text content, int32_t id) {
    AddedToken token = {.id = id,
                        .special = field_flag(json, "special", false),
                        .single_word = field_flag(json, "single_word", false),
                        .lstrip = field_flag(json, "lstrip", false),
                        .rstrip = field_flag(json, "rstrip", false)};
    if (!field_flag(json, "normalized", !token.special)) {
        added_tokens_put(&tokenizer->added_before_normalizing, content, token);
        return;
    }
    TextBuffer composed = {0};
    Offsets origins = {0};
    if (tokenizer->composes) unicode_compose(&composed, &origins, content);
    added_tokens_put(&tokenizer->added_after_normalizing,
                     tokenizer->composes ? text_of_buffer(&composed) : content, token);
    free(composed.items);
    free(origins.items);
}

// Like Hugging Face, this numbers new tokens in order after the vocabulary, whatever their "id" says.
static bool read_added_tokens(Tokenizer *tokenizer, const cJSON *json, Error *error) {
    if (json && !cJSON_IsArray(json)) return FAIL(error, "added_tokens must be a list");
    int32_t next_id = tokenizer->vocabulary.count;
    size_t total = 0;
    const cJSON *item;
    cJSON_ArrayForEach(item, json) {
        Text content = text_of_string(field_string(item, "content"));
        if (content.size == 0 || content.size > ADDED_TOKEN_LIMIT || !unicode_is_valid(content))
            return FAIL(error, "an added token's content must be 1 to %d bytes of UTF-8", ADDED_TOKEN_LIMIT);
        total += content.size;
        if (total > ALL_ADDED_LIMIT)
            return FAIL(error, "the added tokens total over %d bytes", ALL_ADDED_LIMIT);
        int32_t id = tokenizer_find(tokenizer, content);
        if (id < 0) {
            id = next_id++;
            if (!vocabulary_define(&tokenizer->vocabulary, id, content.bytes))
                return FAIL(error, "added token '%s' would get the id %d, which is taken", content.bytes, id);
        }
        put_added_token(tokenizer, item, content, id);
    }
    return true;
}

// Of the post-processor, only the special tokens before a text matter here, such as Llama's BOS.
static bool read_start(Tokenizer *tokenizer, const cJSON *json, Error *error) {
    const cJSON *processors = field(json, "processors"), *pieces = field(json, "single"), *item;
    cJSON_ArrayForEach(item, processors) {
        if (!read_start(tokenizer, item, error)) return false;
    }
    cJSON_ArrayForEach(item, pieces) {
        if (!field(item, "SpecialToken")) break;
        const char *name = field_string(field(item, "SpecialToken"), "id");
        int32_t id = tokenizer_find(tokenizer, text_of_string(name));
        if (id < 0) return FAIL(error, "the post-processor adds '%s', which is no token", name);
        ARRAY_PUSH(tokenizer->start, (Token){id, 0});
    }
    return true;
}

static bool read_tokenizer(Tokenizer *tokenizer, const cJSON *json, Error *error) {
    const cJSON *model = field(json, "model"), *decoder = field(json, "decoder");
    if (!cJSON_IsObject(model)) return FAIL(error, "it has no model");
    if (field(model, "type") && !field_is(model, "type", "BPE"))
        return FAIL(error, "model '%s' is not supported, only byte-level BPE", field_string(model, "type"));
    if (!read_normalizer(tokenizer, field(json, "normalizer"), error)) return false;
    tokenizer->splitter = splitter_create(field(json, "pre_tokenizer"), error);
    if (!tokenizer->splitter) return false;
    if (decoder && !field_is(decoder, "type", "ByteLevel"))
        return FAIL(error, "decoder '%s' is not supported", field_string(decoder, "type"));
    if (!vocabulary_read(&tokenizer->vocabulary, field(model, "vocab"), error)) return false;
    tokenizer->bpe = bpe_create(model, &tokenizer->vocabulary, error);
    return tokenizer->bpe && read_added_tokens(tokenizer, field(json, "added_tokens"), error) &&
           read_start(tokenizer, field(json, "post_processor"), error);
}

Tokenizer *tokenizer_load(const char *path, Error *error) {
    cJSON *json = file_read_json(path, error);
    if (!json) return NULL;
    Tokenizer *tokenizer = tokenizer_retain(NEW(Tokenizer, 1));
    if (!read_tokenizer(tokenizer, json, error)) {
        error_prefix(error, "%s", path);
        tokenizer_release(tokenizer);
        tokenizer = NULL;
    }
    cJSON_Delete(json);
    return tokenizer;
}

Tokenizer *tokenizer_retain(Tokenizer *tokenizer) {
    if (tokenizer) tokenizer->owners++;
    return tokenizer;
}

void tokenizer_release(Tokenizer *tokenizer) {
    if (!tokenizer || --tokenizer->owners) return;
    added_tokens_free(&tokenizer->added_before_normalizing);
    added_tokens_free(&tokenizer->added_after_normalizing);
    splitter_free(tokenizer->splitter);
    bpe_free(tokenizer->bpe);
    vocabulary_free(&tokenizer->vocabulary);
    free(tokenizer->start.items);
    free(tokenizer);
}

const Tokens *tokenizer_start(const Tokenizer *tokenizer) {
    return &tokenizer->start;
}

typedef struct {
    Tokenizer *tokenizer;
    Tokens *tokens;
    Error *error;
    bool is_plain; // finds no added tokens
} Encoder;

// Appends the tokens of `text`, with offsets into `text`.
typedef bool Stage(Encoder *encoder, Text text);

static void encode_word(void *context, Text word, size_t end) {
    Encoder *encoder = context;
    bpe_encode(encoder->tokenizer->bpe, encoder->tokens, word, end);
}

static bool encode_words(Encoder *encoder, Text text) {
    return splitter_split(encoder->tokenizer->splitter, text, encode_word, encoder, encoder->error);
}

static bool encode_slice(Encoder *encoder, Stage *stage, Text text, size_t start, size_t end) {
    size_t first = encoder->tokens->count;
    if (start < end && !stage(encoder, text_slice(text, start, end))) return false;
    for (size_t i = first; i < encoder->tokens->count; i++) encoder->tokens->items[i].end += start;
    return true;
}

// Cuts out the added tokens, and hands the text between them to the next stage.
static bool encode_around(Encoder *encoder, const AddedTokens *added, Stage *stage, Text text) {
    size_t done = 0;
    for (AddedMatch match = {0}; !encoder->is_plain && added_tokens_next(added, text, &match);
         done = match.end) {
        if (!encode_slice(encoder, stage, text, done, match.start)) return false;
        ARRAY_PUSH(*encoder->tokens, (Token){match.token->id, match.end});
    }
    return encode_slice(encoder, stage, text, done, text.size);
}

static bool normalize_and_encode(Encoder *encoder, Text text) {
    const AddedTokens *added = &encoder->tokenizer->added_after_normalizing;
    if (!encoder->tokenizer->composes) return encode_around(encoder, added, encode_words, text);
    TextBuffer composed = {0};
    Offsets origins = {0};
    ARRAY_PUSH(origins, 0); // where a lone prefix space ends
    unicode_compose(&composed, &origins, text);
    Tokens *tokens = encoder->tokens;
    size_t first = tokens->count;
    bool done = encode_around(encoder, added, encode_words, text_of_buffer(&composed));
    for (size_t i = first; i < tokens->count; i++) tokens->items[i].end = origins.items[tokens->items[i].end];
    free(composed.items);
    free(origins.items);
    return done;
}

static bool encode(Encoder encoder, Text text) {
    Tokenizer *tokenizer = encoder.tokenizer;
    if (text.size > TEXT_LIMIT)
        return FAIL(encoder.error, "can't encode %zu bytes at once: the limit is %d", text.size, TEXT_LIMIT);
    TextBuffer repaired = {0};
    unicode_repair(&repaired, text);
    splitter_begin(tokenizer->splitter, repaired.count);
    bool done = encode_around(&encoder, &tokenizer->added_before_normalizing, normalize_and_encode,
                              text_of_buffer(&repaired));
    free(repaired.items);
    return done;
}

bool tokenizer_encode(Tokenizer *tokenizer, Tokens *tokens, Text text, Error *error) {
    return encode((Encoder){tokenizer, tokens, error}, text);
}

bool tokenizer_encode_plain(Tokenizer *tokenizer, Tokens *tokens, Text text, Error *error) {
    return encode((Encoder){tokenizer, tokens, error, .is_plain = true}, text);
}

static const VocabularyEntry *find_entry(const Tokenizer *tokenizer, int32_t id) {
    const Vocabulary *vocabulary = &tokenizer->vocabulary;
    bool known = id >= 0 && (size_t)id < vocabulary->entries.count && vocabulary->entries.items[id].name;
    return known ? &vocabulary->entries.items[id] : NULL;
}

const char *tokenizer_token_bytes(const Tokenizer *tokenizer, int32_t id, size_t *size) {
    const VocabularyEntry *entry = find_entry(tokenizer, id);
    *size = entry ? entry->bytes.size : 0;
    return entry ? entry->bytes.bytes : "";
}

void tokenizer_decode(const Tokenizer *tokenizer, TextBuffer *text, const int32_t *ids, size_t count) {
    TextBuffer raw = {0};
    for (size_t i = 0; i < count; i++) {
        const VocabularyEntry *entry = find_entry(tokenizer, ids[i]);
        if (entry) text_append(&raw, entry->bytes);
    }
    unicode_repair(text, text_of_buffer(&raw));
    free(raw.items);
}

static const AddedToken *find_added(const Tokenizer *tokenizer, Text text) {
    const AddedToken *token = added_tokens_get(&tokenizer->added_before_normalizing, text);
    return token ? token : added_tokens_get(&tokenizer->added_after_normalizing, text);
}

int32_t tokenizer_find(const Tokenizer *tokenizer, Text name) {
    const AddedToken *token = find_added(tokenizer, name);
    return token ? token->id : vocabulary_find(&tokenizer->vocabulary, name);
}

static const AddedToken *added_by_id(const Tokenizer *tokenizer, int32_t id) {
    const VocabularyEntry *entry = find_entry(tokenizer, id);
    return entry ? find_added(tokenizer, text_of_string(entry->name)) : NULL;
}

bool tokenizer_is_added(const Tokenizer *tokenizer, int32_t id) {
    return added_by_id(tokenizer, id);
}

bool tokenizer_is_special(const Tokenizer *tokenizer, int32_t id) {
    const AddedToken *token = added_by_id(tokenizer, id);
    return token && token->special;
}
