#include "host/io/json_limits.h"

#include <cjson/cJSON.h>
#include <string.h>

const char *json_string_end(const char *start, const char *end) {
    for (const char *quote = start; (quote = memchr(quote, '"', end - quote)); quote++) {
        const char *escapes = quote;
        while (escapes > start && escapes[-1] == '\\') escapes--;
        if ((quote - escapes) % 2 == 0) return quote;
    }
    return end;
}

bool json_within_limits(const char *text, size_t size, Error *error) {
    int values = 1, depth = 0;
    for (size_t i = 0; i < size; i++) {
        char c = text[i];
        if (c == '"') i = json_string_end(text + i + 1, text + size) - text;
        bool opens = c == '[' || c == '{';
        depth += opens - (depth > 0 && (c == ']' || c == '}'));
        values += opens || c == ',';
        if (depth > CJSON_NESTING_LIMIT)
            return FAIL(error, "the JSON is nested over %d deep", CJSON_NESTING_LIMIT);
        if (values > JSON_MAX_VALUES) return FAIL(error, "the JSON has over %d values", JSON_MAX_VALUES);
    }
    return true;
}
