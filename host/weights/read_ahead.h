// Threads that read a rank's matrices from a checkpoint, ahead of the one that uploads them.
#pragma once

#include "host/weights/source.h"

typedef struct ReadAhead ReadAhead;

// The matrices come in the order of the modules, and within one in that of the experts.
ReadAhead *read_ahead_start(const WeightSource *source, const Model *model);
// The caller frees `host`, even on failure.
bool read_ahead_take(ReadAhead *reader, HostMatrix *host, Error *error);
void read_ahead_stop(ReadAhead *reader); // NULL is allowed
