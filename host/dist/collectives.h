// The interface to NCCL and MPI. Both are opened with dlopen on first use, so the build needs neither.
#pragma once

#include "host/base/error.h"
#include "kernels/backend.h"

typedef enum { ALL_REDUCE, ALL_GATHER, REDUCE_SCATTER, ALL_TO_ALL } CollectiveKind;

typedef struct {
    CollectiveKind kind;
    void *out;
    const void *in;
    size_t count; // each rank's share
    DType type;
} Collective;

typedef struct {
    void *handle;    // the library's
    int size, place; // this rank's, among its members
} Group;

typedef struct {
    bool (*load)(Error *error);                // the error says what to install
    void (*describe)(char *text, size_t size); // its name and version
    // Sets the handle. `leader` is the group's first rank. Every rank of the job calls it.
    void (*join)(Group *group, int leader, const Backend *backend);
    void (*run)(const Group *group, const Collective *collective, const Backend *backend);
} Collectives;

extern const Collectives mpi_collectives, nccl_collectives;

void mpi_finish(void); // if it was used

typedef struct {
    const char *name;
    void *slot; // the pointer to set
} Symbol;

// Opens a shared library, which is never closed, and finds the symbols. The list ends with a zeroed one.
bool library_load(const char *file, const Symbol *symbols, Error *error);
