-- Reads what an assistant wrote as reasoning, content and tool calls.
--
-- A call's form shows in its first characters, so nothing here knows the model:
--   <tool_call>{"name": "f", "arguments": {"x": 1}}</tool_call>                       Qwen3, Hermes
--   <|tool_call|>[{"name": "f", "arguments": {"x": 1}}]                               Granite 3
--   <tool_call>f<arg_key>x</arg_key><arg_value>1</arg_value></tool_call>              GLM
--   <tool_call><function=f><parameter=x>1</parameter></function></tool_call>          Qwen3.5
local json = require "qhost.json"
local search = require("qhost.native.tokenizer").search

local reply = {}

reply.THINK, reply.END_THINK = "<think>", "</think>"
reply.TAGS = { reply.THINK, reply.END_THINK, "<tool_call>", "</tool_call>", "<|tool_call|>" }
reply.CALL = "<|?tool_call|?>" -- a pattern
local END_CALL = "</tool_call>"

---@class qhost.ToolCall
---@field name? string
---@field arguments? table<string, any>
---@field fault? string why it is malformed, in place of those two

---@class qhost.Reply
---@field reasoning? string
---@field content string what stands outside the reasoning and the calls
---@field calls qhost.ToolCall[]

---@param text string
---@return string
local function trimmed(text)
  local first = text:find "%S"
  return first and text:match(".*%S", first) or ""
end
reply.trimmed = trimmed

---@param format string
local function refuse(format, ...) error({ fault = format:format(...) }, 0) end

---@param value any
---@return qhost.ToolCall
local function json_call(value)
  value = json.is_object(value) and (json.is_object(value["function"]) and value["function"] or value)
  if not value or type(value.name) ~= "string" then refuse 'it must be an object with a "name"' end
  ---@type any
  local arguments = value.arguments or value.parameters or json.null
  if type(arguments) == "string" then arguments = select(2, pcall(json.decode, arguments)) end
  if arguments == json.null then arguments = json.object() end
  if not json.is_object(arguments) then refuse 'its "arguments" must be an object' end
  return { name = value.name, arguments = arguments }
end

---@param body string
---@return qhost.ToolCall[]
local function json_calls(body)
  local ok, value = pcall(json.decode, body)
  if not ok then refuse("it is %s", value) end
  local calls = {}
  for i, item in ipairs(type(value) == "table" and value[1] ~= nil and value or { value }) do
    calls[i] = json_call(item)
  end
  return calls
end

---Whether a JSON schema admits this type.
---@param schema any
---@param kind string
---@return boolean
function reply.admits(schema, kind)
  if type(schema) ~= "table" then return false end
  for _, given in ipairs(type(schema.type) == "table" and schema.type or { schema.type }) do
    if given == kind then return true end
  end
  local alternatives = schema.anyOf or schema.oneOf
  for _, alternative in ipairs(type(alternatives) == "table" and alternatives or {}) do
    if reply.admits(alternative, kind) then return true end
  end
  return false
end

local PYTHON_WORDS = { True = "true", False = "false", None = "null" }

---The XML forms write a string bare, so only the schema tells "1" from 1.
---@param text string
---@param schema any
---@return any
local function typed(text, schema)
  if reply.admits(schema, "string") then return text end
  local ok, value = pcall(json.decode, PYTHON_WORDS[trimmed(text)] or text)
  if ok then return value end
  return text
end

-- How the two XML forms write a call's name, an argument's opening and its end. Qwen's puts a value on its own line.
local GLM = { name = "^%s*([^%s<]+)()", key = "^%s*<arg_key>([^<]*)</arg_key>%s*<arg_value>()" }
GLM.closer, GLM.ending = "</arg_value>", "^%s*$"
local QWEN = { name = "^%s*<function=([^%s>]+)>()", key = "^%s*<parameter=([^>]*)>\n?()" }
QWEN.closer, QWEN.ending = "</parameter>", "^%s*</function>%s*$"

