#pragma once

// LuaJIT bounds its own stack but not C's, so endless recursion through a C function such as string.gsub
// would be a segmentation fault. This makes it a message and status 1. Other faults stay as they are.
void stack_guard_install(void);
