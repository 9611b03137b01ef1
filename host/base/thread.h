#pragma once

#include <pthread.h>
#include <signal.h>
#include <stdbool.h>

// Starts a thread that gets no signals, since they belong to the main thread.
static inline bool thread_start(pthread_t *thread, void *(*work)(void *), void *context) {
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    bool is_started = pthread_create(thread, NULL, work, context) == 0;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return is_started;
}
