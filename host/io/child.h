// A child process that qhost exchanges bytes with, and that can't outlive it. No call here blocks for long.
//
// The child leads a session of its own, out of reach of the terminal's signals. Its descriptors are:
//   0     a pipe that closes when qhost exits, however that happens
//   1, 2  qhost's standard error
//   3     the socket
//   4     a file in memory, for its traceback when it hangs or crashes
#pragma once

#include <sys/types.h>

#include "host/base/error.h"

typedef struct {
    pid_t id;
    int socket, lifeline, report;
} Child;

// `arguments` ends with NULL, and its first is looked for in PATH.
Child *child_start(char *const *arguments, Error *error);

// Whether it has ended, and then how, as in "with status 1".
bool child_has_ended(const Child *child, char how[64]);

// Closes the socket, gives the child `patience` seconds to end by itself, and kills its process group.
void child_stop(Child *child, double patience);
