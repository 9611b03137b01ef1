#include "host/io/http.h"

#include <ctype.h>
#include <errno.h>
#include <inttypes.h>
#include <string.h>
#include <unistd.h>

#include "host/base/memory.h"
#include "host/io/http_target.h"

enum { STATUS_OK = 200, STATUS_PARTIAL = 206 };

struct HttpClient {
    CURL *curl;
    char failure[CURL_ERROR_SIZE];
};

typedef struct {
    CURL *curl;
    const HttpRequest *request;
    FILE *file;
    int64_t file_size;
    bool has_begun;
    int write_errno;
} Transfer;

HttpClient *http_open(Error *error) {
    CURL *curl = curl_easy_init();
    if (!curl) {
        error_set(error, "can't start libcurl");
        return NULL;
    }
    HttpClient *client = NEW(HttpClient, 1);
    client->curl = curl;
    return client;
}

void http_close(HttpClient *client) {
    curl_easy_cleanup(client->curl);
    free(client);
}

static int response_status(CURL *curl) {
    long status = 0;
    curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &status);
    return (int)status;
}

static size_t receive_header(char *bytes, size_t unit, size_t count, void *context) {
    const HttpRequest *request = ((Transfer *)context)->request;
    char *name = string_format("%.*s", (int)(unit * count), bytes), *value = strchr(name, ':');
    if (value) {
        *value++ = '\0';
        value[strcspn(value, "\r\n")] = '\0';
        for (char *c = name; *c; c++) *c = (char)tolower((unsigned char)*c);
        request->on_header(request->context, name, value + strspn(value, " \t"));
    }
    free(name);
    return unit * count;
}

static size_t receive_body(char *bytes, size_t unit, size_t count, void *context) {
    Transfer *transfer = context;
    int status = response_status(transfer->curl);
    if (status != STATUS_OK && status != STATUS_PARTIAL) return unit * count;
    bool starts_over = !transfer->has_begun && status == STATUS_OK; // a server may ignore the range
    transfer->has_begun = true;
    if (starts_over) transfer->file_size = 0;
    if ((starts_over && ftruncate(fileno(transfer->file), 0) != 0) ||
        fwrite(bytes, unit, count, transfer->file) != count) {
        transfer->write_errno = errno;
        return 0;
    }
    transfer->file_size += (int64_t)(unit * count);
    return unit * count;
}

static int report_progress(void *context, curl_off_t expected, curl_off_t received, curl_off_t to_send,
                           curl_off_t sent) {
    (void)expected, (void)received, (void)to_send, (void)sent;
    const Transfer *transfer = context;
    const HttpRequest *request = transfer->request;
    return !request->on_progress(request->context, transfer->file_size);
}

static void configure(CURL *curl, Transfer *transfer) {
    const HttpRequest *request = transfer->request;
    http_aim(curl, request->url, request->token);
    curl_easy_setopt(curl, CURLOPT_NOBODY, (long)!request->path);
    curl_easy_setopt(curl, CURLOPT_LOW_SPEED_LIMIT, 1L);
    curl_easy_setopt(curl, CURLOPT_LOW_SPEED_TIME, (long)request->stall_seconds);
    curl_easy_setopt(curl, CURLOPT_SUPPRESS_CONNECT_HEADERS, 1L);
    curl_easy_setopt(curl, CURLOPT_HEADERFUNCTION, receive_header);
    curl_easy_setopt(curl, CURLOPT_HEADERDATA, transfer);
    curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, receive_body);
    curl_easy_setopt(curl, CURLOPT_WRITEDATA, transfer);
    curl_easy_setopt(curl, CURLOPT_XFERINFOFUNCTION, report_progress);
    curl_easy_setopt(curl, CURLOPT_XFERINFODATA, transfer);
    curl_easy_setopt(curl, CURLOPT_NOPROGRESS, 0L);
    if (transfer->file_size > 0) {
        char range[32];
        snprintf(range, sizeof range, "%" PRId64 "-", transfer->file_size);
        curl_easy_setopt(curl, CURLOPT_RANGE, range);
    }
}

bool http_send(HttpClient *client, const HttpRequest *request, HttpResponse *response, Error *error) {
    if (!http_check_target(request->url, request->token, error)) return false;
    Transfer transfer = {.curl = client->curl, .request = request};
    if (request->path) {
        transfer.file = fopen(request->path, "ab"); // glibc starts at the end
        if (!transfer.file) return FAIL(error, "can't write %s: %s", request->path, strerror(errno));
        transfer.file_size = ftello(transfer.file);
    }
    curl_easy_reset(client->curl);
    configure(client->curl, &transfer);
    curl_easy_setopt(client->curl, CURLOPT_ERRORBUFFER, client->failure);
    CURLcode code = curl_easy_perform(client->curl);

    *response = (HttpResponse){0};
    if (code == CURLE_OK) {
        response->status = response_status(client->curl);
        curl_easy_getinfo(client->curl, CURLINFO_REDIRECT_URL, &response->redirect);
    } else {
        response->failure = *client->failure ? client->failure : curl_easy_strerror(code);
    }
    if (transfer.file && fclose(transfer.file) != 0) transfer.write_errno = errno;
    if (transfer.write_errno)
        return FAIL(error, "can't write %s: %s", request->path, strerror(transfer.write_errno));
    return true;
}
