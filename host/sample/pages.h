// The KV cache's pages, counted by reference so that samples can share a prompt's. It touches no device.
#pragma once

#include <stdint.h>

enum { PAGE_SHIFT = 4, PAGE_ROWS = 1 << PAGE_SHIFT };

typedef struct {
    int free_count;
    int32_t *free;   // a stack, so that pages that were in use are reused first
    int32_t *owners; // by page
} PagePool;

static inline int pages_for(int rows) {
    return (rows + PAGE_ROWS - 1) / PAGE_ROWS;
}

PagePool page_pool_create(int pages);
void page_pool_free(PagePool *pool);

void pages_take(PagePool *pool, int32_t *pages, int count); // that many must be free
void pages_share(PagePool *pool, const int32_t *pages, int count);
void pages_return(PagePool *pool, const int32_t *pages, int count);
