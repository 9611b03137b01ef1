-- Lua values as text for people. Large tables are cut short, and strings can't drive the terminal.
local is_utf8 = require("qhost.text").is_utf8
local tables = require "qhost.tables"

local inspect = {}

local MAX_DEPTH, MAX_ITEMS, WIDTH = 4, 50, 100
local ESCAPES = { ['"'] = '\\"', ["\\"] = "\\\\", ["\n"] = "\\n", ["\r"] = "\\r", ["\t"] = "\\t" }

---@param bytes string
---@return string
local function escape(bytes) return ESCAPES[bytes] or ("\\%03d"):rep(#bytes):format(bytes:byte(1, -1)) end

---`text` with escapes for what isn't UTF-8, and for control characters other than line breaks and tabs.
---@param text string
---@return string
function inspect.plain(text)
  local beyond_ascii = is_utf8(text) and "\194[\128-\159]" or "[\128-\255]" -- in UTF-8, the C1 controls
  return (text:gsub("[%z\1-\8\11-\31\127]", escape):gsub(beyond_ascii, escape))
end

---@param text string
---@return string
local function quote(text) return '"' .. inspect.plain((text:gsub('[\n\t"\\]', escape))) .. '"' end

---One line if it fits. Otherwise a list fills its lines, and anything else has an item on each.
---@param items string[]
---@param margin string
---@param is_list boolean
---@return string
local function lay_out(items, margin, is_list)
  local line = "{ " .. table.concat(items, ", ") .. " }"
  if #margin + #line <= WIDTH and not line:find "\n" then return line end
  local lines = {}
  for _, item in ipairs(items) do
    local joined = is_list and #lines > 0 and lines[#lines] .. " " .. item .. ","
    if joined and #joined <= WIDTH and not joined:find "\n" then
      lines[#lines] = joined
    else
      lines[#lines + 1] = margin .. "  " .. item .. ","
    end
  end
  return "{\n" .. table.concat(lines, "\n") .. "\n" .. margin .. "}"
end

---An object, which has a metatable, keeps its private fields to itself.
---@param value table
---@return any[]
local function shown_keys(value)
  local keys, is_object = {}, debug.getmetatable(value) ~= nil
  for _, key in ipairs(tables.sorted_keys(value)) do
    if not (is_object and type(key) == "string" and key:find "^_") then keys[#keys + 1] = key end
  end
  return keys
end

---@param value any
---@param depth integer
---@param open table<table, true> the tables that contain this value
---@return string
local function format(value, depth, open)
  if type(value) == "string" then return quote(value) end
  local metatable = debug.getmetatable(value)
  if type(value) ~= "table" or (metatable and rawget(metatable, "__tostring")) then
    return inspect.plain(tostring(value))
  end
  if next(value) == nil then return "{}" end
  if open[value] then return "<cycle>" end
  if depth == MAX_DEPTH then return "{...}" end

  open[value] = true
  local keys, items, is_list = shown_keys(value), {}, true
  for i = 1, math.min(#keys, MAX_ITEMS) do
    local key = keys[i]
    is_list = is_list and key == i
    items[i] = format(value[key], depth + 1, open)
    if not is_list then
      local is_name = type(key) == "string" and key:find "^[%a_][%w_]*$"
      items[i] = (is_name and key or "[" .. format(key, MAX_DEPTH, open) .. "]") .. " = " .. items[i]
    end
  end
  open[value] = nil
  if #keys > MAX_ITEMS then items[#items + 1] = ("... %d more"):format(#keys - MAX_ITEMS) end
  return lay_out(items, ("  "):rep(depth), is_list)
end

---@param value any
---@return string
function inspect.format(value) return format(value, 0, {}) end

---The arguments of `print`, with a table's contents in place of its address.
---@param ... any
---@return any ...
function inspect.printable(...)
  local values, count = { ... }, select("#", ...)
  for i = 1, count do
    local has_own_text = rawget(debug.getmetatable(values[i]) or {}, "__tostring")
    if type(values[i]) == "table" and not has_own_text then values[i] = inspect.format(values[i]) end
  end
  return unpack(values, 1, count)
end

return inspect
