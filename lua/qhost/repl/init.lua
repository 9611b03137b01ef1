-- The read-eval-print loop, in a terminal or on a pipe.
local completion = require "qhost.repl.completion"
local editor = require "qhost.native.editor"
local globals = require "qhost.script.globals"
local input = require "qhost.repl.input"
local interrupt = require "qhost.native.interrupt"
local output = require "qhost.repl.output"
local progress = require "qhost.progress"
local rerun = require "qhost.repl.rerun"
local system = require "qhost.native.system"
local typed = require "qhost.repl.typed"

local repl = {}

local OVERVIEW = [[
q                        the library
help(x)                  describes a module, a function or an object; so does help "policy:step"
rerun()                  runs the recipe again as it now is on disk, on the model that is loaded
rerun { lr = 1e-4 }      the same, with other settings
rerun("a.lua", { ... })  the same, for another recipe
Tab completes a name, Ctrl-C stops a call, and Ctrl-D leaves.]]

---@param path string
---@return string[]
local function names_after(path) return completion.names_after(globals.all(), path) end

---@param text string
local function write(text)
  progress.clear()
  io.stdout:write(text)
end

---@param guard fun(body: function, on_error?: function): integer runs one input, and gives its status
---@return integer status on a pipe, 1 if any input failed
function repl.run(guard)
  rerun.start()
  globals.offer { help = typed.helper(OVERVIEW), rerun = rerun.run }
  if editor.shows_output() then
    local print, io_write = output.printers(write)
    rawset(_G, "print", print)
    rawset(io, "write", io_write)
  end
  local banner = ("qhost %s. The library is q. help() says more, and Ctrl-D leaves."):format(system.version)
  local next_source, is_terminal = input.open(banner, names_after)
  local status = 0
  interrupt.set_action "exit"
  for source in next_source do
    local failed = guard(function()
      local chunk = typed.compile(source, globals.REPL)
      if is_terminal then interrupt.set_action "raise" end
      write(output.results(chunk()))
    end, rerun.keep_locals)
    rerun.leave()
    if failed ~= 0 and not is_terminal then status = 1 end
  end
  return status
end

return repl
