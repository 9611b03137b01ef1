-- Templates disagree on the form of a tool call. Qwen3's takes its arguments as an object or as JSON text,
-- GLM's and Llama's need an object, and DeepSeek-V3's needs text, in a message whose content is null.
local fields = require "qhost.data.fields"
local json = require "qhost.json"
local progress = require "qhost.progress"
local template = require "qhost.jinja.template"
local values = require "qhost.jinja.values"

local tool_calls = {}

local PROBE = '{"probe_key": 1}'

---What a template takes.
---@class qhost.data.CallForms
---@field text boolean arguments as JSON text, which it doesn't quote again
---@field object boolean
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
  progress.say "the data has tool calls that this model's chat template doesn't write, so they aren't taught"
  return { text = false, object = false, no_content = "" }
end

---@type table<qhost.Tokenizer, qhost.data.CallForms>
local probed = setmetatable({}, { __mode = "k" })

local TO_JSON = template.compile("{{ value | tojson }}", "arguments") -- keeps the order of the keys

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
    arguments = TO_JSON:render { value = values.import(arguments, "arguments") }
  end
  call = json.copy(call)
  call["function"] = json.copy(body)
  call["function"].arguments = arguments
  return call
end

---Gives each call in `chat` the form that the tokenizer's template needs.
---@param tokenizer qhost.Tokenizer
---@param chat table[] the caller's own messages, which are changed
function tool_calls.fit(tokenizer, chat)
  for _, message in ipairs(chat) do
    if type(message.tool_calls) == "table" and message.tool_calls[1] then
      probed[tokenizer] = probed[tokenizer] or probe(tokenizer)
      local forms, calls = probed[tokenizer], {}
      for i, call in ipairs(message.tool_calls) do
        calls[i] = fit_call(call, forms)
      end
      message.tool_calls = calls
      if message.content == "" then message.content = forms.no_content end
    end
  end
end

return tool_calls
