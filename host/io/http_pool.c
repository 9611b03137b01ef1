#include "host/io/http_pool.h"

#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <math.h>
#include <string.h>
#include <sys/queue.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include "host/base/clock.h"
#include "host/base/memory.h"
#include "host/base/thread.h"
#include "host/io/http_target.h"

enum { MAX_CONNECTIONS = 1 << 16 };

typedef struct Transfer {
    TAILQ_ENTRY(Transfer) link;
    CURL *curl;
    struct curl_slist *headers;
    int lane;
    double start_time; // the earliest
    bool is_cancelled;
    char *body_path;
    FILE *body_file; // open only while the transfer runs
    char *received;
    size_t capacity, max_reply_size;
    HttpReply reply;
    char failure[CURL_ERROR_SIZE];
} Transfer;

typedef TAILQ_HEAD(TransferList, Transfer) TransferList;

// `lock` guards the lists and the flags. Only the thread touches `multi` and a running transfer's data.
struct HttpPool {
    CURLM *multi;
    pthread_t thread;
    pthread_mutex_t lock;
    pthread_cond_t has_reply;
    TransferList waiting, running, ended;
    Transfer *taken; // holds the last reply's body
    int lane_limit, lane_loads[HTTP_POOL_LANES];
    bool is_closing;
};

// One transfer

static void transfer_free(Transfer *transfer) {
    if (!transfer) return;
    curl_easy_cleanup(transfer->curl);
    curl_slist_free_all(transfer->headers);
    free(transfer->body_path);
    free(transfer->received);
    free(transfer);
}

static size_t receive(char *bytes, size_t unit, size_t count, void *context) {
    Transfer *transfer = context;
    size_t size = unit * count, used = transfer->reply.body_size;
    if (size > transfer->max_reply_size - used) return 0; // ends it with CURLE_WRITE_ERROR
    if (used + size >= transfer->capacity) {
        transfer->capacity = 2 * (used + size) + 1;
        transfer->received = memory_resize(transfer->received, transfer->capacity, 1);
    }
    memcpy(transfer->received + used, bytes, size);
    transfer->reply.body_size += size;
    return size;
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
    http_aim(curl, call->url, call->token);
    if (is_loopback(call->url)) curl_easy_setopt(curl, CURLOPT_PROXY, "");
    curl_easy_setopt(curl, CURLOPT_PRIVATE, transfer);
    curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
    curl_easy_setopt(curl, CURLOPT_SOCKOPTFUNCTION, close_on_exec);
    curl_easy_setopt(curl, CURLOPT_TCP_KEEPALIVE, 1L); // notices a machine that died without a word
    curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, transfer->failure);
    curl_easy_setopt(curl, CURLOPT_TIMEOUT_MS, (long)ceil(call->timeout * 1000));
    curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, receive);
    curl_easy_setopt(curl, CURLOPT_WRITEDATA, transfer);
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

static bool open_body(Transfer *transfer) {
    struct stat status;
    transfer->body_file = fopen(transfer->body_path, "rbe");
    if (!transfer->body_file || fstat(fileno(transfer->body_file), &status) != 0) {
        snprintf(transfer->failure, sizeof transfer->failure, "can't read %s: %s", transfer->body_path,
                 strerror(errno));
        return false;
    }
    curl_easy_setopt(transfer->curl, CURLOPT_UPLOAD, 1L);
    curl_easy_setopt(transfer->curl, CURLOPT_INFILESIZE_LARGE, (curl_off_t)status.st_size);
    curl_easy_setopt(transfer->curl, CURLOPT_READDATA, transfer->body_file);
    curl_easy_setopt(transfer->curl, CURLOPT_SEEKFUNCTION, rewind_body); // when a kept connection is dead
    curl_easy_setopt(transfer->curl, CURLOPT_SEEKDATA, transfer->body_file);
    return true;
}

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

