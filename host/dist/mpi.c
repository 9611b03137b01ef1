// Collectives between CPU ranks, from OpenMPI, whose handles are pointers and whose constants are symbols.
#include <limits.h>
#include <sched.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "host/base/memory.h"
#include "host/dist/collectives.h"
#include "host/dist/job.h"
#include "host/dist/watch.h"
#include "kernels/numbers.h"

#define IN_PLACE ((void *)1) // NOLINT(performance-no-int-to-ptr)
enum { THREAD_FUNNELED = 1, MAX_ERROR_STRING = 256, MAX_VERSION_STRING = 256 };
enum { YIELDS_BEFORE_SLEEP = 200, SLEEP_MICROSECONDS = 100 };

typedef int Reduction(const void *in, void *out, int count, void *type, void *op, void *group,
                      void **request);
typedef int Exchange(const void *in, int in_count, void *in_type, void *out, int out_count, void *out_type,
                     void *group, void **request);

static struct {
    int (*init_thread)(int *argc, char ***argv, int required, int *provided);
    int (*finalize)(void);
    int (*library_version)(char *text, int *length);
    int (*size)(void *group, int *size);
    int (*set_errhandler)(void *group, void *handler);
    int (*error_string)(int code, char *text, int *length);
    int (*split)(void *group, int color, int key, void **part);
    int (*test)(void **request, int *is_done, void *status);
    Exchange *all_gather, *all_to_all;
    Reduction *all_reduce, *reduce_scatter;
    void *world, *errors_return, *f32, *u16, *sum;
} mpi;

static bool is_started;

static bool load(Error *error) {
    static const Symbol symbols[] = {
        {"MPI_Init_thread", &mpi.init_thread},
        {"MPI_Get_library_version", &mpi.library_version},
        {"MPI_Finalize", &mpi.finalize},
        {"MPI_Comm_size", &mpi.size},
        {"MPI_Comm_set_errhandler", &mpi.set_errhandler},
        {"MPI_Error_string", &mpi.error_string},
        {"MPI_Comm_split", &mpi.split},
        {"MPI_Test", &mpi.test},
        {"MPI_Iallgather", &mpi.all_gather},
        {"MPI_Ialltoall", &mpi.all_to_all},
        {"MPI_Iallreduce", &mpi.all_reduce},
        {"MPI_Ireduce_scatter_block", &mpi.reduce_scatter},
        {"ompi_mpi_comm_world", &mpi.world},
        {"ompi_mpi_errors_return", &mpi.errors_return},
        {"ompi_mpi_float", &mpi.f32},
        {"ompi_mpi_uint16_t", &mpi.u16},
        {"ompi_mpi_op_sum", &mpi.sum},
        {0},
    };
    return library_load("libmpi.so.40", symbols, error) ||
           FAIL_IN(error, "CPU ranks need OpenMPI (apt install openmpi-bin)");
}

static void describe(char *text, size_t size) {
    char version[MAX_VERSION_STRING + 1] = "";
    mpi.library_version(version, &(int){0});
    snprintf(text, size, "%.*s", (int)strcspn(version, ","), version);
}

static void check(int code) {
    if (code == 0) return;
    char text[MAX_ERROR_STRING + 1] = "";
    mpi.error_string(code, text, &(int){0});
    watch_fail("MPI failed on rank %d: %s", job.rank, text);
}

static void start(void) {
    if (!job_spans_nodes()) { // shared memory alone, so that nothing listens on the network
        setenv("OMPI_MCA_pml", "ob1", false);
        setenv("OMPI_MCA_btl", "self,vader", false); // which version 5 takes for its "sm"
        setenv("OMPI_MCA_btl_vader_single_copy_mechanism", "none", false); // containers forbid the others
    }
    check(mpi.init_thread(NULL, NULL, THREAD_FUNNELED, &(int){0}));
    is_started = true;
    check(mpi.set_errhandler(mpi.world, mpi.errors_return));
    int size;
    check(mpi.size(mpi.world, &size));
    if (size != job.size)
        watch_fail("MPI joined %d of the %d ranks; under Slurm, CPU ranks need srun --mpi=pmix", size,
                   job.size);
}

void mpi_finish(void) {
    if (is_started) mpi.finalize();
}

static void join(Group *group, int leader, const Backend *backend) {
    (void)backend;
    watch_wait_to_join();
    if (!is_started) start();
    check(mpi.split(mpi.world, leader, group->place, &group->handle));
    watch_wait(false);
}

// MPI's own waits spin, and starve the rank they wait for when there are more ranks than cores.
static void complete(void *request) {
    for (int64_t tries = 0;; tries++) {
        int is_done;
        check(mpi.test(&request, &is_done, NULL));
        if (is_done) return;
        if (tries < YIELDS_BEFORE_SLEEP) {
            sched_yield();
        } else {
            usleep(SLEEP_MICROSECONDS);
        }
    }
}

static void exchange(const Group *group, const Collective *collective) {
    void *type = collective->type == DTYPE_F32 ? mpi.f32 : mpi.u16, *request;
    size_t share_bytes = collective->count * dtype_size(collective->type);
    int count = (int)collective->count;
    if (collective->kind == ALL_TO_ALL) {
        check(mpi.all_to_all(collective->in, count, type, collective->out, count, type, group->handle,
                             &request));
    } else {
        memmove((char *)collective->out + group->place * share_bytes, collective->in, share_bytes);
        check(mpi.all_gather(IN_PLACE, count, type, collective->out, count, type, group->handle, &request));
    }
    complete(request);
}

// Sums in fp32, since MPI has no bf16. The copy also lets `out` lie within `in`, as NCCL does.
static void reduce(const Group *group, const Collective *collective) {
    size_t count = collective->count, in_count = collective->kind == ALL_REDUCE ? count : count * group->size;
    bool is_f32 = collective->type == DTYPE_F32;
    float *terms = NEW(float, in_count + count), *sums = terms + in_count;
    for (size_t i = 0; i < in_count; i++)
        terms[i] =
            is_f32 ? ((const float *)collective->in)[i] : bf16_decode(((const uint16_t *)collective->in)[i]);
    Reduction *reduction = collective->kind == ALL_REDUCE ? mpi.all_reduce : mpi.reduce_scatter;
    void *request;
    check(reduction(terms, sums, (int)count, mpi.f32, mpi.sum, group->handle, &request));
    complete(request);
    if (is_f32) memcpy(collective->out, sums, count * sizeof *sums);
    for (size_t i = 0; i < count && !is_f32; i++) ((uint16_t *)collective->out)[i] = bf16_encode(sums[i]);
    free(terms);
}

static void run(const Group *group, const Collective *collective, const Backend *backend) {
    (void)backend;
    if (collective->count > (size_t)INT_MAX / (collective->kind == ALL_REDUCE ? 1 : group->size))
        watch_fail("%zu values are too many for one of MPI's collectives", collective->count);
    watch_wait(true);
    (collective->kind == ALL_GATHER || collective->kind == ALL_TO_ALL ? exchange : reduce)(group, collective);
    watch_wait(false);
}

const Collectives mpi_collectives = {load, describe, join, run};
