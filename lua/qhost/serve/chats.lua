-- Turns the messages and tools of a chat request into a prompt, and into the form of its replies.
local fail = require "qhost.fail"
local fields = require "qhost.serve.fields"
local json = require "qhost.json"
local observations = require "qhost.data.observations"
local reply = require "qhost.reply"
local tables = require "qhost.tables"
local tokenizers = require "qhost.tokenizer"
local tool_calls = require "qhost.data.tool_calls"

local chats = {}

local MAX_MESSAGES, MAX_TOOLS = 1024, 512
local TEXT, NAME = { type = "string" }, { type = "string", required = true }
local KIND = { type = "string", choices = { "function" } }

local MESSAGE = {
  role = {
    type = "string",
    required = true,
    choices = { "system", "developer", "user", "assistant", "tool" },
  },
  content = { type = "string|table", default = "" },
  name = TEXT,
  reasoning = TEXT,
  reasoning_content = TEXT,
  tool_calls = { type = "table" },
  tool_call_id = TEXT,
}
local CALL =
  { id = TEXT, index = { type = "integer" }, type = KIND, ["function"] = { type = "table", required = true } }
local CALLED = { name = NAME, arguments = { type = "string|table", default = "{}" } }
local TOOL = { type = KIND, ["function"] = CALL["function"] }
local FUNCTION =
  { name = NAME, description = TEXT, parameters = { type = "table" }, strict = { type = "boolean" } }

---@param name string
---@param list any
---@param most integer
---@return any[]
local function check_list(name, list, most)
  if not json.is_list(list) or #list > most then fail("%s must be a list of at most %d", name, most) end
  return list
end

---@param name string
---@param given any
---@return qhost.Message
local function message_of(name, given)
  local message = fields.check(name, given, MESSAGE, { annotations = {} })
  if message.role == "developer" then message.role = "system" end
  for i, call in ipairs(check_list(name .. ".tool_calls", message.tool_calls or {}, MAX_TOOLS)) do
    local place = ("%s.tool_calls[%d]"):format(name, i - 1)
    message.tool_calls[i] = fields.check(place, call, CALL)
    message.tool_calls[i]["function"] = fields.check(place .. ".function", call["function"], CALLED)
  end
  if message.tool_calls and not message.tool_calls[1] then message.tool_calls = nil end
  if type(message.content) == "string" then return message end
  local texts = {}
  for i, part in ipairs(json.is_list(message.content) and message.content or { {} }) do
    if type(part) ~= "table" or part.type ~= "text" or type(part.text) ~= "string" then
      fail("%s: content must be a string, or a list of parts of type 'text'", name)
    end
    texts[i] = part.text
  end
  message.content = table.concat(texts, "\n")
  return message
end

---@param given any
---@return table[]? tools as they were given, since a template writes their keys in that order
local function tools_of(given)
  for i, tool in ipairs(check_list("tools", given or {}, MAX_TOOLS)) do
    local place = ("tools[%d]"):format(i - 1)
    fields.check(place .. ".function", fields.check(place, tool, TOOL)["function"], FUNCTION)
  end
  return given and given[1] and given or nil
end

---How a reply must start, so that it calls the chosen tool.
---@param tokenizer qhost.Tokenizer
---@param choice string|table
---@param schemas? table<string, any>
---@return string?
local function forced_start(tokenizer, choice, schemas)
  if choice == "auto" or choice == "none" then return nil end
  if not schemas then fail "tool_choice needs tools" end
  local name = choice == "required" and ""
    or fields.check(
      "tool_choice.function",
      fields.check("tool_choice", choice, TOOL)["function"],
      { name = NAME }
    ).name
  if choice ~= "required" and not assert(schemas)[name] then
    fail("tool_choice: there is no tool '%s'", name)
  end
  return tool_calls.style(tokenizer).opening .. name
end

local HARMONY_EFFORTS = { low = true, medium = true, high = true }

---@param o table the request's checked fields
---@param served qhost.Served
---@return integer[] prompt
---@return qhost.ReplyForm
function chats.read(o, served)
  local tokenizer, messages = fields.tokenizer("chat", served), {}
  if not json.is_list(o.messages) or #o.messages == 0 or #o.messages > MAX_MESSAGES then
    fail("messages must be a list of 1 to %d messages", MAX_MESSAGES)
  end
  for i, message in ipairs(o.messages) do
    messages[i] = message_of(("messages[%d]"):format(i - 1), message)
  end
  tool_calls.fit(tokenizer, messages, true)
  local tools = tool_calls.fit_tools(tokenizer, tools_of(o.tools))
  local is_harmony = tokenizers.harmony(tokenizer)
  if is_harmony and not HARMONY_EFFORTS[o.reasoning_effort or "low"] then
    fail "this model's reasoning_effort is low, medium or high"
  end
  -- Clients that send neither field expect any <think> in `content`.
  if o.separate_reasoning == nil then
    o.separate_reasoning = (tools or o.reasoning_effort or is_harmony) ~= nil
  end
  if o.tool_choice == "none" then tools = nil end

  local variables = tables.merge({ reasoning_effort = o.reasoning_effort }, o.chat_template_kwargs)
  local opts = { add_generation_prompt = true, tools = tools, variables = variables }
  opts.enable_thinking, variables.enable_thinking = variables.enable_thinking, nil
  if o.reasoning_effort and opts.enable_thinking == nil then
    opts.enable_thinking = o.reasoning_effort ~= "none"
  end
  if tools then messages = tool_calls.offer(tokenizer, messages, tools) end
  local tokens, schemas = observations.prompt(tokenizer, messages, opts), tools and reply.schemas(tools)

  local form = reply.form(tokenizer, tokens, schemas, tools and tool_calls.style(tokenizer).form)
  form.separates_reasoning = o.separate_reasoning
  form.one_call = not o.parallel_tool_calls or type(o.tool_choice) == "table"
  local start = forced_start(tokenizer, o.tool_choice, schemas)
  if start then reply.prefill(tokenizer, tokens, form, start) end
  return tokens, form
end

return chats
