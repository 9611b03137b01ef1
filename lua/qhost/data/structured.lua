-- Lists and objects that an export holds as text: in JSON, or as Python prints them, which is how pandas
-- writes them into a CSV file.
local fail = require "qhost.fail"
local json = require "qhost.json"
local strings = require "qhost.jinja.strings"

local structured = {}

local WORDS = { None = "null", True = "true", False = "false" }
local ESCAPES = { n = "\n", r = "\r", t = "\t" }
local HEX_DIGITS = { x = 2, u = 4, U = 8 }

---@param text string
---@param start integer of the opening quote
---@return string value, integer after
local function python_string(text, start)
  local parts, at, stops = {}, start + 1, "[\\" .. text:sub(start, start) .. "]"
  while true do
    local stop = text:find(stops, at) or fail "a string isn't closed"
    parts[#parts + 1] = text:sub(at, stop - 1)
    if text:sub(stop, stop) ~= "\\" then return table.concat(parts), stop + 1 end
    local letter = text:sub(stop + 1, stop + 1)
    at = stop + 2 + (HEX_DIGITS[letter] or 0)
    local code = HEX_DIGITS[letter] and tonumber(text:sub(stop + 2, at - 1), 16)
    parts[#parts + 1] = code and strings.from_code(code) or ESCAPES[letter] or letter
  end
end

---@param text string
---@return any
local function decode_python(text)
  local parts, at = {}, 1
  while at <= #text do
    local quote = text:find("['\"]", at) or #text + 1
    -- NumPy puts no comma between an array's items.
    parts[#parts + 1] = text:sub(at, quote - 1):gsub("%a+", WORDS):gsub("}%s+{", "},{")
    if quote > #text then break end
    local value
    value, at = python_string(text, quote)
    parts[#parts + 1] = json.encode(value)
  end
  return json.decode(table.concat(parts))
end

---A line of JSON with null for each NaN, which is how Python writes the values that pandas lacks.
---@param text string
---@return string
function structured.without_nan(text)
  if not text:find("NaN", 1, true) then return text end
  local escaped = text:gsub('\\[\\"]', { ["\\\\"] = "\\u005c", ['\\"'] = "\\u0022" }) -- so quotes come in pairs
  return (
    escaped:gsub(
      '([^"]*)("?[^"]*"?)',
      function(outside, quoted) return outside:gsub("NaN", "null") .. quoted end
    )
  )
end

---The list or object that `text` spells, or nil and why it is none.
---@param text string
---@return table? value, string? failure
function structured.decode(text)
  local is_json, value = pcall(json.decode, text)
  if is_json then return value end
  local is_python, other = pcall(decode_python, text)
  if is_python then return other end
  return nil, value
end

---`value` itself, unless it is text that opens as a list or an object does.
---@param value any
---@param label string names it in a message
---@return any
function structured.value(value, label)
  if type(value) ~= "string" or not value:find "^%s*[%[{]" then return value end
  local decoded, failure = structured.decode(value)
  return decoded or fail("%s is %s", label, failure)
end

return structured
