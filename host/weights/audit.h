// Checks a load, so that a repeated, missing or misplaced shard can't go unnoticed.
//
// A matrix's fingerprint is one of its rows, read back from device memory through an ordinary matmul. It
// must equal that row of the file. The ranks' slices must then tile each module, and equal slices must agree.
#pragma once

#include "host/weights/source.h"

bool model_audit(Model *model, const WeightSource *source, Error *error); // every rank calls it
