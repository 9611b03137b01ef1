-- Puts a tool's output, or an environment's, into a chat as plain text. If it spells out a token such as <|im_end|>,
-- the model sees those characters. The template is rendered with a hole in its place, which is filled afterwards.
local json = require "qhost.json"
local tables = require "qhost.tables"
local tokenizers = require "qhost.tokenizer"
local tool_calls = require "qhost.data.tool_calls"

local observations = {}

local HOLE = 'qhost0(\\?)"(%d+)observation' -- its quote is escaped where the template writes JSON

---@param index integer
---@return string
function observations.hole(index) return ('qhost0"%dobservation'):format(index) end

---Added tokens, and the text between them.
---@alias qhost.Parts (integer|string)[]

---@param tokenizer qhost.Tokenizer
---@param tokens integer[]
---@param first integer
---@return qhost.Parts
---@return integer holes
function observations.parts(tokenizer, tokens, first)
  local handle, parts, run, holes = tokenizers.handle(tokenizer), {}, {}, 0
  for i = first, #tokens + 1 do
    if tokens[i] and not handle:is_added(tokens[i]) then
      run[#run + 1] = handle:token_bytes(tokens[i])
    else
      local text = table.concat(run)
      parts[#parts + 1] = text ~= "" and text or nil
      parts[#parts + 1], run, holes = tokens[i], {}, holes + select(2, text:gsub(HOLE, ""))
    end
  end
  return parts, holes
end

---@param tokenizer qhost.Tokenizer
---@param parts qhost.Parts
---@param messages qhost.Message[] whose contents fill the holes of their indices
---@return integer[]
function observations.fill(tokenizer, parts, messages)
  local function content(escape, index)
    local text = (messages[tonumber(index)] or {}).content
    if type(text) ~= "string" then return nil end
    return escape == "" and text or tool_calls.to_json(text):sub(2, -2)
  end
  local tokens = {}
  for _, part in ipairs(parts) do
    local ids = type(part) == "string"
        and tokenizers.handle(tokenizer):encode_plain((part:gsub(HOLE, content)))
      or { part }
    tables.extend(tokens, ids)
  end
  return tokens
end

---@param tokenizer qhost.Tokenizer
---@param text string
---@return boolean
local function spells_token(tokenizer, text)
  for _, id in ipairs(tokenizer:encode(text)) do
    if tokenizers.handle(tokenizer):is_added(id) then return true end
  end
  return false
end

---A chat's tokens, with its tools' results as text.
---@param tokenizer qhost.Tokenizer
---@param messages qhost.Message[]
---@param opts qhost.ChatOptions
---@return integer[]
function observations.prompt(tokenizer, messages, opts)
  local chat, has_holes = {}, false
  for i, message in ipairs(messages) do
    local result = type(message) == "table" and message.role == "tool" and message.content
    chat[i] = message
    if type(result) == "string" and spells_token(tokenizer, result) then
      chat[i], has_holes = json.copy(message), true
      chat[i].content = observations.hole(i)
    end
  end
  local tokens = tokenizers.render_chat(tokenizer, chat, opts, true).tokens
  return has_holes and observations.fill(tokenizer, (observations.parts(tokenizer, tokens, 1)), messages)
    or tokens
end

return observations
