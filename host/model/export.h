// Writing a checkpoint's tensors, with NVFP4 in ModelOpt's layout.
#pragma once

#include "host/model/source.h"

// Writes the source's tensors into `folder`, quantizing the modules that ask for it. Every other tensor of a
// checkpoint is copied as it is.
bool model_export(const Model *model, const WeightSource *source, const char *folder, size_t shard_limit,
                  Error *error);
