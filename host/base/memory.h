// Host memory for bookkeeping. These exit with a message if the system has none left, so bound a size
// that comes from input before asking for it. Release with free.
#pragma once

#include <stddef.h>
#include <stdlib.h>
#include <string.h>

#include "host/base/error.h"

void *memory_zeroed(size_t count, size_t size) __attribute__((returns_nonnull));
void *memory_resize(void *memory, size_t count, size_t size) __attribute__((returns_nonnull));
char *string_format(const char *format, ...) PRINTF_LIKE(1) __attribute__((returns_nonnull));
char *string_copy(const char *text); // NULL gives NULL

#define NEW(type, count) ((type *)memory_zeroed(count, sizeof(type)))
#define COUNT_OF(array) (sizeof(array) / sizeof *(array))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

// A growing array, empty when zeroed: `ARRAY(int) ids = {0}; ARRAY_PUSH(ids, 7); free(ids.items);`
// clang-format off
#define ARRAY(type) struct { type *items; size_t count, capacity; }
// clang-format on

#define ARRAY_ITEM_SIZE(array) (sizeof *(array).items) // NOLINT(bugprone-sizeof-expression): may be a pointer

// An empty array may have no items, and C allows no arithmetic on a null pointer.
#define ARRAY_END(array) ((array).count ? (array).items + (array).count : (array).items)

#define ARRAY_PUSH(array, ...)                                                                               \
    do {                                                                                                     \
        if (!(array).items || (array).count == (array).capacity) {                                           \
            (array).capacity = (array).capacity ? 2 * (array).capacity : 16;                                 \
            (array).items = memory_resize((array).items, (array).capacity, ARRAY_ITEM_SIZE(array));          \
        }                                                                                                    \
        (array).items[(array).count] = (__VA_ARGS__);                                                        \
        (array).count++;                                                                                     \
    } while (0)

// Appends `n` items from `source`.
#define ARRAY_APPEND(array, source, n)                                                                       \
    do {                                                                                                     \
        if (!(array).items || (array).count + (n) > (array).capacity) {                                      \
            (array).capacity = 2 * ((array).count + (n));                                                    \
            (array).items = memory_resize((array).items, (array).capacity, ARRAY_ITEM_SIZE(array));          \
        }                                                                                                    \
        memcpy((array).items + (array).count, source, (n)*ARRAY_ITEM_SIZE(array));                           \
        (array).count += (n);                                                                                \
    } while (0)

static inline bool string_starts_with(const char *text, const char *prefix) {
    return strncmp(text, prefix, strlen(prefix)) == 0;
}

static inline size_t round_up(size_t value, size_t multiple) {
    return (value + multiple - 1) / multiple * multiple;
}
