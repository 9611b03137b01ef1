#include "host/text/vocabulary.h"

#include <string.h>

// Twice the largest vocab_size. It bounds memory, since every id below the highest has an entry.
enum { ID_LIMIT = 1 << 21 };

// A printable Latin-1 byte spells itself. The others take the characters from U+0100 on, in order:
// first 0x00 to 0x20, then 0x7F to 0xA0, then 0xAD.
static int32_t character_of_byte(uint8_t byte) {
    if (byte <= 0x20) return 0x100 + byte;
    if (byte >= 0x7F && byte <= 0xA0) return 0x121 + (byte - 0x7F);
    return byte == 0xAD ? 0x143 : byte;
}

// -1 for a character that spells no byte.
static int byte_of_character(int32_t character) {
    if (character < 0x100) return character_of_byte(character) == character ? character : -1;
    if (character <= 0x120) return character - 0x100;
    if (character <= 0x142) return character - 0x121 + 0x7F;
    return character == 0x143 ? 0xAD : -1;
}

void vocabulary_spell(TextBuffer *name, Text bytes) {
    for (size_t i = 0; i < bytes.size; i++) unicode_append(name, character_of_byte(bytes.bytes[i]));
}

// The bytes that a name spells, written to `bytes`. A name with any other character stands for itself.
static Text unspell(char *bytes, Text name) {
    size_t size = 0;
    for (size_t offset = 0; offset < name.size;) {
        int byte = byte_of_character(unicode_next(name, &offset));
        if (byte < 0) return name;
        bytes[size++] = (char)byte;
    }
    return (Text){bytes, size};
}

bool vocabulary_define(Vocabulary *vocabulary, int32_t id, const char *name) {
    while (vocabulary->entries.count <= (size_t)id) ARRAY_PUSH(vocabulary->entries, (VocabularyEntry){0});
    VocabularyEntry *entry = &vocabulary->entries.items[id];
    if (entry->name) return false;
    size_t size = strlen(name);
    entry->name = memcpy(NEW(char, 2 * size + 1), name, size + 1);
    entry->bytes = unspell(entry->name + size + 1, (Text){entry->name, size});
    return true;
}

bool vocabulary_read(Vocabulary *vocabulary, const cJSON *json, Error *error) {
    if (!cJSON_IsObject(json)) return FAIL(error, "model.vocab must be an object of tokens and their ids");
    const cJSON *item;
    cJSON_ArrayForEach(item, json) {
        Text name = text_of_string(item->string);
        int32_t id = item->valueint;
        if (!unicode_is_valid(name)) return FAIL(error, "model.vocab has a token that is not valid UTF-8");
        if (!cJSON_IsNumber(item) || item->valuedouble != id || id < 0 || id >= ID_LIMIT)
            return FAIL(error, "the id of token '%s' must be an integer from 0 to %d", name.bytes,
                        ID_LIMIT - 1);
        if (!vocabulary_define(vocabulary, id, name.bytes))
            return FAIL(error, "tokens '%s' and '%s' share the id %d", vocabulary->entries.items[id].name,
                        name.bytes, id);
        name_map_put(&vocabulary->ids, vocabulary->entries.items[id].name, name.size, id);
        vocabulary->count++;
    }
    return true;
}

void vocabulary_free(Vocabulary *vocabulary) {
    for (size_t id = 0; id < vocabulary->entries.count; id++) free(vocabulary->entries.items[id].name);
    free(vocabulary->entries.items);
    name_map_free(&vocabulary->ids);
}

int32_t vocabulary_find(const Vocabulary *vocabulary, Text name) {
    return name_map_get(&vocabulary->ids, name.bytes, name.size);
}
