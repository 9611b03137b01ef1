// One request of an HttpPool, and its reply.
#pragma once

#include <curl/curl.h>
#include <stdio.h>
#include <sys/queue.h>

#include "host/base/memory.h"
#include "host/io/http_pool.h"

typedef ARRAY(char) Received;

typedef struct Transfer {
    TAILQ_ENTRY(Transfer) link;
    CURL *curl;
    struct curl_slist *headers;
    int lane;
    double start_time; // the earliest
    bool is_cancelled;
    char *body_path, *download_path;
    FILE *body_file, *download_file; // open only while the transfer runs
    bool has_begun_download, is_local_failure;
    Received body, reply_headers;
    size_t max_reply_size;
    HttpReply reply;
    char failure[CURL_ERROR_SIZE];
} Transfer;

Transfer *transfer_create(const HttpCall *call, Error *error);
void transfer_free(Transfer *transfer); // NULL is allowed

bool transfer_open_files(Transfer *transfer); // a failure is in its reply
void transfer_close_files(Transfer *transfer);

void transfer_fill_reply(Transfer *transfer, CURLcode code); // once its files are closed
