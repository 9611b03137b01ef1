// Exchanges pass through rank 0. They are for bookkeeping: tensors go through a communicator.
#include "host/dist/world.h"

#include <string.h>

#include "host/base/memory.h"
#include "host/dist/job.h"
#include "host/dist/watch.h"

typedef enum { CALL, EXCHANGE, REPORT, END_OF_CALL } Purpose; // a report gets no answer

typedef struct {
    uint64_t purpose, size;
} Header;

int world_size(void) {
    return job.size;
}

int world_rank(void) {
    return job.rank;
}

int world_local_rank(void) {
    return job.local_rank;
}

int world_local_size(void) {
    return job.local_size;
}

static int link_to(int rank) {
    return job.peers[rank].links[CHANNEL_CALLS];
}

static void send_to(int rank, const void *bytes, size_t size) {
    if (!link_send(link_to(rank), bytes, size))
        watch_fail("rank %d lost its link to rank %d", job.rank, rank);
}

static void receive_from(int rank, void *bytes, size_t size) {
    if (!link_receive(link_to(rank), bytes, size))
        watch_fail("rank %d lost its link to rank %d", job.rank, rank);
}

// A short body is sent together with its header, since a send costs far more than a copy.
static void send_both(int rank, const void *head, size_t head_size, const void *body, size_t size) {
    char both[4096];
    if (size && head_size + size <= sizeof both) {
        memcpy(mempcpy(both, head, head_size), body, size);
        send_to(rank, both, head_size + size);
        return;
    }
    send_to(rank, head, head_size);
    send_to(rank, body, size);
}

static void send_message(int rank, Purpose purpose, const void *bytes, size_t size) {
    send_both(rank, &(Header){purpose, size}, sizeof(Header), bytes, size);
}

static char *gather_as_first(Purpose purpose, const void *bytes, size_t size, size_t *sizes) {
    char *all = NEW(char, size + 1);
    if (size) memcpy(all, bytes, size);
    size_t total = sizes[0] = size;
    for (int rank = 1; rank < job.size; rank++) {
        Header header;
        receive_from(rank, &header, sizeof header);
        if (header.purpose != purpose)
            watch_fail("rank %d left a call that rank %d is still in", purpose == END_OF_CALL ? 0 : rank,
                       purpose == END_OF_CALL ? rank : 0);
        sizes[rank] = header.size;
        all = memory_resize(all, total + header.size + 1, 1);
        receive_from(rank, all + total, header.size);
        total += header.size;
    }
    for (int rank = 1; purpose != REPORT && rank < job.size; rank++)
        send_both(rank, sizes, job.size * sizeof *sizes, all, total);
    return all;
}

static char *gather_as_other(Purpose purpose, const void *bytes, size_t size, size_t *sizes) {
    send_message(0, purpose, bytes, size);
    if (purpose == REPORT) return NULL;
    receive_from(0, sizes, job.size * sizeof *sizes);
    size_t total = 0;
    for (int rank = 0; rank < job.size; rank++) total += sizes[rank];
    char *all = NEW(char, total + 1);
    receive_from(0, all, total);
    return all;
}

static void *gather(Purpose purpose, const void *bytes, size_t size, size_t *sizes) {
    watch_wait(true);
    char *all = (job.rank == 0 ? gather_as_first : gather_as_other)(purpose, bytes, size, sizes);
    watch_wait(false);
    return all;
}

void *world_gather(const void *bytes, size_t size, size_t *sizes) {
    size_t *unwanted = sizes ? NULL : NEW(size_t, job.size);
    void *all = gather(EXCHANGE, bytes, size, sizes ? sizes : unwanted);
    free(unwanted);
    return all;
}

void *world_gather_on_first(const void *bytes, size_t size) {
    size_t *sizes = NEW(size_t, job.size);
    void *all = gather(REPORT, bytes, size, sizes);
    free(sizes);
    return all;
}

bool world_gather_in_background(void *all, const void *own, size_t size) {
    if (job.rank > 0) return link_send(job.peers[0].links[CHANNEL_BACKGROUND], own, size);
    memcpy(all, own, size);
    for (int rank = 1; rank < job.size; rank++)
        if (!link_receive(job.peers[rank].links[CHANNEL_BACKGROUND], (char *)all + rank * size, size))
            return false;
    return true;
}

void world_pass(int rank, void *bytes, size_t size) {
    watch_wait(true);
    if (rank > 0 && job.rank == 0) send_to(rank, bytes, size);
    if (rank > 0 && job.rank == rank) receive_from(0, bytes, size);
    watch_wait(false);
}

void world_broadcast(void *bytes, size_t size) {
    for (int rank = 1; rank < job.size; rank++) world_pass(rank, bytes, size);
}

int64_t world_max(int64_t value) {
    int64_t *values = world_gather(&value, sizeof value, NULL);
    for (int rank = 0; rank < job.size; rank++) value = MAX(value, values[rank]);
    free(values);
    return value;
}

// Returns the first rank that isn't `ok`, and gives every rank its error. If all are, returns the job's size.
static int first_failure(Purpose purpose, bool ok, Error *error) {
    size_t *sizes = NEW(size_t, job.size);
    char *messages = gather(purpose, ok ? "" : error->message, ok ? 0 : strlen(error->message) + 1, sizes);
    int rank = 0;
    while (rank < job.size && sizes[rank] == 0) rank++;
    if (rank < job.size) error_set(error, "%s", messages);
    free(messages);
    free(sizes);
    return rank;
}

bool world_agree(bool ok, Error *error) {
    return first_failure(EXCHANGE, ok, error) == job.size;
}

void world_send_call(const void *message, size_t size) {
    watch_call(true);
    watch_wait(true);
    for (int rank = 1; rank < job.size; rank++) send_message(rank, CALL, message, size);
    watch_call(true);
}

void *world_receive_call(size_t *size) {
    Header header;
    if (!link_receive(link_to(0), &header, sizeof header)) {
        watch_await_finish();
        return NULL;
    }
    watch_call(true);
    *size = header.size;
    char *message = NEW(char, header.size);
    receive_from(0, message, header.size);
    return message;
}

bool world_end_call(bool ok, Error *error) {
    int rank = first_failure(END_OF_CALL, ok, error);
    watch_call(false);
    if (rank > 0 && rank < job.size) error_prefix(error, "rank %d", rank);
    return rank == job.size;
}
