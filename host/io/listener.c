#include "host/io/listener.h"

#include <errno.h>
#include <microhttpd.h>
#include <netdb.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#include "host/base/clock.h"

enum { BUFFER_BYTES = 64 << 10, CHUNK_BYTES = 8 << 10 }; // a connection's buffer bounds a request's head
enum { OTHER_FILES = 256 };                              // that the process may have open
static const double CHECK_SECONDS = 0.1;

// A connection, and the request that it is on.
typedef struct {
    struct MHD_Connection *connection;
    int socket;
    double idle_since;
    bool is_suspended, has_left, is_dropped;

    int64_t request; // 0 between requests
    bool is_past_head;
    int status;
    struct MHD_Response *response; // until it is queued
    ARRAY(char) output;
    size_t sent;
    bool is_output_whole;
} Client;

struct Listener {
    struct MHD_Daemon *daemon;
    int idle_seconds;
    ARRAY(Client *) clients;
    ARRAY(RequestEvent) events;
    int64_t last_request;
    double checked_at;
    bool has_resumed; // the daemon has work that no socket shows
};

static RequestEvent *add_event(Listener *listener, RequestEventKind kind, const Client *client) {
    ARRAY_PUSH(listener->events, (RequestEvent){kind, client->request});
    return &listener->events.items[listener->events.count - 1];
}

static void clear_events(Listener *listener) {
    for (size_t i = 0; i < listener->events.count; i++) free(listener->events.items[i].bytes.items);
    listener->events.count = 0;
}

static void add_string(RequestEvent *event, const char *text) {
    size_t size = strlen(text) + 1;
    ARRAY_APPEND(event->bytes, text, size);
}

static enum MHD_Result add_header(void *event, enum MHD_ValueKind kind, const char *name, const char *value) {
    (void)kind;
    add_string(event, name);
    add_string(event, value ? value : "");
    return MHD_YES;
}

static void suspend(Client *client) {
    MHD_suspend_connection(client->connection);
    client->is_suspended = true;
}

static void resume(Listener *listener, Client *client) {
    if (client->is_suspended) MHD_resume_connection(client->connection);
    client->is_suspended = false;
    listener->has_resumed = true;
}

static void drop(Listener *listener, Client *client) {
    client->is_dropped = true;
    shutdown(client->socket, SHUT_RDWR);
    resume(listener, client);
}

static Client *client_of(struct MHD_Connection *connection) {
    return MHD_get_connection_info(connection, MHD_CONNECTION_INFO_SOCKET_CONTEXT)->socket_context;
}

// Called for the head, each part of the body and the body's end, and again after each resume.
static enum MHD_Result on_request(void *context, struct MHD_Connection *connection, const char *path,
                                  const char *method, const char *version, const char *data, size_t *size,
                                  void **unused) {
    (void)version, (void)unused;
    Listener *listener = context;
    Client *client = client_of(connection);
    if (client->is_dropped) return MHD_NO;
    if (!client->request) {
        client->request = ++listener->last_request;
        RequestEvent *head = add_event(listener, REQUEST_HEAD, client);
        add_string(head, method);
        add_string(head, path);
        MHD_get_connection_values(connection, MHD_HEADER_KIND, add_header, head);
        suspend(client);
    } else if (client->response) {
        enum MHD_Result result = MHD_queue_response(connection, client->status, client->response);
        MHD_destroy_response(client->response);
        client->response = NULL;
        return result;
    } else if (*size) {
        RequestEvent *part = add_event(listener, REQUEST_DATA, client);
        ARRAY_APPEND(part->bytes, data, *size);
        *size = 0;
    } else if (client->is_past_head) {
        add_event(listener, REQUEST_END, client);
        suspend(client);
    } else {
        client->is_past_head = true;
    }
    return MHD_YES;
}

static void end_request(Listener *listener, Client *client) {
    if (client->request) add_event(listener, REQUEST_GONE, client);
    if (client->response) MHD_destroy_response(client->response);
    free(client->output.items);
    *client = (Client){client->connection, client->socket, clock_seconds(), .is_dropped = client->is_dropped};
}

static void on_completion(void *listener, struct MHD_Connection *connection, void **unused,
                          enum MHD_RequestTerminationCode why) {
    (void)unused, (void)why;
    end_request(listener, client_of(connection));
}

