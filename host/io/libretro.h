// An emulator: a libretro core with a game in it. A core's state is global, so a process has one at a time.
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "host/base/error.h"
#include "host/io/gif.h"

typedef struct Emulator Emulator;

Emulator *emulator_open(const char *core_path, const char *rom_path, Error *error);
void emulator_close(Emulator *emulator);

// Runs one frame. Bit i of `buttons` holds down libretro's joypad button i.
void emulator_run(Emulator *emulator, uint16_t buttons);
// The same, and returns what the screen shows, which lasts until the next call. It may be empty.
Picture emulator_run_and_look(Emulator *emulator, uint16_t buttons);

const uint8_t *emulator_ram(const Emulator *emulator, size_t *size);

size_t emulator_state_size(const Emulator *emulator);
bool emulator_save_state(Emulator *emulator, void *state, size_t size, Error *error);
bool emulator_load_state(Emulator *emulator, const void *state, size_t size, Error *error);
