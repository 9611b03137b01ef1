#include "host/device/host_copy.h"

#include <sys/mman.h>

#include "host/dist/world.h"

enum { PAGE = 4096, HUGE_PAGE = 1 << 21 };

bool host_has_room(size_t bytes) {
    Backend *host = cpu_backend_open();
    size_t room = host ? host->ops->available(host) / 4 * 3 : 0; // the rest is for the page cache and Lua
    if (host) host->ops->close(host);
    return !world_max(bytes * world_local_size() > room);
}

bool host_copy_make(HostCopy *copy, Device *device, const void *memory, size_t size) {
    char *bytes = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (bytes == MAP_FAILED) return false;
    madvise(bytes, size, MADV_HUGEPAGE);
    // Getting fresh pages takes longer than the copy itself, so all cores do it.
#pragma omp parallel for schedule(dynamic, 16 * HUGE_PAGE / PAGE)
    for (size_t at = 0; at < size; at += PAGE) bytes[at] = 0;
    RUN(device, download, bytes, memory, size);
    *copy = (HostCopy){bytes, size};
    return true;
}

void host_copy_free(HostCopy *copy) {
    if (copy->bytes) munmap(copy->bytes, copy->size);
    *copy = (HostCopy){0};
}
