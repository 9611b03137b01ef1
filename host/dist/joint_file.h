// One file that all ranks write together, each its own byte ranges. It appears whole or not at all.
//
// Its checksum is a CRC-32, which is the XOR of a term for each range. So the ranks compute it as they write,
// in any order, and it is the same however the file was divided.
#pragma once

#include <stdint.h>

#include "host/io/file.h"

// Zero it to begin.
typedef struct {
    AtomicFile target; // the other ranks have a stream to the same file, and no temporary_path
    int64_t size;
    bool is_summed;
    uint32_t term; // of the ranges that this rank has written

    // Consecutive writes are buffered in `run`. Its byte i belongs at offset `run_base` + i.
    char *run;
    int64_t run_base;
    size_t run_start, run_end;
    int direct; // the file opened with O_DIRECT, or -1
} JointFile;

// Every rank makes this call. Ranges that no rank writes are zeros; with `is_summed` there must be none.
bool joint_file_open(JointFile *file, const char *path, int64_t size, bool is_summed, Error *error);

// These two wait for no other rank, and a failed write may show only at the sync. Once every rank has synced,
// rank 0 commits `target`.
bool joint_file_write(JointFile *file, int64_t offset, const void *bytes, size_t size, Error *error);
bool joint_file_sync(JointFile *file, Error *error);

void joint_file_close(JointFile *file); // deletes it unless it was committed

// Every rank makes this call, and reads an equal share of the file.
bool joint_file_checksum(uint32_t *checksum, const char *path, Error *error);
