-- Where a text gives its final answer. Every search here takes linear time.
local notation = require "qhost.answers.notation"
local quantity = require "qhost.answers.quantity"

local final = {}

local LONGEST_LEAD = 100 -- bytes of "the answer to ... is"
local OPEN_BOX, CLOSE_BOX = "<|begin_of_box|>", "<|end_of_box|>"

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

---What opens and what closes reasoning, in lower case.
local REASONING = {
  { "<think>", "</think>" },
  { "<thinking>", "</thinking>" },
  { "<reasoning>", "</reasoning>" },
  { "<seed:think>", "</seed:think>" },
  { "[think]", "[/think]" },
  { "◁think▷", "◁/think▷" },
  { "<|begin_of_thought|>", "<|end_of_thought|>" },
  { "<|channel|>", "<|channel|>final<|message|>" },
}

---What follows the reasoning: "" if that never ends.
---@param text string
---@return string
function final.after_reasoning(text)
  local lower, from = text:lower(), 1
  for _, tags in ipairs(REASONING) do
    local last = table.remove(positions(lower, tags[2]))
    if last then from = math.max(from, last + #tags[2]) end
  end
  for _, tags in ipairs(REASONING) do
    if lower:find(tags[1], from, true) then return "" end
  end
  return (text:sub(from):gsub("<|return|>.*", ""):gsub("<|end|>.*", "")) -- which close a channel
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

---The boxes that are closed, less those inside another.
---@param text string
---@return { first: integer, last: integer, inside: integer }[]
local function boxes_in(text)
  local starts = {}
  for _, command in ipairs { "\\boxed{", "\\boxed {", "\\fbox{", "\\framebox{" } do
    for _, at in ipairs(positions(text, command)) do
      starts[at + #command - 1] = at
    end
  end
  local boxes, open, at = {}, {}, next(starts) and text:find "[{}\\]"
  while at do
    local byte = text:sub(at, at)
    local brace = byte == "}" and table.remove(open)
    if byte == "{" then open[#open + 1] = at end
    if starts[brace] then
      while boxes[1] and boxes[#boxes].first > brace do
        boxes[#boxes] = nil
      end
      boxes[#boxes + 1] = { first = starts[brace], last = at, inside = brace + 1 }
    end
    at = text:find("[{}\\]", at + (byte == "\\" and 2 or 1))
  end
  return boxes
end

local JOINERS = { [","] = ", ", ["and"] = ", ", [",and"] = ", ", ["or"] = " or ", [",or"] = " or " }

---What the last box holds. Boxes that are joined by commas, "and" or "or" are one list.
---@param text string
---@return string? answer, integer position of the last box
---@return integer? first, integer? last bytes of all the boxes
local function in_last_box(text)
  local boxes, parts, first = boxes_in(text), {}, nil
  for i = #boxes, 1, -1 do
    first = boxes[i].first
    parts[#parts + 1] = text:sub(boxes[i].inside, boxes[i].last - 1)
    local gap = i > 1 and notation.plain(text:sub(boxes[i - 1].last + 1, boxes[i].first - 1))
    local joiner = gap and JOINERS[gap:gsub("%f[%a]%a ?=$", ""):gsub(" ", "")]
    if not joiner then break end
    parts[#parts + 1] = joiner
  end
  for i = 1, #parts / 2 do
    parts[i], parts[#parts + 1 - i] = parts[#parts + 1 - i], parts[i]
  end
  if parts[1] then return table.concat(parts), boxes[#boxes].first, first, boxes[#boxes].last end
  local at, unbraced, after = text:match "^.*()\\boxed (%d+)()" -- as some of MATH's solutions have it
  return unbraced, at or 0, at, after and after - 1
end

---The rest of the last line with `####`, unless that is a Markdown heading, which has text below it.
---@param text string
---@return string? answer, integer position
local function after_hashes(text)
  local at = table.remove(positions(text, "####"))
  if not at then return nil, 0 end
  local line, after = text:match("^#+([^\n]*)()", at)
  local is_titled = line:find "%a%a" and (line:find "%u%l" or not quantity.read(notation.plain(line)))
  local is_numbered = line:find "^ *%d+%.%s*$" and text:find("%d", after)
  if not line:find "%S" or is_numbered or (is_titled and text:find("%S", after)) then return nil, 0 end
  return line, at
end

---The last answer that is marked as one: in a box, in answer tags or after `####`.
---@param text string
---@return string? answer
---@return string? before, string? after the text around a box, which holds only the answer and no sentence
function final.marked(text)
  local answer, position, box_first, box_last = nil, 0, nil, nil
  local function consider(found, at, first, last)
    if at > position then
      answer, position, box_first, box_last = found, at, first, last
    end
  end
  consider(in_last_box(text))
  local inside, at = final.last_between(text, OPEN_BOX, CLOSE_BOX)
  if inside then consider(inside, at, at, at + #OPEN_BOX + #inside + #CLOSE_BOX - 1) end
  consider(final.last_between(text, "<answer>", "</answer>"))
  consider(after_hashes(text))
  return answer, box_first and text:sub(1, box_first - 1), box_last and text:sub(box_last + 1)
end

---What leads to an answer, matched where "answer" starts.
local LEADS = {
  '^answer[*_" ]*[:=]()',
  "^answer[*_ ]* is%f[%A][*_]* ?:?()",
  "^answer to [%a' ]- is%f[%A][*_]* ?:?()",
  "^answer %a+ be%f[%A][*_]* ?:?()",
  "^answer[*_]* %- ()",
}

---The sentence after the last "answer is" or "Answer:". It doesn't count if it only opens the working.
---@param text string
---@return string?
function final.stated(text)
  local lower, from = text:lower(), nil
  for _, at in ipairs(positions(lower, "answer")) do
    local near = lower:sub(at, at + LONGEST_LEAD)
    for _, lead in ipairs(LEADS) do
      local after = near:match(lead)
      from = after and at + after - 1 or from
    end
  end
  local start = from and text:find("%S", text:match("^[*_]+()%s", from) or from)
  if not start then return nil end
  local opened = text:match("^\\%[%s+()", start) or text:match("^%$%$%s+()", start) -- display math
  local line, after = text:match("^([^\n]*)()", opened or start)
  local stop = line:find "[.!?]%**%s+[^%s+*/=-]"
  local sentence = line:match '^"([^"]*)"%s*[,}]?%s*$'
    or stop and not line:find "^%**%u%. " and line:sub(1, stop - 1)
    or line
  local words = notation.plain(sentence)
  local has_more = text:find("%d", after) or (stop and line:find("%d", stop))
  local is_working = words:find "^%a+%A+%a+%A+%a"
    or (words:find "=" and words:find "%d ?[-+*/x] ?%d")
    or line:find "^%**1%. "
  return not (has_more and is_working) and sentence or nil
end

---The last line in which `pattern`, a class of characters, is found, after the one before if that ends in a sign.
---@param text string
---@param pattern string
---@return string
function final.last_line(text, pattern)
  local at = text:match("^.*()" .. pattern)
  if not at then return "" end
  local from = text:sub(1, at):match "^.*\n()" or 1
  local line = text:match("^[^\n]*", from)
  local ending = text:sub(math.max(from - 5, 1), from - 1):match "%S [-+*/] ?\n$"
  return ending and ending .. line or line
end

return final
