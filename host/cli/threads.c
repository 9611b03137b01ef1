#include <stdlib.h>

// By default OpenMP's idle threads spin for milliseconds, which makes a run several times slower as soon as
// another job shares the cores. GCC's runtime reads its settings in a constructor, so the build links it
// statically, and this runs before it.
__attribute__((constructor(101))) static void limit_spinning(void) {
    if (!getenv("OMP_WAIT_POLICY")) setenv("GOMP_SPINCOUNT", "1000", 0);
}
