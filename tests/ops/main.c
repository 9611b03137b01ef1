// ops_test [--cpu] [FILTER ...] runs the cases whose names contain a filter, or all of them.
// --cpu holds the CPU against itself, to try new cases where there is no GPU.
#include <string.h>

#include "host/doctor/harness.h"
#include "tests/unit/check.h"

int main(int argc, char **argv) {
    bool cpu_only = argc > 1 && strcmp(argv[1], "--cpu") == 0;
    char why[256];
    Backend *subject = cpu_only ? cpu_backend_open() : cuda_backend_open(0, why, sizeof why);
    if (!subject) return no_gpu_status(why);
    CheckSession session = {subject, (const char **)argv + 1 + cpu_only, argc - 1 - cpu_only, stdout,
                            .lists_passes = true};
    run_all_cases(&session);
    printf("%d of %d cases failed on %s, with the %s kernels\n", session.failures, session.cases,
           subject->description, cpu_only ? "CPU's" : subject->kernels);
    subject->ops->close(subject);
    return session.failures > 0 || session.cases == 0;
}
