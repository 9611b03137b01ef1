// How the ranks' GPUs are connected. NCCL silently falls back to slower transports, and has no call that says
// which it chose, so this reads its log.
#pragma once

#include "host/base/error.h"
#include "kernels/backend.h"

// Every rank makes these two calls.
bool fabric_shares_gpus(const Backend *backend);     // whether any two ranks have the same one
bool fabric_is_first_on_gpu(const Backend *backend); // among the ranks that have this one

// Call these before and after NCCL's first call. They capture its log, unless the user has asked to see it.
void fabric_begin_log(void);
void fabric_restore_variables(void);

// Keeps NCCL's latest warning in `last`, and prints them all under NCCL_DEBUG=WARN. Thread-safe.
void fabric_read_warnings(Error *last);

// Every rank calls it, once NCCL has joined them all. Rank 0 warns of a fast link that goes unused.
void fabric_survey(const Backend *backend);

// What carries the collectives, such as "NVLink and InfiniBand". Empty before a survey.
const char *fabric_description(void);
