#include "host/text/splitter.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>
#include <time.h>

#include "host/base/clock.h"
#include "host/io/json_fields.h"

enum { STEP_LIMIT = 32, BACKTRACKS = 1 << 20, BACKTRACKS_PER_BYTE = 16 };

// PCRE2 counts backtracking afresh at each starting point, so a pattern can stay under its limit and still
// take quadratic time. So a search tries a few starting points at a time, and then checks its CPU time.
enum { SEARCH_WINDOW = 16 };
static const double READING_INTERVAL = 0.01;              // between readings of CPU time, which are slow
static const double SECONDS = 1, SECONDS_PER_BYTE = 1e-5; // real patterns take a hundredth of that

// What a ByteLevel step with use_regex means: GPT-2's split.
static const char BYTE_LEVEL_PATTERN[] =
    "'s|'t|'re|'ve|'m|'ll|'d| ?\\p{L}+| ?\\p{N}+| ?[^\\s\\p{L}\\p{N}]+|\\s+(?!\\S)|\\s+";

typedef struct {
    pcre2_code *pattern; // NULL for the step that puts a space before a piece that has none
    bool keep_matches, keep_gaps;
} Step;

struct Splitter {
    ARRAY(Step) steps;
    bool byte_level; // whether the ByteLevel step has been read
    pcre2_match_data *match;
    pcre2_match_context *limits;
    double allowed, deadline; // this text's seconds of CPU, which start at the first reading
    double next_reading;
};

static void append_string(TextBuffer *buffer, const char *string) {
    text_append(buffer, text_of_string(string));
}

// The patterns are written for Oniguruma. Its \s lacks U+180E, which PCRE2's has, and its classes nest.
static bool translate_pattern(TextBuffer *translated, const char *pattern, Error *error) {
    bool in_class = false;
    for (const char *c = pattern; *c; c++) {
        if (c[0] == '\\' && (c[1] == 's' || (c[1] == 'S' && !in_class))) {
            append_string(translated, in_class ? "" : c[1] == 's' ? "[" : "[^");
            append_string(translated, "\\t-\\r\\x{85}\\p{Z}");
            append_string(translated, in_class ? "" : "]");
            c++;
        } else if (c[0] == '\\' && c[1]) {
            if (c[1] == 'h' || c[1] == 'H') return FAIL(error, "\\%c is not supported", c[1]);
            text_append(translated, (Text){c++, 2});
        } else if (in_class && (c[0] == '[' || (c[0] == '&' && c[1] == '&'))) {
            return FAIL(error, "nested and intersected character classes are not supported");
        } else {
            if (*c == '[' || *c == ']') in_class = *c == '[';
            ARRAY_PUSH(*translated, *c);
        }
    }
    return true;
}

static pcre2_code *compile(Text pattern, uint32_t options, Error *error) {
    int cause;
    size_t offset;
    pcre2_code *code = pcre2_compile((PCRE2_SPTR)pattern.bytes, pattern.size,
                                     PCRE2_UTF | PCRE2_USE_OFFSET_LIMIT | options, &cause, &offset, NULL);
    if (code)
        pcre2_jit_compile(code, PCRE2_JIT_COMPLETE); // where this fails, PCRE2 interprets
    else
        pcre2_get_error_message(cause, (PCRE2_UCHAR *)error->message, sizeof error->message);
    return code;
}

static bool add_pattern(Splitter *splitter, Step step, const char *pattern, bool literal, Error *error) {
    TextBuffer translated = {0};
    if (literal)
        step.pattern = compile(text_of_string(pattern), PCRE2_LITERAL, error);
    else if (translate_pattern(&translated, pattern, error))
        step.pattern = compile(text_of_buffer(&translated),
                               PCRE2_UCP | PCRE2_MULTILINE | PCRE2_NEVER_BACKSLASH_C, error);
    free(translated.items);
    if (!step.pattern) return FAIL_IN(error, "pre_tokenizer pattern '%.200s'", pattern);
    ARRAY_PUSH(splitter->steps, step);
    return true;
}

static bool add_isolating(Splitter *splitter, const char *pattern, Error *error) {
    return add_pattern(splitter, (Step){.keep_matches = true, .keep_gaps = true}, pattern, false, error);
}

static bool add_split(Splitter *splitter, const cJSON *json, Error *error) {
    bool isolated = field_is(json, "behavior", "Isolated"), invert = field_flag(json, "invert", false);
    if (!isolated && !field_is(json, "behavior", "Removed"))
        return FAIL(error, "Split behavior '%s' is not supported", field_string(json, "behavior"));
    bool literal = field(field(json, "pattern"), "String") != NULL;
    const char *pattern = field_string(field(json, "pattern"), literal ? "String" : "Regex");
    if (!*pattern) return FAIL(error, "a Split pre_tokenizer has no pattern");
    Step step = {.keep_matches = isolated || invert, .keep_gaps = isolated || !invert};
    return add_pattern(splitter, step, pattern, literal, error);
}

