-- Whether a completion gives a known answer.
local answers = {}

---The last number in `text`, which may be written like -1,234.5. The dash in "3-2" is no sign.
---@param text string
---@return number?
local function last_number(text)
  local last
  text = text:gsub("%f[%D],(%d%d%d)%f[%D]", "%1"):gsub("([%w)])%-", "%1 ")
  for number in text:gmatch("%-?%d*%.?%d+") do
    last = number
  end
  return tonumber(last)
end
answers.last_number = last_number

---The words of `text` in lower case, each after one space, without a final full stop.
---@param text string
---@param keep_punctuation boolean
---@return string
local function words_of(text, keep_punctuation)
  return ((" " .. text:lower()):gsub(keep_punctuation and "%s+" or "[%s%p]+", " "):gsub("%.? ?$", ""))
end

---Whether a completion gives the answer: as its last number if the answer is one, or else as its last words.
---@param completion string
---@param answer string
---@return boolean
function answers.gives_answer(completion, answer)
  if answer:find("^%s*%-?[%d,]*%.?%d+%s*$") then return last_number(completion) == last_number(answer) end
  local has_punctuation = words_of(answer, true):find("%p") ~= nil -- as in "C++" or "1/2", where it matters
  local wanted = words_of(answer, has_punctuation)
  return wanted ~= "" and words_of(completion, has_punctuation):sub(-#wanted) == wanted
end

return answers
