#include "host/text/unicode.h"

#include <utf8proc.h>

enum { REPLACEMENT_CHARACTER = 0xFFFD, LONGEST_DECOMPOSITION = 4 };

void text_append(TextBuffer *buffer, Text text) {
    ARRAY_APPEND(*buffer, text.bytes, text.size);
}

void unicode_append(TextBuffer *buffer, int32_t character) {
    utf8proc_uint8_t bytes[4];
    size_t size = utf8proc_encode_char(character, bytes);
    text_append(buffer, (Text){(const char *)bytes, size});
}

int32_t unicode_next(Text text, size_t *offset) {
    int32_t character;
    *offset += utf8proc_iterate((const utf8proc_uint8_t *)text.bytes + *offset,
                                (utf8proc_ssize_t)(text.size - *offset), &character);
    return character;
}

int32_t unicode_previous(Text text, size_t *offset) {
    do --*offset;
    while ((text.bytes[*offset] & 0xC0) == 0x80);
    size_t start = *offset;
    return unicode_next(text, &start);
}

bool unicode_is_space(int32_t character) {
    utf8proc_category_t category = utf8proc_category(character);
    return (character >= '\t' && character <= '\r') || character == 0x85 ||
           (category >= UTF8PROC_CATEGORY_ZS && category <= UTF8PROC_CATEGORY_ZP);
}

bool unicode_is_word(int32_t character) {
    utf8proc_category_t category = utf8proc_category(character);
    bool joiner = character == 0x200C || character == 0x200D;
    bool enclosed_letter = (character >= 0x24B6 && character <= 0x24E9) ||
                           (character >= 0x1F130 && character <= 0x1F189 && (character - 0x1F130) % 32 < 26);
    return (category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_NL) ||
           category == UTF8PROC_CATEGORY_PC || joiner || enclosed_letter;
}

// The size of the sequence that starts `text`: a whole character, or as much as could begin one.
static size_t sequence_size(Text text, bool *whole) {
    const uint8_t *bytes = (const uint8_t *)text.bytes;
    uint8_t lead = bytes[0];
    size_t wanted = lead < 0x80 ? 1 : lead < 0xC2 || lead > 0xF4 ? 0 : lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : 4;
    // The second byte rules out overlong forms, surrogates and what lies past U+10FFFF.
    uint8_t low = lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : 0x80;
    uint8_t high = lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : 0xBF;
    size_t size = 1;
    for (; size < MIN(wanted, text.size) && bytes[size] >= low && bytes[size] <= high; size++) {
        low = 0x80;
        high = 0xBF;
    }
    *whole = size == wanted;
    return size;
}

bool unicode_is_valid(Text text) {
    bool whole = true;
    for (size_t start = 0; whole && start < text.size;)
        start += sequence_size(text_slice(text, start, text.size), &whole);
    return whole;
}

void unicode_repair(TextBuffer *repaired, Text text) {
    for (size_t start = 0; start < text.size;) {
        bool whole;
        size_t end = start + sequence_size(text_slice(text, start, text.size), &whole);
        if (whole)
            text_append(repaired, text_slice(text, start, end));
        else
            unicode_append(repaired, REPLACEMENT_CHARACTER);
        start = end;
    }
}

typedef struct {
    int32_t character, combining_class;
    size_t starters, position; // starters up to and including this character
} Decomposed;

static int compare_canonically(const void *left, const void *right) {
    const Decomposed *a = left, *b = right;
    if (a->starters != b->starters) return a->starters < b->starters ? -1 : 1;
    if (a->combining_class != b->combining_class) return a->combining_class - b->combining_class;
    return a->position < b->position ? -1 : 1;
}

// The NFD form of a text that isn't empty. utf8proc's own takes quadratic time on a long run of marks.
static int32_t *decompose(Text text, size_t *count) {
    ARRAY(Decomposed) all = {0};
    size_t starters = 0;
    for (size_t offset = 0; offset < text.size;) {
        int32_t parts[LONGEST_DECOMPOSITION];
        utf8proc_ssize_t part_count = utf8proc_decompose_char(unicode_next(text, &offset), parts,
                                                              COUNT_OF(parts), UTF8PROC_DECOMPOSE, NULL);
        for (int i = 0; i < MIN(part_count, LONGEST_DECOMPOSITION); i++) {
            int combining_class = utf8proc_get_property(parts[i])->combining_class;
            starters += combining_class == 0;
            ARRAY_PUSH(all, (Decomposed){parts[i], combining_class, starters, all.count});
        }
    }
    if (starters < all.count) qsort(all.items, all.count, sizeof *all.items, compare_canonically);
    int32_t *characters = NEW(int32_t, all.count);
    for (size_t i = 0; i < all.count; i++) characters[i] = all.items[i].character;
    *count = all.count;
    free(all.items);
    return characters;
}

static void compose_run(TextBuffer *composed, Text run) {
    size_t count;
    int32_t *characters = decompose(run, &count);
    utf8proc_ssize_t left =
        utf8proc_normalize_utf32(characters, (utf8proc_ssize_t)count, UTF8PROC_COMPOSE | UTF8PROC_STABLE);
    for (utf8proc_ssize_t i = 0; i < left; i++) unicode_append(composed, characters[i]);
    free(characters);
}

// Whether a character that never joins what precedes it starts here, so that what follows composes alone.
// That holds for ASCII. It also holds for U+11A7, which utf8proc drops after a Hangul syllable.
static bool starts_run(Text text, size_t offset) {
    const char *bytes = text.bytes + offset;
    return !(*bytes & 0x80) || (text.size - offset >= 3 && memcmp(bytes, "\xE1\x86\xA7", 3) == 0);
}

void unicode_compose(TextBuffer *composed, Offsets *origins, Text text) {
    for (size_t start = 0, end = 1; start < text.size; start = end++) {
        while (end < text.size && !starts_run(text, end)) end++;
        size_t before = composed->count;
        if (end - start == 1)
            ARRAY_PUSH(*composed, text.bytes[start]);
        else
            compose_run(composed, text_slice(text, start, end));
        size_t size = composed->count - before;
        for (size_t i = 1; i <= size; i++) ARRAY_PUSH(*origins, i == size ? end : MIN(start + i, end));
    }
}
