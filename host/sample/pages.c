#include "host/sample/pages.h"

#include "host/base/memory.h"

PagePool page_pool_create(int pages) {
    PagePool pool = {pages, NEW(int32_t, pages), NEW(int32_t, pages)};
    for (int i = 0; i < pages; i++) pool.free[i] = pages - 1 - i;
    return pool;
}

void page_pool_free(PagePool *pool) {
    free(pool->free);
    free(pool->owners);
}

void pages_take(PagePool *pool, int32_t *pages, int count) {
    for (int i = 0; i < count; i++) pages[i] = pool->free[--pool->free_count];
    pages_share(pool, pages, count);
}

void pages_share(PagePool *pool, const int32_t *pages, int count) {
    for (int i = 0; i < count; i++) pool->owners[pages[i]]++;
}

void pages_return(PagePool *pool, const int32_t *pages, int count) {
    for (int i = 0; i < count; i++)
        if (--pool->owners[pages[i]] == 0) pool->free[pool->free_count++] = pages[i];
}
