// Progress on stderr: one live line in a terminal, and a plain line now and then in a log. Work that ends
// within a moment shows nothing. Call these from one thread.
#pragma once

#include <stdbool.h>

typedef struct {
    char label[96];
    char note[256]; // in parts with two spaces between them; a narrow terminal drops the last ones
    double done, total;
    double seconds_left;            // the caller's own estimate, or 0
    double began_at, shown_at;      // by clock_seconds; shown_at is 0 until a line is shown
    double first_at, done_at_first; // the first update, from which the rate is measured: work may be resumed
} Progress;

// `total` is 0 when it isn't known.
Progress progress_begin(const char *label, double total);
void progress_update(Progress *progress, double done, const char *note /* may be NULL */);
void progress_end(Progress *progress);

// Whether stderr is a terminal that shows the live line.
bool progress_is_live(void);

// Hides all progress from now on.
void progress_mute(void);

// Erases the live line, if there is one, so that other output starts on a clean line.
void progress_clear(void);

// Prints `text` and a line break on stderr, above the live line. Control characters other than line breaks
// and tabs are shown as '?'.
void progress_say(const char *text);
