-- How an episode becomes tokens. Each observation is encoded once, and sampled tokens are never re-encoded.
local fail = require "qhost.fail"
local json = require "qhost.json"
local observations = require "qhost.data.observations"
local tokenizers = require "qhost.tokenizer"
local tool_calls = require "qhost.data.tool_calls"

local transcript = {}

---What a template writes from the end of an assistant's turn to the next generation prompt.
---@class qhost.Bridge
---@field stop integer the token that ends the turn
---@field parts qhost.Parts with a hole for each observation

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
  variables = json.copy(variables or {})
  local template = { add_generation_prompt = true, tools = tools, variables = variables }
  template.enable_thinking, variables.enable_thinking = variables.enable_thinking, nil
  return setmetatable({ tokenizer = tokenizer, template = template, bridges = {} }, Transcript)
end

---The prompt of a turn that follows no other.
---@param messages qhost.Message[]
---@return integer[]
function Transcript:opening(messages)
  local chat = {}
  for i, message in ipairs(messages) do
    chat[i] = type(message) == "table" and json.copy(message) or fail "a prompt's messages must be tables"
  end
  tool_calls.fit(self.tokenizer, chat, true)
  if self.template.tools then chat = tool_calls.offer(self.tokenizer, chat, self.template.tools) end
  return observations.prompt(self.tokenizer, chat, self.template)
end

---@param self qhost.Transcript
---@param chat qhost.Message[]
---@param opts qhost.ChatOptions
---@return integer[] tokens
---@return integer last the index of the assistant's last
local function render(self, chat, opts)
  tool_calls.fit(self.tokenizer, chat, true)
  local rendered = self.tokenizer:chat(chat, opts)
  local last = #rendered.tokens
  while last > 1 and rendered.mask[last] == 0 do
    last = last - 1
  end
  return rendered.tokens, last
end

---@return qhost.Message[]
local function exchange()
  return { { role = "user", content = "..." }, { role = "assistant", content = "..." } }
end

---Renders a short dummy chat and not the real one, since a template may rewrite earlier turns.
---@param self qhost.Transcript
---@param messages qhost.Message[] the observations
---@return qhost.Bridge
local function make_bridge(self, messages)
  local chat, calls = exchange(), {}
  for i, message in ipairs(messages) do
    local id = message.role == "tool" and ("call%05d"):format(i) or nil
    local called = { name = message.name, arguments = json.object() }
    calls[#calls + 1] = id and { id = id, type = "function", ["function"] = called }
    chat[i + 2] =
      { role = message.role, name = message.name, tool_call_id = id, content = observations.hole(i) }
  end
  chat[2].tool_calls = calls[1] and calls
  local tokens, last = render(self, chat, self.template)
  local harmony = tokenizers.harmony(self.tokenizer)
  if harmony and tokens[last + 1] == harmony["end"] then last = last + 1 end -- which no mask includes
  local parts, holes = observations.parts(self.tokenizer, tokens, last + 1)
  if holes ~= #messages then fail("the model's chat template doesn't write %s messages", messages[1].role) end
  return { stop = tokens[last], parts = parts }
end

---@param self qhost.Transcript
---@param messages qhost.Message[] the observations
---@return qhost.Bridge
local function bridge_to(self, messages)
  local names = {}
  for i, message in ipairs(messages) do
    names[i] = message.name or message.role
  end
  local key = table.concat(names, " ")
  self.bridges[key] = self.bridges[key] or make_bridge(self, messages)
  return self.bridges[key]
end

---The token with which the model ends a call, or else an answer.
---@param is_call boolean
---@return integer
function Transcript:stop(is_call)
  if is_call then return bridge_to(self, { { role = "tool", name = "unknown" } }).stop end
  local opts = json.copy(self.template)
  opts.add_generation_prompt = false
  local tokens, last = render(self, exchange(), opts)
  return tokens[last]
end

---The tokens that follow a turn, up to and including the next generation prompt.
---@param last integer the turn's last token
---@param messages qhost.Message[] the observations
---@return integer[]
function Transcript:continuation(last, messages)
  local bridge, harmony = bridge_to(self, messages), tokenizers.harmony(self.tokenizer)
  local tokens = observations.fill(self.tokenizer, bridge.parts, messages)
  local has_ended = last == bridge.stop or harmony and (last == harmony["return"] or last == harmony.call)
  if not has_ended then table.insert(tokens, 1, bridge.stop) end
  return tokens
end

return transcript