static void fill_reply(Transfer *transfer, CURLcode code) {
    HttpReply *reply = &transfer->reply;
    reply->outcome = outcome_of(code);
    if (reply->outcome != HTTP_ANSWERED) {
        if (reply->outcome == HTTP_TOO_LARGE)
            snprintf(transfer->failure, sizeof transfer->failure, "the reply is over %zu bytes",
                     transfer->max_reply_size);
        reply->body = *transfer->failure ? transfer->failure : curl_easy_strerror(code);
        reply->body_size = strlen(reply->body);
        return;
    }
    long status = 0;
    curl_off_t retry_after = 0;
    curl_easy_getinfo(transfer->curl, CURLINFO_RESPONSE_CODE, &status);
    curl_easy_getinfo(transfer->curl, CURLINFO_RETRY_AFTER, &retry_after);
    reply->status = (int)status;
    reply->retry_after = (double)MAX(retry_after, 0);
    reply->body = transfer->received ? transfer->received : "";
}

// The thread. It holds the lock in each of these but `drive`.

static void stop(HttpPool *pool, Transfer *transfer) {
    curl_multi_remove_handle(pool->multi, transfer->curl);
    if (transfer->body_file) fclose(transfer->body_file);
    pool->lane_loads[transfer->lane]--;
    TAILQ_REMOVE(&pool->running, transfer, link);
}

static void end(HttpPool *pool, Transfer *transfer, CURLcode code) {
    fill_reply(transfer, code);
    stop(pool, transfer);
    TAILQ_INSERT_TAIL(&pool->ended, transfer, link);
    pthread_cond_signal(&pool->has_reply);
}

static void collect_ended(HttpPool *pool) {
    int left;
    for (CURLMsg *message; (message = curl_multi_info_read(pool->multi, &left));) {
        void *transfer;
        curl_easy_getinfo(message->easy_handle, CURLINFO_PRIVATE, &transfer);
        end(pool, transfer, message->data.result);
    }
}

static void drop_cancelled(HttpPool *pool) {
    for (Transfer *transfer = TAILQ_FIRST(&pool->running), *next; transfer; transfer = next) {
        next = TAILQ_NEXT(transfer, link);
        if (!transfer->is_cancelled && !pool->is_closing) continue;
        stop(pool, transfer);
        transfer_free(transfer);
    }
}

// Returns the seconds until a delay next runs out, or a minute.
static double start_due(HttpPool *pool) {
    double now = clock_seconds(), pause = 60;
    for (Transfer *transfer = TAILQ_FIRST(&pool->waiting), *next; transfer; transfer = next) {
        next = TAILQ_NEXT(transfer, link);
        if (transfer->start_time > now) pause = MIN(pause, transfer->start_time - now);
        if (transfer->start_time > now || pool->lane_loads[transfer->lane] == pool->lane_limit) continue;
        TAILQ_REMOVE(&pool->waiting, transfer, link);
        TAILQ_INSERT_TAIL(&pool->running, transfer, link);
        pool->lane_loads[transfer->lane]++;
        if (transfer->body_path && !open_body(transfer)) {
            end(pool, transfer, CURLE_READ_ERROR);
        } else if (curl_multi_add_handle(pool->multi, transfer->curl) != CURLM_OK) {
            end(pool, transfer, CURLE_FAILED_INIT);
        }
    }
    return pause;
}

static void *drive(void *context) {
    HttpPool *pool = context;
    for (;;) {
        pthread_mutex_lock(&pool->lock);
        collect_ended(pool);
        drop_cancelled(pool);
        bool is_closing = pool->is_closing;
        double pause = is_closing ? 0 : start_due(pool);
        pthread_mutex_unlock(&pool->lock);
        if (is_closing) return NULL;
        int running;
        curl_multi_poll(pool->multi, NULL, 0, (int)ceil(pause * 1000), NULL);
        curl_multi_perform(pool->multi, &running);
    }
}

// The caller's side

static void pool_free(HttpPool *pool) {
    TAILQ_CONCAT(&pool->ended, &pool->waiting, link);
    for (Transfer *transfer = TAILQ_FIRST(&pool->ended), *next; transfer; transfer = next) {
        next = TAILQ_NEXT(transfer, link);
        transfer_free(transfer);
    }
    transfer_free(pool->taken);
    curl_multi_cleanup(pool->multi);
    pthread_cond_destroy(&pool->has_reply);
    pthread_mutex_destroy(&pool->lock);
    free(pool);
}