static void on_connection(void *context, struct MHD_Connection *connection, void **slot,
                          enum MHD_ConnectionNotificationCode what) {
    Listener *listener = context;
    if (what == MHD_CONNECTION_NOTIFY_STARTED) {
        Client *client = *slot = NEW(Client, 1);
        int socket = MHD_get_connection_info(connection, MHD_CONNECTION_INFO_CONNECTION_FD)->connect_fd;
        *client = (Client){connection, socket, clock_seconds()};
        ARRAY_PUSH(listener->clients, client);
        return;
    }
    size_t at = 0;
    while (listener->clients.items[at] != *slot) at++;
    listener->clients.items[at] = listener->clients.items[--listener->clients.count];
    end_request(listener, *slot);
    free(*slot);
}

static bool is_loopback(const struct sockaddr *address) {
    if (address->sa_family == AF_INET6)
        return IN6_IS_ADDR_LOOPBACK(&((const struct sockaddr_in6 *)address)->sin6_addr);
    return ntohl(((const struct sockaddr_in *)address)->sin_addr.s_addr) >> 24 == IN_LOOPBACKNET;
}

static bool listen_at(const struct addrinfo *address, ListenerOptions options, int *socket_out,
                      Error *error) {
    if (options.loopback_only && !is_loopback(address->ai_addr))
        return FAIL(error,
                    "other machines could reach %s, so it needs a key: set QHOST_API_KEY or --api-key-file",
                    options.host);
    int fd = socket(address->ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (fd >= 0 && setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)) == 0 &&
        bind(fd, address->ai_addr, address->ai_addrlen) == 0 && listen(fd, SOMAXCONN) == 0) {
        *socket_out = fd;
        return true;
    }
    error_set(error, "can't listen on %s, port %d: %s", options.host, options.port, strerror(errno));
    if (fd >= 0) close(fd);
    return false;
}

static bool open_socket(ListenerOptions options, int *socket_out, Error *error) {
    char port[16];
    snprintf(port, sizeof port, "%d", options.port);
    struct addrinfo *found;
    int failure = getaddrinfo(options.host, port, &(struct addrinfo){.ai_socktype = SOCK_STREAM}, &found);
    if (failure) return FAIL(error, "can't listen on %s: %s", options.host, gai_strerror(failure));
    bool is_open = listen_at(found, options, socket_out, error);
    freeaddrinfo(found);
    return is_open;
}

// Within the limit on open files.
static unsigned connections_that_fit(rlim_t wanted) {
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return wanted;
    return MIN(wanted, MAX(limit.rlim_cur, OTHER_FILES + 16) - OTHER_FILES);
}

Listener *listener_open(ListenerOptions options, Error *error) {
    int socket;
    if (!open_socket(options, &socket, error)) return NULL;
    Listener *listener = NEW(Listener, 1);
    listener->idle_seconds = options.idle_seconds;
    // clang-format off
    listener->daemon = MHD_start_daemon(MHD_USE_EPOLL | MHD_ALLOW_SUSPEND_RESUME, 0, NULL, NULL, on_request, listener,
        MHD_OPTION_LISTEN_SOCKET, socket,
        MHD_OPTION_CONNECTION_LIMIT, connections_that_fit(options.connections),
        MHD_OPTION_CONNECTION_TIMEOUT, (unsigned)options.idle_seconds,
        MHD_OPTION_CONNECTION_MEMORY_LIMIT, (size_t)BUFFER_BYTES,
        MHD_OPTION_NOTIFY_CONNECTION, on_connection, listener,
        MHD_OPTION_NOTIFY_COMPLETED, on_completion, listener,
        MHD_OPTION_END);
    // clang-format on
    if (listener->daemon) return listener;
    error_set(error, "can't start the HTTP server: %s", strerror(errno));
    free(listener);
    return NULL;
}

void listener_close(Listener *listener) {
    for (size_t i = 0; i < listener->clients.count; i++) drop(listener, listener->clients.items[i]);
    MHD_stop_daemon(listener->daemon);
    clear_events(listener);
    free(listener->events.items);
    free(listener->clients.items);
    free(listener);
}