---@param body string
---@param schemas table<string, any> each tool's parameters
---@return qhost.ToolCall[]
local function xml_calls(body, schemas)
  local form = body:find "^%s*<function=" and QWEN or GLM
  local name, at = body:match(form.name)
  if not name then refuse "it names no tool" end
  local properties = type(schemas[name]) == "table" and schemas[name].properties
  local arguments, order = {}, {}
  while not body:find(form.ending, at) do
    local key, start = body:match(form.key, at)
    if not key then refuse("it has text that is no argument, after %d good ones", #order) end
    key = trimmed(key)
    local close = search(body, form.closer, start) or refuse("its argument '%s' has no %s", key, form.closer)
    if arguments[key] ~= nil then refuse("it gives the argument '%s' twice", key) end
    local last = form == QWEN and close > start and body:byte(close - 1) == 10 and close - 2 or close - 1
    arguments[key] = typed(body:sub(start, last), type(properties) == "table" and properties[key])
    order[#order + 1], at = key, close + #form.closer
  end
  return { { name = name, arguments = json.object(arguments, order) } }
end

---Where the JSON value that starts at `from` ends. Its strings may hold anything, even a closing tag.
---@param text string
---@param from integer
---@return integer? last
local function json_end(text, from)
  local depth, is_quoted, at = 0, false, from - 1
  repeat
    local found, _, character = text:find(is_quoted and '(["\\])' or '(["%[%]{}<])', at + 1)
    if not found or character == "<" then return nil end
    at = character == "\\" and found + 1 or found
    if character == '"' then is_quoted = not is_quoted end
    depth = depth + (character:find "[%[{]" and 1 or character:find "[%]}]" and -1 or 0)
  until depth == 0
  return at
end

---@param text string
---@param from integer just after an opening tag
---@param schemas table<string, any>
---@return qhost.ToolCall[] calls
---@return integer next where the text goes on
local function read_block(text, from, schemas)
  local start = text:match("^%s*()[%[{]", from)
  local last = start and json_end(text, start)
  local after = last and (text:match("^%s*" .. END_CALL .. "()", last + 1) or last + 1)
  if not last then
    local close = search(text, END_CALL, from)
    last, after = close and close - 1 or #text, close and close + #END_CALL or #text + 1
    if not (close or start) then return { { fault = "it has no " .. END_CALL } }, after end
  end
  local ok, calls = pcall(start and json_calls or xml_calls, text:sub(from, last), schemas)
  if not ok and type(calls) ~= "table" then error(calls, 0) end
  return ok and calls or { calls }, after
end

---Whether a prompt ends inside the reasoning, as those of GLM and Qwen3.5 do.
---@param tokenizer qhost.Tokenizer
---@param prompt integer[]
---@return boolean
function reply.opens_reasoning(tokenizer, prompt)
  local ending = table.move(prompt, math.max(#prompt - 11, 1), #prompt, 1, {})
  return tokenizer:decode(ending):find(reply.THINK .. "%s*$") ~= nil
end

---@param text string
---@param is_reasoning boolean whether the prompt ended inside the reasoning
---@return string? reasoning
---@return string rest
function reply.split_reasoning(text, is_reasoning)
  local start = text:match("^%s*" .. reply.THINK .. "()") or is_reasoning and 1
  if not start then return nil, text end
  local close = search(text, reply.END_THINK, start)
  return trimmed(text:sub(start, close and close - 1)), close and text:sub(close + #reply.END_THINK) or ""
end

---The parameters of each tool, by name.
---@param tools table[] as templates take them
---@return table<string, any>
function reply.schemas(tools)
  local schemas = {}
  for _, tool in ipairs(tools) do
    schemas[tool["function"].name] = tool["function"].parameters or json.object()
  end
  return schemas
end

---@param text string what follows the reasoning
---@param schemas table<string, any> from reply.schemas
---@return qhost.ToolCall[] calls
---@return string content what stands outside them
function reply.calls(text, schemas)
  local calls, content, at = {}, {}, 1
  while true do
    local first, last = text:find(reply.CALL, at)
    if not first then break end
    local found, after = read_block(text, last + 1, schemas)
    table.move(found, 1, #found, #calls + 1, calls)
    content[#content + 1], at = text:sub(at, first - 1), after
  end
  content[#content + 1] = text:sub(at)
  return calls, trimmed(table.concat(content))
end

---Any text gives a reply. A call inside the reasoning is only a thought.
---@param text string
---@param is_reasoning boolean whether the prompt ended inside the reasoning
---@param schemas table<string, any> from reply.schemas
---@return qhost.Reply
function reply.parse(text, is_reasoning, schemas)
  local reasoning, rest = reply.split_reasoning(text, is_reasoning)
  local calls, content = reply.calls(rest, schemas)
  return { reasoning = reasoning, content = content, calls = calls }
end

return reply
