#include "host/base/progress.h"

#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>
#include <utf8proc.h>

#include "host/base/clock.h"
#include "host/base/memory.h"

enum { BAR_WIDTH = 16, BAR_MIN_COLUMNS = 100, DEFAULT_COLUMNS = 80, LINE_SIZE = 512 };
static const double TERMINAL_DELAY = 0.3, TERMINAL_INTERVAL = 0.1, LOG_INTERVAL = 5; // seconds

static char live_line[LINE_SIZE]; // what the terminal's last line shows, or empty
static bool is_muted;

// The width of the terminal on stderr, or 0 for a log.
static int terminal_columns(void) {
    const char *term = getenv("TERM");
    struct winsize size;
    if (ioctl(STDERR_FILENO, TIOCGWINSZ, &size) != 0 || (term && strcmp(term, "dumb") == 0)) return 0;
    return size.ws_col ? size.ws_col : DEFAULT_COLUMNS;
}

// Prints `before`, as much of `text` as fits `columns` (0 for no limit), and `after`, in one write. In
// `text`, control characters that aren't in `allowed`, and bytes that aren't UTF-8, become '?'.
static void print_safely(const char *before, const char *text, const char *after, int columns,
                         const char *allowed) {
    char *safe = NEW(char, strlen(text) + 1), *end = safe;
    for (int width = 0; *text;) {
        int32_t codepoint;
        ptrdiff_t length = utf8proc_iterate((const uint8_t *)text, -1, &codepoint);
        bool is_safe =
            length > 0 && (utf8proc_category(codepoint) != UTF8PROC_CATEGORY_CC || strchr(allowed, *text));
        width += is_safe ? utf8proc_charwidth(codepoint) : 1;
        if (columns && width >= columns) break; // the last column stays free, or the line would wrap
        end = is_safe ? mempcpy(end, text, length) : stpcpy(end, "?");
        text += MAX(length, 1);
    }
    fprintf(stderr, "%s%s%s", before, safe, after);
    free(safe);
}

// The columns that print_safely would fill.
static int width_of(const char *text) {
    int width = 0;
    while (*text) {
        int32_t codepoint;
        ptrdiff_t length = utf8proc_iterate((const uint8_t *)text, -1, &codepoint);
        width += length > 1 ? utf8proc_charwidth(codepoint) : 1;
        text += MAX(length, 1);
    }
    return width;
}

// Drops whole parts from the end of the note until `spare` columns hold it, but never the first.
static void fit_note(char *note, int spare) {
    for (char *end = note + strlen(note); end > note; end--)
        if (strncmp(end, "  ", 2) == 0 && width_of(note) > spare) *end = '\0';
}

static void draw_live_line(void) {
    print_safely("\r", live_line, "\033[K", terminal_columns(), "");
}

static void print_duration(FILE *line, double seconds) {
    int whole = (int)MIN(seconds + 0.5, 1e9);
    if (whole >= 3600) {
        fprintf(line, "%d:%02d:%02d", whole / 3600, whole / 60 % 60, whole % 60);
    } else {
        fprintf(line, "%d:%02d", whole / 60, whole % 60);
    }
}

static void print_share(FILE *line, double share, bool with_bar) {
    if (with_bar) {
        fputs(" [", line);
        for (int i = 1; i <= BAR_WIDTH; i++) fputc(i <= share * BAR_WIDTH ? '#' : '-', line);
        fputc(']', line);
    }
    fprintf(line, " %3d%%", (int)(share * 100));
}

static void describe(char text[LINE_SIZE], const Progress *progress, double now, int columns, bool is_last) {
    FILE *line = fmemopen(text, LINE_SIZE, "w");
    if (!line) return;
    fputs(progress->label, line);
    // In a narrow terminal, a long note says more than a bar.
    bool with_bar = columns >= BAR_MIN_COLUMNS ||
                    columns > width_of(progress->label) + width_of(progress->note) + 2 * BAR_WIDTH;
    if (progress->total > 0) print_share(line, MIN(progress->done / progress->total, 1), with_bar);
    double gained = progress->done - progress->done_at_first, left = progress->total - progress->done;
    double seconds_left = progress->seconds_left;
    if (seconds_left <= 0 && gained > 0) seconds_left = left * (now - progress->first_at) / gained;
    bool has_estimate = !is_last && seconds_left > 0;
    fputs(is_last ? " in " : " ", line);
    print_duration(line, has_estimate ? seconds_left : now - progress->began_at);
    if (has_estimate) fputs(" left", line);
    char note[sizeof progress->note];
    memcpy(note, progress->note, sizeof note);
    if (columns && fflush(line) == 0) fit_note(note, columns - width_of(text) - 3);
    if (*note) fprintf(line, "  %s", note);
    fclose(line);
}

static void print_lasting_line(const Progress *progress, double now, int columns, bool is_last) {
    char text[LINE_SIZE] = "";
    describe(text, progress, now, columns, is_last);
    progress_clear();
    print_safely("", text, "\n", 0, "");
}

Progress progress_begin(const char *label, double total) {
    Progress progress = {.total = total, .began_at = clock_seconds()};
    snprintf(progress.label, sizeof progress.label, "%s", label);
    return progress;
}

void progress_update(Progress *progress, double done, const char *note) {
    double now = clock_seconds();
    progress->done = done > 0 ? done : 0;
    snprintf(progress->note, sizeof progress->note, "%s", note ? note : "");
    if (progress->first_at == 0) {
        progress->first_at = now;
        progress->done_at_first = progress->done;
    }
    double waited = now - MAX(progress->shown_at, progress->began_at);
    if (is_muted || waited < (progress->shown_at == 0 ? TERMINAL_DELAY : TERMINAL_INTERVAL)) return;
    int columns = terminal_columns();
    if (columns) {
        describe(live_line, progress, now, columns, false);
        draw_live_line();
    } else if (waited >= LOG_INTERVAL) {
        print_lasting_line(progress, now, columns, false);
    } else {
        return;
    }
    progress->shown_at = now;
}

void progress_end(Progress *progress) {
    if (progress->shown_at != 0) print_lasting_line(progress, clock_seconds(), terminal_columns(), true);
    progress->shown_at = 0;
}

bool progress_is_live(void) {
    return !is_muted && terminal_columns() > 0;
}

void progress_mute(void) {
    is_muted = true;
}

void progress_clear(void) {
    if (*live_line) fputs("\r\033[K", stderr);
    *live_line = '\0';
}

void progress_say(const char *text) {
    fflush(stdout);
    print_safely(*live_line ? "\r\033[K" : "", text, "\n", 0, "\n\t");
    if (*live_line) draw_live_line();
}
