// HTTP and HTTPS requests through libcurl. Redirects are left to the caller, who knows where a token may go.
#pragma once

#include <stdint.h>

#include "host/base/error.h"

// Keeps its connections open between requests.
typedef struct HttpClient HttpClient;

typedef struct {
    const char *url;
    const char *token; // a bearer token, or NULL
    int stall_seconds; // how long the server may stay silent

    // NULL asks for the headers alone. Otherwise a successful response's body ends up in this file, and
    // what the file already holds is taken as the start of it.
    const char *path;

    void (*on_header)(void *context, const char *name, const char *value); // `name` is in lower case
    bool (*on_progress)(void *context, int64_t file_size);                 // false stops the request
    void *context;
} HttpRequest;

typedef struct {
    int status;           // 0 if the exchange broke off; `failure` then says why
    const char *redirect; // an absolute URL, or NULL. Both strings last until the client's next request.
    const char *failure;
} HttpResponse;

HttpClient *http_open(Error *error);
void http_close(HttpClient *client);

// Fails only for a cause on this side, such as a full disk. The network's failures are in the response.
bool http_send(HttpClient *client, const HttpRequest *request, HttpResponse *response, Error *error);