// The usual limit of 1,024 open files is too few connections for several servers.
static void allow_open_files(void) {
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
    limit.rlim_cur = MAX(limit.rlim_cur, MIN(limit.rlim_max, MAX_CONNECTIONS));
    setrlimit(RLIMIT_NOFILE, &limit);
}

HttpPool *http_pool_open(int lane_limit, Error *error) {
    allow_open_files();
    HttpPool *pool = NEW(HttpPool, 1);
    pool->lane_limit = lane_limit;
    TAILQ_INIT(&pool->waiting);
    TAILQ_INIT(&pool->running);
    TAILQ_INIT(&pool->ended);
    pthread_mutex_init(&pool->lock, NULL);
    pthread_cond_init(&pool->has_reply, NULL);
    if (curl_global_init(CURL_GLOBAL_DEFAULT) == CURLE_OK) pool->multi = curl_multi_init();
    if (pool->multi) curl_multi_setopt(pool->multi, CURLMOPT_MAXCONNECTS, (long)MAX_CONNECTIONS); // to keep
    if (pool->multi && thread_start(&pool->thread, drive, pool)) return pool;
    error_set(error, pool->multi ? "can't start a thread for HTTP requests" : "can't start libcurl");
    pool_free(pool);
    return NULL;
}

void http_pool_close(HttpPool *pool) {
    pthread_mutex_lock(&pool->lock);
    pool->is_closing = true;
    pthread_mutex_unlock(&pool->lock);
    curl_multi_wakeup(pool->multi);
    pthread_join(pool->thread, NULL);
    pool_free(pool);
}

bool http_pool_start(HttpPool *pool, const HttpCall *call, Error *error) {
    if (!http_check_target(call->url, call->token, error)) return false;
    if (call->content_type && strpbrk(call->content_type, "\r\n"))
        return FAIL(error, "a content type can't hold a line break");
    CURL *curl = curl_easy_init();
    if (!curl) return FAIL(error, "can't start libcurl");
    Transfer *transfer = NEW(Transfer, 1);
    *transfer = (Transfer){
        .curl = curl,
        .lane = call->lane,
        .start_time = clock_seconds() + call->delay,
        .body_path = call->body_path ? string_format("%s", call->body_path) : NULL,
        .max_reply_size = call->max_reply_size,
        .reply.id = call->id,
    };
    configure(transfer, call);
    pthread_mutex_lock(&pool->lock);
    TAILQ_INSERT_TAIL(&pool->waiting, transfer, link);
    pthread_mutex_unlock(&pool->lock);
    curl_multi_wakeup(pool->multi);
    return true;
}

static Transfer *find(TransferList *list, int64_t id) {
    Transfer *transfer = TAILQ_FIRST(list);
    while (transfer && transfer->reply.id != id) transfer = TAILQ_NEXT(transfer, link);
    return transfer;
}

void http_pool_cancel(HttpPool *pool, int64_t id) {
    pthread_mutex_lock(&pool->lock);
    Transfer *running = find(&pool->running, id), *waiting = running ? NULL : find(&pool->waiting, id);
    if (running) running->is_cancelled = true;
    if (waiting) TAILQ_REMOVE(&pool->waiting, waiting, link);
    pthread_mutex_unlock(&pool->lock);
    transfer_free(waiting);
    curl_multi_wakeup(pool->multi);
}

bool http_pool_next(HttpPool *pool, double seconds, HttpReply *reply) {
    transfer_free(pool->taken);
    double whole, fraction = modf(clock_seconds() + seconds, &whole);
    struct timespec deadline = {(time_t)whole, (long)(fraction * 1e9)};
    pthread_mutex_lock(&pool->lock);
    while (TAILQ_EMPTY(&pool->ended))
        if (pthread_cond_clockwait(&pool->has_reply, &pool->lock, CLOCK_MONOTONIC, &deadline) != 0) break;
    pool->taken = TAILQ_FIRST(&pool->ended);
    if (pool->taken) TAILQ_REMOVE(&pool->ended, pool->taken, link);
    pthread_mutex_unlock(&pool->lock);
    if (pool->taken) *reply = pool->taken->reply;
    return pool->taken != NULL;
}
