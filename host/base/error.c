#include "host/base/error.h"

#include <stdarg.h>
#include <stdio.h>

void error_set(Error *error, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(error->message, sizeof error->message, format, arguments);
    va_end(arguments);
}

void error_prefix(Error *error, const char *format, ...) {
    Error context, cause = *error;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(context.message, sizeof context.message, format, arguments);
    va_end(arguments);
    error_set(error, "%s: %s", context.message, cause.message);
}

void error_append(Error *error, const char *text) {
    Error cause = *error;
    error_set(error, "%s%s", cause.message, text);
}

void error_make_printable(Error *error) {
    for (char *at = error->message; *at; at++)
        if ((*at < ' ' || *at > '~') && *at != '\n') *at = '?';
}
