-- Where a text gives its final answer. Every search here takes linear time.
local notation = require "qhost.answers.notation"

local final = {}

local LONGEST_LEAD = 100 -- bytes of "the answer to ... is"

---The position of each `part` in `text`.
---@param text string
---@param part string
---@return integer[]
local function positions(text, part)
  local found, at = {}, text:find(part, 1, true)
  while at do
    found[#found + 1], at = at, text:find(part, at + #part, true)
  end
  return found
end

---What follows the reasoning: "" if that never ends.
---@param text string
---@return string
function final.after_reasoning(text)
  if text:find("<|channel|>", 1, true) then -- a whole reply in harmony
    text = text:match "^.*<|channel|>final<|message|>(.*)" or ""
    text = text:gsub("<|return|>.*", ""):gsub("<|end|>.*", "")
  end
  for _, tag in ipairs { "think>", "thinking>", "reasoning>" } do
    local ends = positions(text, "</" .. tag)
    if ends[1] then text = text:sub(ends[#ends] + #tag + 2) end
    if text:find("<" .. tag, 1, true) then return "" end
  end
  return text
end

---@param text string
---@param from integer just after an opening brace
---@param limit integer
---@return integer? position of the brace that closes it
local function closing_brace(text, from, limit)
  local depth, at = 1, text:find("[{}\\]", from)
  while at and at < limit do
    local byte = text:sub(at, at)
    depth = depth + (byte == "{" and 1 or byte == "}" and -1 or 0)
    if depth == 0 then return at end
    at = text:find("[{}\\]", at + (byte == "\\" and 2 or 1))
  end
  return nil
end

---What lies between the last `open` that is closed and its `close`. Braces are matched.
---@param text string
---@param open string
---@param close string
---@return string? inside
---@return integer position of `open`, or 0
function final.last_between(text, open, close)
  local starts, limit = positions(text, open), #text + 1
  for i = #starts, 1, -1 do
    local from = starts[i] + #open
    local stop
    if open:find "{$" and close == "}" then
      stop = closing_brace(text, from, limit)
    else
      stop = text:sub(from, limit - 1):find(close, 1, true)
      stop = stop and from + stop - 1
    end
    if stop then return text:sub(from, stop - 1), starts[i] end
    limit = starts[i] -- what is still open there stays open
  end
  return nil, 0
end

---The rest of the last line with `####`, unless that is a Markdown heading, which has words and text below it.
---@param text string
---@return string? answer, integer position
local function after_hashes(text)
  local at = table.remove(positions(text, "####"))
  if not at then return nil, 0 end
  local line, after = text:match("^#+([^\n]*)()", at)
  local is_heading = text:find("%S", after) and line:find "%a%a"
  if is_heading or not line:find "%S" then return nil, 0 end
  return line, at
end

---The last answer that is marked as one: in a box, in answer tags or after `####`.
---@param text string
---@return string? answer
---@return boolean is_whole whether it is only the answer, and can't be a sentence that holds it
function final.marked(text)
  local answer, position, is_whole = nil, 0, false
  local function consider(whole, found, at)
    if at > position then
      answer, position, is_whole = found, at, whole
    end
  end
  for _, box in ipairs { "\\boxed{", "\\boxed {", "\\fbox{" } do
    consider(true, final.last_between(text, box, "}"))
  end
  consider(true, final.last_between(text, "<|begin_of_box|>", "<|end_of_box|>"))
  consider(false, final.last_between(text, "<answer>", "</answer>"))
  consider(false, after_hashes(text))
  return answer, is_whole
end

---The sentence after the last "answer is" or "Answer:", in plain text. It doesn't count if it opens with words
---and more working follows.
---@param text string
---@return string?
function final.stated(text)
  local lower = text:lower()
  local from
  for _, at in ipairs(positions(lower, "answer")) do
    local near = lower:sub(at, at + LONGEST_LEAD)
    local after = near:match "^answer[* ]*[:=]()"
      or near:match "^answer[* ]* is%f[%A][* ]*:?()"
      or near:match "^answer to [%a' ]- is%f[%A][* ]*:?()"
    from = after and at + after - 1 or from
  end
  local start = from and text:find("[^%s*]", from)
  if not start then return nil end
  local opened = text:match("^\\%[%s+()", start) or text:match("^%$%$%s+()", start) -- display math
  local line, after = text:match("^([^\n]*)()", opened or start)
  line = notation.plain(line)
  local stop = line:find "[.!?] "
  local has_more = text:find("%d", after) or (stop and line:find("%d", stop))
  if has_more and line:find "^%a+%A+%a+%A+%a" then return nil end
  return line:sub(1, (stop or 0) - 1)
end

---The last line in which `pattern`, a class of characters, is found.
---@param text string
---@param pattern string
---@return string
function final.last_line(text, pattern)
  local at = text:match("^.*()" .. pattern)
  if not at then return "" end
  return text:match("^[^\n]*", text:sub(1, at):match "^.*\n()" or 1)
end

return final