int listener_port(const Listener *listener) {
    return MHD_get_daemon_info(listener->daemon, MHD_DAEMON_INFO_BIND_PORT)->port;
}

// Drops clients that have hung up or are too slow. libmicrohttpd doesn't poll a suspended connection, nor
// time out a head that keeps trickling in. A client that closes only its sending side has until the next
// check to get a quick answer.
static void drop_dead_clients(Listener *listener, double now) {
    size_t count = listener->clients.count;
    struct pollfd *sockets = NEW(struct pollfd, count);
    for (size_t i = 0; i < count; i++)
        sockets[i] = (struct pollfd){listener->clients.items[i]->socket, POLLRDHUP};
    poll(sockets, count, 0);
    for (size_t i = 0; i < count; i++) {
        Client *client = listener->clients.items[i];
        if (client->has_left || (!client->request && now - client->idle_since > listener->idle_seconds))
            drop(listener, client);
        client->has_left = sockets[i].revents != 0;
    }
    free(sockets);
    listener->checked_at = now;
}

bool listener_poll(Listener *listener, double seconds, const RequestEvent **events, size_t *count) {
    clear_events(listener);
    MHD_UNSIGNED_LONG_LONG milliseconds;
    bool is_due = listener->has_resumed ||
                  (MHD_get_timeout(listener->daemon, &milliseconds) == MHD_YES && milliseconds == 0);
    struct pollfd sockets = {MHD_get_daemon_info(listener->daemon, MHD_DAEMON_INFO_EPOLL_FD)->epoll_fd,
                             POLLIN};
    bool has_work = is_due || poll(&sockets, 1, (int)(1000 * MIN(seconds, CHECK_SECONDS))) > 0;
    listener->has_resumed = false;
    MHD_run(listener->daemon);
    double now = clock_seconds();
    if (now - listener->checked_at >= CHECK_SECONDS) drop_dead_clients(listener, now);
    *events = listener->events.items;
    *count = listener->events.count;
    return has_work;
}

static Client *find_client(const Listener *listener, int64_t request) {
    for (size_t i = 0; i < listener->clients.count; i++)
        if (listener->clients.items[i]->request == request) return listener->clients.items[i];
    return NULL;
}

void listener_read_body(Listener *listener, int64_t request) {
    Client *client = find_client(listener, request);
    if (client) resume(listener, client);
}

static ssize_t give_output(void *context, uint64_t position, char *buffer, size_t room) {
    (void)position;
    Client *client = context;
    size_t size = MIN(room, client->output.count - client->sent);
    if (client->is_dropped) return MHD_CONTENT_READER_END_WITH_ERROR;
    if (!size && client->is_output_whole) return MHD_CONTENT_READER_END_OF_STREAM;
    if (!size) suspend(client);
    if (size) memcpy(buffer, client->output.items + client->sent, size);
    client->sent += size;
    if (client->sent == client->output.count) client->sent = client->output.count = 0;
    return (ssize_t)size;
}

void listener_respond(Listener *listener, int64_t request, int status, const HeaderField *fields,
                      int field_count, const char *body, size_t size) {
    Client *client = find_client(listener, request);
    if (!client || client->status) return;
    client->status = status;
    client->response =
        body ? MHD_create_response_from_buffer(size, (void *)body, MHD_RESPMEM_MUST_COPY)
             : MHD_create_response_from_callback(MHD_SIZE_UNKNOWN, CHUNK_BYTES, give_output, client, NULL);
    if (!client->response) {
        drop(listener, client);
        return;
    }
    for (int i = 0; i < field_count; i++)
        MHD_add_response_header(client->response, fields[i].name, fields[i].value);
    resume(listener, client);
}

void listener_write(Listener *listener, int64_t request, const char *bytes, size_t size, bool is_last) {
    Client *client = find_client(listener, request);
    if (!client) return;
    ARRAY_APPEND(client->output, bytes, size);
    client->is_output_whole = is_last;
    resume(listener, client);
}

size_t listener_backlog(const Listener *listener, int64_t request) {
    const Client *client = find_client(listener, request);
    return client ? client->output.count - client->sent : 0;
}

void listener_hang_up(Listener *listener, int64_t request) {
    Client *client = find_client(listener, request);
    if (client) drop(listener, client);
}
