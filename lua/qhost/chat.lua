-- A chat as a sequence: the template's tokens, masked to what the model itself would write.
--
-- The template is rendered once, noting what it writes for each message. So the mask never comes from
-- searching the text, which a user's message could fool, or from assuming that earlier turns stay as they were.
local common_prefix_size = require("qhost.text").common_prefix_size
local json = require "qhost.json"
local native = require "qhost.native.tokenizer"
local options = require "qhost.options"
local strings = require "qhost.jinja.strings"
local tables = require "qhost.tables"
local values = require "qhost.jinja.values"

local chat = {}

local ROLES = { system = true, developer = true, user = true, assistant = true, tool = true }
chat.REASONING_FIELDS = { "reasoning_content", "thinking", "reasoning" } -- templates read the first two

---@param format string
---@param ... any
local function fail(format, ...) error("chat: " .. format:format(...), 0) end

---@param message any
---@param path string
local function check_message(message, path)
  if type(message) ~= "table" then
    fail("%s must be a table with a role and content, got %s", path, type(message))
  end
  if type(message.role) ~= "string" then
    fail("%s.role must be a string, got %s", path, type(message.role))
  end
  local content, calls = message.content, message.tool_calls
  if calls ~= nil and calls ~= json.null and not json.is_list(calls) then
    fail("%s.tool_calls must be a list", path)
  end
  if content == nil or content == json.null then
    if type(calls) ~= "table" then fail("%s has no content", path) end
  elseif type(content) ~= "string" and not json.is_list(content) then
    local got = type(content) == "table" and "an object" or type(content)
    fail("%s.content must be a string or a list of parts, got %s", path, got)
  end
end

---Many templates write any role that they are given, and "Assistant" would then be trained on nothing.
---@param role string
---@param path string
---@param template qhost.jinja.Template
local function check_role(role, path, template)
  if ROLES[role] or template.strings[role] then return end
  fail(
    "%s has the role %s, which the template doesn't know%s",
    path,
    json.encode(role),
    options.suggest(role, ROLES)
  )
end

---A message as transformers hands it to a template: without null fields, and with reasoning under both names.
---@param message any
---@param path string
---@return qhost.jinja.Dict
local function import_message(message, path)
  check_message(message, path)
  local given, imported = values.import(message, path), values.dict()
  for _, key in ipairs(given.keys) do
    if given.map[key] ~= values.none then values.put(imported, key, given.map[key]) end
  end
  for _, field in ipairs(chat.REASONING_FIELDS) do
    local reasoning = imported.map[field]
    if reasoning then
      values.put(imported, "reasoning_content", reasoning)
      values.put(imported, "thinking", imported.map.thinking or reasoning)
      break
    end
  end
  return imported
end

---@param role string
---@return qhost.jinja.Dict
local function placeholder(role) return import_message({ role = role, content = "..." }, role) end

---One call's state.
---@class qhost.Chat
---@field handle qhost.TokenizerHandle
---@field template qhost.jinja.Template
---@field variables table<string, any>
---@field stop_ids integer[]
---@field is_stop table<integer, true>
---@field messages qhost.jinja.Dict[]
---@field prompts table<string, string[]> generation prompts, by the role that precedes the assistant
---@field last_closer? integer|false the token that ends a chat's last answer
---@field text string
---@field tokens integer[]
---@field ends integer[] the position in `text` of each token's last byte
local Chat = {}
Chat.__index = Chat

---Renders the first `count` messages, and then `extra` if given.
---@param count integer
---@param overrides table<string, any> variables
---@param extra? qhost.jinja.Dict
---@return string text
---@return table<integer, qhost.jinja.Span> spans by message
function Chat:render(count, overrides, extra)
  local messages = values.list(tables.slice(self.messages, 1, count))
  messages[count + 1] = extra
  local variables =
    tables.merge({ messages = messages, add_generation_prompt = false }, self.variables, overrides)
  return self.template:render(variables, messages)
end

