#include "host/dist/watch.h"

#include <poll.h>
#include <signal.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <termios.h>
#include <unistd.h>

#include "host/base/clock.h"
#include "host/base/memory.h"
#include "host/base/thread.h"
#include "host/dist/job.h"
#include "host/dist/spawn.h"

static const double BEAT_SECONDS = 0.25, FREEZE_SECONDS = 1;
enum { CAUSE_SECONDS = 2, VERDICT_SECONDS = 5, FINISH_SECONDS = 10 };
enum { SIGNAL_STATUS = 128 }; // a shell adds the signal's number to it

typedef enum { BEAT, FAILURE, FINISH, DISMISS, SIGNAL } NoticeKind;

// A FAILURE is followed by an Error.
typedef struct {
    NoticeKind kind;
    int waits;     // that the rank has begun in this call
    double waited; // seconds in the present one, less a join's allowance; or 0
    int signal;
} Notice;

typedef struct {
    Notice beat;
    double heard_at;
} Report;

// The main thread writes these.
static atomic_bool is_started, is_calling, is_finishing, has_failed;
static atomic_int waits, signal_to_pass;
static _Atomic double waiting_since; // 0 when it isn't
static Error own_failure;
static bool (*_Atomic added_check)(Error *error);

static double looked_at; // by the thread, for a freeze

static struct termios terminal; // as it was before the REPL changed it
static bool has_terminal;

static int link_to(int rank) {
    return job.peers[rank].links[CHANNEL_WATCH];
}

static void notify(int rank, NoticeKind kind, const Error *failure) {
    link_send(link_to(rank), &(Notice){kind}, sizeof(Notice));
    if (failure) link_send(link_to(rank), failure, sizeof *failure);
}

static void notify_others(NoticeKind kind, const Error *failure) {
    for (int rank = 1; rank < job.size; rank++) notify(rank, kind, failure);
}

static Notice own_beat(void) {
    double since = waiting_since;
    return (Notice){BEAT, waits, since > 0 ? clock_seconds() - since : 0};
}

// A process that was frozen, by SIGSTOP or by a scheduler, wasn't waiting for anyone meanwhile.
static bool discount_freeze(void) {
    double now = clock_seconds(), gap = now - looked_at, since = waiting_since;
    looked_at = now;
    if (gap < FREEZE_SECONDS) return false;
    if (since > 0 && since < now)
        atomic_compare_exchange_strong(&waiting_since, &since, MIN(since + gap, now));
    return true;
}

// Reports the cause and exits. It avoids stdio's streams, whose locks the main thread may hold.
static _Noreturn void stop(const Error *cause) {
    if (job.rank == 0) {
        notify_others(FAILURE, cause);
    } else if (is_started) {
        notify(0, FAILURE, cause); // or it would take this rank's exit for the cause
    }
    if (has_terminal && tcgetpgrp(STDIN_FILENO) == getpgrp()) tcsetattr(STDIN_FILENO, TCSANOW, &terminal);
    Error shown = *cause;
    error_make_printable(&shown);
    dprintf(STDERR_FILENO, "%sqhost: rank %d stops: %s\n", isatty(STDERR_FILENO) ? "\r\033[K" : "", job.rank,
            shown.message);
    spawn_stop_after_exit();
    _exit(1);
}

static _Noreturn void blame(int rank, const char *what) {
    const Caller *caller = &job.peers[rank].caller;
    Error cause;
    if (rank == 0) {
        error_set(&cause, "rank 0 %s", what);
    } else {
        error_set(&cause, "rank %d %s (process %d on %.63s)", rank, what, caller->process, caller->host);
    }
    stop(&cause);
}

static _Noreturn void blame_for_stall(int rank) {
    char what[96];
    snprintf(what, sizeof what, "stalled: a collective timed out after %g s of QHOST_TIMEOUT", job.timeout);
    blame(rank, what);
}

// A rank's death also shows as a network fault, so this waits a moment for the death to be reported.
static bool has_lasting_fault(Error *cause) {
    static double found_at;
    if (!added_check || is_finishing || added_check(cause)) return false;
    if (found_at == 0) found_at = clock_seconds();
    return clock_seconds() - found_at > CAUSE_SECONDS;
}

// Ends the job for a cause that only this rank knows of.
static void check_self(void) {
    Error cause;
    if (has_failed) stop(&own_failure);
    if (has_lasting_fault(&cause)) stop(&cause);
    if (!job.launcher || getppid() == job.launcher) return;
    error_set(&cause, "the launcher of rank %d died", job.rank);
    stop(&cause);
}

// Forces an exit that takes too long. The work is done, so the job's status stays what it would have been.
static void *await_exit(void) {
    sleep(FINISH_SECONDS);
    if (job.rank > 0) _exit(0);
    spawn_stop();
    return NULL;
}

static Notice receive_notice(int rank) {
    Notice notice;
    Error cause;
    if (!link_receive(link_to(rank), &notice, sizeof notice) ||
        (notice.kind == FAILURE && !link_receive(link_to(rank), &cause, sizeof cause))) {
        if (is_finishing) return (Notice){FINISH};
        blame(rank, "died");
    }
    if (notice.kind == FAILURE) stop(&cause);
    if (notice.kind == SIGNAL)
        kill(getpid(), notice.signal == SIGUSR1 || notice.signal == SIGHUP ? notice.signal : SIGTERM);
    return notice;
}

