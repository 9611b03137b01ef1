// A hash map from byte strings to non-negative integers, empty when zeroed. It borrows its keys.
#pragma once

#include <stddef.h>

typedef struct {
    const char *key; // NULL in a free slot
    size_t size;
    int value;
} NameSlot;

typedef struct {
    NameSlot *slots;
    size_t count, capacity;
} NameMap;

void name_map_put(NameMap *map, const char *key, size_t size, int value); // replaces an earlier value
int name_map_get(const NameMap *map, const char *key, size_t size);       // -1 if absent
void name_map_free(NameMap *map);
