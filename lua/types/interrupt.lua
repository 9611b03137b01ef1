---@meta qhost.native.interrupt
local interrupt = {}

---What Ctrl-C does from now on: end the process, raise the error "interrupted", or nothing.
---The first call must come from the main coroutine.
---@param action "exit"|"raise"|"ignore"
function interrupt.set_action(action) end

---While stops are deferred, the signals that would end the process are only noted.
---Ending the deferral, which the action "ignore" does too, ends the process by a signal that was noted.
---@param is_deferred boolean
---@param give_up? function is called, wherever Lua is, if no safe point comes in time. The process then ends.
function interrupt.defer_stops(is_deferred, give_up) end

---How long from now the next safe point may take. A signal always gives it at least 10 seconds.
---@param seconds number with math.huge, even a second Ctrl-C doesn't call `give_up`, and quits at once
---@param only_longer? boolean
function interrupt.allow(seconds, only_longer) end

---@return "SIGINT"|"SIGTERM"|"SIGUSR1"|"SIGHUP"|"SIGPIPE"|nil signal the one that was noted
function interrupt.pending_stop() end

return interrupt
