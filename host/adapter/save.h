// Writing an adapter's buffers as PEFT's safetensors files. Each rank writes its own slices, straight into
// files that are the same under any parallel layout. A shared factor is written once for each expert.
#pragma once

#include "host/adapter/adapter.h"

typedef struct {
    const char *paths[BUFFER_KINDS]; // NULL for a buffer that isn't written
    DType type;
    // NULL, or the shape to write each module in. It may have a higher rank or another scale than the
    // adapter's, or be for a module that isn't a target. The padding is zeros, and B is rescaled to match.
    const LoraShape *shapes;
    const char *checksums_path; // NULL, or an SFV file to write beside them. It doesn't go with `shapes`.
    bool in_background;         // which needs room for a copy in host memory
} SaveRequest;

typedef struct Save Save;

// Every rank makes these three calls. The adapter must not change until the first save_start has returned.
Save *save_open(Adapter *adapter, const SaveRequest *request, Error *error);
// Once the files are durable, their folder is renamed from `draft` to `final`, unless those are NULL.
bool save_start(Save *save, const char *draft, const char *final, Error *error);
// Waits for the files. After a failure, it can be started again.
bool save_finish(Save *save, Error *error);

bool save_is_done(const Save *save); // on rank 0: whether save_finish would return at once
void save_close(Save *save);         // lets the writing end first

// All of those, in the foreground.
bool save_now(Adapter *adapter, const SaveRequest *request, Error *error);
