// Writing a base and an adapter as one plain checkpoint.
#pragma once

#include "host/weights/source.h"

// The matrices that were quantized or have factors in the file `adapter_path` are written as `type`, or as
// F32 if they were stored in more than bf16's precision. The other tensors are copied.
bool merge_adapter(const Model *model, const WeightSource *source, const char *adapter_path, DType type,
                   const char *folder, size_t shard_limit, Error *error);
