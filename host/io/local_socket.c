#include "host/io/local_socket.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include "host/base/memory.h"

enum { BACKLOG = 64, FLAGS = SOCK_NONBLOCK | SOCK_CLOEXEC };

static LocalSocket *wrap(int descriptor) {
    LocalSocket *local = NEW(LocalSocket, 1);
    *local = (LocalSocket){descriptor, .folder = -1};
    return local;
}

// An address holds only 107 bytes, so it names the folder by its descriptor.
static struct sockaddr_un address_in(int folder, const char *name) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(address.sun_path, sizeof address.sun_path, "/proc/self/fd/%d/%s", folder, name);
    return address;
}

static bool is_own_user(int descriptor) {
    struct ucred peer;
    socklen_t size = sizeof peer;
    return getsockopt(descriptor, SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 && peer.uid == geteuid();
}

// Returns a descriptor, or minus the error's number.
static int dial(int folder, const char *name) {
    struct sockaddr_un address = address_in(folder, name);
    int descriptor = socket(AF_UNIX, SOCK_STREAM | FLAGS, 0);
    if (descriptor < 0) return -errno;
    if (connect(descriptor, (struct sockaddr *)&address, sizeof address) == 0) return descriptor;
    int problem = errno;
    close(descriptor);
    return -problem;
}

static void remove_if_stale(int folder, const char *name) {
    struct stat file;
    if (fstatat(folder, name, &file, AT_SYMLINK_NOFOLLOW) != 0 || !S_ISSOCK(file.st_mode)) return;
    int descriptor = dial(folder, name);
    if (descriptor >= 0) close(descriptor);
    if (descriptor == -ECONNREFUSED) unlinkat(folder, name, 0);
}

// Nobody can connect before `listen`, by when the file is private.
static bool start_listening(LocalSocket *local) {
    struct sockaddr_un address = address_in(local->folder, local->name);
    struct stat file;
    remove_if_stale(local->folder, local->name);
    if (bind(local->descriptor, (struct sockaddr *)&address, sizeof address) != 0 ||
        fstatat(local->folder, local->name, &file, AT_SYMLINK_NOFOLLOW) != 0)
        return false;
    local->inode = file.st_ino;
    return fchmodat(local->folder, local->name, S_IRUSR | S_IWUSR, 0) == 0 &&
           listen(local->descriptor, BACKLOG) == 0;
}

LocalSocket *local_socket_listen(const char *folder, const char *name, Error *error) {
    LocalSocket *local = wrap(socket(AF_UNIX, SOCK_STREAM | FLAGS, 0));
    local->name = string_copy(name);
    if (local->descriptor >= 0) local->folder = open(folder, O_PATH | O_DIRECTORY | O_CLOEXEC);
    if (local->folder >= 0 && start_listening(local)) return local;
    error_set(error, "can't make the socket %s/%s: %s", folder, name, strerror(errno));
    local_socket_close(local);
    return NULL;
}

LocalSocket *local_socket_connect(const char *folder, const char *name, Error *error) {
    int place = open(folder, O_PATH | O_DIRECTORY | O_CLOEXEC);
    int descriptor = place < 0 ? -errno : dial(place, name);
    if (place >= 0) close(place);
    if (descriptor >= 0 && is_own_user(descriptor)) return wrap(descriptor);
    if (descriptor >= 0) close(descriptor);
    if (descriptor >= 0 || descriptor == -EACCES) {
        error_set(error, "%s/%s belongs to another user", folder, name);
    } else if (descriptor == -ENOENT || descriptor == -ECONNREFUSED) {
        error_set(error, "no job on this machine is running in %s", folder);
    } else {
        error_set(error, "can't connect to %s/%s: %s", folder, name, strerror(-descriptor));
    }
    return NULL;
}

LocalSocket *local_socket_accept(const LocalSocket *listener) {
    for (int descriptor; (descriptor = accept4(listener->descriptor, NULL, NULL, FLAGS)) >= 0;) {
        if (is_own_user(descriptor)) return wrap(descriptor);
        close(descriptor);
    }
    return NULL;
}

void local_socket_close(LocalSocket *local) {
    struct stat file;
    if (local->folder >= 0) {
        if (fstatat(local->folder, local->name, &file, AT_SYMLINK_NOFOLLOW) == 0 &&
            file.st_ino == local->inode)
            unlinkat(local->folder, local->name, 0);
        close(local->folder);
    }
    if (local->descriptor >= 0) close(local->descriptor);
    free(local->name);
    free(local);
}
