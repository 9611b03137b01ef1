-- The chat that a record stands for: `messages`, ShareGPT, Alpaca, or a prompt and a completion.
local fail = require "qhost.fail"
local fields = require "qhost.data.fields"
local json = require "qhost.json"
local older_run = require "qhost.older_run"
local options = require "qhost.options"
local structured = require "qhost.data.structured"

local messages = {}

local ROLES = {
  system = "system",
  developer = "developer",
  user = "user",
  assistant = "assistant",
  tool = "tool",
  ipython = "tool", -- Llama's
  ["function"] = "tool", -- OpenAI's older name
  -- ShareGPT's
  human = "user",
  gpt = "assistant",
  chatgpt = "assistant",
  model = "assistant",
  bot = "assistant",
  function_call = "assistant",
  observation = "tool",
  function_response = "tool",
}

---Calls as templates take them, from one or a list, with or without the `function` around each, or their text.
---@param content any
---@param label string
---@return table[]
local function tool_calls_in(content, label)
  local given, calls = structured.value(content, label), {}
  for i, call in ipairs(json.is_list(given) and given or { given }) do
    if type(call) ~= "table" or not (call.name or call["function"]) then
      fail("%s must be a call, with a name", label)
    end
    calls[i] = call["function"] and call or { type = "function", id = call.id, ["function"] = call }
  end
  return calls
end

---@param value any
---@return any value nil for null and for empty text, which is how exported tables write a missing value
local function present(value)
  if value == json.null or value == "" then return nil end
  return value
end

---Joins a list of parts into the message's text, since many templates write nothing for a list.
---@param message table
---@param parts table[]
---@param label string
local function join_parts(message, parts, label)
  local texts, thoughts = {}, {}
  for i, given in ipairs(json.is_object(parts) and { parts } or parts) do
    local part = type(given) == "table" and given or { text = given }
    local kind = tostring(present(part.type) or "text")
    local text = present(part.text) or present(part.thinking) or present(part.content) or present(part.value)
    local is_thought = kind == "thinking" or kind == "reasoning"
    if not (is_thought or kind:find "text$") then
      fail("%s: only text parts can be read, and part %d is of the type '%s'", label, i, kind)
    end
    if type(text or part.text or part.thinking) ~= "string" then fail("%s: part %d has no text", label, i) end
    table.insert(is_thought and thoughts or texts, text or "")
  end
  message.content = table.concat(texts)
  if thoughts[1] then message.reasoning_content = table.concat(thoughts, "\n") end
end

---Whether the loss applies to a turn: OpenAI's `weight`, ms-swift's `loss`, axolotl's `train` or `training`, slime's
---`step_loss_mask`, and the opposite of torchtune's `masked`.
---@param given table
---@param label string
---@return boolean
local function is_trained(given, label)
  for _, name in ipairs { "weight", "loss", "train", "training", "loss_mask", "step_loss_mask" } do
    local value = given[name]
    if value == 0 or value == false then return false end
    if value ~= nil and value ~= json.null and value ~= 1 and value ~= true then
      fail("%s: its '%s' must be 0 or 1", label, name)
    end
  end
  return given.masked ~= true
end

