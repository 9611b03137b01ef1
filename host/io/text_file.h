// A user's text file as seekable UTF-8, whether it came gzipped, as UTF-16 or through a pipe.
#pragma once

#include <stdio.h>

#include "host/base/error.h"

// Takes over `stream`, and closes it on failure. Whatever isn't seekable UTF-8 already is converted once,
// into a nameless file in $TMPDIR, since shuffled epochs read records in any order.
FILE *text_file_open(FILE *stream, Error *error);
