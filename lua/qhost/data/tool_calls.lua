-- Templates disagree on the form of a tool call. Qwen3's takes its arguments as an object or as JSON text,
-- GLM's and Llama's need an object, and DeepSeek-V3's needs text, in a message whose content is null. Llama's and
-- gpt-oss's write one call a turn. We find what a template takes by rendering a call.
local call_forms = require "qhost.reply.calls"
local fail = require "qhost.fail"
local harmony_chat = require "qhost.data.harmony_chat"
local json = require "qhost.json"
local progress = require "qhost.progress"
local reply = require "qhost.reply"
local template = require "qhost.jinja.template"
local tokenizers = require "qhost.tokenizer"
local values = require "qhost.jinja.values"

local tool_calls = {}

local PROBE = '{"probe_key": 1}'

---What a template takes.
---@class qhost.data.CallForms
---@field text boolean arguments as JSON text, which it doesn't quote again
---@field object boolean
---@field has_warned? boolean that it takes neither
---@field is_parallel boolean a turn may have several calls
---@field no_content any what a message of nothing but calls has as its content

---@param name string
---@param arguments string|table
---@return table
local function new_call(name, arguments)
  return { id = "123456789", type = "function", ["function"] = { name = name, arguments = arguments } }
end

---@param content any
---@param calls table[]
---@return qhost.Message[]
local function chat_of(content, calls)
  return { { role = "user", content = "?" }, { role = "assistant", content = content, tool_calls = calls } }
end

---Whether the template writes `wanted` for a chat.
---@param tokenizer qhost.Tokenizer
---@param chat qhost.Message[]
---@param wanted string
---@return boolean
local function writes(tokenizer, chat, wanted)
  local ok, sequence = pcall(tokenizer.chat, tokenizer, chat)
  return ok and tokenizer:decode(sequence.tokens):find(wanted, 1, true) ~= nil
end

---@param tokenizer qhost.Tokenizer
---@return qhost.data.CallForms
local function probe(tokenizer)
  for _, content in ipairs { "", json.null } do
    local text = writes(tokenizer, chat_of(content, { new_call("f", PROBE) }), PROBE)
    local object = writes(tokenizer, chat_of(content, { new_call("f", json.decode(PROBE)) }), "probe_key")
    if text or object then
      local arguments = text and PROBE or json.decode(PROBE)
      local two = chat_of(content, { new_call("f", arguments), new_call("probe_name", arguments) })
      return {
        text = text,
        object = object,
        is_parallel = writes(tokenizer, two, "probe_name"),
        no_content = content,
      }
    end
  end
  return { text = false, object = false, is_parallel = true, no_content = "" }
end

---@type table<qhost.Tokenizer, qhost.data.CallForms>
local probed = setmetatable({}, { __mode = "k" })

---@param tokenizer qhost.Tokenizer
---@return qhost.data.CallForms
local function forms_of(tokenizer)
  probed[tokenizer] = probed[tokenizer] or probe(tokenizer)
  return probed[tokenizer]
end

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
    arguments = ok and object or fail("the arguments of a tool call are %s", tostring(object))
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
    local body = fit_call(call, { object = true, text = false, is_parallel = true })["function"]
    body = json.object({ name = body.name, arguments = body.arguments }, { "name" })
    written[i] = tool_calls.to_json(body)
  end
  if tokenizers.handle(tokenizer):find "<|tool_call|>" then
    return ("<|tool_call|>[%s]"):format(table.concat(written, ", "))
  end
  return ("<tool_call>\n%s\n</tool_call>"):format(table.concat(written, "\n</tool_call>\n<tool_call>\n"))
end

