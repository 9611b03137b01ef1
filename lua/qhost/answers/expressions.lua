-- The mathematical expressions in a sentence, each whole: "so 3/4 of the 2x + 1 cakes" has `3/4` and `2x + 1`.
local notation = require "qhost.answers.notation"
local quantity = require "qhost.answers.quantity"

local expressions = {}

---@class qhost.answers.Token
---@field kind "number"|"name"|"command"|"operator"|"bracket"|"word"|"other"
---@field text string
---@field first integer
---@field last integer
---@field spaced boolean whether a space precedes it

local FUNCTIONS = { sqrt = true, pi = true, sin = true, cos = true, tan = true, log = true, ln = true }
local NO_TOKEN = { kind = "other", text = "", spaced = true }

---@param line string
---@param at integer
---@return string kind, string text
local function token_at(line, at)
  local after = line:match("^%.?%d+()", at)
  if after and not (line:find("^%.", at) and line:find("^[%a.]", math.max(at - 1, 1)) and at > 1) then
    while line:find("^[.,:]%d", after) do
      after = line:match("^.%d+()", after)
    end
    return "number", line:sub(at, (line:match("^[eE][+-]?%d+()", after) or after) - 1)
  end
  local word = line:match("^%a[%w']*", at)
  if word then
    return (#word == 1 or word:find "^x%d" or FUNCTIONS[word:match "%a+"]) and "name" or "word", word
  end
  local command = line:match("^\\%a+", at) or line:match("^\\[{}]", at)
  if command then return "command", command end
  local byte = line:sub(at, at)
  return byte:find "[-+*/^=<>_]" and "operator" or byte:find "[][(){}|%%]" and "bracket" or "other", byte
end

---@param line string plain
---@return qhost.answers.Token[]
local function tokenize(line)
  local tokens, at = {}, 1
  while at <= #line do
    local spaced = line:byte(at) == 32
    if spaced then at = at + 1 end
    local kind, text = token_at(line, at)
    tokens[#tokens + 1] = { kind = kind, text = text, first = at, last = at + #text - 1, spaced = spaced }
    at = at + #text
  end
  return tokens
end

---@param token qhost.answers.Token
---@return boolean
local function is_math(token) return token.kind ~= "word" and token.kind ~= "other" end

---Whether `token` goes on with the expression that `before` is the end of.
---@param before qhost.answers.Token
---@param token qhost.answers.Token
---@param following qhost.answers.Token
---@return boolean
local function continues(before, token, following)
  if token.kind == "other" then return false end
  if token.kind == "word" then
    local touches = not token.spaced and before.kind == "number"
    return touches or (before.kind ~= "operator" and quantity.follows_number(token.text))
  end
  if token.text:find "^[-/]" and not token.spaced and following.kind == "word" and not following.spaced then
    return false -- $5/day, a 5-year plan
  end
  if not token.spaced or token.kind == "command" or before.kind == "command" then return true end
  if token.kind == "operator" then return token.text ~= "-" or following.kind ~= "word" end
  if token.kind == "number" then return before.kind ~= "word" and not before.text:find "^[aAI]$" end
  if token.kind == "name" and before.kind ~= "operator" then
    return FUNCTIONS[token.text] or not token.text:find "^[aAI]$"
  end
  return before.kind == "operator" or token.text == "%"
end

---Whether the token at `index` joins two items of a list, as in "3 or 4" and "1, 2", and not two clauses.
---@param tokens qhost.answers.Token[]
---@param index integer
---@param has_equals boolean
---@return boolean
local function joins_list(tokens, index, has_equals)
  local text, item, following =
    tokens[index].text, tokens[index + 1] or NO_TOKEN, tokens[index + 2] or NO_TOKEN
  if not is_math(item) or item.text:find "^[aAI(]$" then return false end
  if text == "or" then return true end
  if text ~= "," and text ~= "and" then return false end
  if has_equals then return item.kind == "name" and following.text == "=" end
  return text == "and" or following.kind ~= "word"
end

local DEPTHS = { ["{"] = 1, ["("] = 1, ["["] = 1, ["}"] = -1, [")"] = -1, ["]"] = -1 }

---The last token of the expression that starts at `first`.
---@param tokens qhost.answers.Token[]
---@param first integer
---@return integer last, integer depth of the brackets that it leaves open
local function extent(tokens, first)
  local last, depth, braces, has_equals = first - 1, 0, 0, false
  while tokens[last + 1] do
    local token = tokens[last + 1]
    local in_list = last >= first
      and ((depth > 0 and token.text == ",") or joins_list(tokens, last + 1, has_equals))
    local is_joined = last < first or in_list or braces > 0 or tokens[last].text:find "^,$"
    is_joined = is_joined or tokens[last].text == "or" or tokens[last].text == "and"
    if not (is_joined or continues(tokens[last], token, tokens[last + 2] or NO_TOKEN)) then break end
    if last >= first and depth + (DEPTHS[token.text] or 0) < 0 then break end
    depth, has_equals = math.max(depth + (DEPTHS[token.text] or 0), 0), has_equals or token.text == "="
    braces = braces + (token.text == "{" and 1 or token.text == "}" and -1 or 0)
    last = last + 1
  end
  return last, depth
end

---The expressions that hold a digit or a LaTeX command. One that follows "not" keeps that word.
---@param line string plain
---@return string[]
function expressions.find(line)
  line = line:gsub("^[-*>] ", "") -- a bullet or a quotation
  line = line:gsub("[-=]>", ";"):gsub(" |%f[%z ]", " ;") -- arrows, and a table's rules
  local tokens, found, first = tokenize(line), {}, 1
  while tokens[first] do
    local last = first
    if is_math(tokens[first]) and DEPTHS[tokens[first].text] ~= -1 then
      local depth
      last, depth = extent(tokens, first)
      local text = line:sub(tokens[first].first, tokens[last].last)
      if depth > 0 then text = text:gsub("^%(", "") end -- it opens a remark
      if text:find "%d" or text:find "\\%a" then
        local is_denied = first > 1 and tokens[first - 1].text == "not"
        found[#found + 1] = (is_denied and "not " or "") .. notation.bare(text)
      end
    end
    first = last + 1
  end
  return found
end

---The last number of a line that is mostly noise, as an untrained model writes. There the bytes beside a number
---are no variables or operators, so it is part of an expression only with another number.
---@param line string
---@return string? number nil for any other line
function expressions.in_noise(line)
  local _, undecodable = line:gsub("\239\191\189", "")
  local _, words = line:gsub("%a ", "")
  if undecodable < 2 or undecodable <= words or line:find "\\%a%a%a" then return nil end
  local start, number
  for at, found in line:gsub("([%w)])%-", "%1\0"):gmatch "()(%-?%d*%.?%d+)" do
    start, number = at, found
  end
  local before = start and line:sub(math.max(start - 4, 1), start - 1)
  return before and not before:find "%d ?[-+*/^,:] ?$" and number or nil
end

return expressions
