#include "host/io/json_limits.h"

#include <cjson/cJSON.h>

bool json_within_limits(const char *text, size_t size, Error *error) {
    int values = 1, depth = 0;
    for (size_t i = 0; i < size; i++) {
        char c = text[i];
        if (c == '"')
            for (i++; i < size && text[i] != '"'; i++) i += text[i] == '\\';
        bool opens = c == '[' || c == '{';
        depth += opens - (depth > 0 && (c == ']' || c == '}'));
        values += opens || c == ',';
        if (depth > CJSON_NESTING_LIMIT)
            return FAIL(error, "the JSON is nested over %d deep", CJSON_NESTING_LIMIT);
        if (values > JSON_MAX_VALUES) return FAIL(error, "the JSON has over %d values", JSON_MAX_VALUES);
    }
    return true;
}