---Checks a message, and gives it the standard keys. A template would accept a misspelt role or no content in silence.
---@param given any
---@param label string
---@return table message
local function tidy_message(given, label)
  if type(given) ~= "table" then fail("%s has no role", label) end
  local role = given[fields.key(given, "role") or fields.key(given, "from")]
  if type(role) ~= "string" then fail("%s has no role", label) end
  local name = role:lower():gsub("%s", "")
  if not ROLES[name] then
    fail("%s has the unknown role '%s'%s", label, role:sub(1, 100), options.suggest(name, ROLES))
  end
  local key = fields.key(given, "content") or fields.key(given, "value") or "content"
  local content = given[key]
  if content == json.null then content = nil end
  local calls = present(given.tool_calls) or present(given.function_call)
  if content == nil and not calls then fail("%s has no content", label) end
  if type(content) == "table" then older_run.differs "a content that is a list or an object" end
  if calls or type(given.tool_calls) == "string" or name == "function_call" then
    older_run.differs "tool calls"
  end

  -- json.copy keeps number literals, so a template would see a content of many digits as an integer, not as text.
  local message = json.literal(given, key) and json.object({}, json.keys(given)) or json.copy(given)
  for field, value in pairs(given) do
    message[field] = value
  end
  message.role, message.weight = ROLES[name], not is_trained(given, label) and 0 or nil
  if
    message.role == "tool"
    and type(content) == "table"
    and not (type(content[1]) == "table" and content[1].text)
  then
    message.content = content -- a tool's result, for the template to write
  elseif type(content) == "table" then
    join_parts(message, content, label)
  else
    message.content = content == nil and "" or fields.text(given, key)
  end
  if calls then
    message.tool_calls, message.function_call = tool_calls_in(calls, label), nil
  end
  if given.tool_calls == "" then message.tool_calls = nil end
  if name == "function_call" then
    message.content, message.tool_calls = "", tool_calls_in(content, label)
  end
  return message
end

