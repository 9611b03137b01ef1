-- A sequence's tokens beside its loss mask.
local preview = {}

local ESCAPES = { ["\n"] = "\\n", ["\r"] = "\\r", ["\t"] = "\\t", ['"'] = '\\"', ["\\"] = "\\\\" }

---@param bytes string
---@return string
local function escape(bytes)
  return ESCAPES[bytes] or (bytes:gsub(".", function(byte) return ("\\x%02x"):format(byte:byte()) end))
end

---Spells out what would steer a terminal: control characters, and those that reorder a line.
---@param text string
---@return string
local function quoted(text)
  for _, pattern in ipairs { '[%c"\\]', "\194[\128-\159]", "\226\128[\168-\174]", "\226\129[\166-\169]" } do
    text = text:gsub(pattern, escape)
  end
  return '"' .. text .. '"'
end

---@param tokenizer qhost.Tokenizer
---@param sequence { tokens: integer[], mask?: integer[] }
---@return string
function preview.format(tokenizer, sequence)
  local lines, trained = { "position       id  loss  token" }, 0
  for i, id in ipairs(sequence.tokens) do
    local weight = i > 1 and (not sequence.mask or sequence.mask[i] == 1) and 1 or 0
    trained = trained + weight
    lines[i + 1] = ("%8d %8d  %4d  %s"):format(i, id, weight, quoted(tokenizer:decode { id }))
  end
  lines[#lines + 1] = ("the loss applies to %d of %d tokens"):format(trained, #sequence.tokens)
  return table.concat(lines, "\n")
end

---A question's loss falls on what is sampled after it.
---@param tokenizer qhost.Tokenizer
---@param question qhost.Question
---@return string
function preview.question(tokenizer, question)
  local reference = question.reference and "the reference answer is " .. quoted(question.reference)
    or question.answer and "the answer checker can't read a final answer in " .. quoted(question.answer)
    or "there is no reference answer"
  return reference .. "\n" .. preview.format(tokenizer, { tokens = question.tokens, mask = {} })
end

return preview
