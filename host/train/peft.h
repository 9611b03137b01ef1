// An adapter's buffers as safetensors files, under PEFT's keys: a pair of factors for each module and expert.
// The files are the same under any layout. Every rank makes each call, and rank 0 writes.
#pragma once

#include "host/io/safetensors.h"
#include "host/train/adapter.h"

// Marks, by index, the modules for which the file has factors.
bool peft_find_targets(bool *targeted, const Model *model, const char *path, Error *error);

// Whether the file holds exactly the adapter's factors, at their shapes and with finite values.
bool peft_check(const Adapter *adapter, const char *path, Error *error);

// It makes the same checks, but may fail with some factors replaced. It then reads them back from the device.
bool peft_read(Adapter *adapter, BufferKind kind, const char *path, Error *error);

bool peft_write(const Adapter *adapter, BufferKind kind, const char *path, DType type, Error *error);
