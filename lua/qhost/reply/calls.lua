-- Finds the tool calls in what follows an assistant's reasoning. A tagged form shows in its first characters:
--   <tool_call>{"name": "f", "arguments": {"x": 1}}</tool_call>                       Qwen3, Hermes
--   <|tool_call|>[{"name": "f", "arguments": {"x": 1}}]                               Granite 3
--   <tool_call>f<arg_key>x</arg_key><arg_value>1</arg_value></tool_call>              GLM
--   <tool_call><function=f><parameter=x>1</parameter></function></tool_call>          Qwen3.5
--   <｜tool▁call▁begin｜>function<｜tool▁sep｜>f ```json {"x": 1} ```<｜tool▁call▁end｜>  DeepSeek-V3
--   <｜tool▁call▁begin｜>f<｜tool▁sep｜>{"x": 1}<｜tool▁call▁end｜>                       DeepSeek-V3.1
-- Llama 3's is bare, {"name": "f", "parameters": {"x": 1}}, and is a call only from a model that calls so.
local json = require "qhost.json"
local search = require("qhost.native.tokenizer").search
local tables = require "qhost.tables"
local trim = require("qhost.text").trim

local calls = {}

local CALL, END_CALL = "<|?tool_call|?>", "</tool_call>" -- the first is a pattern
local DEEPSEEK = {
  begin_all = "<｜tool▁calls▁begin｜>",
  begin = "<｜tool▁call▁begin｜>",
  separator = "<｜tool▁sep｜>",
  close = "<｜tool▁call▁end｜>",
  close_all = "<｜tool▁calls▁end｜>",
}
local PYTHON_TAG = "<|python_tag|>"

---@class qhost.ToolCall
---@field name? string
---@field arguments? table<string, any>
---@field fault? string why it is malformed, in place of the arguments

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
  local found = {}
  for i, item in ipairs(type(value) == "table" and value[1] ~= nil and value or { value }) do
    found[i] = json_call(item)
  end
  return found
end

---A call whose name stands apart from the JSON of its arguments.
---@param name string
---@param body string
---@return qhost.ToolCall
function calls.named(name, body)
  local ok, arguments = pcall(json.decode, body)
  if ok and json.is_object(arguments) then return { name = name, arguments = arguments } end
  return { name = name, fault = "its arguments " .. (ok and "must be an object" or "are " .. arguments) }
end

---Whether a JSON schema admits this type.
---@param schema any
---@param kind string
---@return boolean
function calls.admits(schema, kind)
  if type(schema) ~= "table" then return false end
  for _, given in ipairs(type(schema.type) == "table" and schema.type or { schema.type }) do
    if given == kind then return true end
  end
  local alternatives = schema.anyOf or schema.oneOf
  for _, alternative in ipairs(type(alternatives) == "table" and alternatives or {}) do
    if calls.admits(alternative, kind) then return true end
  end
  return false
end

local PYTHON_WORDS = { True = "true", False = "false", None = "null" }

---The XML forms write a string bare, so only the schema tells "1" from 1.
---@param text string
---@param schema any
---@return any
local function typed(text, schema)
  if calls.admits(schema, "string") then return text end
  local ok, value = pcall(json.decode, PYTHON_WORDS[trim(text)] or text)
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
    key = trim(key)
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

---@param read fun(body: string, schemas: table<string, any>): qhost.ToolCall[]
---@param body string
---@param schemas table<string, any>
---@return qhost.ToolCall[] found or else one with the fault
local function attempt(read, body, schemas)
  local ok, found = pcall(read, body, schemas)
  if not ok and type(found) ~= "table" then error(found, 0) end
  return ok and found or { found }
end

---@param text string
---@param from integer just after an opening tag
---@param schemas table<string, any>
---@return qhost.ToolCall[] found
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
  return attempt(start and json_calls or xml_calls, text:sub(from, last), schemas), after
end

