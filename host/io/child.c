#include "host/io/child.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "host/base/clock.h"
#include "host/base/memory.h"

enum { DESCRIPTORS = 5, POLL_MILLISECONDS = 2 };

// The child's descriptor i is a copy of `given[i]`. Returns an errno.
static int spawn(pid_t *id, char *const *arguments, const int given[DESCRIPTORS]) {
    posix_spawn_file_actions_t files;
    posix_spawn_file_actions_init(&files);
    int copies[DESCRIPTORS]; // above them all, so that none is overwritten before its turn
    for (int i = 0; i < DESCRIPTORS; i++) {
        copies[i] = fcntl(given[i], F_DUPFD_CLOEXEC, DESCRIPTORS);
        posix_spawn_file_actions_adddup2(&files, copies[i], i);
    }
    posix_spawnattr_t attributes;
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSID);
    int failure = posix_spawnp(id, arguments[0], &files, &attributes, arguments, environ);
    posix_spawnattr_destroy(&attributes);
    posix_spawn_file_actions_destroy(&files);
    for (int i = 0; i < DESCRIPTORS; i++) close(copies[i]);
    return failure;
}

Child *child_start(char *const *arguments, Error *error) {
    int sockets[2] = {-1, -1}, lifeline[2] = {-1, -1}, report = memfd_create("report", MFD_CLOEXEC);
    bool is_ready = report >= 0 && socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, sockets) == 0 &&
                    pipe2(lifeline, O_CLOEXEC) == 0;
    Child *child = NEW(Child, 1);
    *child = (Child){.socket = sockets[0], .lifeline = lifeline[1], .report = report};
    int given[] = {lifeline[0], STDERR_FILENO, STDERR_FILENO, sockets[1], report};
    int failure = is_ready ? spawn(&child->id, arguments, given) : errno;
    close(lifeline[0]);
    close(sockets[1]);
    if (!failure) return child;
    error_set(error, "can't start %s: %s", arguments[0], strerror(failure));
    child->id = 0;
    child_stop(child, 0);
    return NULL;
}

// It isn't reaped, so that its id can't pass to another process before child_stop.
bool child_has_ended(const Child *child, char how[64]) {
    siginfo_t ending = {0};
    bool is_known = waitid(P_PID, (id_t)child->id, &ending, WEXITED | WNOHANG | WNOWAIT) == 0;
    if (is_known && !ending.si_pid) return false;
    if (is_known && ending.si_code != CLD_EXITED) {
        snprintf(how, 64, "by signal %d (%s)", ending.si_status, strsignal(ending.si_status));
    } else {
        snprintf(how, 64, "with status %d", ending.si_status);
    }
    return true;
}

void child_stop(Child *child, double patience) {
    shutdown(child->socket, SHUT_RDWR);
    if (child->id) {
        char how[64];
        for (double deadline = clock_seconds() + patience;
             clock_seconds() < deadline && !child_has_ended(child, how);)
            poll(NULL, 0, POLL_MILLISECONDS);
        kill(-child->id, SIGKILL);
        while (waitpid(child->id, NULL, 0) < 0 && errno == EINTR) {
        }
    }
    close(child->socket);
    close(child->lifeline);
    close(child->report);
    free(child);
}
