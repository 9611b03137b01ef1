#include "host/sample/stops.h"

#include <string.h>

#include "host/base/memory.h"

// Whether the completion's bytes hold `string` in their last token, or in what leads up to it.
static bool ends_around(const Stops *stops, const int32_t *completion, int count, Text string) {
    size_t room;
    tokenizer_token_bytes(stops->tokenizer, completion[count - 1], &room);
    room += string.size - 1;
    char *tail = NEW(char, room), *start = tail + room;
    for (int i = count - 1; i >= 0 && start > tail; i--) {
        size_t size;
        const char *bytes = tokenizer_token_bytes(stops->tokenizer, completion[i], &size);
        size_t kept = MIN(size, (size_t)(start - tail));
        start -= kept;
        memcpy(start, bytes + size - kept, kept);
    }
    bool found = memmem(start, tail + room - start, string.bytes, string.size) != NULL;
    free(tail);
    return found;
}

bool stops_reached(const Stops *stops, const int32_t *completion, int count) {
    for (int i = 0; i < stops->id_count; i++)
        if (completion[count - 1] == stops->ids[i]) return true;
    for (int i = 0; i < stops->string_count; i++)
        if (ends_around(stops, completion, count, stops->strings[i])) return true;
    return false;
}
