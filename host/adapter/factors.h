// Moving one factor between an adapter's buffer on the device and host memory.
#pragma once

#include "host/adapter/adapter.h"
#include "host/adapter/peft_folder.h"

Slice whole_factor(const Adapter *adapter, Factor factor);

// The block of a factor that the holder of `held` has. It has no rows if the expert is another rank's.
Slice held_block(const Adapter *adapter, Factor factor, Slice held);

typedef enum { TO_DEVICE, TO_HOST } Direction;

// `host` is this rank's block.
void move_factor(const Adapter *adapter, BufferKind kind, Direction direction, Factor factor, float *host);

// The whole factor, to be freed. Every rank makes the call.
float *gather_factor(const Adapter *adapter, BufferKind kind, Factor factor);
