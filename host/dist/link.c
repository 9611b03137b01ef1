#include "host/dist/link.h"

#include <errno.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <openssl/crypto.h>
#include <poll.h>
#include <string.h>
#include <sys/random.h>
#include <unistd.h>

enum { ACCEPT_MILLISECONDS = 100, KNOCK_SECONDS = 1, CONNECT_SECONDS = 3, WELCOME_SECONDS = 30 };
enum { PROBE_SECONDS = 4, LOST_SECONDS = 20 };

typedef struct {
    uint8_t knock[SECRET_SIZE];
    Caller caller;
} Greeting;

static void set_option(int link, int level, int name, int value) {
    setsockopt(link, level, name, &value, sizeof value);
}

// 0 for no limit.
static void limit_waits(int link, int seconds) {
    struct timeval limit = {.tv_sec = seconds};
    setsockopt(link, SOL_SOCKET, SO_RCVTIMEO, &limit, sizeof limit);
    setsockopt(link, SOL_SOCKET, SO_SNDTIMEO, &limit, sizeof limit);
}

// A node that loses power closes no sockets, so the watchdog's link has TCP keep-alive.
static int establish(int link, Channel channel) {
    limit_waits(link, 0);
    set_option(link, IPPROTO_TCP, TCP_NODELAY, 1);
    if (channel != CHANNEL_WATCH) return link;
    set_option(link, SOL_SOCKET, SO_KEEPALIVE, 1);
    set_option(link, IPPROTO_TCP, TCP_KEEPIDLE, PROBE_SECONDS);
    set_option(link, IPPROTO_TCP, TCP_KEEPINTVL, PROBE_SECONDS);
    set_option(link, IPPROTO_TCP, TCP_USER_TIMEOUT, LOST_SECONDS * 1000);
    return link;
}

static void list_addresses(Ticket *ticket) {
    struct ifaddrs *interfaces;
    if (getifaddrs(&interfaces) != 0) return;
    int count = 0;
    for (const struct ifaddrs *at = interfaces; at && count < MAX_ADDRESSES; at = at->ifa_next) {
        bool is_usable = (at->ifa_flags & (IFF_RUNNING | IFF_LOOPBACK)) == IFF_RUNNING;
        if (is_usable && at->ifa_addr && at->ifa_addr->sa_family == AF_INET)
            ticket->addresses[count++] = ((const struct sockaddr_in *)at->ifa_addr)->sin_addr.s_addr;
    }
    freeifaddrs(interfaces);
}

int link_listen(Ticket *ticket, bool spans_nodes, Error *error) {
    memset(ticket, 0, sizeof *ticket);
    ticket->addresses[0] = htonl(INADDR_LOOPBACK);
    if (spans_nodes) list_addresses(ticket);
    struct sockaddr_in address = {AF_INET, .sin_addr = {htonl(spans_nodes ? INADDR_ANY : INADDR_LOOPBACK)}};
    socklen_t size = sizeof address;
    int listener = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (listener < 0 || getentropy(ticket->knock, SECRET_SIZE) || getentropy(ticket->welcome, SECRET_SIZE) ||
        bind(listener, (struct sockaddr *)&address, size) || listen(listener, SOMAXCONN) ||
        getsockname(listener, (struct sockaddr *)&address, &size)) {
        error_set(error, "can't listen for the other ranks: %s", strerror(errno));
        if (listener >= 0) close(listener);
        return -1;
    }
    ticket->port = address.sin_port;
    return listener;
}

int link_accept(Caller *caller, int listener, const Ticket *ticket) {
    poll(&(struct pollfd){listener, POLLIN}, 1, ACCEPT_MILLISECONDS);
    int link = accept4(listener, NULL, NULL, SOCK_CLOEXEC);
    if (link < 0) return -1;
    limit_waits(link, KNOCK_SECONDS);
    Greeting greeting;
    if (recv(link, &greeting, sizeof greeting, MSG_WAITALL) != sizeof greeting ||
        CRYPTO_memcmp(greeting.knock, ticket->knock, SECRET_SIZE) != 0 ||
        !link_send(link, ticket->welcome, SECRET_SIZE)) {
        close(link);
        return -1;
    }
    *caller = greeting.caller;
    return establish(link, caller->channel);
}

static bool greet(int link, const Ticket *ticket, int rank, Channel channel) {
    Greeting greeting = {.caller = {rank, channel, getpid()}};
    memcpy(greeting.knock, ticket->knock, SECRET_SIZE);
    gethostname(greeting.caller.host, sizeof greeting.caller.host - 1);
    uint8_t answer[SECRET_SIZE];
    limit_waits(link, WELCOME_SECONDS);
    return link_send(link, &greeting, sizeof greeting) && link_receive(link, answer, SECRET_SIZE) &&
           CRYPTO_memcmp(answer, ticket->welcome, SECRET_SIZE) == 0;
}

int link_connect(const Ticket *ticket, int rank, Channel channel) {
    for (int i = 0; i < MAX_ADDRESSES && ticket->addresses[i]; i++) {
        struct sockaddr_in address = {AF_INET, ticket->port, {ticket->addresses[i]}};
        int link = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
        if (link < 0) return -1;
        limit_waits(link, CONNECT_SECONDS);
        if (connect(link, (struct sockaddr *)&address, sizeof address) == 0 &&
            greet(link, ticket, rank, channel))
            return establish(link, channel);
        close(link);
    }
    return -1;
}

bool link_send(int link, const void *bytes, size_t size) {
    for (size_t done = 0; done < size;) {
        ssize_t sent = send(link, (const char *)bytes + done, size - done, MSG_NOSIGNAL);
        if (sent < 0 && errno != EINTR) return false;
        if (sent > 0) done += sent;
    }
    return true;
}

bool link_receive(int link, void *bytes, size_t size) {
    for (size_t done = 0; done < size;) {
        ssize_t received = recv(link, (char *)bytes + done, size - done, 0);
        if (received == 0 || (received < 0 && errno != EINTR)) return false;
        if (received > 0) done += received;
    }
    return true;
}