static bool add_steps(Splitter *splitter, const cJSON *json, Error *error) {
    const char *type = field_string(json, "type");
    if (splitter->byte_level) return FAIL(error, "pre_tokenizer '%s' after ByteLevel is not supported", type);
    if (splitter->steps.count >= STEP_LIMIT)
        return FAIL(error, "pre_tokenizer has more than %d steps", STEP_LIMIT);
    if (strcmp(type, "Sequence") == 0) {
        const cJSON *parts = field(json, "pretokenizers"), *part;
        cJSON_ArrayForEach(part, parts) {
            if (!add_steps(splitter, part, error)) return false;
        }
        return true;
    }
    if (strcmp(type, "Split") == 0) return add_split(splitter, json, error);
    if (strcmp(type, "Digits") == 0)
        return add_isolating(splitter, field_flag(json, "individual_digits", false) ? "\\p{N}" : "\\p{N}+",
                             error);
    if (strcmp(type, "ByteLevel") != 0) return FAIL(error, "pre_tokenizer '%s' is not supported", type);
    splitter->byte_level = true;
    if (field_flag(json, "add_prefix_space", true)) ARRAY_PUSH(splitter->steps, (Step){0});
    return !field_flag(json, "use_regex", true) || add_isolating(splitter, BYTE_LEVEL_PATTERN, error);
}

Splitter *splitter_create(const cJSON *json, Error *error) {
    Splitter *splitter = NEW(Splitter, 1);
    splitter->match = pcre2_match_data_create(1, NULL);
    splitter->limits = pcre2_match_context_create(NULL);
    if (!json || add_steps(splitter, json, error)) {
        if (splitter->byte_level) return splitter;
        error_set(error, "only byte-level BPE is supported, and the pre_tokenizer has no ByteLevel step");
    }
    splitter_free(splitter);
    return NULL;
}

void splitter_free(Splitter *splitter) {
    if (!splitter) return;
    for (size_t i = 0; i < splitter->steps.count; i++) pcre2_code_free(splitter->steps.items[i].pattern);
    free(splitter->steps.items);
    pcre2_match_data_free(splitter->match);
    pcre2_match_context_free(splitter->limits);
    free(splitter);
}

typedef struct {
    Splitter *splitter;
    WordVisitor *visit;
    void *context;
    Error *error;
} Walk;

static bool split_from(const Walk *walk, size_t step_index, Text piece, size_t end);

static bool split_with_prefix(const Walk *walk, size_t step_index, Text piece, size_t end) {
    TextBuffer spaced = {0};
    if (piece.bytes[0] != ' ') ARRAY_PUSH(spaced, ' ');
    text_append(&spaced, piece);
    bool done = split_from(walk, step_index + 1, text_of_buffer(&spaced), end);
    free(spaced.items);
    return done;
}

static bool is_overdue(Splitter *splitter) {
    if (clock_seconds() < splitter->next_reading) return false;
    splitter->next_reading = clock_seconds() + READING_INTERVAL;
    struct timespec used;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &used);
    double now = (double)used.tv_sec + 1e-9 * (double)used.tv_nsec;
    if (splitter->deadline == 0) splitter->deadline = now + splitter->allowed;
    return now > splitter->deadline;
}

// Returns what pcre2_match does.
static int search(Splitter *splitter, const pcre2_code *pattern, Text piece, size_t from) {
    while (!is_overdue(splitter)) {
        size_t last = MIN(from + SEARCH_WINDOW, piece.size);
        while (last < piece.size && (piece.bytes[last] & 0xC0) == 0x80) last++;
        pcre2_set_offset_limit(splitter->limits, last);
        int status = pcre2_match(pattern, (PCRE2_SPTR)piece.bytes, piece.size, from, PCRE2_NO_UTF_CHECK,
                                 splitter->match, splitter->limits);
        if (status != PCRE2_ERROR_NOMATCH || last == piece.size) return status;
        from = last;
    }
    return PCRE2_ERROR_MATCHLIMIT;
}

static bool split_at_matches(const Walk *walk, size_t step_index, Text piece, size_t end) {
    Splitter *splitter = walk->splitter;
    const Step *step = &splitter->steps.items[step_index];
    const size_t *found = pcre2_get_ovector_pointer(splitter->match);
    size_t gap_start = 0;
    for (size_t from = 0; gap_start < piece.size;) {
        int status = search(splitter, step->pattern, piece, from);
        if (status < PCRE2_ERROR_NOMATCH)
            return FAIL(walk->error, "the tokenizer's pattern backtracks too much on this text");
        bool matched = status != PCRE2_ERROR_NOMATCH;
        size_t start = matched ? found[0] : piece.size, stop = matched ? found[1] : piece.size;
        Text gap = text_slice(piece, gap_start, start), match = text_slice(piece, start, stop);
        if (step->keep_gaps && !split_from(walk, step_index + 1, gap, end - (piece.size - start)))
            return false;
        if (step->keep_matches && !split_from(walk, step_index + 1, match, end - (piece.size - stop)))
            return false;
        from = gap_start = stop;
        if (start == stop && from < piece.size) unicode_next(piece, &from);
    }
    return true;
}

static bool split_from(const Walk *walk, size_t step_index, Text piece, size_t end) {
    if (piece.size == 0) return true;
    if (step_index == walk->splitter->steps.count) {
        walk->visit(walk->context, piece, end);
        return true;
    }
    return walk->splitter->steps.items[step_index].pattern ? split_at_matches(walk, step_index, piece, end)
                                                           : split_with_prefix(walk, step_index, piece, end);
}

void splitter_begin(Splitter *splitter, size_t bytes) {
    pcre2_set_match_limit(splitter->limits, MIN(BACKTRACKS + BACKTRACKS_PER_BYTE * bytes, UINT32_MAX));
    splitter->deadline = 0;
    splitter->next_reading = clock_seconds() + READING_INTERVAL;
    splitter->allowed = SECONDS + SECONDS_PER_BYTE * (double)bytes;
}

bool splitter_split(Splitter *splitter, Text text, WordVisitor *visit, void *context, Error *error) {
    return split_from(&(Walk){splitter, visit, context, error}, 0, text, text.size);
}
