#include "host/base/name_map.h"

#include <stdint.h>
#include <string.h>

#include "host/base/memory.h"

// FNV-1a, with the high half folded in because only the low bits pick a slot.
static uint64_t hash(const char *key, size_t size) {
    uint64_t sum = 0xCBF29CE484222325u;
    for (size_t i = 0; i < size; i++) sum = (sum ^ (unsigned char)key[i]) * 0x100000001B3u;
    return sum ^ sum >> 32;
}

// The key's slot, or the free one where it belongs.
static NameSlot *find_slot(const NameMap *map, const char *key, size_t size) {
    for (size_t i = hash(key, size);; i++) {
        NameSlot *slot = &map->slots[i & (map->capacity - 1)];
        if (!slot->key || (slot->size == size && memcmp(slot->key, key, size) == 0)) return slot;
    }
}

static void grow(NameMap *map) {
    NameMap old = *map;
    map->capacity = MAX(2 * old.capacity, 64);
    map->slots = NEW(NameSlot, map->capacity);
    for (size_t i = 0; i < old.capacity; i++)
        if (old.slots[i].key) *find_slot(map, old.slots[i].key, old.slots[i].size) = old.slots[i];
    free(old.slots);
}

void name_map_put(NameMap *map, const char *key, size_t size, int value) {
    if (2 * map->count >= map->capacity) grow(map);
    NameSlot *slot = find_slot(map, key, size);
    map->count += !slot->key;
    *slot = (NameSlot){key, size, value};
}

int name_map_get(const NameMap *map, const char *key, size_t size) {
    if (!map->count) return -1;
    const NameSlot *slot = find_slot(map, key, size);
    return slot->key ? slot->value : -1;
}

void name_map_free(NameMap *map) {
    free(map->slots);
    *map = (NameMap){0};
}
