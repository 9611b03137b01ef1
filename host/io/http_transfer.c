#include "host/io/http_transfer.h"

#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <math.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "host/base/clock.h"

enum { CONNECT_SECONDS = 10, STATUS_OK = 200, STATUS_PARTIAL = 206, MAX_HEADER_BYTES = 1 << 20 };

// Receiving. A callback that returns 0 ends the transfer with CURLE_WRITE_ERROR.

static size_t collect(Received *received, const char *bytes, size_t size, size_t limit) {
    if (size > limit - received->count) return 0;
    ARRAY_APPEND(*received, bytes, size);
    return size;
}

static bool fail_locally(Transfer *transfer, const char *verb, const char *path) {
    snprintf(transfer->failure, sizeof transfer->failure, "can't %s %s: %s", verb, path, strerror(errno));
    curl_easy_setopt(transfer->curl, CURLOPT_ERRORBUFFER, NULL);
    transfer->is_local_failure = true;
    return false;
}

static int status_of(const Transfer *transfer) {
    long status = 0;
    curl_easy_getinfo(transfer->curl, CURLINFO_RESPONSE_CODE, &status);
    return (int)status;
}

static size_t receive_header(char *bytes, size_t unit, size_t count, void *context) {
    return collect(&((Transfer *)context)->reply_headers, bytes, unit * count, MAX_HEADER_BYTES);
}

static size_t receive(char *bytes, size_t unit, size_t count, void *context) {
    Transfer *transfer = context;
    int status = status_of(transfer);
    if (!transfer->download_file || (status != STATUS_OK && status != STATUS_PARTIAL))
        return collect(&transfer->body, bytes, unit * count, transfer->max_reply_size);
    bool starts_over = !transfer->has_begun_download && status == STATUS_OK; // a server may ignore the range
    transfer->has_begun_download = true;
    if ((starts_over && ftruncate(fileno(transfer->download_file), 0) != 0) ||
        fwrite(bytes, unit, count, transfer->download_file) != count)
        return fail_locally(transfer, "write", transfer->download_path);
    return unit * count;
}

// Sending

static bool check_target(const char *url, const char *token, Error *error) {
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

static bool is_loopback(const char *url) {
    CURLU *parts = curl_url();
    char *host = NULL;
    bool result = false;
    if (!curl_url_set(parts, CURLUPART_URL, url, 0) && !curl_url_get(parts, CURLUPART_HOST, &host, 0)) {
        struct in_addr address;
        result = strcasecmp(host, "localhost") == 0 || strcmp(host, "[::1]") == 0 ||
                 (inet_aton(host, &address) && ntohl(address.s_addr) >> 24 == IN_LOOPBACKNET);
    }
    curl_free(host);
    curl_url_cleanup(parts);
    return result;
}

// A child process that inherited a connection would keep a cancelled request alive.
static int close_on_exec(void *context, curl_socket_t socket, curlsocktype purpose) {
    (void)context, (void)purpose;
    fcntl(socket, F_SETFD, FD_CLOEXEC);
    return CURL_SOCKOPT_OK;
}

static void configure(Transfer *transfer, const HttpCall *call) {
    CURL *curl = transfer->curl;
    choose_certificates(curl);
    curl_easy_setopt(curl, CURLOPT_URL, call->url);
    curl_easy_setopt(curl, CURLOPT_USERAGENT, "qhost/" QHOST_VERSION);
    curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, (long)CONNECT_SECONDS);
    if (call->token) {
        curl_easy_setopt(curl, CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
        curl_easy_setopt(curl, CURLOPT_XOAUTH2_BEARER, call->token);
    }
    if (is_loopback(call->url)) curl_easy_setopt(curl, CURLOPT_PROXY, "");
    curl_easy_setopt(curl, CURLOPT_PRIVATE, transfer);
    curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
    curl_easy_setopt(curl, CURLOPT_SOCKOPTFUNCTION, close_on_exec);
    curl_easy_setopt(curl, CURLOPT_TCP_KEEPALIVE, 1L); // notices a server that lost power
    curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, transfer->failure);
    curl_easy_setopt(curl, CURLOPT_TIMEOUT_MS, (long)ceil(call->timeout * 1000));
    curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, receive);
    curl_easy_setopt(curl, CURLOPT_WRITEDATA, transfer);
    curl_easy_setopt(curl, CURLOPT_LOW_SPEED_LIMIT, (long)(call->stall_seconds > 0));
    curl_easy_setopt(curl, CURLOPT_LOW_SPEED_TIME, (long)call->stall_seconds);
    curl_easy_setopt(curl, CURLOPT_SUPPRESS_CONNECT_HEADERS, 1L);
    curl_easy_setopt(curl, CURLOPT_HEADERFUNCTION, receive_header);
    curl_easy_setopt(curl, CURLOPT_HEADERDATA, transfer);
    curl_easy_setopt(curl, CURLOPT_NOBODY, (long)(call->method && strcmp(call->method, "HEAD") == 0));
    // Parallel downloads are faster on separate connections, and HTTP/2 would put them on one.
    if (call->download_path) curl_easy_setopt(curl, CURLOPT_HTTP_VERSION, (long)CURL_HTTP_VERSION_1_1);
    curl_easy_setopt(curl, CURLOPT_CUSTOMREQUEST, call->method);
    if (call->body) {
        curl_easy_setopt(curl, CURLOPT_POSTFIELDSIZE_LARGE, (curl_off_t)call->body_size);
        curl_easy_setopt(curl, CURLOPT_COPYPOSTFIELDS, call->body);
    }
    char *content_type = string_format("Content-Type: %s", call->content_type ? call->content_type : "");
    transfer->headers = curl_slist_append(curl_slist_append(NULL, "Expect:"), content_type);
    free(content_type);
    curl_easy_setopt(curl, CURLOPT_HTTPHEADER, transfer->headers);
}

