#include "host/sample/window.h"

#include <string.h>

_Static_assert((int)MOST_DRAFTS < (int)PAGE_ROWS, "window_share has one page for drafts");

// The first page that the rows of page `end` can see.
static int first_seen(const Window *window, int end) {
    return MAX(end - pages_for(window->size - 1), 0);
}

static int32_t find(const Sequence *sequence, const Window *window, const PagePool *pages, int page) {
    return page_find(&window->pool, sequence_prefix(sequence, pages, page + 1));
}

void window_open(Sequence *sequence, Window *window, PagePool *pages) {
    if (!window->size) return;
    int end = sequence->published;
    for (int page = end - 1; page >= first_seen(window, end); page--)
        if (find(sequence, window, pages, page) < 0) end = page;
    WindowPages *own = &sequence->window;
    *own = (WindowPages){.first = first_seen(window, end), .branch = sequence->published};
    sequence_rewind(sequence, pages, end);
    for (int page = own->first; page < end; page++)
        ARRAY_PUSH(own->pages, find(sequence, window, pages, page));
    pages_share(&window->pool, own->pages.items, (int)own->pages.count);
}

void window_slide(Sequence *sequence, Window *window) {
    WindowPages *own = &sequence->window;
    int passed = window->size ? first_seen(window, sequence->cached / PAGE_ROWS) - own->first : 0;
    if (passed <= 0) return;
    pages_return(&window->pool, own->pages.items, passed);
    own->first += passed;
    own->pages.count -= passed;
    memmove(own->pages.items, own->pages.items + passed, own->pages.count * ARRAY_ITEM_SIZE(own->pages));
}

int window_limit_rows(const Sequence *sequence, const Window *window, int rows) {
    if (!window->size) return rows;
    int64_t end = (int64_t)sequence->window.first + window_share(window->size) + window->spare;
    return (int)MIN(rows, end * PAGE_ROWS - sequence->cached);
}

// Lets other sequences start after its first `end` pages.
static void publish(const Sequence *sequence, Window *window, const PagePool *pages, int end) {
    for (int page = MAX(first_seen(window, end), sequence->window.first); page < end; page++)
        page_publish(&window->pool, *window_pages_from(sequence, page * PAGE_ROWS),
                     sequence_prefix(sequence, pages, page + 1));
}

void window_advance(Sequence *sequence, Window *window, const PagePool *pages, int first) {
    if (!window->size) return;
    WindowPages *own = &sequence->window;
    while (own->first + (int)own->pages.count < pages_for(sequence->cached + sequence->draft_count))
        ARRAY_PUSH(own->pages, page_take(&window->pool));
    window->spare -= MAX((int)own->pages.count - window_share(window->size), 0);
    // The same prompt must run its last row again, and a sibling needn't.
    int length = sequence->prompt->length;
    const int ends[] = {own->branch, (length - 1) / PAGE_ROWS, length / PAGE_ROWS};
    for (const int *end = ends; end < ends + COUNT_OF(ends); end++)
        if (first < *end * PAGE_ROWS && *end <= sequence->published) publish(sequence, window, pages, *end);
}

void window_close(Sequence *sequence, Window *window, const PagePool *pages) {
    if (!window->size) return;
    WindowPages *own = &sequence->window;
    publish(sequence, window, pages, sequence->published);
    pages_return(&window->pool, own->pages.items, (int)own->pages.count);
    free(own->pages.items);
    *own = (WindowPages){0};
}
