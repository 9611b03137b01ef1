-- Cuts a Jinja template into tokens, with trim_blocks and lstrip_blocks on.
local fail = require "qhost.fail"
local is_utf8 = require("qhost.text").is_utf8
local limits = require "qhost.jinja.limits"
local strings = require "qhost.jinja.strings"
local without_bom = require("qhost.text").without_bom

local lexer = {}

---@class qhost.jinja.Token
---@field type "text"|"name"|"string"|"integer"|"float"|"symbol"|"eof" delimiters such as {% are symbols
---@field value any
---@field line integer

---@class qhost.jinja.Scanner
---@field source string
---@field position integer
---@field tokens qhost.jinja.Token[]
local Scanner = {}
Scanner.__index = Scanner

local PAIRED_SYMBOLS =
  { ["=="] = true, ["!="] = true, ["<="] = true, [">="] = true, ["//"] = true, ["**"] = true }
local BRACKETS = { ["("] = 1, ["["] = 1, ["{"] = 1, [")"] = -1, ["]"] = -1, ["}"] = -1 }
local HEX_DIGITS = { x = 2, u = 4, U = 8 }
-- stylua: ignore
local ESCAPES = {
  a = "\a", b = "\b", f = "\f", n = "\n", r = "\r", t = "\t", v = "\v",
  ["\\"] = "\\", ["'"] = "'", ['"'] = '"', ["\n"] = "",
}

---Moves on by `size` bytes, and returns them.
---@param size integer
---@return string
function Scanner:take(size)
  local taken = self.source:sub(self.position, self.position + size - 1)
  self.position = self.position + size
  limits.line = limits.line + select(2, taken:gsub("\n", ""))
  return taken
end

---Moves over what `pattern` matches here, and returns it.
---@param pattern string starts with ^
---@return string?
function Scanner:accept(pattern)
  local found = self.source:match(pattern, self.position)
  return found and self:take(#found)
end

function Scanner:skip_spaces()
  while strings.SPACES[self.source:match("^.[\128-\191]*", self.position)] do
    self:accept("^.[\128-\191]*")
  end
end

---@param type string
---@param value any
function Scanner:emit(type, value)
  self.tokens[#self.tokens + 1] = { type = type, value = value, line = limits.line }
end

---What follows a backslash in a string.
---@return string
function Scanner:escape()
  local octal = self:accept("^[0-7][0-7]?[0-7]?")
  if octal then return strings.from_code(tonumber(octal, 8)) end
  local letter = self:take(1)
  if letter == "N" then fail("the escape \\N is not supported") end
  if not HEX_DIGITS[letter] then return ESCAPES[letter] or ("\\" .. letter) end
  local code = tonumber(self:accept("^" .. ("%x"):rep(HEX_DIGITS[letter])) or "110000", 16)
  if code > 0x10FFFF then fail("a bad \\%s escape", letter) end
  return strings.from_code(code)
end

---@param quote string
function Scanner:string(quote)
  local parts, line = {}, limits.line
  while true do
    parts[#parts + 1] = self:accept("^[^\\" .. quote .. "]*")
    local stop = self:take(1)
    if stop == quote then return self:emit("string", table.concat(parts)) end
    if stop == "" then
      limits.line = line
      fail("a string is never closed")
    end
    parts[#parts + 1] = self:escape()
  end
end

function Scanner:number()
  local is_index = self.source:sub(self.position - 1, self.position - 1) == "." -- as in pairs.0.1
  local digits, rest = self:accept("^[%d_]+"), ""
  if not is_index then rest = (self:accept("^%.%d+") or "") .. (self:accept("^[eE][+-]?%d+") or "") end
  self:emit(rest == "" and "integer" or "float", tonumber(((digits .. rest):gsub("_", ""))))
end

---Reads one token of an expression.
---@return integer change in the number of open brackets
function Scanner:code_token()
  local pair = self.source:sub(self.position, self.position + 1)
  if pair:find("^[%a_]") then
    self:emit("name", self:accept("^[%w_]+"))
  elseif pair:find("^%d") then
    self:number()
  elseif pair:find("^['\"]") then
    self:string(self:take(1))
  else
    local symbol = PAIRED_SYMBOLS[pair] and self:take(2) or self:accept("^[-+*/%%~%[%](){}<>=.:|,]")
    if not symbol then fail("unexpected character '%s'", self:accept("^.[\128-\191]*")) end
    self:emit("symbol", symbol)
    return BRACKETS[symbol] or 0
  end
  return 0
end

---Drops the white space that the end of a tag takes with it.
---@param closer string such as "-%}"
function Scanner:trim_after(closer)
  if closer:find("^%-") then
    self:skip_spaces()
  elseif closer == "%}" or closer == "#}" then
    self:accept("^\n")
  end
end

---Reads the inside of {{ }} or {% %}.
---@param opener string
function Scanner:code(opener)
  local closer_pattern = opener == "{{" and "^%-?}}" or "^[-+]?%%}"
  local open_brackets, line = 0, limits.line
  self:emit("symbol", opener)
  while true do
    self:skip_spaces()
    local closer = open_brackets <= 0 and self:accept(closer_pattern)
    if closer then
      self:emit("symbol", closer:sub(-2))
      return self:trim_after(closer)
    end
    if self.position > #self.source then
      limits.line = line
      fail("'%s' is never closed", opener)
    end
    open_brackets = open_brackets + self:code_token()
  end
end

---Reads the text up to the tag at `stop`, less the white space that the tag takes with it.
---@param stop integer
function Scanner:text(stop)
  local starts_line = self.position == 1 or self.source:sub(self.position - 1, self.position - 1) == "\n"
  local kind, sign = self.source:match("^{(.)([-+]?)", stop)
  local text = self:take(stop - self.position)
  if sign == "-" then
    text = strings.strip(text, "right")
  elseif sign == "" and kind ~= "{" then
    local line_start = text:match("^.*\n()") or (starts_line and 1)
    if line_start and strings.strip(text:sub(line_start), "left") == "" then
      text = text:sub(1, line_start - 1)
    end
  end
  if text ~= "" then self:emit("text", text) end
end

function Scanner:comment()
  local stop = self.source:find("[-+]?#}", self.position)
  if not stop then fail("a comment is never closed") end
  self:take(stop - self.position)
  self:trim_after(assert(self:accept("^[-+]?#}")))
end

function Scanner:raw()
  local stop = self.source:find("{%%[-+]?%s*endraw%s*[-+]?%%}", self.position)
  if not stop then fail("'raw' is never closed") end
  self:text(stop --[[@as integer]])
  self:accept("^.-endraw%s*")
  self:trim_after(assert(self:accept("^[-+]?%%}")))
end

function Scanner:tag()
  local opener = self:take(2)
  self:accept("^[-+]")
  if opener == "{#" then return self:comment() end
  local raw = opener == "{%" and self:accept("^%s*raw%s*%-?%%}")
  if not raw then return self:code(opener) end
  if raw:find("-", 1, true) then self:skip_spaces() end
  self:raw()
end

---@param source string
---@return qhost.jinja.Token[]
function lexer.scan(source)
  if #source > limits.SOURCE_BYTES then fail("the template is longer than %d bytes", limits.SOURCE_BYTES) end
  if not is_utf8(source) then fail("the template is not UTF-8") end
  source = without_bom(source):gsub("\r\n?", "\n"):gsub("\n$", "")
  local scanner = setmetatable({ source = source, position = 1, tokens = {} }, Scanner)
  while scanner.position <= #source do
    local tag = source:find("{[{%%#]", scanner.position)
    scanner:text(tag or #source + 1)
    if tag then scanner:tag() end
  end
  scanner:emit("eof", "the end of the template")
  return scanner.tokens
end

return lexer
