#include "host/dist/ticket.h"

#include <errno.h>
#include <fcntl.h>
#include <openssl/crypto.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

void ticket_format(char text[TICKET_TEXT_SIZE], const Ticket *ticket) {
    OPENSSL_buf2hexstr_ex(text, TICKET_TEXT_SIZE, NULL, (const uint8_t *)ticket, sizeof *ticket, '\0');
}

bool ticket_parse(Ticket *ticket, const char *text) {
    size_t size;
    return OPENSSL_hexstr2buf_ex((uint8_t *)ticket, sizeof *ticket, &size, text, '\0') &&
           size == sizeof *ticket;
}

bool ticket_write(const Ticket *ticket, const char *path, Error *error) {
    unlink(path);
    int file = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, S_IRUSR | S_IWUSR);
    bool written = file >= 0 && write(file, ticket, sizeof *ticket) == sizeof *ticket;
    if (file >= 0 && close(file) != 0) written = false;
    return written || FAIL(error, "can't write %s: %s; set QHOST_RENDEZVOUS to a folder that all nodes share",
                           path, strerror(errno));
}

bool ticket_read(Ticket *ticket, const char *path) {
    int file = open(path, O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC);
    if (file < 0) return false;
    struct stat status;
    bool is_valid = fstat(file, &status) == 0 && status.st_uid == geteuid() &&
                    read(file, ticket, sizeof *ticket) == sizeof *ticket;
    close(file);
    return is_valid;
}
