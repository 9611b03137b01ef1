// Errors. A function that can fail takes an Error last, and returns false or NULL after filling it in.
#pragma once

#include <stdbool.h>

#define PRINTF_LIKE(format_index) __attribute__((format(printf, format_index, (format_index) + 1)))

typedef struct {
    char message[1024]; // names the cause and the values at fault; lower case, no full stop
} Error;

void error_set(Error *error, const char *format, ...) PRINTF_LIKE(2);

// Puts "CONTEXT: " before the message.
void error_prefix(Error *error, const char *format, ...) PRINTF_LIKE(2);
void error_append(Error *error, const char *text);

// Replaces all but printable ASCII and line breaks by '?'. progress_say does its own escaping.
void error_make_printable(Error *error);

// As in `return FAIL(error, "...")`. Macros, so that static analysis sees the false.
#define FAIL(error, ...) (error_set(error, __VA_ARGS__), false)
#define FAIL_IN(error, ...) (error_prefix(error, __VA_ARGS__), false)
