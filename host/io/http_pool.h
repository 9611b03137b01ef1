// Many HTTP requests at once. A background thread drives libcurl, so they go on while the caller computes.
// Redirects are never followed, and loopback is never sent through a proxy.
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "host/base/error.h"

typedef struct HttpPool HttpPool;

// http_pool_start copies all of it.
typedef struct {
    int64_t id; // the caller's name for this call
    int lane;   // calls of one lane, such as a server, share its limit and start in order
    const char *method, *url;
    const char *token;        // a bearer token, or NULL
    const char *content_type; // or NULL
    const char *body;         // or NULL
    size_t body_size;
    const char *body_path; // a file to send as the body, or NULL
    // A file that gets a successful reply's body, or NULL. If it isn't empty, the download resumes.
    const char *download_path;
    int stall_seconds; // how long the server may stay silent, or 0
    double delay;      // seconds before it may start
    double timeout;    // seconds from its start, which excludes its wait in the lane
    size_t max_reply_size;
} HttpCall;

typedef enum { HTTP_ANSWERED, HTTP_BROKE_OFF, HTTP_TIMED_OUT, HTTP_TOO_LARGE, HTTP_UNSENDABLE } HttpOutcome;

typedef struct {
    int64_t id;
    HttpOutcome outcome;
    int status;         // 0 unless it was answered
    double retry_after; // the header's seconds, or 0
    const char *body;   // or why there was no answer. It lasts until the next http_pool_next.
    size_t body_size;
    const char *headers; // as they came
    size_t headers_size;
    const char *redirect; // an absolute URL, or NULL
} HttpReply;

enum { HTTP_POOL_LANES = 4096 };

HttpPool *http_pool_open(int lane_limit, Error *error);
void http_pool_close(HttpPool *pool); // drops the calls that are left

bool http_pool_start(HttpPool *pool, const HttpCall *call, Error *error);

// Drops a call and its connection. If it has already ended, its reply still comes.
void http_pool_cancel(HttpPool *pool, int64_t id);

// Takes the reply that came first. Returns false if none comes within `seconds`.
bool http_pool_next(HttpPool *pool, double seconds, HttpReply *reply);
