-- The read-eval-print loop, in a terminal or on a pipe.
local editor = require "qhost.native.editor"
local failure = require "qhost.cli.failure"
local files = require "qhost.files"
local globals = require "qhost.cli.globals"
local inspect = require "qhost.inspect"
local interrupt = require "qhost.native.interrupt"
local system = require "qhost.native.system"

local repl = {}

---@return string? path nil when there is nowhere to keep the history
local function history_path()
  local state, home = os.getenv "XDG_STATE_HOME", os.getenv "HOME"
  if not state or state == "" then state = home and home .. "/.local/state" end
  return state and pcall(files.make_folder, state .. "/qhost") and state .. "/qhost/history" or nil
end

---Compiles `source` as an expression, or else as statements.
---@param source string
---@return function? chunk
---@return string? message
---@return boolean is_unfinished whether more lines could make it valid
local function compile(source)
  local expression, expression_message = loadstring("return " .. source, globals.REPL)
  if expression then
    -- Through select, since a tail call would drop the typed line from an error's position.
    return loadstring("return select(1, " .. source .. ")", globals.REPL) or expression, nil, false
  end
  local statements, message = loadstring(source, globals.REPL)
  if statements then return globals.compile_keeping_locals(source, globals.REPL) or statements, nil, false end
  local at_end = "near '<eof>'$"
  return nil, message, (tostring(message):find(at_end) or tostring(expression_message):find(at_end)) ~= nil
end

---Reads lines until they are valid or can't become so. Ctrl-C starts again.
---@param read_line fun(prompt: string): string?, boolean?
---@return function? chunk raises the syntax error, if there was one; nil at the end of input
local function read_chunk(read_line)
  local source, chunk, message, is_unfinished = "", nil, nil, true
  while is_unfinished do
    local line, interrupted = read_line(source == "" and "> " or ">> ")
    if line then
      source = source .. line .. "\n"
      chunk, message, is_unfinished = compile(source)
    elseif interrupted then
      source = ""
    elseif source == "" then
      return nil
    else
      break
    end
  end
  return chunk or function() error(message, 0) end
end

---@param ... any
local function show(...)
  for i = 1, select("#", ...) do
    io.stdout:write(inspect.format((select(i, ...))), i < select("#", ...) and "\t" or "\n")
  end
end

---@param chunk function
---@return integer status
local function evaluate(chunk)
  jit.off(chunk, true) -- Ctrl-C can't stop a compiled loop
  return failure.guard_runs(function()
    interrupt.set_action "raise"
    show(chunk())
  end)
end

---@param terminal qhost.Editor
local function run_in_terminal(terminal)
  print(("qhost %s. The library is q. Ctrl-D leaves."):format(system.version))
  local function read_line(prompt)
    interrupt.set_action "ignore"
    local line, interrupted = terminal:read(prompt)
    if not line then print() end
    return line, interrupted
  end
  for chunk in read_chunk, read_line do
    evaluate(chunk)
  end
  terminal:close()
end

---@return integer status 1 if any input failed
local function run_on_pipe()
  local status = 0
  for chunk in read_chunk, function() return io.stdin:read "*l" end do
    if failure.guard_runs(function() show(chunk()) end) ~= 0 then status = 1 end
  end
  return status
end

---@return integer status
function repl.run()
  local terminal = editor.open(history_path())
  if not terminal then
    interrupt.set_action "exit"
    return run_on_pipe()
  end
  run_in_terminal(terminal)
  return 0
end

return repl
