// A rank that picks one of CUDA_VISIBLE_DEVICES as a GPU rank does, joins the others, and says what it found.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "host/dist/communicator.h"
#include "host/dist/fabric.h"
#include "host/dist/job.h"
#include "host/dist/watch.h"
#include "host/dist/world.h"

static int fail(const Error *error) {
    fprintf(stderr, "%s\n", error->message);
    return 1;
}

int main(void) {
    Error error;
    const char *visible = getenv("CUDA_VISIBLE_DEVICES"); // one digit each
    if (!visible) visible = "0,1";                        // all of them
    if (!job_join(&error)) return fail(&error);
    Backend gpu = {.cuda_stream = &gpu, .gpu_count = (int)(strlen(visible) + 1) / 2};
    gpu.uuid[0] = visible[(size_t)2 * (job.local_rank % gpu.gpu_count)];
    watch_call(true);
    Communicator *communicator = communicator_open(&gpu, 0, &error);
    watch_call(false);
    if (!communicator) return fail(&error);
    communicator_close(communicator);
    if (getenv("STAND_IN_FAULT")) pause(); // as NCCL's kernels would
    if (job.rank > 0) return world_receive_call(&(size_t){0}) != NULL;
    printf("%s; %s\n", fabric_description(), getenv("NCCL_DEBUG_FILE") ? "the log's path leaks" : "joined");
    return 0;
}
