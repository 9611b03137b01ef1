-- Templates disagree on the form of a tool call. Qwen3's takes its arguments as an object or as JSON text,
-- GLM's and Llama's need an object, and DeepSeek-V3's needs text, in a message whose content is null.
local fields = require "qhost.data.fields"
local json = require "qhost.json"
local native_tokenizer = require("qhost.tokenizer").handle
local progress = require "qhost.progress"
local reply = require "qhost.reply"
local template = require "qhost.jinja.template"
local values = require "qhost.jinja.values"

local tool_calls = {}

local PROBE = '{"probe_key": 1}'

---What a template takes.
---@class qhost.data.CallForms
---@field text boolean arguments as JSON text, which it doesn't quote again
---@field object boolean
---@field is_remarked? boolean that it takes neither
---@field no_content any what a message of nothing but calls has as its content

---Whether the template writes `wanted` for a call.
---@param tokenizer qhost.Tokenizer
---@param content any
---@param arguments string|table
---@param wanted string
---@return boolean
local function writes(tokenizer, content, arguments, wanted)
  local call = { id = "123456789", type = "function", ["function"] = { name = "f", arguments = arguments } }
  local chat =
    { { role = "user", content = "?" }, { role = "assistant", content = content, tool_calls = { call } } }
  local ok, sequence = pcall(tokenizer.chat, tokenizer, chat)
  return ok and tokenizer:decode(sequence.tokens):find(wanted, 1, true) ~= nil
end

---@param tokenizer qhost.Tokenizer
---@return qhost.data.CallForms
local function probe(tokenizer)
  for _, content in ipairs { "", json.null } do
    local text, object =
      writes(tokenizer, content, PROBE, PROBE), writes(tokenizer, content, json.decode(PROBE), "probe_key")
    if text or object then return { text = text, object = object, no_content = content } end
  end
  return { text = false, object = false, no_content = "" }
end

---@type table<qhost.Tokenizer, qhost.data.CallForms>
local probed = setmetatable({}, { __mode = "k" })

local TO_JSON = template.compile("{{ value | tojson }}", "arguments") -- keeps the order of the keys

---JSON as templates write it.
---@param value any
---@return string
function tool_calls.to_json(value) return (TO_JSON:render { value = values.import(value, "arguments") }) end

---@param call any
---@param forms qhost.data.CallForms
---@return any call a copy, with its arguments in a form that the template takes
local function fit_call(call, forms)
  local body = type(call) == "table" and call["function"]
  if type(body) ~= "table" then return call end
  local arguments = body.arguments
  if type(arguments) == "string" and forms.object and not forms.text then
    local ok, object = pcall(json.decode, arguments:find "%S" and arguments or "{}")
    arguments = ok and object or fields.fail("the arguments of a tool call are %s", tostring(object))
  elseif type(arguments) == "table" and forms.text and not forms.object then
    arguments = tool_calls.to_json(arguments)
  end
  call = json.copy(call)
  call["function"] = json.copy(body)
  call["function"].arguments = arguments
  return call
end

---Calls as text, for a template that writes none: in Granite's form if the model has that token, or else Qwen3's.
---@param tokenizer qhost.Tokenizer
---@param calls table[]
---@return string
local function spelt(tokenizer, calls)
  local written = {}
  for i, call in ipairs(calls) do
    local body = fit_call(call, { object = true, text = false })["function"]
    body = json.object({ name = body.name, arguments = body.arguments }, { "name" })
    written[i] = tool_calls.to_json(body)
  end
  if native_tokenizer(tokenizer):find "<|tool_call|>" then
    return ("<|tool_call|>[%s]"):format(table.concat(written, ", "))
  end
  return ("<tool_call>\n%s\n</tool_call>"):format(table.concat(written, "\n</tool_call>\n<tool_call>\n"))
end

---Gives each call in `chat` the form that the tokenizer's template needs.
---@param tokenizer qhost.Tokenizer
---@param chat table[] the caller's own messages, which are changed
---@param spells? boolean where the template writes no calls, puts them in the content
function tool_calls.fit(tokenizer, chat, spells)
  for _, message in ipairs(chat) do
    if type(message.tool_calls) == "table" and message.tool_calls[1] then
      probed[tokenizer] = probed[tokenizer] or probe(tokenizer)
      local forms, calls = probed[tokenizer], {}
      for i, call in ipairs(message.tool_calls) do
        calls[i] = fit_call(call, forms)
      end
      message.tool_calls = calls
      local is_dropped = not (forms.text or forms.object)
      if is_dropped and spells then
        message.content, message.tool_calls = message.content .. spelt(tokenizer, calls), nil
      elseif is_dropped and not forms.is_remarked then
        progress.say "the data has tool calls that this model's chat template doesn't write, so they aren't taught"
        forms.is_remarked = true
      end
      if message.content == "" then message.content = forms.no_content end
    end
  end
end

---What the model writes before the name of a tool that it calls. It raises an error for a form that
---qhost.reply can't read, whose calls would pass for answers.
---@param tokenizer qhost.Tokenizer
---@return string
function tool_calls.opening(tokenizer)
  local call =
    { id = "123456789", type = "function", ["function"] = { name = "qhost0name", arguments = json.object() } }
  local chat =
    { { role = "user", content = "?" }, { role = "assistant", content = "", tool_calls = { call } } }
  tool_calls.fit(tokenizer, chat, true)
  return tokenizer:decode(tokenizer:chat(chat).tokens):match(".*(" .. reply.CALL .. ".-)qhost0name")
    or error(
      "this model's chat template writes tool calls in a form that qhost can't read; it reads those of Qwen, GLM and Granite",
      0
    )
end

local OFFER = [[
You can call these tools:
%s
To call one, write %s]]

---@type table<qhost.Tokenizer, boolean>
local shows_tools = setmetatable({}, { __mode = "k" })

---A chat in which the model learns of its tools: from the template, or else from the system message.
---@param tokenizer qhost.Tokenizer
---@param chat table[]
---@param tools table[] as templates take them
---@return table[] chat
function tool_calls.offer(tokenizer, chat, tools)
  if shows_tools[tokenizer] == nil then
    local rendered = tokenizer:chat({ { role = "user", content = "?" } }, { tools = tools }).tokens
    shows_tools[tokenizer] = #rendered > #tokenizer:chat({ { role = "user", content = "?" } }).tokens
  end
  if shows_tools[tokenizer] then return chat end
  local lines, example = {}, { ["function"] = { name = "NAME", arguments = { KEY = "VALUE" } } }
  for i, tool in ipairs(tools) do
    lines[i] = tool_calls.to_json(tool["function"])
  end
  local text = OFFER:format(table.concat(lines, "\n"), spelt(tokenizer, { example }))
  local has_system = chat[1].role == "system" and type(chat[1].content) == "string"
  local system = { role = "system", content = has_system and chat[1].content .. "\n\n" .. text or text }
  return table.move(chat, has_system and 2 or 1, #chat, 2, { system })
end

return tool_calls
