-- How an episode becomes tokens. Each observation is encoded once, and what the model wrote never is.
local json = require "qhost.json"
local tokenizer_module = require "qhost.tokenizer"
local tool_calls = require "qhost.data.tool_calls"

local transcript = {}

local HOLE = "qhost0observation" -- stands for an observation while the template is rendered

---What a template writes from the end of an assistant's turn to its next cue.
---@class qhost.Bridge
---@field stop integer the token that ends the turn
---@field parts (integer|string)[] added tokens, and the text between them, with a hole for each observation

---@class qhost.Transcript
---@field package tokenizer qhost.Tokenizer
---@field package template qhost.ChatOptions
---@field package bridges table<string, qhost.Bridge> by the roles and names of the messages
local Transcript = {}
Transcript.__index = Transcript

---@param tokenizer qhost.Tokenizer
---@param tools? table[]
---@param variables? table<string, any>
---@return qhost.Transcript
function transcript.new(tokenizer, tools, variables)
  if tools then tool_calls.opening(tokenizer) end -- which refuses a form that no reply could be read in
  variables = json.copy(variables or {})
  local template = { add_generation_prompt = true, tools = tools, variables = variables }
  template.enable_thinking, variables.enable_thinking = variables.enable_thinking, nil
  return setmetatable({ tokenizer = tokenizer, template = template, bridges = {} }, Transcript)
end

---The prompt of a turn that follows no other.
---@param messages qhost.Message[]
---@return integer[]
function Transcript:opening(messages)
  if self.template.tools then messages = tool_calls.offer(self.tokenizer, messages, self.template.tools) end
  return tokenizer_module.render_chat(self.tokenizer, messages, self.template, true).tokens
end

---It comes from a chat of stand-ins, since a template may rewrite earlier turns.
---@param self qhost.Transcript
---@param observations qhost.Message[]
---@return qhost.Bridge
local function make_bridge(self, observations)
  local chat, calls = { { role = "user", content = "..." }, { role = "assistant", content = "..." } }, {}
  for i, message in ipairs(observations) do
    local id = message.role == "tool" and ("call%05d"):format(i) or nil
    local called = { name = message.name, arguments = json.object() }
    calls[#calls + 1] = id and { id = id, type = "function", ["function"] = called }
    chat[i + 2] = { role = message.role, name = message.name, tool_call_id = id, content = HOLE }
  end
  chat[2].tool_calls = calls[1] and calls
  tool_calls.fit(self.tokenizer, chat, true)
  local rendered, handle = self.tokenizer:chat(chat, self.template), tokenizer_module.handle(self.tokenizer)
  local stop = #rendered.tokens
  while stop > 1 and rendered.mask[stop] == 0 do
    stop = stop - 1
  end
  local parts = {}
  for i = stop + 1, #rendered.tokens do
    local id, last = rendered.tokens[i], parts[#parts]
    if handle:is_added(id) then
      parts[#parts + 1] = id
    else
      parts[type(last) == "string" and #parts or #parts + 1] = (type(last) == "string" and last or "")
        .. handle:token_bytes(id)
    end
  end
  if select(2, table.concat(parts, " "):gsub(HOLE, "")) ~= #observations then
    error(("the model's chat template doesn't write %s messages"):format(observations[1].role), 0)
  end
  return { stop = rendered.tokens[stop], parts = parts }
end

---@param observations qhost.Message[]
---@return qhost.Bridge
function Transcript:bridge(observations)
  local names = {}
  for i, message in ipairs(observations) do
    names[i] = message.name or message.role
  end
  local key = table.concat(names, " ")
  self.bridges[key] = self.bridges[key] or make_bridge(self, observations)
  return self.bridges[key]
end

---The tokens that follow a turn, up to the next cue. An observation is only ever text: if it spells out a token
---such as <|im_end|>, the model sees those characters.
---@param last integer the turn's last token
---@param observations qhost.Message[]
---@return integer[]
function Transcript:continuation(last, observations)
  local bridge, filled = self:bridge(observations), 0
  local function fill()
    filled = filled + 1
    return observations[filled].content
  end
  local tokens = { last ~= bridge.stop and bridge.stop or nil } -- the model may not have ended its turn
  for _, part in ipairs(bridge.parts) do
    local ids = type(part) == "string"
        and tokenizer_module.handle(self.tokenizer):encode_plain((part:gsub(HOLE, fill)))
      or { part }
    table.move(ids, 1, #ids, #tokens + 1, tokens)
  end
  return tokens
end

return transcript
