-- Recognises habits from Python in code that has failed, and says how Lua does the same.
local fail = require "qhost.fail"

local hints = {}

local SEARCHED_LEVELS = 200

---Patterns for the line of a syntax error. The first that matches counts.
local SYNTAX = {
  { "!=", "Lua writes != as ~=" },
  { "[-+*/]=", "Lua has no += or its like: write x = x + 1" },
  { "%*%*", "Lua writes x ** y as x ^ y" },
  { "[%w_)%]] *//", "Lua writes x // y as math.floor(x / y)" },
  { "^%s*elif%s", "Lua writes elif as elseif ... then" },
  { "^%s*def%s", "Lua writes def as local function name(x) ... end" },
  { "^%s*import%s", 'Lua writes import as local name = require "name"' },
  { "%f[%S]# ", "a comment starts with -- in Lua" },
  { "[=(,]%s*%[[^[=]", "a list is written { 1, 2 } in Lua" },
  { '""%s*:%s', "a dict is written { key = value } in Lua" },
}

local NAMES = {
  None = "nil",
  True = "true",
  False = "false",
  len = "#x",
  str = "tostring(x)",
  float = "tonumber(x)",
  range = "for i = 1, n do",
  enumerate = "ipairs(x)",
}

---The user's code, by chunk name, since typed code has no file to read again.
---@type table<string, string>
local sources = {}

---Line `number` of `source`, with its strings emptied and without its comment.
---@param source string
---@param number integer
---@return string
local function code_at(source, number)
  local lines = (source:gsub("\r\n?", "\n") .. "\n"):gmatch "(.-)\n"
  for _ = 2, number do
    lines()
  end
  return ((lines() or ""):gsub("\\.", ""):gsub("([\"']).-%1", '""'):gsub("%-%-.*", ""))
end

---Compiles the user's code, or raises its syntax error.
---@param source string
---@param chunk_name string
---@return function
function hints.compile(source, chunk_name)
  sources[chunk_name] = source
  local chunk, message = loadstring(source, chunk_name)
  if chunk then return chunk end
  local line = code_at(source, tonumber(tostring(message):match ".*:(%d+): ") or 1)
  for _, habit in ipairs(SYNTAX) do
    if line:find(habit[1]) then fail("%s; %s", message, habit[2]) end
  end
  error(message, 0)
end

---@param name any an unknown global
---@return string? hint to append to the message
function hints.for_name(name) return NAMES[name] and ("; Lua writes %s as %s"):format(name, NAMES[name]) end

---Whether `line` has x[0] or x[-1], the counter of a loop from 0 as an index, or a variable that was set to x[0].
---@param line string
---@param source string
---@return boolean
local function indexes_as_python(line, source)
  local function has_index(code) return code:find "[%w_)%]]%[0%]" or code:find "[%w_)%]]%[%-1%]" end
  for name in line:gmatch "[%a_][%w_]*" do
    local counts_from_0 = line:find("%[" .. name .. "%]") and source:find("for " .. name .. " *= *0 *,")
    if counts_from_0 or has_index(source:match("local " .. name .. " *=([^\n]*)") or "") then return true end
  end
  return has_index(line) ~= nil
end

---Call it while the failed code is on the stack.
---@param message string
---@return string? hint to append to the message
function hints.for_error(message)
  if not message:find "%f[%w]nil%f[%W]" then return nil end
  for level = 2, SEARCHED_LEVELS do
    local frame = debug.getinfo(level, "Sl")
    if not frame then break end
    local source = sources[frame.source]
    if source then
      return indexes_as_python(code_at(source, frame.currentline), source)
          and "; a Lua list runs from x[1] to x[#x]"
        or nil
    end
  end
  return nil
end

return hints
