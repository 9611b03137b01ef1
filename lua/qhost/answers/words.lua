-- Answers that are words, or the letter of a choice.
local notation = require "qhost.answers.notation"
local trim = require("qhost.text").trim

local words = {}

local CHOICES = { "^%(([A-J])%)(.*)", "^([A-J])[.:)](.*)", "^([A-J]) %- (.*)", "^([A-J])(%s*)$" }
local REASONS = { "^because ", "^since ", "^which ", "^is correct", "^is right", "^is the " }
local DENIED = { "^is wrong", "^is incorrect", "^is not ", "^isn't " }
local OTHER_CHOICE = {
  "%f[%w(]%(?[A-J]%)",
  "^[%p ]*[A-J]%p*$",
  " [A-J]%. ",
  "^%p? ?or ",
  "%f[%a]or %(?[A-J]%f[%A]",
  "^and [A-J]%f[%A]",
}

---@param text string
---@param patterns string[]
---@return boolean
local function has_any(text, patterns)
  for _, pattern in ipairs(patterns) do
    if text:find(pattern) then return true end
  end
  return false
end

---The one choice that `text` opens with, as in "(B) Paris" or "option B, because".
---@param text string plain
---@return string? letter
---@return string rest
function words.choice(text)
  text = text:gsub("^[Oo]ption ", ""):gsub("^[Cc]hoice ", "")
  local letter, rest = text:match "^([A-J]),? (.*)"
  if not (letter and has_any(rest, REASONS)) then letter = nil end
  for _, pattern in ipairs(CHOICES) do
    if letter then break end
    letter, rest = text:match(pattern)
  end
  rest = letter and trim(rest) or ""
  return not (has_any(rest, OTHER_CHOICE) or has_any(rest, DENIED)) and letter or nil, rest
end

---The choice that a closing sentence makes: "B. Paris", "Option B is correct", "The right one is (B) Paris".
---@param sentence string plain
---@return string? letter
function words.chosen(sentence)
  local named = sentence:match "^.* is:? (%(?[A-J]%f[%A].*)$"
  local letter = words.choice(named or sentence:match "^%a+, ([Oo]ption .*)" or sentence)
  local last = sentence:match "%l%l:? %(?([A-J])%)?$"
  return letter or last and words.close(sentence, last) and last or nil
end

local DENIALS = notation.set "not isn't never or nor and plus minus times over"
local OPENERS = notation.set "so therefore thus hence well then overall finally actually ok okay"

---Whether what comes before an answer's words makes them one of several, part of a formula, or what is denied.
---@param before string in lower case, without space at its end
---@param is_formula boolean
---@return boolean
local function disqualifies(before, is_formula)
  before = before:sub(-80):gsub("[%s\"'*_([]+$", "")
  local word = before:match "[%a'\\]*$"
  if DENIALS[word] or before:find "[+/^]$" or before:find "%S%-$" then return true end
  local item = before:match "^(%a+),$" or before:match ", (%a+),$" or before:match " is (%a+),$"
  if item then return not OPENERS[item] end
  return is_formula
    and (#word == 1 or word:find "\\" or notation.NAMES[word] or before:find "[-%d)}<>]$") ~= nil
end

---Whether a phrase ends with the answer's words.
---@param phrase string plain
---@param wanted string
---@return boolean
function words.close(phrase, wanted)
  local is_formula = wanted:find "^%a$" ~= nil or wanted:find "%w ?[-+*/^] ?%a%f[%A]" ~= nil
  phrase = notation.lower(phrase):gsub("是", "%0 "):gsub("为", "%0 ") -- Chinese puts no space after "is"
  wanted = notation.lower(wanted):gsub("是", "%0 "):gsub("为", "%0 ")
  if is_formula then
    phrase, wanted = phrase:gsub(" ?([-+*/^]) ?", "%1"), wanted:gsub(" ?([-+*/^]) ?", "%1")
  end
  local at = #phrase
  local function skip(class)
    while at > 0 and phrase:find(class, at) do
      at = at - 1
    end
  end
  local gap = wanted:find "%p" and "^ " or "^[%s%p]" -- in "C++", punctuation matters
  skip(gap == "^ " and "^[ .!]" or gap)
  local parts = {}
  for part in wanted:gsub("[.!]$", ""):gmatch "%S+" do
    parts[#parts + 1] = part
  end
  for i = #parts, 1, -1 do
    if i < #parts then skip(gap) end
    if #parts[i] > at or phrase:sub(at - #parts[i] + 1, at) ~= parts[i] then return false end
    at = at - #parts[i]
    if at > 0 and phrase:find("^[%w\128-\255]", at) then return false end
  end
  return parts[1] ~= nil and not disqualifies(phrase:sub(1, at), is_formula)
end

---The answer that a statement opens with, before it goes on to explain: "Paris, of course".
---@param statement string plain
---@return string
function words.head(statement)
  local at, word = statement:match "(),? (because) "
  if not at then
    at, word = statement:match "^[^,]+(), (%l+) %a"
  end
  local is_hedged = not at or DENIALS[word] and word ~= "not" or statement:find " or " or word == "maybe"
  return is_hedged and statement or statement:sub(1, at - 1)
end

return words
