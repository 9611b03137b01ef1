#pragma once

#include <stdbool.h>

// While it is held, a Ctrl-C that would raise an error waits. One that exits still does.
void bind_hold_interrupt(bool is_held);
bool bind_interrupt_is_held(void);

// Whether a Ctrl-C is waiting to raise an error. This clears it, so the caller must then fail.
bool bind_take_interrupt(void);

// Whether a signal has asked a run to save and stop.
bool bind_stop_is_pending(void);
