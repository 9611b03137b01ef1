-- Reads whole inputs, from a terminal with editing, history and completion, or from a pipe.
local completion = require "qhost.repl.completion"
local editor = require "qhost.native.editor"
local files = require "qhost.files"
local interrupt = require "qhost.native.interrupt"

local input = {}

local LIST_WIDTH = 80

---@return string? path nil when there is nowhere to keep the history
local function history_path()
  local state, home = os.getenv "XDG_STATE_HOME", os.getenv "HOME"
  if not state or state == "" then state = home and home .. "/.local/state" end
  return state and pcall(files.make_folder, state .. "/qhost") and state .. "/qhost/history" or nil
end

---Whether `source` is invalid now, and more lines could make it valid.
---@param source string
---@return boolean
local function is_unfinished(source)
  local expression, expression_message = loadstring("return " .. source)
  local statements, message = loadstring(source)
  local at_end = "near '<eof>'$"
  if expression or statements then return false end
  return (tostring(message):find(at_end) or tostring(expression_message):find(at_end)) ~= nil
end

---Reads lines until they are valid or can't become so. Ctrl-C starts again.
---@param read_line fun(prompt: string): string?, boolean?
---@return string? source nil at the end of input
local function read_source(read_line)
  local source = ""
  repeat
    local line, interrupted = read_line(source == "" and "> " or ">> ")
    if not (line or interrupted) then return source ~= "" and source or nil end
    source = line and source .. line .. "\n" or ""
  until line and not is_unfinished(source)
  return source
end

---@param names string[]
---@return string
local function in_columns(names)
  local width, cells = 0, {}
  for _, name in ipairs(names) do
    width = math.max(width, #name + 2)
  end
  local columns = math.max(math.floor(LIST_WIDTH / width), 1)
  for i, name in ipairs(names) do
    cells[i] = name .. ((i % columns == 0 or i == #names) and "\n" or (" "):rep(width - #name))
  end
  return table.concat(cells)
end

---@param banner string greets a person at a terminal
---@param names_after fun(path: string): string[] see completion.names_after
---@return fun(): string? next_source
---@return boolean is_terminal
function input.open(banner, names_after)
  local terminal = editor.open(history_path())
  if not terminal then
    return function()
      return read_source(function() return io.stdin:read "*l" end)
    end, false
  end
  local function complete(line)
    if not line:find "%S" then return "  ", "" end
    local path, start = completion.split(line)
    local addition, choices = completion.choose(names_after(path), start)
    return addition, in_columns(choices)
  end
  local function read_line(prompt)
    interrupt.set_action "ignore"
    local line, interrupted = terminal:read(prompt, complete)
    if not line then io.stdout:write "\n" end
    return line, interrupted
  end
  print(banner)
  return function() return read_source(read_line) end, true
end

return input
