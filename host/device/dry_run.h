// The back end of `qhost plan`. It has the CUDA back end's types and sizes, and memory that is only counted.
#pragma once

#include "kernels/backend.h"

Backend *dry_run_backend_open(void); // it has only the memory operations, so RUN skips the others
