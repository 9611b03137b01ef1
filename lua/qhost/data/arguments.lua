-- A tool call's arguments come as an object or, from OpenAI's API, as JSON text. Some templates take either,
-- GLM's only objects, Llama's would quote the text again, and DeepSeek-V3's first took only text.
local fields = require "qhost.data.fields"
local json = require "qhost.json"
local template = require "qhost.jinja.template"
local values = require "qhost.jinja.values"

local arguments = {}

local PROBE = '{"probe": 1}'

---@type table<qhost.Tokenizer, { text: boolean, object: boolean }>
local accepted = setmetatable({}, { __mode = "k" })

---What the template writes for a call with these arguments, or nil if it fails.
---@param tokenizer qhost.Tokenizer
---@param given string|table
---@return string?
local function render_call(tokenizer, given)
  local call = { type = "function", ["function"] = { name = "f", arguments = given } }
  local chat =
    { { role = "user", content = "?" }, { role = "assistant", content = "", tool_calls = { call } } }
  local ok, sequence = pcall(tokenizer.chat, tokenizer, chat)
  return ok and tokenizer:decode(sequence.tokens) or nil
end

---@param tokenizer qhost.Tokenizer
---@return { text: boolean, object: boolean }
local function forms_of(tokenizer)
  accepted[tokenizer] = accepted[tokenizer]
    or {
      text = (render_call(tokenizer, PROBE) or ""):find(PROBE, 1, true) ~= nil,
      object = render_call(tokenizer, json.decode(PROBE)) ~= nil,
    }
  return accepted[tokenizer]
end

local TO_JSON = template.compile("{{ value | tojson }}", "arguments") -- keeps the order of the keys

---@param tokenizer qhost.Tokenizer
---@param call any
---@return any call itself, or a copy with its arguments in the other form
local function fit_call(tokenizer, call)
  local body = type(call) == "table" and call["function"]
  if type(body) ~= "table" then return call end
  local given, forms = body.arguments, forms_of(tokenizer)
  if type(given) == "string" and forms.object and not forms.text then
    local ok, object = pcall(json.decode, given:find "%S" and given or "{}")
    given = ok and object or fields.fail("the arguments of a tool call are %s", tostring(object))
  elseif type(given) == "table" and forms.text and not forms.object then
    given = TO_JSON:render { value = values.import(given, "arguments") }
  end
  call = json.copy(call)
  call["function"] = json.copy(body)
  call["function"].arguments = given
  return call
end

---Gives each call in `chat` the form of arguments that the tokenizer's template needs.
---@param tokenizer qhost.Tokenizer
---@param chat table[] the caller's own messages, which are changed
function arguments.fit(tokenizer, chat)
  for _, message in ipairs(chat) do
    if type(message.tool_calls) == "table" and message.tool_calls[1] then
      local calls = {}
      for i, call in ipairs(message.tool_calls) do
        calls[i] = fit_call(tokenizer, call)
      end
      message.tool_calls = calls
    end
  end
end

return arguments
