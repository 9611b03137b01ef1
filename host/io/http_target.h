// Where a request goes and who sends it: what http.c and http_pool.c have in common.
#pragma once

#include <curl/curl.h>

#include "host/base/error.h"

// `token` is a bearer token, or NULL.
bool http_check_target(const char *url, const char *token, Error *error);
void http_aim(CURL *curl, const char *url, const char *token);
