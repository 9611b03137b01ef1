#include "host/dist/job.h"

#include <omp.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "host/base/clock.h"
#include "host/base/memory.h"
#include "host/base/progress.h"
#include "host/dist/collectives.h"
#include "host/dist/spawn.h"
#include "host/dist/ticket.h"
#include "host/dist/watch.h"

enum { DEFAULT_TIMEOUT = 1800, RETRY_MICROSECONDS = 100000 };

// Set in every rank, so that a qhost which a recipe starts doesn't take the launcher's variables for its own.
static const char INSIDE_JOB[] = "QHOST_INSIDE_JOB";

Job job = {.size = 1, .local_size = 1};

static int number_variable(const char *name) {
    const char *text = getenv(name);
    long value = text ? strtol(text, NULL, 10) : 0;
    return (int)MIN(MAX(value, 0), INT32_MAX);
}

static bool read_timeout(Error *error) {
    const char *text = getenv("QHOST_TIMEOUT");
    job.timeout = DEFAULT_TIMEOUT;
    if (!text || !*text) return true;
    char *end;
    job.timeout = strtod(text, &end);
    if (!*end && job.timeout >= 1) return true;
    return FAIL(error, "QHOST_TIMEOUT must be a number of seconds, at least 1, got '%s'", text);
}

// Takes this process's place from its launcher's variables. Returns the job's name, to be freed, or NULL.
static char *read_place(void) {
    if (getenv(RANK_VARIABLE)) {
        job.size = job.local_size = number_variable(SIZE_VARIABLE);
        job.rank = job.local_rank = number_variable(RANK_VARIABLE);
        return string_format("local");
    }
    if (number_variable("OMPI_COMM_WORLD_SIZE") > 1) {
        job.size = number_variable("OMPI_COMM_WORLD_SIZE");
        job.rank = number_variable("OMPI_COMM_WORLD_RANK");
        job.local_size = MAX(number_variable("OMPI_COMM_WORLD_LOCAL_SIZE"), 1);
        job.local_rank = number_variable("OMPI_COMM_WORLD_LOCAL_RANK");
        const char *name = getenv("PMIX_NAMESPACE");
        return string_format("mpi-%s", name ? name : "");
    }
    if (number_variable("SLURM_STEP_NUM_TASKS") > 1) { // unlike SLURM_NTASKS, a batch script doesn't have it
        int nodes = number_variable("SLURM_STEP_NUM_NODES");
        job.size = number_variable("SLURM_STEP_NUM_TASKS");
        job.rank = number_variable("SLURM_PROCID");
        job.local_size = (job.size - 1) / MAX(nodes, 1) + 1;
        job.local_rank = number_variable("SLURM_LOCALID");
        return string_format("slurm-%d.%d", number_variable("SLURM_JOB_ID"),
                             number_variable("SLURM_STEP_ID"));
    }
    return NULL;
}

static bool prepare(Error *error) {
    if (job.size > MAX_RANKS || job.rank >= job.size)
        return FAIL(error, "can't be rank %d of %d: a job has up to %d", job.rank, job.size, MAX_RANKS);
    job.peers = NEW(Peer, job.size);
    for (int rank = 0; rank < job.size; rank++) job.peers[rank] = (Peer){.links = {-1, -1, -1}};
    return read_timeout(error);
}

// The first rank that lacks a link, or the job's size.
static int first_absent(int first) {
    int rank = first;
    while (rank < job.size && job.peers[rank].links[CHANNEL_WATCH] >= 0) rank++;
    return rank;
}

// Waits for the ranks from `first` on, and closes the listener: nobody joins later.
static bool admit(int listener, const Ticket *ticket, int first, Error *error) {
    double deadline = clock_seconds() + JOIN_SECONDS;
    while (first_absent(first) < job.size && clock_seconds() < deadline && !spawn_has_failed()) {
        Caller caller;
        int link = link_accept(&caller, listener, ticket);
        if (link < 0) continue;
        if (caller.rank < first || caller.rank >= job.size || (unsigned)caller.channel >= CHANNEL_COUNT) {
            close(link);
            continue;
        }
        job.peers[caller.rank].links[caller.channel] = link;
        job.peers[caller.rank].caller = caller;
    }
    close(listener);
    return first_absent(first) == job.size || FAIL(error, "rank %d didn't join the job", first_absent(first));
}

static bool connect_to_first(const Ticket *ticket) {
    int *links = job.peers[0].links;
    for (Channel channel = 0; channel < CHANNEL_COUNT; channel++) {
        if (links[channel] < 0) links[channel] = link_connect(ticket, job.rank, channel);
        if (links[channel] < 0) return false;
    }
    return true;
}

