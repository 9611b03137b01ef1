// Putting a declared model's weights on a device.
#pragma once

#include "host/model/source.h"

// `device_name` is as device_open takes it. `memory_limit` caps the model's device memory, unless it is 0.
bool model_load(Model *model, const WeightSource *source, const char *device_name, size_t memory_limit,
                Error *error);
