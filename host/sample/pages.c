#include "host/sample/pages.h"

#include "host/base/memory.h"
#include "kernels/numbers.h"

Prefix prefix_root(uint64_t variant) {
    return (Prefix){{noise_bits(variant, 0), noise_bits(variant, 1)}};
}

Prefix prefix_extend(Prefix prefix, const int32_t tokens[PAGE_ROWS]) {
    for (int i = 0; i < PAGE_ROWS; i += 2) {
        uint64_t pair = (uint64_t)tokens[i] << 32 | (uint32_t)tokens[i + 1];
        prefix = (Prefix){{noise_bits(prefix.halves[0], pair), noise_bits(prefix.halves[1], pair)}};
    }
    return prefix;
}

static void ring_insert(PagePool *pool, int32_t page, int32_t before) {
    Page *pages = pool->pages;
    pages[page].before = before;
    pages[page].after = pages[before].after;
    pages[pages[before].after].before = page;
    pages[before].after = page;
    pool->free_count++;
}

static void ring_remove(PagePool *pool, int32_t page) {
    Page *pages = pool->pages;
    pages[pages[page].before].after = pages[page].after;
    pages[pages[page].after].before = pages[page].before;
    pool->free_count--;
}

PagePool page_pool_create(int count) {
    PagePool pool = {count, 0, NEW(Page, count + 1), NEW(int32_t, count)};
    pool.pages[count].before = pool.pages[count].after = count;
    for (int page = count - 1; page >= 0; page--) {
        pool.buckets[page] = -1;
        ring_insert(&pool, page, count);
    }
    return pool;
}

void page_pool_free(PagePool *pool) {
    free(pool->pages);
    free(pool->buckets);
    *pool = (PagePool){0};
}

// The link that holds the prefix's page, or the -1 that ends its chain.
static int32_t *link_to(const PagePool *pool, Prefix prefix) {
    int32_t *link = &pool->buckets[prefix.halves[0] % pool->count];
    while (*link >= 0 && memcmp(&pool->pages[*link].prefix, &prefix, sizeof prefix) != 0)
        link = &pool->pages[*link].next_in_bucket;
    return link;
}

int32_t page_find(const PagePool *pool, Prefix prefix) {
    return *link_to(pool, prefix);
}

void page_publish(PagePool *pool, int32_t page, Prefix prefix) {
    int32_t *link = link_to(pool, prefix);
    pool->pages[page].prefix = prefix;
    if (*link >= 0) return;
    *link = page;
    pool->pages[page].published = true;
    pool->pages[page].next_in_bucket = -1;
}

void page_withdraw(PagePool *pool, Prefix prefix) {
    int32_t *link = link_to(pool, prefix), page = *link;
    if (page < 0) return;
    *link = pool->pages[page].next_in_bucket;
    pool->pages[page].published = false;
    if (pool->pages[page].owners) return;
    ring_remove(pool, page);
    ring_insert(pool, page, pool->count);
}

int32_t page_take(PagePool *pool) {
    int32_t taken = pool->pages[pool->count].after;
    Page *page = &pool->pages[taken];
    if (page->published) *link_to(pool, page->prefix) = page->next_in_bucket;
    page->published = false;
    pages_share(pool, &taken, 1);
    return taken;
}

void pages_share(PagePool *pool, const int32_t *pages, int count) {
    pool->moves += count;
    for (int i = 0; i < count; i++)
        if (pool->pages[pages[i]].owners++ == 0) ring_remove(pool, pages[i]);
}

// Last page first, so that a prefix loses its end before its start.
void pages_return(PagePool *pool, const int32_t *pages, int count) {
    if (count) pool->moves += count;
    for (int i = count - 1; i >= 0; i--) {
        Page *page = &pool->pages[pages[i]];
        if (--page->owners == 0)
            ring_insert(pool, pages[i], page->published ? pool->pages[pool->count].before : pool->count);
    }
}
