// How the ranks' GPUs are connected. NCCL falls back to slower paths without a word, and has no call that
// says which it took, so its log is read.
#pragma once

#include "host/base/error.h"
#include "kernels/backend.h"

// Every rank makes these two calls.
bool fabric_shares_gpus(const Backend *backend);     // whether any two ranks have the same one
bool fabric_is_first_on_gpu(const Backend *backend); // among the ranks that have this one

// Around NCCL's first call, unless the user has asked for its full log.
void fabric_begin_log(void);
void fabric_restore_variables(void);

// Passes on the warnings that NCCL_DEBUG=WARN asks for, and keeps the latest in `last`. Any thread may call
// it.
void fabric_read_warnings(Error *last);

// Every rank calls it, once NCCL has joined them all. Rank 0 warns of a fast link that goes unused.
void fabric_survey(const Backend *backend);

// What carries the collectives, such as "NVLink and InfiniBand". Empty before a survey.
const char *fabric_description(void);
