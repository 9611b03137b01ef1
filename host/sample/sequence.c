#include "host/sample/sequence.h"

Prefix sequence_root(const Sequence *sequence) {
    return prefix_root(2 * sequence->prompt->variant + sequence->prompt->with_mtp);
}

Prefix sequence_next_prefix(const Sequence *sequence) {
    int32_t tokens[PAGE_ROWS];
    for (int i = 0; i < PAGE_ROWS; i++)
        tokens[i] = sequence_token(sequence, sequence->published * PAGE_ROWS + i);
    return prefix_extend(sequence->prefix, tokens);
}

void sequence_open(Sequence *sequence, PagePool *pool, const Sequence *sibling) {
    int inherited = sibling ? sequence->prompt->length / PAGE_ROWS : 0;
    sequence->prefix = sequence_root(sequence);
    sequence->published = 0;
    for (; sequence->published < (sequence_length(sequence) - 1) / PAGE_ROWS; sequence->published++) {
        Prefix longer = sequence_next_prefix(sequence);
        int32_t page = sequence->published < inherited ? sibling->pages.items[sequence->published]
                                                       : page_find(pool, longer);
        if (page < 0) break;
        ARRAY_PUSH(sequence->pages, page);
        sequence->prefix = longer;
    }
    pages_share(pool, sequence->pages.items, sequence->published);
    sequence->cached = sequence->published * PAGE_ROWS;
}

bool sequence_grow(Sequence *sequence, PagePool *pool, int positions) {
    int missing = pages_for(positions) - (int)sequence->pages.count;
    if (missing > pool->free_count) return false;
    for (; missing > 0; missing--) ARRAY_PUSH(sequence->pages, page_take(pool));
    return true;
}

void sequence_publish(Sequence *sequence, PagePool *pool) {
    int full = MIN(sequence->cached, sequence_known(sequence)) / PAGE_ROWS;
    for (; sequence->published < full; sequence->published++) {
        sequence->prefix = sequence_next_prefix(sequence);
        page_publish(pool, sequence->pages.items[sequence->published], sequence->prefix);
    }
}

void sequence_close(Sequence *sequence, PagePool *pool) {
    sequence_publish(sequence, pool);
    pages_return(pool, sequence->pages.items, (int)sequence->pages.count);
    free(sequence->pages.items);
    sequence->pages.items = NULL;
    sequence->pages.count = sequence->pages.capacity = 0;
    sequence->cached = sequence->published = sequence->draft_count = 0;
    sequence->state_step = 0;
}
