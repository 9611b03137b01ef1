#include "host/dist/spawn.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/syscall.h>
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
    sigaddset(&stops, SIGPIPE);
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
    // Each version of OpenMPI passes over the other's settings: "orte" is 4's, and "PRTE" is 5's.
    // clang-format off
    char *arguments[] = {
        "mpirun", "-n", count, "--allow-run-as-root", "--oversubscribe", "--bind-to", "none",
        "--mca", "ras", "^slurm", "--mca", "plm", "^slurm", // this node alone, even in an allocation
        "--mca", "plm_rsh_agent", "/bin/false", // mpirun must find an ssh, though it runs none
        "--mca", "orte_execute_quiet", "1", "--mca", "orte_allowed_exit_without_sync", "1",
        program, NULL};
    // clang-format on
    static const char *const settings[][2] = {
        {"PRTE_MCA_prte_execute_quiet", "1"},
        {"PRTE_MCA_prte_allowed_exit_without_sync", "1"},
        {"PRTE_MCA_state_base_error_non_zero_exit", "0"}, // or it kills ranks before they print why
    };
    setenv("PATH", "/usr/bin:/bin", false); // with none, it finds no agent even by its full name
    for (size_t i = 0; i < COUNT_OF(settings); i++) setenv(settings[i][0], settings[i][1], true);
    int failure = start(arguments, ticket);
    for (size_t i = 0; i < COUNT_OF(settings); i++) unsetenv(settings[i][0]);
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

// mpirun listens on every interface for other nodes, whatever its settings say, and this job has none.
// A container may forbid reaching into a child's sockets, and then they stay as they are.
static void keep_to_loopback(pid_t mpirun) {
    enum { FIRST_FILES = 256 };
    int process = (int)syscall(SYS_pidfd_open, mpirun, 0);
    for (int number = 3; process >= 0 && number < FIRST_FILES; number++) {
        int file = (int)syscall(SYS_pidfd_getfd, process, number, 0), is_listening = 0;
        if (file < 0) continue;
        bool is_inherited = fcntl(number, F_GETFD) == 0;
        getsockopt(file, SOL_SOCKET, SO_ACCEPTCONN, &is_listening, &(socklen_t){sizeof is_listening});
        if (is_listening && !is_inherited) setsockopt(file, SOL_SOCKET, SO_BINDTODEVICE, "lo", sizeof "lo");
        close(file);
    }
    if (process >= 0) close(process);
}

bool spawn_replace_stand_in(int link, Error *error) {
    stand_in_link = link;
    keep_to_loopback(children.items[0]);
    for (size_t size; link_receive(link, &size, sizeof size);) {
        if (size == 0) return true;
        char *name = NEW(char, size), *value = name;
        if (link_receive(link, name, size) && strsep(&value, "=") && value) setenv(name, value, true);
        free(name);
    }
    return FAIL(error, "mpirun ended before the job began");
}

// The fork that outlives rank 0 isn't the children's parent, so it can only ask whether they exist.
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

// Once mpirun exits, MPI's thread would end this process with a status of its own. So a fork stops mpirun.
void spawn_stop_after_exit(void) {
    int gate[2];
    pid_t copy = count_running() && pipe(gate) == 0 ? fork() : -1;
    if (copy > 0) { // waits until the fork has closed the run's lock and socket, which the next job needs
        close(gate[1]);
        (void)!read(gate[0], &(char){0}, 1);
        return;
    }
    if (stand_in_link >= 0) shutdown(stand_in_link, SHUT_RDWR);
    for (int file = 3; copy == 0 && file < FD_SETSIZE; file++) close(file);
    if (copy == 0) close(gate[1]);
    spawn_stop();
    if (copy == 0) _exit(0);
}
