-- The chat that a record stands for: `messages`, ShareGPT, Alpaca, or a prompt and a completion.
local fields = require "qhost.data.fields"
local json = require "qhost.json"
local options = require "qhost.options"
local progress = require "qhost.progress"

local messages = {}

local ROLES = {
  system = "system",
  developer = "developer",
  user = "user",
  assistant = "assistant",
  tool = "tool",
  ipython = "tool", -- Llama's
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

---Exports often hold a list or an object as JSON text.
---@param value any
---@param label string
---@return any
local function decoded(value, label)
  if type(value) ~= "string" or not value:find "^%s*[%[{]" then return value end
  local ok, result = pcall(json.decode, value)
  return ok and result or fields.fail("%s is %s", label, tostring(result))
end

---ShareGPT writes a call, or a list of them, as the text of a turn.
---@param content any
---@param label string
---@return table[]
local function tool_calls_in(content, label)
  local given, calls = decoded(content, label), {}
  for i, call in ipairs(type(given) == "table" and given[1] and given or { given }) do
    if type(call) ~= "table" or not call.name then fields.fail("%s must be a call, with a name", label) end
    calls[i] = { type = "function", ["function"] = call }
  end
  return calls
end

---A template would pass over a misspelt role, or print a missing content, without a word.
---@param given any
---@param label string
---@return table message
local function tidy_message(given, label)
  if type(given) ~= "table" then fields.fail("%s has no role", label) end
  local role = given[fields.key(given, "role") or fields.key(given, "from")]
  if type(role) ~= "string" then fields.fail("%s has no role", label) end
  local name = role:lower():gsub("%s", "")
  if not ROLES[name] then
    fields.fail("%s has the unknown role '%s'%s", label, role:sub(1, 100), options.suggest(name, ROLES))
  end
  local content = given[fields.key(given, "content") or fields.key(given, "value")]
  if content == json.null then content = nil end
  if not (content or given.tool_calls) then fields.fail("%s has no content", label) end

  local message = json.copy(given)
  message.role, message.content =
    ROLES[name], type(content) == "number" and fields.decimal(content) or content or ""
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
  if #value == 0 then fields.fail("'%s' must be a list of messages", key) end
  for index, message in ipairs(value) do
    chat[#chat + 1] = tidy_message(message, ("message %d of '%s'"):format(index, key))
  end
  return chat
end

---Whether the caller named this field's column.
---@param record table
---@param name string
---@return boolean
local function is_named(record, name)
  local source = fields.sources[record]
  return source ~= nil and source.columns[name] ~= nil
end

---The key of the record's whole chat, if it has one and the caller didn't name a prompt instead.
---@param record table
---@return string?
function messages.chat_key(record)
  if is_named(record, "prompt") and not is_named(record, "messages") then return nil end
  if record.prompt ~= nil and not record.messages and record.completion ~= nil then return nil end
  local key = fields.find(record, "messages")
  return key and record[key] and key or nil
end

local noted = {} ---@type table<string, true>

---A field that adds to the prompt. Beside `messages` or `prompt` it counts only if the caller names it, since
---those usually hold it already.
---@param record table
---@param name "system"|"input"|"history"
---@param main_key string
---@return string? key nil if it is absent or empty
local function extra_key(record, name, main_key)
  local key = fields.find(record, name)
  if not key or record[key] == "" then return nil end
  local main = fields.fold(main_key)
  if is_named(record, name) or (main ~= "messages" and main ~= "prompt") then return key end
  if not noted[key] then
    noted[key] = true
    progress.say(("'%s' is ignored beside '%s'; columns=%s=%s uses it"):format(key, main, name, key))
  end
  return nil
end

---The prompt as text. Alpaca's input follows its instruction.
---@param record table
---@param key string
---@return string
function messages.prompt_text(record, key)
  local input = extra_key(record, "input", key)
  return fields.text(record, key) .. (input and "\n\n" .. fields.text(record, input) or "")
end

---The messages of the chat or prompt under `key`, after the record's system prompt and history.
---@param record table
---@param key string
---@return table[]
function messages.opening(record, key)
  local chat, value = {}, record[key]
  local history = extra_key(record, "history", key)
  local exchanges = history and decoded(record[history], "'history'") or {}
  for _, pair in ipairs(type(exchanges) == "table" and exchanges or { exchanges }) do
    if type(pair) ~= "table" or #pair ~= 2 then fields.fail "'history' must be a list of [prompt, reply]" end
    chat[#chat + 1] = { role = "user", content = fields.text(pair, 1) }
    chat[#chat + 1] = { role = "assistant", content = fields.text(pair, 2) }
  end
  if type(value) ~= "table" then
    local is_list = key == messages.chat_key(record) and tostring(value):find "^%s*%[%s*{"
    value = is_list and decoded(value, ("'%s'"):format(key)) or messages.prompt_text(record, key)
  end
  messages.append(chat, { [key] = value }, key, "user")
  local system = chat[1].role ~= "system" and extra_key(record, "system", key)
  if system then table.insert(chat, 1, { role = "system", content = fields.text(record, system) }) end
  return chat
end

---The record's tools, in the form that templates read. Nil if it has no list of schemas.
---@param record table
---@return table[]?
function messages.tools(record)
  local given, tools = decoded(record[fields.find(record, "tools")], "'tools'"), {}
  for i, tool in ipairs(type(given) == "table" and given or {}) do
    if type(tool) ~= "table" then return nil end
    if tool.name and not tool["function"] then
      local schema = tool
      tool = json.decode '{"type": "function", "function": null}' -- in this order
      tool["function"] = schema
    end
    tools[i] = tool
  end
  return tools[1] and tools or nil
end

return messages
