// Where this rank's slices of an adapter lie, in its buffers and in PEFT's per-expert file.
#pragma once

#include "host/adapter/factors.h"
#include "host/dist/joint_file.h"

typedef struct {
    FactorPart part;
    int64_t target; // values from the start of the file's data
    int target_pitch;
    float gain;
} FileSlice;

typedef struct {
    DType type;
    char *header;
    size_t header_bytes, file_bytes;
    ARRAY(FileSlice) slices; // the ranks that hold equal copies of a factor take turns
} SliceMap;

// `shapes` is as in a SaveRequest.
bool slice_map_make(SliceMap *map, const Adapter *adapter, const LoraShape *shapes, DType type, Error *error);
void slice_map_free(SliceMap *map);

// Writes this rank's slices of a buffer, which is in the memory of `device`, or without one in the host's.
bool slice_map_write(const SliceMap *map, JointFile *file, Device *device, const char *buffer, DType type,
                     Error *error);
