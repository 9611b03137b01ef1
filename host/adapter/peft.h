// An adapter's buffer as PEFT's adapter_model.safetensors. The files are the same under any parallel layout.
// Every rank makes each call. peft_folder.h describes the experts' layouts, and save.h writes the usual one.
#pragma once

#include "host/adapter/adapter.h"

// Fills in the shape of each module, by index, and says whether the experts share their outer factors.
bool peft_survey(LoraShape *shapes, bool *shared_outer, const Model *model, const char *path, Error *error);

// Whether the file holds exactly the adapter's factors, at their shapes and with finite values.
bool peft_check(const Adapter *adapter, const char *path, Error *error);

// It makes the same checks, but may fail with some factors replaced. It then reads them back from the device.
bool peft_read(Adapter *adapter, BufferKind kind, const char *path, Error *error);

// A layer's gate and up become one matrix with the sum of their ranks, and the scale of the first of them.
bool peft_write_fused(Adapter *adapter, BufferKind kind, const char *path, DType type, Error *error);
