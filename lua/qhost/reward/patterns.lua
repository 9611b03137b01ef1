-- The Lua patterns that users give to reward terms.
local answers = require "qhost.answers"
local fail = require "qhost.fail"

local patterns = {}

---What a regular expression has and a Lua pattern reads as something else, and what to write for it.
local REGEX_SIGNS = {
  { "%.[*+]%?", ".- for the shortest match, or %? for a question mark" },
  { "\\[dDsSwW]%f[%A]", "%d, %s or %w" },
  { "\\\\%a", "one backslash" },
  { "%(%?[:=!<Pis]", "a plain group; there are no flags and no look-ahead" },
  { "%(%w+|%w[%w|]*%)", "a term for each choice, or a function" },
  { "^%^?%w+|%w[%w|]*%$?$", "a term for each choice, or a function" },
  { "[%]+*]{%d+,%d*}", "the item out as often as it is needed" },
  { "%]{%d+}", "the item out as often as it is needed" },
  { "\\{%(?%.[*+]%)?\\}", "braces without a backslash, as in {(.-)}" },
  { "\\b%w+\\b%f[%A]", "%f[%w] before a word and %f[%W] after it" },
  { "[%w%]+]\\%.", "%. for a full stop" },
}

---Refuses a regular expression, which as a pattern would match nothing and score 0 in silence.
---@param caller string
---@param pattern any
function patterns.check(caller, pattern)
  if type(pattern) ~= "string" then error(caller .. ": expected a Lua pattern", 0) end
  local unescaped = pattern:gsub("%%%p", "_")
  for _, sign in ipairs(REGEX_SIGNS) do
    local found = unescaped:match(sign[1])
    if found then
      local text = "%s: '%s' is a regular expression, and this takes a Lua pattern: for '%s' write %s"
      fail(text, caller, pattern, found, sign[2])
    end
  end
end

---The text that a piece of a pattern stands for, if it has nothing special.
---@param piece string?
---@return string?
local function literal(piece)
  if not piece or piece:gsub("%%%p", ""):find "[][%%^$().*+?-]" then return nil end
  return (piece:gsub("%%(%p)", "%1"))
end

local ANY_CONTENT = { ["(.-)"] = true, ["([^}]*)"] = true, ["([^}]+)"] = true, ["([^}]-)"] = true }

---A function that gives what `pattern` last captures in a text. `OPEN(.-)CLOSE` takes linear time, and
---matches braces, so that `\boxed{(.-)}` captures a whole box.
---@param caller string
---@param pattern string
---@return fun(text: string): string?
function patterns.extractor(caller, pattern)
  patterns.check(caller, pattern)
  local before, content, after = pattern:match "^([^(]+)(%b())([^)]+)$"
  local open, close = literal(before), literal(after)
  if open and close and (content == "(.-)" or (ANY_CONTENT[content] and close == "}")) and open ~= close then
    return function(text) return (answers.last_between(text, open, close)) end
  end
  if pattern:find "^%^" then -- gmatch has no anchor
    return function(text) return (text:match(pattern)) end
  end
  return function(text)
    local last
    for found in text:gmatch(pattern) do
      last = found
    end
    return last
  end
end

return patterns
