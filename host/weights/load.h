// Putting a declared model's weights on a device.
#pragma once

#include "host/weights/source.h"

// Shards a model whose device is open, and allocates its share of the weights. Only this rank takes part.
// It follows shard_check.
bool model_allocate(Model *model, const WeightSource *source, Mesh mesh, Error *error);

// Every rank connects to the others, reads its share and audits it.
bool model_load(Model *model, const WeightSource *source, Error *error);
