-- Whether a completion gives a known answer: its final answer is compared whole with the reference's.
-- Nothing is evaluated or simplified, so 2 + 3 is not 5.
local expressions = require "qhost.answers.expressions"
local final = require "qhost.answers.final"
local notation = require "qhost.answers.notation"
local quantity = require "qhost.answers.quantity"

local answers =
  { after_reasoning = final.after_reasoning, last_between = final.last_between, trim = notation.trim }

local LONGEST_PHRASE = 200 -- bytes of a reference that marks no answer and is still taken as one

---@param text string
---@return string
local function tidy(text) return notation.bare(notation.plain(text)) end

---What an equation comes to: `5` for `x = 2 + 3 = 5`. A list of equations stays whole.
---@param text string plain
---@return string
local function right_side(text)
  local left, right = text:match "^(.*)=(.*)$"
  if not left then return text end
  left = left:gsub("%f[%D],%d%d%d", ""):gsub("%([^()]*%)", "")
  if left:find "," or left:find " or " or left:find " and " or left:find "^not " then return text end
  return notation.trim(right)
end

---The final answer of a completion, in plain text.
---@param text string
---@param wanted string tells whether to look for digits, and how much of the ending matters
---@return string? expression
---@return string phrase the words that the text closes with
---@return boolean? is_whole whether all of `phrase` is the answer
local function find(text, wanted)
  text = text:gsub("\\boxed{%s*}", "") -- a model may echo the empty box of its prompt
  text = final.after_reasoning(text)
  local marked, is_whole = final.marked(text)
  if is_whole then
    return tidy(marked --[[@as string]]), "", true
  end
  text = marked or text
  local stated = final.stated(text)
  local phrase = stated or notation.plain(text:sub(-#wanted - LONGEST_PHRASE))
  local expression = stated and expressions.find(stated)[1]
  if not expression then
    local line = final.last_line(text, wanted:find "%d" and "%d" or "%a")
    expression = expressions.in_noise(line) or table.remove(expressions.find(notation.plain(line)))
  end
  return expression, phrase
end

---The final answer that a reference gives, which may be a worked solution. Nil if it can't be told.
---@param reference string
---@return string?
function answers.read(reference)
  local text = notation.trim(final.after_reasoning(reference))
  local marked = final.marked(text)
  local whole = tidy(marked or text)
  if whole == "" then return nil end
  local is_sentence = text:find "\n"
    or (text:find "%.$" and whole:find "%a%a [^ ]+ ")
    or whole:find "%a%a .*= ?%d"
  if marked or quantity.read(whole) then return whole end
  local stated = final.stated(text)
  if stated then return notation.bare(stated) end
  local closing = is_sentence and table.remove(expressions.find(notation.plain(final.last_line(text, "%w"))))
  if closing then return right_side(closing) end
  return #whole <= LONGEST_PHRASE and whole or nil
end

---A reference's final answer as it is written, for another checker: the marked one, or all of a bare formula.
---@param reference string
---@return string? answer nil for prose, and for math between delimiters
function answers.written(reference)
  local text = notation.trim(final.marked(final.after_reasoning(reference)) or reference)
  local is_prose = text:find "\n" or text:gsub("\\%a+%b{}", ""):gsub("\\%a+", ""):find "%a%a%a+ "
  local is_delimited = text:find "%$.*[^\\]%$" or text:find "\\[([]"
  return not is_prose and not is_delimited and text or nil
end

---What a completion hands in, as it is written: its marked answer, or else all that follows its reasoning.
---@param completion string
---@return string
function answers.submitted(completion)
  local text = final.after_reasoning(completion)
  return notation.trim(final.marked(text) or text)
end

---@param given string plain
---@param wanted string plain
---@return boolean
local function same(given, wanted)
  if notation.canonical(given) == notation.canonical(wanted) then return true end
  local name, value = wanted:match "^(%a) ?= ?([^=]+)$"
  if name and given:find "=" and not given:find("^" .. name .. " ?=") then return false end
  given, wanted = right_side(given), value or wanted
  local a, b = quantity.read(given), quantity.read(wanted)
  if a and b then return quantity.equal(a, b) end
  return notation.canonical(given) == notation.canonical(wanted)
end

---The words of `text` in lower case, each after one space.
---@param text string
---@param keep_punctuation boolean
---@return string
local function words_of(text, keep_punctuation)
  text = text:lower():gsub("是", "%0 "):gsub("为", "%0 ") -- Chinese puts no space after "is"
  return ((" " .. text):gsub(keep_punctuation and "%s+" or "[%s%p]+", " "):gsub("[.!]? ?$", ""))
end

---Whether a phrase ends with the answer's words, and not as one of several or as what it denies.
---@param phrase string
---@param wanted string
---@return boolean
local function ends_with(phrase, wanted)
  local has_punctuation = wanted:find "%p" ~= nil -- as in "C++", where it matters
  local words, ending = words_of(phrase, has_punctuation), words_of(wanted, has_punctuation)
  if ending == "" or words:sub(-#ending) ~= ending then return false end
  local before = words:sub(1, -#ending - 1):sub(-4)
  return not (before:find " not$" or before:find " or$" or before:find "[-+*/^]$")
end

---Whether a completion's final answer is the reference's. That is its last `\boxed{}` or `####` after any
---reasoning, or else its closing statement. The reference may be a worked solution.
---@param completion string
---@param answer string
---@return boolean
function answers.gives_answer(completion, answer)
  local wanted = answers.read(answer) or tidy(answer)
  if wanted == "" then return false end
  local expression, phrase, is_whole = find(completion, wanted)
  if expression and same(expression, wanted) then return true end
  if is_whole or quantity.read(wanted) then return false end
  if notation.canonical(notation.bare(phrase)) == notation.canonical(wanted) then return true end
  if wanted:find "^%a$" and phrase:find("^%(?" .. wanted .. "%) [^()]*$") then return true end -- (B) Paris
  return expressions.find(wanted)[1] ~= wanted and ends_with(phrase, wanted)
end

---The final answer of a completion, if that is an expression.
---@param completion string
---@return string?
function answers.given(completion)
  local expression = find(completion, "0")
  return expression and right_side(expression)
end

---The value of a final answer, if it is a number.
---@param answer string?
---@return number?
function answers.number(answer)
  local read = answer and quantity.read(answer)
  return read and read.value
end

return answers
