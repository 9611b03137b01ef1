-- Python's operations on strings, over valid UTF-8.
local fail = require "qhost.fail"
local limits = require "qhost.jinja.limits"
local native = require "qhost.native.tokenizer"

local strings = {}

local CHARACTER = "[^\128-\191][\128-\191]*"

---@param code integer
---@return string
function strings.from_code(code)
  if code < 0x80 then return string.char(code) end
  local tail, lead_room = "", 0x40
  while code >= lead_room do
    tail, code, lead_room = string.char(0x80 + code % 0x40) .. tail, math.floor(code / 0x40), lead_room / 2
  end
  return native.repair(string.char(0x100 - 2 * lead_room + code) .. tail)
end

---@param character string
---@return integer
function strings.to_code(character)
  if #character == 1 then return character:byte() end
  local code = character:byte() % 2 ^ (7 - #character)
  for i = 2, #character do
    code = code * 0x40 + character:byte(i) % 0x40
  end
  return code
end

---What str.isspace accepts.
---@type table<string, true>
strings.SPACES = {}
-- stylua: ignore
for _, range in ipairs {
  { 0x09, 0x0D }, { 0x1C, 0x20 }, { 0x85 }, { 0xA0 }, { 0x1680 }, { 0x2000, 0x200A }, { 0x2028, 0x2029 },
  { 0x202F }, { 0x205F }, { 0x3000 },
} do
  for code = range[1], range[2] or range[1] do
    strings.SPACES[strings.from_code(code)] = true
  end
end

---@param text string
---@return string[]
function strings.characters(text)
  limits.spend(#text)
  local characters = {}
  for character in text:gmatch(CHARACTER) do
    characters[#characters + 1] = character
  end
  return characters
end

---@param text string
---@return integer
function strings.length(text) return #text:gsub("[\128-\191]+", "") end

---@param parts string[]
---@param separator? string
---@return string
function strings.join(parts, separator)
  local size = #(separator or "") * math.max(#parts - 1, 0)
  for _, part in ipairs(parts) do
    size = size + #part
  end
  limits.spend(#parts)
  limits.spend_text(size)
  return table.concat(parts, separator)
end

---@param text string
---@param count number
---@return string
function strings.times(text, count)
  if text == "" or count < 1 then return "" end
  limits.spend_text(#text * count)
  return text:rep(count)
end

---@param text string
---@param sides "left"|"right"|"both"
---@param characters? string white space by default
---@return string
function strings.strip(text, sides, characters)
  local unwanted = characters and {} or strings.SPACES
  for _, character in ipairs(strings.characters(characters or "")) do
    unwanted[character] = true
  end
  local first, last = 1, #text
  while sides ~= "right" and first <= last do
    local character = text:match(CHARACTER, first)
    if not unwanted[character] then break end
    first = first + #character
  end
  for start = last, sides == "left" and last + 1 or first, -1 do
    local byte = text:byte(start)
    if byte < 0x80 or byte > 0xBF then
      if not unwanted[text:sub(start, last)] then break end
      last = start - 1
    end
  end
  limits.spend(#text - (last - first + 1))
  return text:sub(first, last)
end

---@param text string
---@param most number
---@return string[]
local function split_at_spaces(text, most)
  local parts, start, position = {}, nil, 1
  for _, character in ipairs(strings.characters(text)) do
    if not strings.SPACES[character] then
      start = start or position
    elseif start and #parts ~= most then
      parts[#parts + 1], start = text:sub(start, position - 1), nil
    end
    position = position + #character
  end
  parts[#parts + 1] = start and text:sub(start)
  return parts
end

---@param text string
---@param separator? string runs of white space by default
---@param most? number of cuts; negative for no limit
---@return string[]
function strings.split(text, separator, most)
  if not separator then return split_at_spaces(text, most or -1) end
  if separator == "" then fail("the separator is empty") end
  local parts, start = {}, 1
  while #parts ~= most do
    local found = native.search(text, separator, start)
    if not found then break end
    limits.spend(1)
    parts[#parts + 1], start = text:sub(start, found - 1), found + #separator
  end
  parts[#parts + 1] = text:sub(start)
  return parts
end

---@param text string
---@param old string
---@param new string
---@param most? number
---@return string
function strings.replace(text, old, new, most) return strings.join(strings.split(text, old, most), new) end

local LINE_BREAKS =
  { "\r\n", "\r", "\v", "\f", "\28", "\29", "\30", "\194\133", "\226\128\168", "\226\128\169" }

---@param text string
---@return string[]
function strings.lines(text)
  for _, line_break in ipairs(LINE_BREAKS) do
    text = strings.replace(text, line_break, "\n")
  end
  local lines = strings.split(text, "\n")
  if lines[#lines] == "" then lines[#lines] = nil end
  return lines
end

---@param text string
---@return string
function strings.upper(text) return native.change_case(strings.replace(text, "ß", "SS"), true) end

---@param text string
---@return string
function strings.lower(text) return native.change_case(text, false) end

---@param text string
---@return string
function strings.capitalize(text)
  local first = text:match(CHARACTER) or ""
  return strings.upper(first) .. strings.lower(text:sub(#first + 1))
end

---@param text string
---@param in_word fun(character: string): boolean
---@return string
function strings.title(text, in_word)
  local characters, continues = strings.characters(text), false
  limits.spend(8 * #characters)
  for i, character in ipairs(characters) do
    characters[i] = continues and strings.lower(character) or strings.upper(character)
    continues = in_word(character)
  end
  return table.concat(characters)
end

return strings
