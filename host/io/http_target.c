#include "host/io/http_target.h"

#include <string.h>

#include "host/base/memory.h"

enum { CONNECT_SECONDS = 10 };

bool http_check_target(const char *url, const char *token, Error *error) {
    if (strncasecmp(url, "https://", 8) != 0 && strncasecmp(url, "http://", 7) != 0)
        return FAIL(error, "an address must start with https:// or http://");
    for (const char *c = token; c && *c; c++)
        if (*c <= ' ' || *c > '~') return FAIL(error, "the token has a space or an unprintable character");
    return true;
}

// The curl program and Python's clients read these variables, but libcurl doesn't.
static void choose_certificates(CURL *curl) {
    static const char *const bundles[] = {"SSL_CERT_FILE", "CURL_CA_BUNDLE", "REQUESTS_CA_BUNDLE"};
    for (size_t i = 0; i < COUNT_OF(bundles); i++) { // the last one that is set wins
        const char *path = getenv(bundles[i]);
        if (path && *path) curl_easy_setopt(curl, CURLOPT_CAINFO, path);
    }
    const char *folder = getenv("SSL_CERT_DIR");
    if (folder && *folder) curl_easy_setopt(curl, CURLOPT_CAPATH, folder);
}

void http_aim(CURL *curl, const char *url, const char *token) {
    choose_certificates(curl);
    curl_easy_setopt(curl, CURLOPT_URL, url);
    curl_easy_setopt(curl, CURLOPT_USERAGENT, "qhost/" QHOST_VERSION);
    curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, (long)CONNECT_SECONDS);
    if (token) {
        curl_easy_setopt(curl, CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
        curl_easy_setopt(curl, CURLOPT_XOAUTH2_BEARER, token);
    }
}