---Renders the whole chat. If that fails, it tries again with null contents kept, since DeepSeek-V3's template
---recognizes a tool call by its null content.
---@param given table[] the messages as the caller gave them
---@param overrides table<string, any> variables
---@return string text
---@return table<integer, qhost.jinja.Span> spans by message
function Chat:render_all(given, overrides)
  local accepted, text, spans = pcall(self.render, self, #given, overrides)
  if accepted then return text, spans end
  local has_null = false
  for i, message in ipairs(given) do
    if message.content == json.null then
      values.put(self.messages[i], "content", values.none)
      has_null = true
    end
  end
  if not has_null then error(text, 0) end
  return self:render(#given, overrides)
end

---@param index integer
---@return string?
function Chat:role(index) return self.messages[index] and self.messages[index].map.role end

---Where message `index` lies, for a template that doesn't write it in a loop over the messages: the text that
---it appends to the rendering of those before it. Nil if it also changes that rendering.
---@param index integer
---@return qhost.jinja.Span?
function Chat:span_by_difference(index)
  local before, after = index > 1 and self:render(index - 1, {}) or "", self:render(index, {})
  local appends = #after > #before and after:sub(1, #before) == before and self.text:sub(1, #after) == after
  if not appends then return nil end
  return { first = #before + 1, last = #after }
end

---The generation prompt that would follow the first `count` messages and `extra`.
---@param count integer
---@param enable_thinking boolean? nil for the caller's choice
---@param extra? qhost.jinja.Dict
---@return string
function Chat:generation_prompt(count, enable_thinking, extra)
  local plain, spans = self:render(count, { enable_thinking = enable_thinking }, extra)
  local prompted =
    self:render(count, { enable_thinking = enable_thinking, add_generation_prompt = true }, extra)
  local last_span = spans[extra and count + 1 or count]
  local shared = math.min(common_prefix_size(plain, prompted), last_span and last_span.last or #prompted)
  return prompted:sub(shared + 1)
end

---How many bytes at the start of an assistant's turn a generation prompt would supply. The prompt for
---thinking turned off counts too, where it matches whole: those are the template's empty think tags.
---@param index integer
---@param turn string
---@param opens boolean whether no user has spoken yet
---@return integer
function Chat:prompt_size(index, turn, opens)
  local key, extra = opens and "" or self:role(index - 1) or "", opens and placeholder("user") or nil
  self.prompts[key] = self.prompts[key]
    or { self:generation_prompt(index - 1, nil, extra), self:generation_prompt(index - 1, false, extra) }
  -- An earlier turn may lack the end of the prompt, such as its think tags. Only whole tokens match.
  local size, shared = 0, common_prefix_size(self.prompts[key][1], turn)
  for _, token_end in ipairs((select(2, self.handle:encode(self.prompts[key][1], true)))) do
    if token_end <= shared then size = token_end end
  end
  for _, prompt in ipairs(self.prompts[key]) do
    -- Stray white space may surround a prompt, and a default system prompt may precede an opening turn's.
    for _, form in ipairs { prompt, strings.strip(prompt, "both") } do
      local found = native.search(turn, form, 1)
      if found and (opens or not turn:sub(1, found - 1):find("%S")) then
        size = math.max(size, found - 1 + #form)
      end
    end
  end
  return size
end

---The index of the token that holds the byte at `position`, or one past the last.
---@param position integer
---@return integer
function Chat:token_at(position)
  local low, high = 1, #self.ends + 1
  while low < high do
    local middle = math.floor((low + high) / 2)
    if self.ends[middle] < position then
      low = middle + 1
    else
      high = middle
    end
  end
  return low
end

---The stop token that opens the turn after the last message, in a template such as GLM's.
---@return integer?
function Chat:next_marker()
  local count = #self.messages
  local role = values.is_set(self.messages[count].map.tool_calls) and "tool" or "user"
  local accepted, text, spans = pcall(self.render, self, count, {}, placeholder(role))
  if not accepted then return nil end
  local span = spans[count + 1]
  local marker = self.handle:encode(text:sub(span and span.first or #self.text + 1))[1]
  return self.is_stop[marker] and marker or nil
end

---Whether the template ends an earlier answer with this token, but the last with a stop token. Harmony puts <|end|>
---where the model wrote <|return|>, and a model that learnt it would not stop.
---@param id integer
---@return boolean
function Chat:replaces_stop(id)
  if self.last_closer == nil then
    local probe = tables.merge(self, { messages = { placeholder "user" } })
    local accepted, text, spans = pcall(self.render, probe, 1, {}, placeholder "assistant")
    local ids = accepted and spans[2] and self.handle:encode(text:sub(spans[2].first, spans[2].last)) or {}
    self.last_closer = ids[#ids] or false
  end
  return self.last_closer ~= id and self.is_stop[self.last_closer] or false
end

---The index of the last token to train in an assistant's turn: its stop token, which is appended if the chat
---ends without one.
---@param index integer
---@param first integer the turn's first token after the generation prompt
---@param span qhost.jinja.Span
---@return integer
function Chat:find_stop(index, first, span)
  local tokens, last = self.tokens, math.min(self:token_at(span.last), #self.tokens)
  local closer = last
  while
    closer >= first
    and not self.is_stop[tokens[closer]]
    and not self.handle:decode({ tokens[closer] }):find("%S")
  do
    closer = closer - 1
  end
  if closer >= first and self.is_stop[tokens[closer]] then return closer end
  if self.is_stop[tokens[last + 1]] then return last + 1 end

  local ends_chat = index == #self.messages and last == #tokens
  local stop = ends_chat and self:next_marker()
  if not stop then
    -- A base model's config may not list the special token with which its template ends a turn.
    if closer >= first and self.handle:is_special(tokens[closer]) then
      local is_earlier_answer = not (ends_chat or values.is_set(self.messages[index].map.tool_calls))
      return is_earlier_answer and self:replaces_stop(tokens[closer]) and closer - 1 or closer
    end
    if not ends_chat then return last end
    stop = self.stop_ids[1]
      or fail("the template ends the assistant's turn with no stop token, and the model names none")
  end
  tokens[last + 1] = stop
  return last + 1
end

---Fills in the spans that the rendering didn't give, and checks that no message lies inside another's.
---@param spans table<integer, qhost.jinja.Span>
function Chat:complete_spans(spans)
  local answered, written = false, 0
  for index = 1, #self.messages do
    local role = self:role(index)
    answered = answered or role == "assistant"
    -- A template may move a system prompt, or a question that precedes every answer, out of its loop.
    local may_move = role == "system" or role == "developer" or (role == "user" and not answered)
    local grouped = role == "tool" and self:role(index - 1) == "tool" -- may be written with the one before
    if not may_move and not grouped then
      local span = spans[index] or self:span_by_difference(index)
      if not span or span.first <= written then
        fail(
          "can't mask messages[%d]: the template drops this %s message, or writes it out of turn",
          index,
          role
        )
      end
      ---@cast span qhost.jinja.Span
      spans[index], written = span, span.last
    end
  end
end

---@param spans table<integer, qhost.jinja.Span>
---@return integer[]
function Chat:mask(spans)
  local trained, opens = {}, true
  for index = 1, #self.messages do
    opens = opens and self:role(index) ~= "user"
    if self:role(index) == "assistant" and values.number(self.messages[index].map.weight) ~= 0 then
      local span = spans[index]
      local first =
        self:token_at(span.first + self:prompt_size(index, self.text:sub(span.first, span.last), opens))
      for position = first, self:find_stop(index, first, span) do
        trained[position] = 1
      end
    end
  end
  local mask = {}
  for position = 1, #self.tokens do
    mask[position] = position > 1 and trained[position] or 0
  end
  return mask
end

---@class qhost.ChatSetup
---@field handle qhost.TokenizerHandle
---@field template qhost.jinja.Template
---@field stop_ids integer[]
---@field variables table<string, any> plain Lua data
---@field is_unmasked? boolean skips the mask, which is slow, and which some chats can't have

---@param setup qhost.ChatSetup
---@param messages any
---@param add_generation_prompt boolean
---@return { tokens: integer[], mask: integer[] }
function chat.sequence(setup, messages, add_generation_prompt)
  if not json.is_list(messages) or #messages == 0 then
    fail("messages must be a list of one or more { role =, content = }")
  end
  local self = setmetatable({
    handle = setup.handle,
    template = setup.template,
    stop_ids = setup.stop_ids,
    is_stop = tables.set(setup.stop_ids),
    variables = {},
    messages = {},
    prompts = {},
  }, Chat)
  for name, value in pairs(setup.variables) do
    self.variables[name] = values.import(value, name)
  end
  for i, message in ipairs(messages) do
    local path = ("messages[%d]"):format(i)
    self.messages[i] = import_message(message, path)
    check_role(message.role, path, setup.template)
  end

  local text, spans = self:render_all(messages, { add_generation_prompt = add_generation_prompt })
  self.text, self.tokens, self.ends = text, self.handle:encode(text, true)
  if setup.is_unmasked then return { tokens = self.tokens } end
  self:complete_spans(spans)
  return { tokens = self.tokens, mask = self:mask(spans) }
end

return chat
