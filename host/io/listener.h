// An HTTP server without threads, over libmicrohttpd. It reports what arrives as events, and the caller may
// answer later. Calls on a request that is gone do nothing.
#pragma once

#include <stdint.h>

#include "host/base/memory.h"

typedef struct Listener Listener;

typedef struct {
    const char *host;
    int port; // 0 for any
    bool loopback_only;
    int connections;  // open at once; more wait to be accepted
    int idle_seconds; // of silence, and to send a request's head
} ListenerOptions;

typedef enum {
    REQUEST_HEAD, // answer with listener_read_body or listener_respond
    REQUEST_DATA,
    REQUEST_END, // of the body; answer with listener_respond
    REQUEST_GONE // its reply was sent, or its client left
} RequestEventKind;

typedef struct {
    RequestEventKind kind;
    int64_t request;
    // Part of the body, or a head's method, path, and header names and values, each ended by a NUL.
    ARRAY(char) bytes;
} RequestEvent;

typedef struct {
    const char *name, *value;
} HeaderField;

Listener *listener_open(ListenerOptions options, Error *error);
void listener_close(Listener *listener);
int listener_port(const Listener *listener);

// Does the sockets' pending work, after waiting up to `seconds` for some. Returns whether there was any. The
// events last until the next call.
bool listener_poll(Listener *listener, double seconds, const RequestEvent **events, size_t *count);

void listener_read_body(Listener *listener, int64_t request);

// With a NULL `body`, the body follows through listener_write.
void listener_respond(Listener *listener, int64_t request, int status, const HeaderField *fields,
                      int field_count, const char *body, size_t size);
void listener_write(Listener *listener, int64_t request, const char *bytes, size_t size, bool is_last);
size_t listener_backlog(const Listener *listener, int64_t request); // written, and not yet sent

void listener_hang_up(Listener *listener, int64_t request);
