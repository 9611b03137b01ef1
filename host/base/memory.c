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
    va_list arguments;
    va_start(arguments, format);
    size_t size = (size_t)vsnprintf(NULL, 0, format, arguments) + 1;
    va_end(arguments);
    char *text = NEW(char, size); // not vasprintf: the sanitized build would blame its leaks on OpenMPI
    va_start(arguments, format);
    vsnprintf(text, size, format, arguments);
    va_end(arguments);
    return text;
}

char *string_copy(const char *text) {
    return text ? string_format("%s", text) : NULL;
}
