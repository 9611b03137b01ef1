#include "host/sample/sequence.h"

static Prefix root_of(const Sequence *sequence) {
    return prefix_root(2 * sequence->prompt->variant + sequence->prompt->with_mtp);
}

Prefix sequence_prefix(const Sequence *sequence, const PagePool *pool, int pages) {
    return pages ? pool->pages[sequence->pages.items[pages - 1]].prefix : root_of(sequence);
}

// Which its next unpublished page ends.
static Prefix next_prefix(const Sequence *sequence) {
    int32_t tokens[PAGE_ROWS];
    for (int i = 0; i < PAGE_ROWS; i++)
        tokens[i] = sequence_token(sequence, sequence->published * PAGE_ROWS + i);
    return prefix_extend(sequence->prefix, tokens);
}

static void take_from_history(Sequence *sequence, const PagePool *pool) {
    History *history = sequence->history;
    Prefix root = root_of(sequence);
    if (history->pool != pool || memcmp(&history->root, &root, sizeof root) != 0) return;
    sequence->pages = history->pages;
    history->pages = (PageList){0};
}

void sequence_open(Sequence *sequence, PagePool *pool, const Sequence *sibling) {
    if (sequence->history) take_from_history(sequence, pool);
    int inherited = sequence->prompt->length / PAGE_ROWS;
    sequence->published = (int)sequence->pages.count;
    sequence->prefix = sequence_prefix(sequence, pool, sequence->published);
    for (; sequence->published < (sequence_length(sequence) - 1) / PAGE_ROWS; sequence->published++) {
        int32_t page = sibling && sequence->published < inherited ? sibling->pages.items[sequence->published]
                                                                  : page_find(pool, next_prefix(sequence));
        if (page < 0) break;
        ARRAY_PUSH(sequence->pages, page);
        pages_share(pool, &page, 1);
        sequence->prefix = pool->pages[page].prefix;
    }
    sequence->cached = sequence->published * PAGE_ROWS;
}

void sequence_rewind(Sequence *sequence, PagePool *pool, int pages) {
    if (sequence->published > pages)
        pages_return(pool, sequence->pages.items + pages, sequence->published - pages);
    sequence->pages.count = sequence->published = pages;
    sequence->cached = pages * PAGE_ROWS;
    sequence->prefix = sequence_prefix(sequence, pool, pages);
}

void sequence_grow(Sequence *sequence, PagePool *pool, int positions) {
    while ((int)sequence->pages.count < pages_for(positions)) ARRAY_PUSH(sequence->pages, page_take(pool));
}

void sequence_publish(Sequence *sequence, PagePool *pool) {
    int full = MIN(sequence->cached, sequence_known(sequence)) / PAGE_ROWS;
    for (; sequence->published < full; sequence->published++) {
        sequence->prefix = next_prefix(sequence);
        page_publish(pool, sequence->pages.items[sequence->published], sequence->prefix);
    }
}

void sequence_close(Sequence *sequence, PagePool *pool) {
    sequence_publish(sequence, pool);
    History *history = sequence->history;
    PageList pages = sequence->pages;
    int kept = history && !history->pages.items
                   ? MIN(sequence->published, (sequence->prompt->length - 1) / PAGE_ROWS)
                   : 0;
    if (pages.count) pages_return(pool, pages.items + kept, (int)pages.count - kept);
    if (kept) {
        history->pages = (PageList){pages.items, kept, pages.capacity};
        history->pool = pool;
        history->root = root_of(sequence);
    } else {
        free(pages.items);
    }
    sequence->pages = (PageList){0};
    sequence->cached = sequence->published = sequence->draft_count = 0;
    sequence->state_step = 0;
}
