-- Plain Lua data to and from what JSON can hold, without loss.
local fail = require "qhost.fail"
local is_utf8 = require("qhost.text").is_utf8
local json = require "qhost.json"

local plain = {}

local MAX_DEPTH = 200

---@param bytes string
---@return string
local function to_hex(bytes)
  return (bytes:gsub(".", function(byte) return ("%02x"):format(byte:byte()) end))
end

---@param hex string
---@return string
local function from_hex(hex)
  return (hex:gsub("%x%x", function(pair) return string.char(tonumber(pair, 16)) end))
end

---@param value any
---@return boolean
local function is_text(value)
  return type(value) == "string" and not value:find("\0", 1, true) and is_utf8(value)
end

---Whether the table is a list, or has only keys that JSON has and that `unpack` won't take for a tag.
---@param value table
---@return boolean
local function fits_json(value)
  if not json.is_object(value) then return true end
  for key in pairs(value) do
    if not is_text(key) or key:byte() == ("$"):byte() then return false end
  end
  return true
end

---@param value any
---@param depth integer
---@return any
local function pack(value, depth)
  local kind = type(value)
  if kind == "number" then
    return math.abs(value) <= 2 ^ 53 and value or { ["$number"] = ("%.17g"):format(value) }
  end
  if kind == "string" then return is_text(value) and value or { ["$bytes"] = to_hex(value) } end
  if kind == "boolean" or kind == "nil" or value == json.null then return value end
  if kind ~= "table" then fail("it holds a %s, which isn't plain data", kind) end
  if depth > MAX_DEPTH then fail("it contains itself, or is nested over %d deep", MAX_DEPTH) end
  local copy, as_it_is = {}, fits_json(value)
  for key, item in pairs(value) do
    if as_it_is then
      copy[key] = pack(item, depth + 1)
    else
      copy[#copy + 1] = { pack(key, depth + 1), pack(item, depth + 1) }
    end
  end
  return as_it_is and copy or { ["$pairs"] = copy }
end

---A copy in which what JSON lacks is tagged: { ["$number"] = "inf" }, "$bytes" in hexadecimal, and "$pairs".
---@param value any
---@return any
function plain.pack(value) return pack(value, 1) end

---@param is_sound any
---@param tag string
local function check_tag(is_sound, tag)
  if not is_sound then fail("a value tagged %s is garbled", tag) end
end

---@param value any
---@return any
function plain.unpack(value)
  if type(value) ~= "table" then return value end
  local number, bytes, entries = value["$number"], value["$bytes"], value["$pairs"]
  if number then
    check_tag(tonumber(number), "$number")
    return tonumber(number)
  end
  if bytes then
    check_tag(type(bytes) == "string", "$bytes")
    return from_hex(bytes)
  end
  local copy = {}
  if entries then
    check_tag(type(entries) == "table", "$pairs")
    for _, pair in ipairs(entries) do
      check_tag(type(pair) == "table" and #pair == 2, "$pairs")
      local key = plain.unpack(pair[1])
      check_tag(key == key, "$pairs")
      copy[key] = plain.unpack(pair[2])
    end
  else
    for key, item in pairs(value) do
      copy[key] = plain.unpack(item)
    end
  end
  return copy
end

---Gives the tables in `saved` the metatables of those at the same places in `like`.
---@param saved table
---@param like table
local function lend_metatables(saved, like)
  for key, item in pairs(saved) do
    local other = rawget(like, key)
    if type(item) == "table" and type(other) == "table" then
      lend_metatables(item, other)
      setmetatable(item, getmetatable(other))
    end
  end
end

---Replaces the contents of `object`. An object inside it, such as a generator, keeps its methods.
---@param object table
---@param saved table
function plain.restore(object, saved)
  lend_metatables(saved, object)
  for key in pairs(object) do
    object[key] = nil
  end
  for key, value in pairs(saved) do
    rawset(object, key, value)
  end
end

return plain
