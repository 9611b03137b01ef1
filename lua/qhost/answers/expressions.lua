-- The mathematical expressions in a sentence, each whole: "so 3/4 of the 2x + 1 cakes" has `3/4` and `2x + 1`.
local notation = require "qhost.answers.notation"
local units = require "qhost.answers.units"

local expressions = {}

---@class qhost.answers.Token
---@field kind "number"|"name"|"command"|"operator"|"bracket"|"word"|"joiner"|"other"
---@field text string
---@field first integer
---@field last integer
---@field spaced boolean whether a space precedes it

local DEPTHS = notation.DEPTHS
local NO_TOKEN = { kind = "other", text = "", spaced = true }

---@param line string
---@param at integer
---@return string kind, string text
local function token_at(line, at)
  local after = line:match("^%.?%d+()", at)
  if after and not (line:find("^%.", at) and line:find("^[%a.]", math.max(at - 1, 1)) and at > 1) then
    while line:find("^[.,:']%d", after) do
      after = line:match("^.%d+()", after)
    end
    after = line:match("^[eE][+-]?%d+()", after) or line:match("^%.()\\[od]", after) or after -- or 0.\overline{3}
    local number = line:sub(at, after - 1)
    return "number", number:find "%." and line:find("^%.%.%.", after) and number .. "..." or number
  end
  local word = line:match("^%a%-%a%a%a+", at)
    or line:match("^%u&%u", at)
    or line:match("^[%a\195][%w'\128-\191\195]*", at) -- or T-shirt
  if word then
    local is_name = #word == 1 or word:find "^x%d" or notation.NAMES[word:match "%a+"]
    local operand = units.OPERATORS[word] and line:match("^ %d[%d,.]*()", at + #word)
    local joins = operand and not (word == "over" and line:find("^ %a%a", operand)) -- $8 over 2 weeks
    return is_name and "name" or joins and "joiner" or "word", word
  end
  local wide = line:match("^[\194-\244][\128-\191]*", at)
  if wide then
    local is_greek = wide:find "^[\206\207]" and not line:find("^[\206\207]", at + #wide)
    is_greek = is_greek and not line:sub(math.max(at - 2, 1), at - 1):find "^[\206\207]"
    local is_sign = wide:find "^\226[\129\130\133\136-\140\168-\171]" -- scripts, fractions, operators, floors
    return is_greek and "name" or is_sign and "command" or "other", wide
  end
  local command = line:match("^\\%a+", at) or line:match("^\\[{}]", at)
  if command then return "command", command end
  local byte = line:sub(at, at)
  if byte == ":" and line:find("^%d : %d", math.max(at - 2, 1)) then return "operator", byte end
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
local function is_math(token) return token.kind ~= "word" and token.kind ~= "joiner" and token.kind ~= "other" end

---Whether `token` goes on with the expression that `before` is the end of.
---@param before qhost.answers.Token
---@param token qhost.answers.Token
---@param following qhost.answers.Token
---@return boolean
local function continues(before, token, following)
  if token.kind == "other" then return false end
  if token.kind == "joiner" or before.kind == "joiner" then return before.kind ~= "word" end
  if token.kind == "word" then
    local touches = not token.spaced and before.kind == "number"
    return touches or (before.kind ~= "operator" and units.follows_number(token.text))
  end
  if token.text:find "^[-/]" and not token.spaced and following.kind == "word" and not following.spaced then
    return false -- $5/day, a 5-year plan
  end
  if not token.spaced or token.kind == "command" or before.kind == "command" then return true end
  if token.kind == "operator" then return token.text ~= "-" or following.kind ~= "word" end
  if token.kind == "number" and before.kind == "word" then -- 2 hours 30 minutes
    local larger, smaller = units.find(before.text), units.find(following.text)
    return larger ~= nil and smaller ~= nil and larger.kind == smaller.kind and larger.size > smaller.size
  end
  if token.kind == "number" then return not before.text:find "^[aAI]$" end
  if token.kind == "name" and before.kind ~= "operator" then
    return not token.text:find "^[aAI]$" or following.text == "^"
  end
  local is_factor = token.text == "(" and following.kind == "name" and not following.text:find "^[aAiI]$"
  return before.kind == "operator" or token.text == "%" or is_factor
end

local HEDGES = notation.set "maybe perhaps possibly else even"
local MAX_LOOK_AHEAD = 16
local MAX_WORDS = 2 -- of a unit, between an alternative and its "or"

---Whether an equation starts at `first`. It is then no item of a list: "Of the 200, 200 / 5 = 40".
---@param tokens qhost.answers.Token[]
---@param first integer
---@return boolean
local function opens_equation(tokens, first)
  for place = first + 1, first + MAX_LOOK_AHEAD do
    local token = tokens[place] or NO_TOKEN
    if token.text == "=" or not is_math(token) then return token.text == "=" end
  end
  return false
end

---Where the next item starts, if the tokens from `index` join two of a list and not two clauses: "1, 2",
---"3 eggs (or maybe 4)".
---@param tokens qhost.answers.Token[]
---@param index integer
---@param has_equals boolean
---@return integer?
local function next_item(tokens, index, has_equals)
  local function at(place) return tokens[place] or NO_TOKEN end
  local place = index
  while place < index + MAX_WORDS and at(place).kind == "word" and at(place).text ~= "or" do
    place = place + 1
  end
  if at(place).text:find "^[,(]$" then place = place + 1 end
  if at(place).text == "or" then
    place = place + (HEDGES[at(place + 1).text] and 2 or 1)
    local item = at(place)
    if item.kind == "number" then return not opens_equation(tokens, place) and place or nil end
    local is_open = item.text == "more" or item.text == "less"
    return (is_open or is_math(item) and not item.text:find "^[aAI]$") and place or nil
  end
  local text = at(index).text
  place = index + (text == "," and at(index + 1).text == "and" and 2 or 1)
  local item, following = at(place), at(place + 1)
  if not is_math(item) or item.text:find "^[aAI(]$" then return nil end
  if text == "to" then return item.kind == "number" and not has_equals and place or nil end
  if text ~= "," and text ~= ";" and text ~= "and" then return nil end
  if has_equals then return item.kind == "name" and following.text == "=" and place or nil end
  return (text == "and" or following.kind ~= "word") and not opens_equation(tokens, place) and place or nil
end

---The last token of the expression that starts at `first`.
---@param tokens qhost.answers.Token[]
---@param first integer
---@param splits_lists? boolean
---@return integer last, integer depth of the brackets that it leaves open
local function extent(tokens, first, splits_lists)
  local last, depth, braces, has_equals = first - 1, 0, 0, false
  while tokens[last + 1] do
    local takes_item = last >= first and braces <= 0 and not splits_lists
    local item = takes_item and next_item(tokens, last + 1, has_equals)
    if item and tokens[last + 1].text == "to" and first > 1 and tokens[first - 1].text == "from" then
      break
    end
    for place = last + 1, (item or 0) - 1 do
      depth, last = depth + (DEPTHS[tokens[place].text] or 0), place
    end
    local token = tokens[last + 1]
    local is_joined = item or last < first or braces > 0
    is_joined = is_joined or (depth > 0 and (token.text == "," or tokens[last].text == ","))
    if not (is_joined or continues(tokens[last], token, tokens[last + 2] or NO_TOKEN)) then break end
    if last >= first and depth + (DEPTHS[token.text] or 0) < 0 then break end
    depth, has_equals = math.max(depth + (DEPTHS[token.text] or 0), 0), has_equals or token.text == "="
    braces = braces + (token.text == "{" and 1 or token.text == "}" and -1 or 0)
    last = last + 1
  end
  return last, depth
end

---Operations in words, as signs.
local SPOKEN = {
  { "%f[%a]negative (%d)", "-%1" },
  { "^minus (%d)", "-%1" },
  { "(%a%a) minus (%d)", "%1 -%2" },
  { "^([%a ]*%a%a%a) %- (%d)", "%1: %2" }, -- a dash after a label
  { "(%d) divided by (%d)", "%1/%2" },
  { "(%d) out of (%d)", "%1 over %2" },
  { "(%d) multiplied by (%d)", "%1*%2" },
  { "(%d) to the power of (%d)", "%1^%2" },
  { "(%d) and a half", "%1 1/2" },
  { "%f[%d]1 (%l+)", { half = "1/2", third = "1/3", quarter = "1/4" } },
  { "(%d) per cent", "%1%%" },
  { ",? or (%l+) ", { about = " = ", approximately = " = ", roughly = " = " } },
  { "([Rr]ound%a* [%d,.]+) to ", "%1 = " },
  { " %- an? (%a%a)", "; %1" }, -- a dash before a remark
}

---What makes the expression after it no answer: a denial, a bound, a function of it, or a label.
local QUALIFIERS = {
  "%f[%a]not $",
  "n't $",
  "not be $",
  "n't be $",
  "%f[%a]more than $",
  "less than $",
  "fewer than $",
  "greater than $",
  "%f[%a]root of $",
  "%f[%a]square of $",
  "%f[%a]half of $",
  "%f[%a]log of $",
  "divided by $",
  "%f[%a]twice $",
  "%f[%a]step $",
}

---@param line string
---@param first integer where an expression starts
---@return string words that belong to it
local function qualifier(line, first)
  local before = line:sub(math.max(first - 16, 1), first - 1):lower()
  for _, pattern in ipairs(QUALIFIERS) do
    local words = before:match(pattern)
    if words then return words end
  end
  local is_term = first > 1 and line:find("^%+ ", first)
    or before:find "%d %a+ $" and line:find("^%- ", first)
  return is_term and "... " or "" -- of a sum that starts with words
end

---The expressions that hold a digit or a LaTeX command, each with any words that qualify it.
---@param line string plain
---@param splits_lists? boolean whether each item of a list without brackets is an expression
---@return string[]
function expressions.find(line, splits_lists)
  line = line:gsub("^[-+*>] ", "") -- a bullet or a quotation
  line = line:gsub("[-=]>", "@"):gsub(" |%f[%z ]", " @") -- arrows, and a table's rules
  line = line:gsub("%f[%w*_][*_]([^*_ ]+)[*_]%f[^%w*_]", "%1") -- italics
  for _, rule in ipairs(SPOKEN) do
    line = line:gsub(rule[1], rule[2])
  end
  local tokens, found, first = tokenize(line), {}, 1
  while tokens[first] do
    local last = first
    if is_math(tokens[first]) and DEPTHS[tokens[first].text] ~= -1 then
      local depth
      last, depth = extent(tokens, first, splits_lists)
      local text = line:sub(tokens[first].first, tokens[last].last)
      if depth > 0 then text = text:gsub("^%(", "") end -- it opens a remark
      if text:find "%d" or text:find "\\%a" then
        found[#found + 1] = qualifier(line, tokens[first].first)
          .. (text:find "%.%.%.$" and text or notation.bare(text))
      end
    end
    first = last + 1
  end
  return found
end

local OPENINGS = notation.set "after at by for if in on over since when with"

---The expression that is set in bold, if that is just one, and no heading.
---@param line string as it is written
---@param found string[] all of its expressions
---@return string?
local function in_bold(line, found)
  local bold = line:match "^[^*]*%*%*([^*:]+)%*%*[^*:]*$"
  bold = bold and not OPENINGS[line:lower():match "^(%a+) %*"] and notation.plain(bold)
  local wanted = bold and bold:find "^%A" and not bold:find "^%d+%. " and expressions.find(bold)[1]
  for _, expression in ipairs(wanted and found or {}) do
    if expression:sub(1, #wanted + 1):gsub(" $", "") == wanted then return expression end
  end
  return nil
end

---The expression with which a sentence answers: the one in bold, or else its last. Remarks in brackets don't
---count. After "the answer is", it is the first instead, unless the sentence works its way to an equation.
---@param line string as it is written
---@param is_stated? boolean
---@return string?
function expressions.answer_in(line, is_stated)
  local text = notation.plain(line)
  local main = text:gsub(" ?%(([^()]*)%)", function(remark)
    local word = remark:match "%f[%a\\]%a%a%a+" or remark:match "^[\227-\237]"
    local is_remark = word and not notation.NAMES[word] and not remark:find "^or "
    return is_remark and " @" or nil
  end)
  local found = expressions.find(main:find "%d" and main or text)
  local opening, last = text:match "^(%a%a+) ", found[#found]
  if is_stated and not opening then return found[1] end
  local bold = #found > 1 and in_bold(line, found)
  if bold or not is_stated or not last or last:find "=" then return bold or last end
  local clause = OPENINGS[opening:lower()] and main:match ", (.*)" -- After 3 days, she has 18.
  return clause and expressions.find(clause)[1] or found[1]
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
