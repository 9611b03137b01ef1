---@meta qhost.native.interrupt
local interrupt = {}

---What Ctrl-C does from now on: end the process, raise the error "interrupted", or nothing.
---The first call must come from the main coroutine.
---@param action "exit"|"raise"|"ignore"
function interrupt.set_action(action) end

return interrupt