static bool meet_as_first(const char *path, Error *error) {
    Ticket ticket;
    int listener = link_listen(&ticket, job_spans_nodes(), error);
    bool met = listener >= 0 && ticket_write(&ticket, path, error) && admit(listener, &ticket, 1, error);
    unlink(path);
    return met;
}

static bool meet_as_other(const char *path, Error *error) {
    bool has_ticket = false;
    for (double deadline = clock_seconds() + JOIN_SECONDS; clock_seconds() < deadline;) {
        Ticket ticket;
        has_ticket = ticket_read(&ticket, path); // each time, since an earlier job may have left one
        if (has_ticket && connect_to_first(&ticket)) return true;
        usleep(RETRY_MICROSECONDS);
    }
    if (has_ticket) return FAIL(error, "rank %d can't reach rank 0", job.rank);
    return FAIL(error,
                "rank %d found no %s from rank 0; set QHOST_RENDEZVOUS to a folder that all nodes share",
                job.rank, path);
}

static bool meet_through_file(const char *name, Error *error) {
    const char *folder = getenv("QHOST_RENDEZVOUS");
    char *path = string_format("%s/.qhost-%s", folder && *folder ? folder : ".", name);
    bool met = job.rank == 0 ? meet_as_first(path, error) : meet_as_other(path, error);
    free(path);
    return met;
}

static bool meet_parent(const char *ticket_text, Error *error) {
    Ticket ticket;
    if (!ticket_parse(&ticket, ticket_text) || !connect_to_first(&ticket))
        return FAIL(error, "rank %d can't reach rank 0", job.rank);
    if (job.rank == 0) spawn_stand_in(job.peers[0].links[CHANNEL_CALLS]);
    return true;
}

static void finish(void) {
    if (!watch_finish()) return;
    if (job.rank == 0) {
        for (int rank = 1; rank < job.size; rank++) close(job.peers[rank].links[CHANNEL_CALLS]);
    }
    mpi_finish();
    if (job.rank == 0) spawn_reap();
}

// `cores` is how many this node's ranks have among them.
static void begin(int cores) {
    if (!getenv("OMP_NUM_THREADS"))
        omp_set_num_threads(MIN(MAX(cores / job.local_size, 1), omp_get_num_procs()));
    setenv(INSIDE_JOB, "1", true);
    if (job.rank > 0) {
        progress_mute();
        watch_pass_signals();
    }
    watch_start();
    atexit(finish);
}

bool job_join(Error *error) {
    const char *ticket = getenv(TICKET_VARIABLE);
    char *name = getenv(INSIDE_JOB) && !ticket ? NULL : read_place();
    if (!name) return true;
    if (!getenv(RANK_VARIABLE)) job.launcher = getppid();
    bool joined = prepare(error) && (ticket ? meet_parent(ticket, error) : meet_through_file(name, error));
    free(name);
    // Another launcher may have bound this rank to its share of the cores already.
    if (joined) begin(ticket ? omp_get_num_procs() : (int)sysconf(_SC_NPROCESSORS_ONLN));
    return joined;
}

static bool has_gpu(Error *error) {
    Backend *backend = cuda_backend_open(0, error->message, sizeof error->message);
    if (!backend) return false;
    backend->ops->close(backend);
    return true;
}

bool job_launch(int size, const char *device, Error *error) {
    if (job.size > 1)
        return size == job.local_size ||
               FAIL(error, "--ranks is %d, but the launcher started %d on this node", size, job.local_size);
    if (size == 1) return true;
    bool on_gpus = !(device && strcmp(device, "cpu") == 0) && has_gpu(error);
    if (!on_gpus && device && strcmp(device, "cuda") == 0) return false;
    if (!(on_gpus ? &nccl_collectives : &mpi_collectives)->load(error)) return false;

    job.size = job.local_size = size;
    Ticket ticket;
    int listener = prepare(error) ? link_listen(&ticket, false, error) : -1;
    bool launched = listener >= 0 &&
                    (on_gpus ? spawn_directly : spawn_through_mpirun)(&ticket, size, error) &&
                    admit(listener, &ticket, on_gpus ? 1 : 0, error) &&
                    (on_gpus || spawn_replace_stand_in(job.peers[0].links[CHANNEL_CALLS], error));
    if (launched) begin(omp_get_num_procs());
    if (!launched) spawn_stop();
    return launched;
}
