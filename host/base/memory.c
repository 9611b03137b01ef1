#include "host/base/memory.h"

#include <stdarg.h>
#include <stdio.h>

static void *require_memory(void *memory, size_t count, size_t size) {
    if (memory) return memory;
    fprintf(stderr, "qhost: out of host memory (asked for %zu items of %zu bytes)\n", count, size);
    exit(1);
}

void *memory_zeroed(size_t count, size_t size) {
    return require_memory(calloc(MAX(count, 1), size), count, size);
}

void *memory_resize(void *memory, size_t count, size_t size) {
    return require_memory(reallocarray(memory, MAX(count, 1), size), count, size);
}

char *string_format(const char *format, ...) {
    char *text;
    va_list arguments;
    va_start(arguments, format);
    int length = vasprintf(&text, format, arguments);
    va_end(arguments);
    return require_memory(length < 0 ? NULL : text, 1, 1);
}
