// The paged KV cache and its prefix cache. Pages are reference-counted, so that samples can share a prompt's.
// It touches no device.
//
// A full page can be published under a hash of the prefix that it ends. It can then be found again, even
// after its last owner has gone, until it is evicted, least recently used first.
#pragma once

#include <stdbool.h>
#include <stdint.h>

enum { PAGE_SHIFT = 4, PAGE_ROWS = 1 << PAGE_SHIFT };

// A 128-bit hash of a sequence's first pages, and of the variant of the model that read them.
typedef struct {
    uint64_t halves[2];
} Prefix;

Prefix prefix_root(uint64_t variant);
Prefix prefix_extend(Prefix prefix, const int32_t tokens[PAGE_ROWS]);

typedef struct {
    int32_t owners;
    int32_t before, after; // in the ring of free pages
    bool published;
    Prefix prefix; // that it ends, also if another page was published under that first
    int32_t next_in_bucket;
} Page;

typedef struct {
    int count, free_count;
    Page *pages;      // and one more, which heads the ring: first the unpublished, then the oldest
    int32_t *buckets; // [count] chains of published pages
    int64_t moves;    // shares taken and returned so far, for tests
} PagePool;

// What a home's cache holds.
typedef struct {
    int pages;
    int states; // recurrent states, or shares of the window's pages: 0, or else at least 2
    int window; // the model's sliding window, or 0
} CacheSize;

static inline int pages_for(int rows) {
    return (rows + PAGE_ROWS - 1) / PAGE_ROWS;
}

// The pages of a sliding window that decoding needs: those before its page, that one, and one for drafts.
static inline int window_share(int window) {
    return window ? pages_for(window - 1) + 2 : 0;
}

static inline int window_pages(CacheSize size) {
    return size.states * window_share(size.window);
}

static inline int recurrent_states(CacheSize size) {
    return size.window ? 0 : size.states;
}

PagePool page_pool_create(int count);
void page_pool_free(PagePool *pool);

int32_t page_take(PagePool *pool); // one must be free
void pages_share(PagePool *pool, const int32_t *pages, int count);
void pages_return(PagePool *pool, const int32_t *pages, int count);

void page_publish(PagePool *pool, int32_t page, Prefix prefix); // unless the prefix has a page already
void page_withdraw(PagePool *pool, Prefix prefix);      // its page, if any, is then the first to be taken
int32_t page_find(const PagePool *pool, Prefix prefix); // -1 if it has none
