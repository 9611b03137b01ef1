-- The operations on UTF-8 text that Lua lacks.
local native = require "qhost.native.tokenizer"

local text = {}

---Takes linear time, unlike `match "^%s*(.-)%s*$"`.
---@param s string
---@return string
function text.trim(s)
  local first = s:find "%S"
  return first and s:match(".*%S", first) or ""
end

---@param s string
---@return string s without a leading byte order mark
function text.without_bom(s) return (s:gsub("^\239\187\191", "")) end

---@param s string
---@return boolean
function text.is_utf8(s) return native.repair(s) == s end

---The first `size` bytes, less a character that the cut would split.
---@param s string
---@param size integer
---@return string
function text.truncate(s, size)
  if #s <= size then return s end
  return (s:sub(1, size + 1):gsub("[^\128-\191]?[\128-\191]?[\128-\191]?[\128-\191]?$", "", 1))
end

---@param a string
---@param b string
---@return integer bytes
function text.common_prefix_size(a, b)
  local size = 0
  while size < #a and a:byte(size + 1) == b:byte(size + 1) do
    size = size + 1
  end
  return size
end

return text
