// Reading what a family file returned, as JSON. lua/qhost/family.lua lists its fields.
//
// After a fault every reader returns a harmless value and the first message is kept, so a declaration reads
// straight through and asks spec_failed only before it relies on what it read.
#pragma once

#include <cjson/cJSON.h>

#include "host/base/error.h"

enum { REQUIRED = -1, MAX_WIDTH = 1 << 20, MAX_HEADS = 1024, MAX_NAME = 90 };

typedef struct {
    cJSON *object; // NULL has no fields
    Error *error;
} Spec;

#define REFUSE(spec, ...) (spec_failed(spec) ? (void)0 : error_set((spec).error, __VA_ARGS__))

static inline bool spec_failed(Spec spec) {
    return spec.error->message[0] != '\0';
}

// Its `object` is the caller's to cJSON_Delete.
Spec spec_parse(const char *text, Error *error);

cJSON *spec_field(Spec spec, const char *key); // NULL if absent
Spec spec_table(Spec spec, const char *key);   // which must be there
cJSON *spec_list(Spec spec, const char *key);  // the first item, or NULL

int spec_integer(Spec spec, const char *key, int fallback, int low, int high);
float spec_positive(Spec spec, const char *key, float fallback);
float spec_number(Spec spec, const char *key); // 0 if absent
bool spec_flag(Spec spec, const char *key, bool fallback);
const char *spec_text(Spec spec, const char *key, const char *fallback); // required if that is NULL
// Part of a tensor's name: up to MAX_NAME letters, digits, dots, dashes and underscores.
const char *spec_name(Spec spec, const char *key);

// Refuses a field that nothing has read, at any depth, since it is misspelt or has no effect.
void spec_refuse_unread(Spec spec);