---Makes a turn of each call of chat[index], followed by its result: the one with its id, or else the next.
---@param chat table[]
---@param index integer
local function call_in_turn(chat, index)
  local message, results = chat[index], {}
  while chat[index + 1] and chat[index + 1].role == "tool" do
    results[#results + 1] = table.remove(chat, index + 1)
  end
  if #results ~= #message.tool_calls then
    local fault = "this model makes one call a turn, and a turn of %d calls with %d results can't be split so"
    fail(fault, #message.tool_calls, #results)
  end
  table.remove(chat, index)
  for i, call in ipairs(message.tool_calls) do
    local turn, own =
      i == 1 and json.copy(message) or { role = "assistant", content = "", weight = message.weight }, 1
    for place = #results, 1, -1 do
      if type(call) == "table" and call.id and results[place].tool_call_id == call.id then own = place end
    end
    turn.tool_calls = { call }
    table.insert(chat, index + 2 * i - 2, turn)
    table.insert(chat, index + 2 * i - 1, table.remove(results, own))
  end
end

---Gives `chat` and each call in it the form that the tokenizer's template needs.
---@param tokenizer qhost.Tokenizer
---@param chat table[] the caller's own messages, which are changed
---@param spells? boolean where the template writes no calls, puts them in the content
function tool_calls.fit(tokenizer, chat, spells)
  if tokenizers.harmony(tokenizer) then harmony_chat.fit(chat) end
  for index = #chat, 1, -1 do
    local calls = chat[index].tool_calls
    if type(calls) == "table" and next(calls) == nil then chat[index].tool_calls = nil end
    if type(calls) == "table" and calls[2] and not forms_of(tokenizer).is_parallel then
      call_in_turn(chat, index)
    end
  end
  for _, message in ipairs(chat) do
    if type(message.tool_calls) == "table" and message.tool_calls[1] then
      local forms, calls = forms_of(tokenizer), {}
      for i, call in ipairs(message.tool_calls) do
        calls[i] = fit_call(call, forms)
      end
      message.tool_calls = calls
      local is_dropped = not (forms.text or forms.object)
      if is_dropped and spells then
        message.content, message.tool_calls = (message.content or "") .. spelt(tokenizer, calls), nil
      elseif is_dropped and not forms.has_warned then
        progress.say "the data has tool calls that this model's chat template doesn't write, so they aren't taught"
        forms.has_warned = true
      end
      if message.content == "" then message.content = forms.no_content end
    end
  end
end

---@param tokenizer qhost.Tokenizer
---@param tools? table[]
---@return table[]? tools as the tokenizer's template needs them
function tool_calls.fit_tools(tokenizer, tools)
  return tools and tokenizers.harmony(tokenizer) and harmony_chat.described(tools) or tools
end

---How a model calls tools.
---@class qhost.CallStyle
---@field form qhost.CallForm
---@field example string a call of NAME
---@field opening string what precedes the name
---@field is_parallel boolean
---@field is_explained? boolean the template tells the model of its tools

---Has the template write a call, and finds the form in which that reads back.
---@param tokenizer qhost.Tokenizer
---@return qhost.CallStyle?
local function find_style(tokenizer)
  local chat, prompt, written = chat_of("", { new_call("NAME", { KEY = "VALUE" }) }), {}, {}
  tool_calls.fit(tokenizer, chat, true)
  local sequence = tokenizer:chat(chat)
  for i, id in ipairs(sequence.tokens) do
    if sequence.mask[i] == 1 or not written[1] then
      table.insert(sequence.mask[i] == 1 and written or prompt, id)
    end
  end
  local form, closer = reply.form(tokenizer, prompt, { NAME = {} }), written[#written]
  if
    closer
    and tokenizers.handle(tokenizer):is_special(closer)
    and not reply.is_read(tokenizer, form, closer)
  then
    written[#written] = nil -- a base model's config may not list it as a stop token
  end
  local text = reply.decode_turn(tokenizer, written)
  for _, call_form in ipairs { call_forms.tagged, call_forms.bare } do
    form.calls = call_form
    local call = reply.read(text, form, true).calls[1]
    if call and call.name == "NAME" and call.arguments and call.arguments.KEY == "VALUE" then
      local example = form.is_harmony and tokenizer:decode(written) or text:sub(call_form.first(text) or 1)
      return {
        form = call_form,
        example = example,
        opening = example:match "(.-)NAME",
        is_parallel = forms_of(tokenizer).is_parallel,
      }
    end
  end
  return nil
end

---@type table<qhost.Tokenizer, qhost.CallStyle>
local styles = setmetatable({}, { __mode = "k" })

---How the model calls tools. A form that qhost.reply can't read is an error, since its calls would pass for answers.
---@param tokenizer qhost.Tokenizer
---@return qhost.CallStyle
function tool_calls.style(tokenizer)
  styles[tokenizer] = styles[tokenizer]
    or find_style(tokenizer)
    or fail(
      "this model's chat template writes tool calls in a form that qhost can't read; it reads those of %s",
      "Qwen, GLM, Granite, DeepSeek-V3, Llama 3 and gpt-oss"
    )
  return styles[tokenizer]
end

local OFFER = [[
You can call these tools:
%s
To call one, write %s]]

---Whether the template shows the tools. One that writes no calls must also ask for a form that can be read.
---@param tokenizer qhost.Tokenizer
---@param tools table[]
---@return boolean
local function explains(tokenizer, tools)
  local question, forms = { { role = "user", content = "?" } }, forms_of(tokenizer)
  local tokens = tokenizer:chat(question, { tools = tools }).tokens
  local is_readable = forms.text or forms.object or call_forms.tagged.first(tokenizer:decode(tokens)) ~= nil
  return is_readable and #tokens > #tokenizer:chat(question).tokens
end

---A chat in which the model learns of its tools: from the template, or else from the system message.
---@param tokenizer qhost.Tokenizer
---@param chat table[]
---@param tools table[] as templates take them
---@return table[] chat
function tool_calls.offer(tokenizer, chat, tools)
  local style = tool_calls.style(tokenizer)
  if style.is_explained == nil then style.is_explained = explains(tokenizer, tools) end
  if style.is_explained then return chat end
  local lines = {}
  for i, tool in ipairs(tools) do
    lines[i] = tool_calls.to_json(tool["function"])
  end
  local text = OFFER:format(table.concat(lines, "\n"), style.example)
  local has_system = chat[1].role == "system" and type(chat[1].content) == "string"
  local system = { role = "system", content = has_system and chat[1].content .. "\n\n" .. text or text }
  return table.move(chat, has_system and 2 or 1, #chat, 2, { system })
end

return tool_calls
