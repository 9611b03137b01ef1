-- Values as text: Python's str, repr and json.dumps.
local fail = require "qhost.fail"
local limits = require "qhost.jinja.limits"
local strings = require "qhost.jinja.strings"
local values = require "qhost.jinja.values"

local format = {}

local NON_ASCII = "[\194-\244][\128-\191]*"

---The shortest digits that read back as the number, laid out as Python does.
---@param number number
---@return string
local function float_text(number)
  if number ~= number then return "nan" end
  if math.abs(number) == math.huge then return number > 0 and "inf" or "-inf" end
  local decimals = 0
  while tonumber(("%." .. decimals .. "e"):format(number)) ~= number do
    decimals = decimals + 1
  end
  limits.spend(decimals)
  local scientific = ("%." .. decimals .. "e"):format(number)
  local exponent = tonumber(scientific:match("e(.*)"))
  if exponent < -4 or exponent >= 16 then return scientific end
  return ("%." .. math.max(decimals - exponent, 1) .. "f"):format(number)
end

---@class qhost.jinja.Style
---@field words table<any, string> for none, booleans, and the floats that have no digits
---@field quote fun(text: string): string
---@field comma string
---@field colon string
---@field json? boolean
---@field indent? string
---@field sort_keys? boolean

---@type fun(value: any, style: qhost.jinja.Style, margin: string): string
local write

---@param dict qhost.jinja.Dict
---@param style qhost.jinja.Style
---@param margin string
---@return string[]
local function write_entries(dict, style, margin)
  local entries, parts = values.pairs(dict), {}
  if style.sort_keys then table.sort(entries, values.less) end
  for i, entry in ipairs(entries) do
    local key = write(entry[1], style, margin)
    if style.json and type(entry[1]) ~= "string" then key = '"' .. key .. '"' end
    parts[i] = strings.join { key, style.colon, write(entry[2], style, margin) }
  end
  return parts
end

---@param value table a list, tuple or dict
---@param style qhost.jinja.Style
---@param margin string what starts a line at this level: "" without indentation
---@return string
local function write_container(value, style, margin)
  local inner, parts = strings.join { margin, style.indent }, {}
  if value.kind == "dict" then parts = write_entries(value, style, inner) end
  for i, item in ipairs(value) do
    parts[i] = write(item, style, inner)
  end
  local open, close = "[", "]"
  if value.kind == "dict" then
    open, close = "{", "}"
  elseif value.kind == "tuple" and not style.json then
    open, close = "(", #parts == 1 and ",)" or ")"
  end
  if #parts == 0 then return open .. close end
  return strings.join { open, inner, strings.join(parts, style.comma .. inner), margin, close }
end

write = limits.nested(function(value, style, margin)
  local kind = values.kind(value)
  if kind == "string" then
    limits.spend(#value / 4)
    return style.quote(value)
  elseif kind == "integer" then
    if type(value) == "table" then return value.digits end
    return value == 0 and "0" or math.abs(value) < 1e21 and ("%.0f"):format(value) or float_text(value)
  elseif kind == "float" then
    local text = float_text(assert(values.number(value)))
    return style.words[text] or text
  elseif kind == "dict" or values.is_list(value) then
    return write_container(value, style, margin)
  end
  if not style.words[value] then
    fail("can't write a value of type %s%s", kind, style.json and " as JSON" or "")
  end
  return style.words[value]
end)

local ESCAPES = { ["\\"] = "\\\\", ["\n"] = "\\n", ["\r"] = "\\r", ["\t"] = "\\t" }
local JSON_ESCAPES = { ['"'] = '\\"', ["\b"] = "\\b", ["\f"] = "\\f" }

---@param character string
---@return string?
local function python_escape(character)
  limits.spend(1)
  local code = strings.to_code(character)
  local invisible = code == 0xAD or code == 0xFEFF or (code >= 0x200B and code <= 0x200F)
  if code > 0xA0 and not invisible and not strings.SPACES[character] then return nil end
  return ESCAPES[character] or (code < 0x100 and "\\x%02x" or "\\u%04x"):format(code)
end

---@type qhost.jinja.Style
local PYTHON = {
  words = { [true] = "True", [false] = "False", [values.none] = "None", [values.undefined] = "Undefined" },
  comma = ", ",
  colon = ": ",
  quote = function(text)
    local quote = text:find("'") and not text:find('"') and '"' or "'"
    return quote
      .. text:gsub("[%c\\]", python_escape):gsub(NON_ASCII, python_escape):gsub(quote, "\\%0")
      .. quote
  end,
}

---@param value any
---@return string
function format.text(value)
  if type(value) == "string" then return value end
  return value == values.undefined and "" or write(value, PYTHON, "")
end

---@param character string
---@return string
local function json_escape(character)
  limits.spend(1)
  local code = strings.to_code(character)
  if code < 0x10000 then return ESCAPES[character] or JSON_ESCAPES[character] or ("\\u%04x"):format(code) end
  return ("\\u%04x\\u%04x"):format(0xD800 + math.floor((code - 0x10000) / 0x400), 0xDC00 + code % 0x400)
end

-- stylua: ignore
local JSON_WORDS = {
  [true] = "true", [false] = "false", [values.none] = "null",
  nan = "NaN", inf = "Infinity", ["-inf"] = "-Infinity",
}

---@param value any
---@param settings { ascii: boolean, indent: string?, comma: string?, colon: string?, sort_keys: boolean }
---@return string
function format.json(value, settings)
  local function quote(text)
    text = text:gsub('[%z\1-\31"\\]', json_escape)
    if settings.ascii then text = text:gsub("[\127\194-\244][\128-\191]*", json_escape) end
    return '"' .. text .. '"'
  end
  return write(value, {
    json = true,
    words = JSON_WORDS,
    quote = quote,
    indent = settings.indent,
    comma = settings.comma or (settings.indent and "," or ", "),
    colon = settings.colon or ": ",
    sort_keys = settings.sort_keys,
  }, settings.indent and "\n" or "")
end

return format
