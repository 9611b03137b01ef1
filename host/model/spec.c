#include "host/model/spec.h"

#include <math.h>
#include <string.h>

#include "host/base/memory.h"

// An item's `valueint`, which is otherwise unused, says whether it has been read.
static void mark_unread(cJSON *item) {
    for (; item; item = item->next) {
        item->valueint = false;
        mark_unread(item->child);
    }
}

Spec spec_parse(const char *text, Error *error) {
    Spec spec = {cJSON_Parse(text), error};
    error->message[0] = '\0';
    if (!cJSON_IsObject(spec.object)) REFUSE(spec, "a model must be described by a table with named fields");
    mark_unread(spec.object);
    return spec;
}

cJSON *spec_field(Spec spec, const char *key) {
    cJSON *item = cJSON_IsObject(spec.object) ? cJSON_GetObjectItemCaseSensitive(spec.object, key) : NULL;
    if (item) item->valueint = true;
    return cJSON_IsNull(item) ? NULL : item;
}

static void refuse_field(Spec spec, const char *key, const char *expected) {
    if (spec_field(spec, key))
        REFUSE(spec, "%s must be %s", key, expected);
    else
        REFUSE(spec, "%s is missing", key);
}

Spec spec_table(Spec spec, const char *key) {
    cJSON *item = spec_field(spec, key);
    if (!cJSON_IsObject(item)) refuse_field(spec, key, "a table with named fields");
    return (Spec){item, spec.error};
}

cJSON *spec_list(Spec spec, const char *key) {
    cJSON *item = spec_field(spec, key);
    if (item && !cJSON_IsArray(item)) refuse_field(spec, key, "a list");
    return item && cJSON_IsArray(item) ? item->child : NULL;
}

int spec_integer(Spec spec, const char *key, int fallback, int low, int high) {
    const cJSON *item = spec_field(spec, key);
    if (!item && fallback != REQUIRED) return fallback;
    double value = cJSON_GetNumberValue(item);
    if (value >= low && value <= high && value == floor(value)) return (int)value;
    if (item) REFUSE(spec, "%s must be an integer from %d to %d", key, low, high);
    REFUSE(spec, "%s is missing", key);
    return MAX(low, 1);
}

float spec_number(Spec spec, const char *key) {
    const cJSON *item = spec_field(spec, key);
    double value = item ? cJSON_GetNumberValue(item) : 0;
    if (fabs(value) < 1e30) return (float)value;
    refuse_field(spec, key, "a finite number");
    return 0;
}

float spec_positive(Spec spec, const char *key, float fallback) {
    const cJSON *item = spec_field(spec, key);
    double value = item ? cJSON_GetNumberValue(item) : fallback;
    if (value > 1e-30 && value < 1e30) return (float)value;
    refuse_field(spec, key, "a positive number");
    return 1;
}

bool spec_flag(Spec spec, const char *key, bool fallback) {
    const cJSON *item = spec_field(spec, key);
    if (item && !cJSON_IsBool(item)) refuse_field(spec, key, "true or false");
    return item ? cJSON_IsTrue(item) : fallback;
}

const char *spec_text(Spec spec, const char *key, const char *fallback) {
    const cJSON *item = spec_field(spec, key);
    const char *text = item ? cJSON_GetStringValue(item) : fallback;
    if (!text) refuse_field(spec, key, "a string");
    return text ? text : "";
}

const char *spec_name(Spec spec, const char *key) {
    const char *name = spec_text(spec, key, NULL);
    size_t length = strspn(name, "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789._-");
    if (length && length <= MAX_NAME && !name[length] && name[0] != '.' && name[length - 1] != '.')
        return name;
    REFUSE(spec, "%s must be a dotted name of up to %d characters, not '%s'", key, MAX_NAME, name);
    return "";
}

void spec_refuse_unread(Spec spec) {
    for (cJSON *item = spec.object ? spec.object->child : NULL; item; item = item->next) {
        if (item->string && !item->valueint) REFUSE(spec, "unknown field '%s'", item->string);
        spec_refuse_unread((Spec){item, spec.error});
    }
}
