#pragma once

#include "host/base/error.h"

enum { FINGERPRINT_TEXT_SIZE = 17 };

// Identifies the weights in a Hugging Face folder, however they are divided into files. It covers every
// tensor's name, type and shape, and 64 MiB of their bytes: all of a small model, and samples of a large one.
// Checkpoints store it, so it must never change.
bool fingerprint_model(char text[FINGERPRINT_TEXT_SIZE], const char *folder, Error *error);
