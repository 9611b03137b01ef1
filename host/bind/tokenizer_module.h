// The handle that owns a Tokenizer, for the bindings that take one.
#pragma once

#include "host/bind/bind.h"

extern const HandleKind tokenizer_handle;
