---@meta qhost.native.interrupt
local interrupt = {}

---What Ctrl-C does from now on: end the process, raise the error "interrupted", or nothing.
---The first call must come from the main coroutine.
---@param action "exit"|"raise"|"ignore"
function interrupt.set_action(action) end

---While stops are deferred, SIGTERM, SIGUSR1 and a first Ctrl-C that would end the process are only noted.
---Ending the deferral, which the action "ignore" does too, ends the process by a signal that was noted.
---@param is_deferred boolean
function interrupt.defer_stops(is_deferred) end

---@return "SIGINT"|"SIGTERM"|"SIGUSR1"|nil signal the one that was noted
function interrupt.pending_stop() end

return interrupt