---@param body string between DeepSeek's tags of one call
---@return qhost.ToolCall
local function deepseek_call(body)
  local at = search(body, DEEPSEEK.separator, 1)
  if not at then return { fault = "it names no tool" } end
  local name, arguments = trim(body:sub(1, at - 1)), trim(body:sub(at + #DEEPSEEK.separator))
  if name == "function" and not arguments:find "^{" then
    name, arguments = arguments:match "^([^%s`]*)%s*(.*)"
  end
  return calls.named(name, arguments:match "^```json(.*)```$" or arguments)
end

---@param text string
---@param from integer just after the tag that opens a turn's calls
---@return qhost.ToolCall[] found
---@return integer next where the text goes on
local function read_deepseek(text, from)
  local found, opening = {}, "^%s*" .. DEEPSEEK.begin .. "()"
  while text:find(opening, from) do
    local start = text:match(opening, from)
    local close = search(text, DEEPSEEK.close, start)
    found[#found + 1] = close and deepseek_call(text:sub(start, close - 1)) or { fault = "it is not closed" }
    from = close and close + #DEEPSEEK.close or #text + 1
  end
  found[1] = found[1] or { fault = "it names no tool" }
  return found, text:match("^%s*" .. DEEPSEEK.close_all .. "()", from) or from
end

---One way to write calls.
---@class qhost.CallForm
---@field tags string[]
---@field first fun(text: string): integer? where the first call may start
---@field take fun(text: string, schemas: table<string, any>): qhost.ToolCall[], string the calls, and the rest

---@type qhost.CallForm
calls.tagged = {
  -- stylua: ignore
  tags = {
    "<tool_call>", END_CALL, "<|tool_call|>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>",
    DEEPSEEK.begin_all, DEEPSEEK.begin, DEEPSEEK.separator, DEEPSEEK.close, DEEPSEEK.close_all,
  },
  first = function(text)
    local deepseek, other = search(text, DEEPSEEK.begin_all, 1), text:find(CALL)
    return deepseek and other and math.min(deepseek, other) or deepseek or other
  end,
  take = function(text, schemas)
    local all, content, at = {}, {}, 1
    local is_deepseek = search(text, DEEPSEEK.begin_all, 1) == calls.tagged.first(text)
    while true do
      local first, last = text:find(is_deepseek and DEEPSEEK.begin_all or CALL, at)
      if not first then break end
      local found, after = (is_deepseek and read_deepseek or read_block)(text, last + 1, schemas)
      tables.extend(all, found)
      content[#content + 1], at = text:sub(at, first - 1), after
    end
    content[#content + 1] = text:sub(at)
    return all, table.concat(content)
  end,
}

---Whether bare JSON is meant as a call, and not as an answer such as {"name": "Ada", "born": 1815}.
---@param text string
---@param schemas table<string, any>
---@return boolean
local function is_bare_call(text, schemas)
  local name = text:match '"name"%s*:%s*"([^"]*)"'
  return text:find "^%s*{" ~= nil and name ~= nil and (schemas[name] or text:find '"parameters"%s*:') ~= nil
end

---@type qhost.CallForm
calls.bare = {
  tags = { PYTHON_TAG },
  first = function(text) return text:match "^%s*(){" or search(text, PYTHON_TAG, 1) end,
  take = function(text, schemas)
    local tag = not text:find "^%s*{" and search(text, PYTHON_TAG, 1)
    if not (tag or is_bare_call(text, schemas)) then return {}, text end
    local all, at = {}, tag and tag + #PYTHON_TAG or 1
    repeat -- Llama 3.2 may write several, with semicolons
      local start = text:match("^%s*(){", at)
      local last = start and json_end(text, start) or #text
      local found = attempt(json_calls, text:sub(at, last), schemas)
      tables.extend(all, found)
      at = text:match("^[%s;]*()", last + 1)
    until not text:find("^{", at)
    return all, text:sub(1, (tag or 1) - 1) .. text:sub(at)
  end,
}

return calls