static int rewind_body(void *file, curl_off_t offset, int origin) {
    return fseeko(file, offset, origin) == 0 ? CURL_SEEKFUNC_OK : CURL_SEEKFUNC_FAIL;
}

Transfer *transfer_create(const HttpCall *call, Error *error) {
    if (!check_target(call->url, call->token, error)) return NULL;
    bool has_line_break = call->content_type && strpbrk(call->content_type, "\r\n");
    CURL *curl = has_line_break ? NULL : curl_easy_init();
    if (!curl) {
        error_set(error, has_line_break ? "a content type can't hold a line break" : "can't start libcurl");
        return NULL;
    }
    Transfer *transfer = NEW(Transfer, 1);
    *transfer = (Transfer){
        .curl = curl,
        .lane = call->lane,
        .start_time = clock_seconds() + call->delay,
        .body_path = string_copy(call->body_path),
        .download_path = string_copy(call->download_path),
        .max_reply_size = call->max_reply_size,
        .reply.id = call->id,
    };
    configure(transfer, call);
    return transfer;
}

void transfer_free(Transfer *transfer) {
    if (!transfer) return;
    curl_easy_cleanup(transfer->curl);
    curl_slist_free_all(transfer->headers);
    free(transfer->body_path);
    free(transfer->download_path);
    free(transfer->body.items);
    free(transfer->reply_headers.items);
    free(transfer);
}

// Files

static bool open_body(Transfer *transfer) {
    struct stat status;
    transfer->body_file = fopen(transfer->body_path, "rbe");
    if (!transfer->body_file || fstat(fileno(transfer->body_file), &status) != 0)
        return fail_locally(transfer, "read", transfer->body_path);
    curl_easy_setopt(transfer->curl, CURLOPT_UPLOAD, 1L);
    curl_easy_setopt(transfer->curl, CURLOPT_INFILESIZE_LARGE, (curl_off_t)status.st_size);
    curl_easy_setopt(transfer->curl, CURLOPT_READDATA, transfer->body_file);
    curl_easy_setopt(transfer->curl, CURLOPT_SEEKFUNCTION, rewind_body); // when a kept connection is dead
    curl_easy_setopt(transfer->curl, CURLOPT_SEEKDATA, transfer->body_file);
    return true;
}

static bool open_download(Transfer *transfer) {
    transfer->download_file = fopen(transfer->download_path, "abe"); // glibc starts at the end
    if (!transfer->download_file) return fail_locally(transfer, "write", transfer->download_path);
    char range[32];
    int64_t size = ftello(transfer->download_file);
    snprintf(range, sizeof range, "%" PRId64 "-", size);
    if (size > 0) curl_easy_setopt(transfer->curl, CURLOPT_RANGE, range);
    return true;
}

bool transfer_open_files(Transfer *transfer) {
    return (!transfer->body_path || open_body(transfer)) &&
           (!transfer->download_path || open_download(transfer));
}

void transfer_close_files(Transfer *transfer) {
    if (transfer->body_file) fclose(transfer->body_file);
    if (transfer->download_file && fclose(transfer->download_file) != 0)
        fail_locally(transfer, "write", transfer->download_path);
}

// The reply

static HttpOutcome outcome_of(CURLcode code) {
    switch (code) {
    case CURLE_OK:
        return HTTP_ANSWERED;
    case CURLE_OPERATION_TIMEDOUT:
        return HTTP_TIMED_OUT;
    case CURLE_WRITE_ERROR:
        return HTTP_TOO_LARGE;
    case CURLE_READ_ERROR:
    case CURLE_URL_MALFORMAT:
    case CURLE_PEER_FAILED_VERIFICATION:
        return HTTP_UNSENDABLE;
    default:
        return HTTP_BROKE_OFF;
    }
}

void transfer_fill_reply(Transfer *transfer, CURLcode code) {
    HttpReply *reply = &transfer->reply;
    reply->outcome = transfer->is_local_failure ? HTTP_UNSENDABLE : outcome_of(code);
    if (reply->outcome != HTTP_ANSWERED) {
        if (reply->outcome == HTTP_TOO_LARGE)
            snprintf(transfer->failure, sizeof transfer->failure, "the reply is over %zu bytes",
                     transfer->max_reply_size);
        reply->body = *transfer->failure ? transfer->failure : curl_easy_strerror(code);
        reply->body_size = strlen(reply->body);
        return;
    }
    curl_off_t retry_after = 0;
    curl_easy_getinfo(transfer->curl, CURLINFO_REDIRECT_URL, &reply->redirect);
    curl_easy_getinfo(transfer->curl, CURLINFO_RETRY_AFTER, &retry_after);
    reply->status = status_of(transfer);
    reply->retry_after = (double)MAX(retry_after, 0);
    reply->body = transfer->body.items ? transfer->body.items : "";
    reply->body_size = transfer->body.count;
    reply->headers = transfer->reply_headers.items;
    reply->headers_size = transfer->reply_headers.count;
}
