-- Whether a completion gives a known answer: its final answer is compared whole with the reference's.
-- Nothing is evaluated or simplified, so 2 + 3 is not 5.
local boxes = require "qhost.answers.boxes"
local expressions = require "qhost.answers.expressions"
local final = require "qhost.answers.final"
local formulas = require "qhost.answers.formulas"
local money = require "qhost.answers.money"
local notation = require "qhost.answers.notation"
local quantity = require "qhost.answers.quantity"
local trim = require("qhost.text").trim
local words = require "qhost.answers.words"

local answers = { after_reasoning = final.after_reasoning, last_between = final.last_between }

local LONGEST_PHRASE = 200 -- bytes of a reference that marks no answer and is still taken as one
local LONGEST_SIGN = 16

---@param text string
---@return string
local function tidy(text) return notation.bare(notation.plain(text)) end

---A marked answer as it is written, with any currency sign that stands before its box.
---@param marked string
---@param before? string
---@return string
local function with_sign(marked, before)
  return (before or ""):sub(-LONGEST_SIGN):gsub("%f[\\$]%$+$", "") .. marked -- a bare $ opens mathematics
end

---Where a completion answers, in plain text.
---@class qhost.answers.Found
---@field expression? string
---@field phrase string the words that it closes with, or all of a box
---@field kind "box"|"statement"|"closing"
---@field source string what the expression was read from, as it is written

---@param text string
---@param wanted string tells whether to look for digits, and how much of the ending matters
---@return qhost.answers.Found
local function find(text, wanted)
  text = text:gsub("\\boxed{%s*}", "") -- a model may echo the empty box of its prompt
  text = final.after_reasoning(text)
  local marked, before, after = final.marked(text)
  local whole = marked and tidy(marked)
  if marked and whole and (before or not whole:find "%a%a" and not whole:find "=") then
    local inside = (whole:find "^%a%a+ %a%a" or whole:find "^%a+:") and expressions.find(whole) -- a sentence
    local given = inside and #inside == 1 and inside[1] or whole
    local widened = before and after and boxes.widen(given, before, after) or given
    local phrase = widened == given and whole or widened
    return { expression = widened, phrase = phrase, kind = "box", source = with_sign(marked, before) }
  end
  text = marked or text
  local stated = final.stated(text)
  local expression, source = stated and expressions.answer_in(stated, true), stated
  if not expression then
    local line = final.last_line(text, wanted:find "%d" and "%d" or "%a")
    line = line == "" and text:sub(-LONGEST_PHRASE) or line -- ½ has no digit
    expression, source = expressions.in_noise(line) or expressions.answer_in(line), line
  end
  local phrase = notation.plain(stated or text:sub(-#wanted - LONGEST_PHRASE))
  return {
    expression = expression,
    phrase = phrase,
    kind = stated and "statement" or "closing",
    source = source,
  }
end

---The final answer that a reference gives, which may be a worked solution. Nil if it can't be told.
---@param reference string
---@return string?
function answers.read(reference)
  local text = trim(final.after_reasoning(reference))
  local marked = final.marked(text)
  local whole = tidy(marked or text)
  if whole == "" or whole:lower() == "nan" or whole:find "^#%u[%u/0]+[!?]?$" then return nil end -- or #DIV/0!
  if marked or quantity.read(whole) then return whole end
  local stated = final.stated(text)
  if stated then
    local said, expression = tidy(stated), expressions.answer_in(stated, true)
    local is_prose = said:find "%f[%a\\]%a%a+ %a%a+ %a" and not words.choice(said)
    return is_prose and expression or said
  end
  local prose = whole:gsub("\\%a+", ""):gsub(" or ", " "):gsub(" and ", " ")
  local is_sentence = (text:find "\n" and not text:find "^[$\\[%s]*\\begin{%amatrix}")
    or (text:find "%.$" and prose:find "%a%a [^ ]+ ")
    or (prose:find "= ?%d" and prose:find "%a%a%a ")
  local closing = is_sentence and expressions.answer_in(final.last_line(text, "%w"))
  if closing then return (formulas.right_side(closing)) end
  return #whole <= LONGEST_PHRASE and whole or nil
end

---A reference's final answer as it is written, for another checker: the marked one, or all of a bare formula.
---@param reference string
---@return string? answer nil for prose, and for math between delimiters
function answers.written(reference)
  local text = trim(final.marked(final.after_reasoning(reference)) or reference)
  local is_prose = text:find "\n" or text:gsub("\\%a+%b{}", ""):gsub("\\%a+", ""):find "%a%a%a+ "
  local is_delimited = text:find "%$.*[^\\]%$" or text:find "\\[([]"
  return not is_prose and not is_delimited and text or nil
end

---What a completion hands in, as it is written: its marked answer, or else all that follows its reasoning.
---@param completion string
---@return string
function answers.submitted(completion)
  local text = final.after_reasoning(completion)
  return trim(final.marked(text) or text)
end

---The prices in the part of a reference that gives its answer.
---@param reference string
---@return qhost.answers.Prices
local function prices_in(reference)
  local text = final.after_reasoning(reference)
  local marked, before = final.marked(text)
  return money.prices(
    marked and with_sign(marked, before) or final.stated(text) or final.last_line(text, "%d")
  )
end

local latest = {} -- a group's samples share a reference

---Whether a completion's final answer is the reference's. That is its last `\boxed{}` or `####` after any
---reasoning, or else its closing statement. The reference may be a worked solution.
---@param completion string
---@param answer string
---@return boolean
function answers.gives_answer(completion, answer)
  if answer ~= latest.answer then
    latest = { answer = answer, wanted = answers.read(answer) or tidy(answer), prices = prices_in(answer) }
  end
  local wanted = latest.wanted
  if wanted == "" then return false end
  local found = find(completion, wanted)
  local prices = { given = money.prices(found.source), wanted = latest.prices }
  local phrase, letter, value = notation.bare(found.phrase), words.choice(wanted)
  if letter and (value == "" or wanted:find "^%(") then -- B, or (B) 12
    local chosen = (found.kind == "closing" and words.chosen or words.choice)(phrase)
    if chosen or value == "" then return chosen == letter or notation.canonical(phrase) == letter:lower() end
    wanted = value
  end
  letter, value = words.choice(phrase)
  if letter and phrase:find "^%(" and formulas.same(value, wanted, prices) then return true end
  if found.expression and formulas.same(found.expression, wanted, prices) then return true end
  if quantity.read(wanted) then return false end
  if found.kind == "statement" then phrase = words.head(phrase) end
  if notation.canonical(phrase) == notation.canonical(wanted) then return true end
  return found.kind ~= "box" and expressions.find(wanted)[1] ~= wanted and words.close(phrase, wanted)
end

---The final answer of a completion, if that is an expression.
---@param completion string
---@return string?
function answers.given(completion)
  local expression = find(completion, "0").expression
  return expression and (formulas.right_side(expression))
end

---The value of a final answer, if it is a number.
---@param answer string?
---@return number?
function answers.number(answer)
  local read = answer and quantity.read(answer)
  return read and read.value
end

return answers
