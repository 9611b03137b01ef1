// Unix stream sockets that only their owner can use. None of them blocks, and no child inherits one.
#pragma once

#include <sys/types.h>

#include "host/base/error.h"

typedef struct {
    int descriptor;
    int folder; // for a listener, which removes its file when it closes; otherwise -1
    char *name;
    ino_t inode;
} LocalSocket;

// The path folder/name may be of any length. A socket that a dead process left there is replaced.
LocalSocket *local_socket_listen(const char *folder, const char *name, Error *error);
LocalSocket *local_socket_connect(const char *folder, const char *name, Error *error);

// The next connection of this user's, or NULL if none is waiting. Those of other users are dropped.
LocalSocket *local_socket_accept(const LocalSocket *listener);

void local_socket_close(LocalSocket *local);