---Appends a field to `chat`: a list of messages as it is, and text as one message from `role`.
---@param chat table[]
---@param record table
---@param key string
---@param role string
---@return table[] chat
function messages.append(chat, record, key, role)
  local value = record[key]
  if type(value) ~= "table" then value = { { role = role, content = fields.text(record, key) } } end
  if value.role or value.from then value = { value } end
  if #value == 0 then fail("'%s' must be a list of messages", key) end
  for index, message in ipairs(value) do
    chat[#chat + 1] = tidy_message(message, ("message %d of '%s'"):format(index, key))
  end
  return chat
end

---The key of the record's whole chat, if it has one and the caller didn't name a prompt instead.
---@param record table
---@return string?
function messages.chat_key(record)
  if fields.is_named(record, "prompt") and not fields.is_named(record, "messages") then return nil end
  if record.prompt ~= nil and not record.messages and record.completion ~= nil then return nil end
  local key = fields.find(record, "messages")
  return key and record[key] and key or nil
end

local HOLD_ALL = { messages = true, prompt = true }

---A field that adds to the prompt. Beside `messages` or `prompt` it counts only if the caller names it, since
---those usually hold it already.
---@param record table
---@param name "input"|"history"
---@param main_key string
---@return string? key nil if it is absent or empty
local function extra_key(record, name, main_key)
  local key = fields.find(record, name)
  if not key or key == main_key or record[key] == "" then return nil end
  local main = fields.fold(main_key)
  if fields.is_named(record, name) or not HOLD_ALL[main] then return key end
  fields.note(("'%s' is ignored beside '%s'; columns=%s=%s uses it"):format(key, main, name, key))
  return nil
end

---The prompt as text. Alpaca's input follows its instruction.
---@param record table
---@param key string
---@return string
local function prompt_text(record, key)
  local input = extra_key(record, "input", key)
  return fields.text(record, key) .. (input and "\n\n" .. fields.text(record, input) or "")
end

---Whether formats 1 and 2 read the system prompt under `key`.
---@param record table
---@param key string
---@param main_key? string of the chat or the prompt that it opens
---@return boolean
local function was_read(record, key, main_key)
  if not main_key or fields.fold(key) == "system_message" then return false end
  return fields.is_named(record, "system") or not HOLD_ALL[fields.fold(main_key)]
end

---Opens `chat` with the caller's system prompt, or else with the record's unless it has one already.
---@param chat table[]
---@param record table
---@param system? string
---@param main_key? string
function messages.add_system(chat, record, system, main_key)
  local key = fields.find(record, "system")
  local given = { content = key and record[key] }
  if type(given.content) == "table" then join_parts(given, given.content, ("'%s'"):format(key)) end
  local own = present(type(given.content) == "string" and given.content or key and fields.text(record, key))
  if chat[1] and chat[1].role == "system" then
    if own and own ~= chat[1].content then
      fields.note(("'%s' is ignored beside a chat's own system message"):format(key))
    end
    if not system then return end
    own = table.remove(chat, 1).content
  end
  if system and own and own ~= system then fields.note "system= replaces the records' own system prompts" end
  if
    key
    and own
    and not was_read(record, key, main_key)
    and older_run.omits "the records' system prompts"
  then
    own = nil
  end
  if system or own then table.insert(chat, 1, { role = "system", content = system or own }) end
end

---The prompt without a template: any system prompt, a blank line, and the text under `key`.
---@param record table
---@param key? string
---@param system? string
---@return string
function messages.plain_prompt(record, key, system)
  local opening = {}
  messages.add_system(opening, record, system)
  if key and extra_key(record, "history", key) then
    fields.note "'history' is ignored without the chat template"
  end
  return (opening[1] and opening[1].content .. "\n\n" or "") .. (key and prompt_text(record, key) or "")
end

---The chat in a text of hh-rlhf's form, "\n\nHuman: ...\n\nAssistant: ...". Nil for anything else.
---@param text any
---@return table[]?
function messages.from_transcript(text)
  if type(text) ~= "string" or not text:find "^\n*Human: " then return nil end
  older_run.differs "a transcript"
  local chat, from = {}, 1
  text = "\n\n" .. text:gsub("^\n+", "") .. "\n\nHuman:"
  for at, speaker, after in text:gmatch "()\n\n(%a+): ?()" do
    if speaker == "Human" or speaker == "Assistant" then
      if chat[1] then chat[#chat].content = text:sub(from, at - 1) end
      chat[#chat + 1], from = { role = ROLES[speaker:lower()] }, after
    end
  end
  chat[#chat] = nil
  return chat
end

---The messages of the chat or prompt under `key`, after the record's system prompt and history.
---@param record table
---@param key string
---@param system? string
---@return table[]
function messages.opening(record, key, system)
  local chat, value = {}, record[key]
  local history = extra_key(record, "history", key)
  local exchanges = history and structured.value(record[history], "'history'") or {}
  for _, pair in ipairs(type(exchanges) == "table" and exchanges or { exchanges }) do
    if type(pair) == "table" and (pair.role or pair.from) then
      chat[#chat + 1] = tidy_message(pair, "a message of 'history'")
    elseif type(pair) == "table" and #pair == 2 then
      chat[#chat + 1] = { role = "user", content = fields.text(pair, 1) }
      chat[#chat + 1] = { role = "assistant", content = fields.text(pair, 2) }
    else
      fail "'history' must be a list of [prompt, reply], or of messages"
    end
  end
  if type(value) ~= "table" then
    local is_list = key == messages.chat_key(record) and tostring(value):find "^%s*%[%s*{"
    value = is_list and structured.value(value, ("'%s'"):format(key)) or prompt_text(record, key)
  end
  messages.append(chat, { [key] = value }, key, "user")
  messages.add_system(chat, record, system, key)
  return chat
end

---The record's tools, in the form that templates read. Nil if it has no list of schemas.
---@param record table
---@return table[]?
function messages.tools(record)
  local key = fields.find(record, "tools")
  local given, tools = structured.value(present(record[key]), "'tools'"), {}
  if type(given) ~= "table" or given.name or given["function"] then given = { given } end
  if given[1] then older_run.differs "tools" end
  for i, each in ipairs(given) do
    local tool = structured.value(each, "a tool")
    if type(tool) ~= "table" then
      return fields.note(("'%s' is ignored, since it holds no schemas"):format(key))
    end
    if tool.name and not tool["function"] then
      local schema = tool
      tool = json.decode '{"type": "function", "function": null}' -- in this order
      tool["function"] = schema
    end
    tools[i] = tool
  end
  return tools[1] and tools or nil
end

---The record's own variables for the template, as TRL's data sets carry them.
---@param record table
---@return table<string, any>
function messages.template_variables(record)
  local given, variables = structured.value(record.chat_template_kwargs, "'chat_template_kwargs'"), {}
  if given ~= nil and type(given) ~= "table" then fail "'chat_template_kwargs' must be an object" end
  for name, value in pairs(given or {}) do
    if value ~= json.null then variables[name] = value end
  end
  return next(variables) and older_run.omits "the records' chat_template_kwargs" and {} or variables
end

return messages