// The rank that is silent, or else isn't waiting, or else is the furthest behind.
static int find_straggler(const Report *reports, double now) {
    int quietest = 0, last = 0;
    for (int rank = 0; rank < job.size; rank++) {
        if (reports[rank].heard_at < reports[quietest].heard_at) quietest = rank;
        if (reports[rank].beat.waits < reports[last].beat.waits) last = rank;
    }
    if (now - reports[quietest].heard_at > job.timeout / 2) return quietest;
    for (int rank = 0; rank < job.size; rank++) {
        if (reports[rank].beat.waited == 0) return rank;
    }
    return last;
}

static void *watch_others(void *unused) {
    (void)unused;
    Report *reports = NEW(Report, job.size);
    struct pollfd *links = NEW(struct pollfd, job.size);
    for (int rank = 0; rank < job.size; rank++)
        links[rank] = (struct pollfd){rank ? link_to(rank) : -1, POLLIN};
    double thawed_at = 0;
    while (!is_finishing) {
        poll(links, job.size, (int)(BEAT_SECONDS * 1000));
        double now = clock_seconds(), longest = 0;
        reports[0] = (Report){own_beat(), now};
        for (int rank = 0; rank < job.size; rank++) {
            if (links[rank].revents) reports[rank] = (Report){receive_notice(rank), now};
            if (reports[rank].heard_at == now) longest = MAX(longest, reports[rank].beat.waited);
        }
        check_self();
        // A freeze may come anywhere above, and the beats that piled up during it are out of date.
        if (discount_freeze()) thawed_at = clock_seconds();
        if (longest > job.timeout && now - thawed_at > CAUSE_SECONDS)
            blame_for_stall(find_straggler(reports, now));
    }
    free(links);
    free(reports);
    return await_exit();
}

static void *watch_first(void *unused) {
    (void)unused;
    for (;;) {
        if (poll(&(struct pollfd){link_to(0), POLLIN}, 1, (int)(BEAT_SECONDS * 1000)) > 0) {
            Notice notice = receive_notice(0);
            if (notice.kind == DISMISS) _exit(notice.signal ? SIGNAL_STATUS + notice.signal : 0);
            is_finishing = true;
            return await_exit();
        }
        check_self();
        Notice beat = own_beat();
        if (discount_freeze()) continue;
        beat.signal = atomic_exchange(&signal_to_pass, 0);
        if (beat.signal) beat.kind = SIGNAL;
        if (is_calling || beat.signal) link_send(link_to(0), &beat, sizeof beat);
        if (beat.waited > job.timeout + VERDICT_SECONDS) blame_for_stall(0);
    }
}

void watch_start(void) {
    has_terminal = job.rank == 0 && tcgetattr(STDIN_FILENO, &terminal) == 0;
    looked_at = clock_seconds();
    pthread_t thread;
    if (!thread_start(&thread, job.rank == 0 ? watch_others : watch_first, NULL))
        blame(job.rank, "can't start a thread");
    is_started = true;
}

void watch_add_check(bool (*check)(Error *error)) {
    added_check = check;
}

static void note_signal(int number) {
    signal_to_pass = number;
}

void watch_pass_signals(void) {
    signal(SIGINT, SIG_IGN);  // rank 0 gets its own, and a second would make it quit
    signal(SIGPIPE, SIG_IGN); // a closed log is rank 0's to notice
    if (signal(SIGHUP, note_signal) == SIG_IGN) signal(SIGHUP, SIG_IGN); // as under nohup
    signal(SIGTERM, note_signal);
    signal(SIGUSR1, note_signal);
    sigset_t none;
    sigemptyset(&none);
    pthread_sigmask(SIG_SETMASK, &none, NULL);
}

void watch_call(bool is_in_call) {
    is_calling = is_in_call;
    waits = 0;
    waiting_since = 0;
}

void watch_wait(bool is_waiting) {
    waits += is_waiting;
    waiting_since = is_waiting && is_calling ? clock_seconds() : 0;
}

void watch_wait_to_join(void) {
    watch_wait(true);
    if (is_calling) waiting_since = clock_seconds() + MAX(JOIN_SECONDS - job.timeout, 0);
}

void watch_fail(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(own_failure.message, sizeof own_failure.message, format, arguments);
    va_end(arguments);
    if (!is_started) stop(&own_failure);
    sleep(CAUSE_SECONDS);
    has_failed = true;
    for (;;) pause();
}

bool watch_finish(void) {
    if (is_calling) return false;
    if (job.rank == 0) {
        is_finishing = true;
        notify_others(FINISH, NULL);
    }
    return is_finishing;
}

void watch_await_finish(void) {
    while (!is_finishing) usleep(1000);
}

void watch_dismiss(int signal_number) {
    if (!is_started || job.rank > 0) return;
    is_finishing = true;
    // A launcher reports the status of whichever rank it sees end first.
    Notice notice = {DISMISS, .signal = job.launcher ? signal_number : 0};
    for (int rank = 1; rank < job.size; rank++) link_send(link_to(rank), &notice, sizeof notice);
    spawn_stop();
}
