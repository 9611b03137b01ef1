// The watchdog: a thread in each rank that ends the job when a rank dies or stalls, whatever the main thread
// is stuck in. The others send heartbeats to rank 0, which decides, so that they all blame the same rank.
#pragma once

#include "host/base/error.h"

void watch_start(void);

// On a rank other than 0: passes SIGTERM, SIGHUP and SIGUSR1 on to rank 0, which decides what they do.
void watch_pass_signals(void);

// The thread calls `check` several times a second, and ends the job if it fails.
void watch_add_check(bool (*check)(Error *error));

// Whether this rank is carrying out a call. Between calls, nothing times out.
void watch_call(bool is_in_call);

// Whether this rank is waiting for others. Each `true` restarts the clock.
void watch_wait(bool is_waiting);
void watch_wait_to_join(void); // starting MPI or NCCL is slow, and gets JOIN_SECONDS if the time-out is less

// Ends the job. If the cause is that a rank died, that is reported instead.
_Noreturn void watch_fail(const char *format, ...) PRINTF_LIKE(1);

// Announces a clean exit, and limits how long it may take. False during a call, when an exit is a failure.
bool watch_finish(void);

// On another rank, whose link to rank 0 has closed: returns if the job is ending in good order.
void watch_await_finish(void);

// On rank 0, which a signal is ending: makes the others leave at once and in silence. Safe in a handler.
void watch_dismiss(int signal_number);
