#pragma once

#include <stdbool.h>

// While it is held, a Ctrl-C that would raise an error waits. One that exits still does.
void bind_hold_interrupt(bool is_held);
