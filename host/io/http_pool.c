#include "host/io/http_pool.h"

#include <math.h>

#include "host/base/clock.h"
#include "host/base/thread.h"
#include "host/io/http_transfer.h"

enum { MAX_CONNECTIONS = 1 << 16 };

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

// The thread. It holds the lock in each of these but `drive`.

static void stop(HttpPool *pool, Transfer *transfer) {
    curl_multi_remove_handle(pool->multi, transfer->curl);
    transfer_close_files(transfer);
    pool->lane_loads[transfer->lane]--;
    TAILQ_REMOVE(&pool->running, transfer, link);
}

static void end(HttpPool *pool, Transfer *transfer, CURLcode code) {
    stop(pool, transfer);
    transfer_fill_reply(transfer, code);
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
        if (!transfer_open_files(transfer)) {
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

HttpPool *http_pool_open(int lane_limit, Error *error) {
    HttpPool *pool = NEW(HttpPool, 1);
    pool->lane_limit = lane_limit;
    TAILQ_INIT(&pool->waiting);
    TAILQ_INIT(&pool->running);
    TAILQ_INIT(&pool->ended);
    pthread_mutex_init(&pool->lock, NULL);
    pthread_cond_init(&pool->has_reply, NULL);
    if (curl_global_init(CURL_GLOBAL_DEFAULT) == CURLE_OK) pool->multi = curl_multi_init();
    if (pool->multi) curl_multi_setopt(pool->multi, CURLMOPT_MAXCONNECTS, (long)MAX_CONNECTIONS);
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
    Transfer *transfer = transfer_create(call, error);
    if (!transfer) return false;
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
