-- JSON to and from Lua values.
local fail = require "qhost.fail"
local files = require "qhost.files"
local is_finite = require "qhost.is_finite"
local native = require "qhost.native.json"
local repair_utf8 = require("qhost.native.tokenizer").repair
local tables = require "qhost.tables"

local json = {}

local MAX_DEPTH = 1000 -- what cJSON reads back

---JSON's null, which nil can't stand for inside a table.
---@type userdata
json.null = newproxy(true)
getmetatable(json.null).__tostring = function() return "null" end

---The tables that are known to be objects, each with its keys in file order.
---@type table<table, string[]>
local key_orders = setmetatable({}, { __mode = "k" })

---The numbers whose value doesn't tell how they were written, by their table and key.
---@type table<table, table<string|integer, string>>
local literals = setmetatable({}, { __mode = "k" })

---An integer that a Lua number can't hold exactly becomes the string of its digits.
---@param text string
---@return any
function json.decode(text)
  if type(text) ~= "string" then error("json.decode: expected a string, got " .. type(text), 0) end
  return native.decode(text, json.null, key_orders, literals)
end

---How the number at `container[key]` was written, if that was as 1.10, 2e3 or an integer beyond 2^53.
---@param container table
---@param key string|integer
---@return string?
function json.literal(container, key)
  local literal = literals[container] and literals[container][key]
  if not literal then return nil end
  local value = container[key]
  local is_unchanged = value == tonumber(literal) or (value == literal and not literal:find "[.eE]")
  return is_unchanged and literal or nil
end

---The digits of `container[key]`, if it was decoded from an integer beyond 2^53.
---@param container table
---@param key string|integer
---@return string?
function json.large_integer(container, key)
  local literal = json.literal(container, key)
  return literal and literal:match "^%-?%d+$"
end

---Marks a table as an object, so that it is encoded as {} when empty.
---@param object? table
---@param first_keys? string[] those that a template sees first, in this order
---@return table
function json.object(object, first_keys)
  object = object or {}
  key_orders[object] = first_keys or key_orders[object] or {}
  return object
end

---Whether `value` is a table that stands for an object, not for an array.
---@param value any
---@return boolean
function json.is_object(value)
  if type(value) ~= "table" then return false end
  if key_orders[value] then return true end
  local count = 0
  for _ in pairs(value) do
    count = count + 1
    if rawget(value, count) == nil then return true end
  end
  return false
end

---@param value any
---@return boolean
function json.is_list(value) return type(value) == "table" and not json.is_object(value) end

---@param object table
---@return string[]
local function sorted_keys(object)
  local keys = {}
  for key in pairs(object) do
    if type(key) ~= "string" then
      fail("a table must be a list or have only string keys, but has the key %s", tostring(key))
    end
    keys[#keys + 1] = key
  end
  table.sort(keys)
  return keys
end

---An object's keys: those that were decoded in file order, then the others sorted.
---@param object table
---@return string[]
function json.keys(object)
  local keys, seen = {}, {}
  for _, source in ipairs { key_orders[object] or {}, sorted_keys(object) } do
    for _, key in ipairs(source) do
      if object[key] ~= nil and not seen[key] then
        keys[#keys + 1], seen[key] = key, true
      end
    end
  end
  return keys
end

---A shallow copy of an object, with its keys in the same order and its numbers as they were written.
---@param object table
---@return table
function json.copy(object)
  local copy = tables.merge(object)
  key_orders[copy], literals[copy] = key_orders[object], literals[object]
  return copy
end

local ESCAPES = { ['"'] = '\\"', ["\\"] = "\\\\", ["\n"] = "\\n", ["\r"] = "\\r", ["\t"] = "\\t" }

---@param character string
---@return string
local function escape(character) return ESCAPES[character] or ("\\u%04x"):format(character:byte()) end

---@param text string
---@return string
local function encode_string(text) return '"' .. repair_utf8(text):gsub('[%c"\\]', escape) .. '"' end

---@param number number
---@return string
local function encode_number(number)
  if not is_finite(number) then return "null" end
  if number % 1 == 0 and math.abs(number) <= 2 ^ 53 then return ("%.0f"):format(number) end
  for digits = 15, 16 do
    local text = ("%." .. digits .. "g"):format(number)
    if tonumber(text) == number then return text end
  end
  return ("%.17g"):format(number)
end

---@param value any
---@param margin string? a line break and this level's indentation, or nil for one line
---@param open table<table, true> the tables that contain this value
---@param depth integer
---@return string
local function encode(value, margin, open, depth)
  local kind = type(value)
  if value == nil or value == json.null then return "null" end
  if kind == "boolean" then return tostring(value) end
  if kind == "number" then return encode_number(value) end
  if kind == "string" then return encode_string(value) end
  if kind ~= "table" then fail("can't encode a %s as JSON", kind) end
  if open[value] then fail "can't encode a table that contains itself as JSON" end
  if depth > MAX_DEPTH then fail("can't encode tables nested over %d deep as JSON", MAX_DEPTH) end

  open[value] = true
  local is_object, inner, items = json.is_object(value), margin and margin .. "  ", {}
  local keys = is_object and sorted_keys(value)
  for i = 1, #(keys or value) do
    local key = keys and keys[i] or i
    items[i] = json.large_integer(value, key) or encode(value[key], inner, open, depth + 1)
    if keys then items[i] = encode_string(keys[i]) .. (margin and ": " or ":") .. items[i] end
  end
  open[value] = nil

  local body = table.concat(items, "," .. (inner or ""))
  if inner and #items > 0 then body = inner .. body .. margin end
  return is_object and "{" .. body .. "}" or "[" .. body .. "]"
end

---One line, with sorted keys. NaN and infinities become null, and bytes that aren't UTF-8 become U+FFFD.
---@param value any
---@return string
function json.encode(value) return encode(value, nil, {}, 1) end

---@param path string
---@return any
function json.read(path)
  local ok, value = pcall(json.decode, files.read(path, native.max_file_bytes))
  if not ok then fail("%s: %s", path, value) end
  return value
end

---The object in an optional file. A missing file gives an empty one.
---@param path string
---@return table
function json.read_object(path)
  if not files.exists(path) then return json.object() end
  local object = json.read(path)
  if not json.is_object(object) then fail("%s: expected a JSON object", path) end
  return object
end

---Writes indented JSON. The file appears whole or not at all.
---@param path string
---@param value any
function json.write(path, value) files.write(path, encode(value, "\n", {}, 1) .. "\n") end

return json
