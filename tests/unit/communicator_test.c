// The exchanges and collectives on four ranks, each of which is this program. They run on GPUs where there
// is one.
#include <string.h>

#include "host/base/memory.h"
#include "host/dist/job.h"
#include "host/dist/world.h"
#include "host/doctor/collectives.h"
#include "tests/unit/check.h"

enum { RANKS = 4 };

static void test_exchanges(void) {
    size_t sizes[RANKS];
    char *all = world_gather("abc", world_rank(), sizes);
    CHECK(memcmp(all, "aababc", 6) == 0 && sizes[0] == 0 && sizes[3] == 3);
    free(all);
    CHECK(world_max(world_rank() == 2 ? -5 : -9) == -5);

    Error error;
    CHECK(world_agree(true, &error));
    error_set(&error, "from %d", world_rank());
    CHECK(!world_agree(world_rank() < 2, &error) && strcmp(error.message, "from 2") == 0);
}

int main(void) {
    Error error;
    if (!job_join(&error) || !job_launch(RANKS, NULL, &error)) {
        printf("%s\n", error.message);
        return strstr(error.message, "ranks need") ? 77 : 1;
    }
    size_t size;
    if (world_rank() == 0) world_send_call("", 1);
    if (world_rank() > 0) free(world_receive_call(&size));

    Backend *backend = cuda_backend_open(world_local_rank(), error.message, sizeof error.message);
    if (!backend) backend = cpu_backend_open();
    if (world_rank() == 0) printf("%d ranks on %s\n", RANKS, backend->description);
    test_exchanges();
    bool right = check_collectives(backend, world_rank() % 2, &error); // the even ranks, and the odd ones
    CHECK(right);
    if (!right) puts(error.message);
    backend->ops->close(backend);

    error_set(&error, "a check failed");
    bool passed = world_end_call(check_status() == 0, &error);
    if (world_rank() > 0) free(world_receive_call(&size)); // returns when rank 0 exits
    return !passed;
}
