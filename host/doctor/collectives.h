// Checks the collectives on values whose results are known.
#pragma once

#include "host/dist/communicator.h"

// Among the ranks that give the same `color`. Every rank calls it, and gets the first failure of any.
bool check_collectives(Backend *backend, int color, Error *error);
