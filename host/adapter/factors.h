// Moving one factor between an adapter's buffer on the device and host memory.
#pragma once

#include "host/adapter/adapter.h"
#include "host/adapter/peft_folder.h"

// The block of a factor on the rank that holds `held` of its module. It is empty for another rank's expert.
Slice held_block(const Adapter *adapter, Factor factor, Slice held);

// Some rows of this rank's block of a factor, which lie `pitch` values apart in every buffer. A block has
// several parts where a module is stored by head.
typedef struct {
    size_t offset;
    int pitch, first_row, rows, cols;
} FactorPart;

int factor_part_count(Factor factor);
FactorPart factor_part(const Adapter *adapter, Factor factor, int index);

// out = gain * in, between matrices of F32 or BF16 in host memory.
void convert_rows(Tensor out, Tensor in, float gain);

typedef enum { TO_DEVICE, TO_HOST } Direction;

// `host` is this rank's block.
void move_factor(const Adapter *adapter, BufferKind kind, Direction direction, Factor factor, float *host);
