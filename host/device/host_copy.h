// A copy in host memory of a large buffer on the device.
#pragma once

#include "host/device/device.h"

typedef struct {
    char *bytes;
    size_t size;
} HostCopy;

// Whether every node can spare the `bytes` of each of its ranks. Every rank makes the call.
bool host_has_room(size_t bytes);

bool host_copy_make(HostCopy *copy, Device *device, const void *memory, size_t size); // false without room
void host_copy_free(HostCopy *copy);                                                  // it may be empty
