#include "host/io/records.h"

#include <errno.h>
#include <string.h>

enum { MAX_RECORD_MIB = 64, MAX_RECORDS = 100000000 };

typedef struct {
    FILE *text;
    int next;       // the byte at `offset`, or EOF, which a fault also gives
    int64_t offset; // of `next`
    uint32_t line;
    RecordSpan record; // the one being read, so far without its size
    const char *fault;
    int separator;
    bool in_array;
} Scanner;

static void stop(Scanner *scanner, const char *fault) {
    if (!scanner->fault) scanner->fault = fault;
    scanner->next = EOF;
}

static inline void advance(Scanner *scanner) {
    int passed = scanner->next;
    if (passed == EOF) return;
    scanner->next = getc_unlocked(scanner->text);
    scanner->line += passed == '\n' || (passed == '\r' && scanner->next != '\n');
    if (passed == 0) stop(scanner, "this is not UTF-8 or UTF-16 text: it has a zero byte");
    if (++scanner->offset - scanner->record.offset > MAX_RECORD_MIB << 20)
        stop(scanner, "the record is longer than 64 MiB");
}

static void begin_record(Scanner *scanner) {
    scanner->record = (RecordSpan){.offset = scanner->offset, .line = scanner->line};
}

static bool is_space(int byte) {
    return byte == ' ' || (byte >= '\t' && byte <= '\r');
}

static bool ends_line(int byte) {
    return byte == '\n' || byte == '\r' || byte == EOF;
}

static void skip_space(Scanner *scanner) {
    for (begin_record(scanner); is_space(scanner->next); begin_record(scanner)) advance(scanner);
}

// Each of these reads one record, and returns whether it has any content.

static bool scan_line(Scanner *scanner) {
    begin_record(scanner);
    while (!ends_line(scanner->next) && is_space(scanner->next)) advance(scanner);
    bool has_content = !ends_line(scanner->next);
    while (!ends_line(scanner->next)) advance(scanner);
    return has_content;
}

static bool scan_quoted_cell(Scanner *scanner) {
    bool has_content = false;
    for (advance(scanner); scanner->next != EOF; advance(scanner)) {
        if (scanner->next == '"') {
            advance(scanner);
            if (scanner->next != '"') return has_content;
        }
        has_content |= !is_space(scanner->next);
    }
    stop(scanner, "a quote in this row is never closed");
    return false;
}

static bool scan_row(Scanner *scanner) {
    bool has_content = false;
    for (begin_record(scanner);; advance(scanner)) {
        while (scanner->next == ' ') advance(scanner);
        if (scanner->next == '"') has_content |= scan_quoted_cell(scanner);
        for (; scanner->next != scanner->separator && !ends_line(scanner->next); advance(scanner))
            has_content |= !is_space(scanner->next);
        if (scanner->next != scanner->separator) return has_content;
    }
}

static void scan_json_string(Scanner *scanner) {
    for (advance(scanner); scanner->next != '"' && !ends_line(scanner->next); advance(scanner))
        if (scanner->next == '\\') advance(scanner);
    if (scanner->next != '"') stop(scanner, "a string in this record isn't closed on its line");
}

// Only matches the brackets: whoever reads the record parses it.
static bool scan_value(Scanner *scanner) {
    skip_space(scanner);
    if (!scanner->in_array && scanner->next == '[') {
        scanner->in_array = true;
        advance(scanner);
        skip_space(scanner);
    }
    if (scanner->in_array && scanner->next == ']') {
        scanner->in_array = false;
        return false;
    }
    if (scanner->next == ',' || scanner->next == EOF) return false;
    if (scanner->next != '{')
        stop(scanner, "each line must be one JSON object, or the file one array of them");
    for (size_t depth = 0; scanner->next != EOF; advance(scanner)) {
        if (scanner->next == '"') scan_json_string(scanner);
        depth += scanner->next == '{';
        if (scanner->next == '}' && --depth == 0) {
            advance(scanner);
            return true;
        }
    }
    stop(scanner, "the file ends inside this record");
    return false;
}

static void skip_byte_order_mark(Scanner *scanner) {
    char start[3];
    bool has_mark = fseeko(scanner->text, 0, SEEK_SET) == 0 && fread(start, 1, 3, scanner->text) == 3 &&
                    memcmp(start, "\xef\xbb\xbf", 3) == 0;
    scanner->offset = has_mark ? 3 : 0;
    scanner->next = fseeko(scanner->text, scanner->offset, SEEK_SET) == 0 ? getc(scanner->text) : EOF;
}

bool records_find(RecordSpans *spans, FILE *text, RecordLayout layout, char separator, size_t limit,
                  Error *error) {
    static bool (*const scan[])(Scanner *) = {
        [RECORDS_LINES] = scan_line, [RECORDS_VALUES] = scan_value, [RECORDS_ROWS] = scan_row};
    Scanner scanner = {.text = text, .line = 1, .record.line = 1, .separator = (unsigned char)separator};
    skip_byte_order_mark(&scanner);
    while (scanner.next != EOF && spans->count < limit) {
        if (!scan[layout](&scanner)) {
            advance(&scanner);
        } else if (spans->count == MAX_RECORDS) {
            stop(&scanner, "the file has over 100 million records");
        } else if (!scanner.fault) {
            scanner.record.size = (uint32_t)(scanner.offset - scanner.record.offset);
            ARRAY_PUSH(*spans, scanner.record);
        }
    }
    if (ferror(text)) return FAIL(error, "%u: %s", scanner.line, strerror(errno));
    if (scanner.in_array && scanner.next == EOF) stop(&scanner, "the file ends before its array does");
    return !scanner.fault || FAIL(error, "%u: %s", scanner.record.line, scanner.fault);
}
