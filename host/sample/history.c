#include "host/sample/history.h"

#include "kernels/numbers.h"

void history_extend(History *history, const int32_t *tokens, int count) {
    Prefix digest = history->tokens.count ? history->digest : prefix_root(0);
    for (int i = 0; i < count; i++)
        digest = (Prefix){{noise_bits(digest.halves[0], tokens[i]), noise_bits(digest.halves[1], tokens[i])}};
    history->digest = digest;
    ARRAY_APPEND(history->tokens, tokens, (size_t)count);
}

void history_return_pages(History *history) {
    pages_return(history->pool, history->pages.items, (int)history->pages.count);
    free(history->pages.items);
    history->pages = (PageList){0};
}

void history_clear(History *history) {
    history_return_pages(history);
    free(history->tokens.items);
    *history = (History){0};
}
