#include "host/dist/spawn.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "host/base/memory.h"
#include "host/dist/ticket.h"

enum { POLL_MILLISECONDS = 10, LEAVE_MILLISECONDS = 3000 };

static ARRAY(pid_t) children;
static int stand_in_link = -1;

static bool find_program(char path[PATH_MAX], Error *error) {
    return realpath("/proc/self/exe", path) ||
           FAIL(error, "can't find qhost's own file: %s", strerror(errno));
}

// Starts it in a session of its own, out of reach of the terminal's signals. Returns an errno.
static int start(char *const *arguments, const Ticket *ticket) {
    posix_spawn_file_actions_t files;
    posix_spawn_file_actions_init(&files);
    posix_spawn_file_actions_addopen(&files, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
    posix_spawn_file_actions_adddup2(&files, STDERR_FILENO, STDOUT_FILENO);
    posix_spawnattr_t attributes;
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSID | POSIX_SPAWN_SETSIGMASK);
    sigset_t stops; // a scheduler sends these to every process, and mpirun would kill ranks that are saving
    sigemptyset(&stops);
    sigaddset(&stops, SIGTERM);
    sigaddset(&stops, SIGUSR1);
    posix_spawnattr_setsigmask(&attributes, &stops);

    char text[TICKET_TEXT_SIZE];
    ticket_format(text, ticket);
    setenv(TICKET_VARIABLE, text, true);
    pid_t child;
    int failure = posix_spawnp(&child, arguments[0], &files, &attributes, arguments, environ);
    unsetenv(TICKET_VARIABLE);
    if (!failure) ARRAY_PUSH(children, child);
    posix_spawnattr_destroy(&attributes);
    posix_spawn_file_actions_destroy(&files);
    return failure;
}

static void set_number(const char *name, int value) {
    char *text = string_format("%d", value);
    setenv(name, text, true);
    free(text);
}

bool spawn_directly(const Ticket *ticket, int size, Error *error) {
    char program[PATH_MAX];
    if (!find_program(program, error)) return false;
    int failure = 0;
    set_number(SIZE_VARIABLE, size);
    for (int rank = 1; rank < size && !failure; rank++) {
        set_number(RANK_VARIABLE, rank);
        failure = start((char *[]){program, NULL}, ticket);
    }
    unsetenv(RANK_VARIABLE);
    unsetenv(SIZE_VARIABLE);
    return !failure || FAIL(error, "can't start %s: %s", program, strerror(failure));
}

bool spawn_through_mpirun(const Ticket *ticket, int size, Error *error) {
    char program[PATH_MAX], count[16];
    if (!find_program(program, error)) return false;
    snprintf(count, sizeof count, "%d", size);
    // clang-format off
    char *arguments[] = {
        "mpirun", "-n", count, "--quiet", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none",
        "--mca", "ras", "^slurm", "--mca", "plm", "isolated", // this node alone, even in an allocation
        "--mca", "oob_tcp_if_include", "lo",
        "--mca", "orte_allowed_exit_without_sync", "1",
        program, NULL};
    // clang-format on
    int failure = start(arguments, ticket);
    return !failure ||
           FAIL(error, "CPU ranks need OpenMPI's mpirun (apt install openmpi-bin): %s", strerror(failure));
}

// Each variable is its size and its text. A size of 0 ends them.
void spawn_stand_in(int link) {
    signal(SIGTERM, SIG_IGN);
    signal(SIGUSR1, SIG_IGN);
    for (char **variable = environ; *variable; variable++) {
        if (strncmp(*variable, "OMPI_", 5) != 0 && strncmp(*variable, "PMIX_", 5) != 0) continue;
        size_t size = strlen(*variable) + 1;
        link_send(link, &size, sizeof size);
        link_send(link, *variable, size);
    }
    size_t end = 0;
    link_send(link, &end, sizeof end);
    link_receive(link, &end, sizeof end);
    _exit(0);
}

bool spawn_replace_stand_in(int link, Error *error) {
    stand_in_link = link;
    for (size_t size; link_receive(link, &size, sizeof size);) {
        if (size == 0) return true;
        char *name = NEW(char, size), *value = name;
        if (link_receive(link, name, size) && strsep(&value, "=") && value) setenv(name, value, true);
        free(name);
    }
    return FAIL(error, "mpirun ended before the job began");
}

// A copy that outlives rank 0 isn't their parent, and can only ask whether they exist.
static bool has_ended(pid_t child) {
    pid_t reaped = waitpid(child, NULL, WNOHANG);
    return reaped < 0 ? kill(child, 0) != 0 : reaped > 0;
}

// Reaps those that have ended.
static size_t count_running(void) {
    size_t running = 0;
    for (size_t i = 0; i < children.count; i++) {
        if (children.items[i] && has_ended(children.items[i])) children.items[i] = 0;
        running += children.items[i] != 0;
    }
    return running;
}

bool spawn_has_failed(void) {
    return count_running() < children.count;
}

void spawn_reap(void) {
    if (stand_in_link >= 0) shutdown(stand_in_link, SHUT_RDWR);
    while (count_running()) poll(NULL, 0, POLL_MILLISECONDS);
}

// SIGHUP comes first because it lets mpirun end its own children.
void spawn_stop(void) {
    if (stand_in_link >= 0) shutdown(stand_in_link, SHUT_RDWR);
    const int signals[] = {0, SIGHUP, SIGKILL};
    for (size_t round = 0; round < COUNT_OF(signals); round++) {
        for (size_t i = 0; i < children.count; i++) {
            if (children.items[i]) kill(children.items[i], signals[round]);
        }
        for (int waited = 0; waited < LEAVE_MILLISECONDS && count_running(); waited += POLL_MILLISECONDS)
            poll(NULL, 0, POLL_MILLISECONDS);
    }
}

// Once mpirun goes, MPI's own thread ends this process with a status of its choosing. A copy has no such
// thread.
void spawn_stop_after_exit(void) {
    pid_t copy = count_running() ? fork() : -1;
    for (int file = 3; copy == 0 && file < FD_SETSIZE; file++)
        flock(file, LOCK_UN); // or it holds the run's folder
    if (copy <= 0) spawn_stop();
    if (copy == 0) _exit(0);
}
