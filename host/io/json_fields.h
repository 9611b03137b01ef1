// Fields of JSON objects. Each function takes a NULL object, as cJSON does.
#pragma once

#include <cjson/cJSON.h>
#include <stdbool.h>
#include <string.h>

// NULL if the field is missing or null.
static inline const cJSON *field(const cJSON *object, const char *name) {
    const cJSON *value = cJSON_GetObjectItemCaseSensitive(object, name);
    return cJSON_IsNull(value) ? NULL : value;
}

// "" unless the field is a string.
static inline const char *field_string(const cJSON *object, const char *name) {
    const char *value = cJSON_GetStringValue(field(object, name));
    return value ? value : "";
}

static inline bool field_is(const cJSON *object, const char *name, const char *value) {
    return strcmp(field_string(object, name), value) == 0;
}

static inline bool field_flag(const cJSON *object, const char *name, bool fallback) {
    const cJSON *value = field(object, name);
    return cJSON_IsBool(value) ? cJSON_IsTrue(value) : fallback;
}
