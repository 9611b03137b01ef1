-- Reads a reply in gpt-oss's harmony format, which is a run of messages:
--   <|start|>assistant<|channel|>analysis<|message|>reasoning<|end|>
--   <|start|>assistant<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"x": 1}<|call|>
--   <|start|>assistant<|channel|>final<|message|>answer<|return|>
-- The recipient may also follow the role, and commentary without one is a remark to the user.
--
-- Each marker token is decoded as a byte that UTF-8 lacks. So text that only spells a marker, as a quotation of a
-- tool's output might, is never taken for one.
local calls = require "qhost.reply.calls"
local tables = require "qhost.tables"
local tokenizers = require "qhost.tokenizer"

local harmony = {}

local START, CHANNEL, CONSTRAIN, MESSAGE, END, RETURN, CALL =
  "\248", "\249", "\250", "\251", "\252", "\253", "\254"
-- stylua: ignore
local MARKS = {
  start = START, channel = CHANNEL, constrain = CONSTRAIN, message = MESSAGE,
  ["end"] = END, ["return"] = RETURN, call = CALL,
}
local ANY, CLOSERS = START .. "-" .. CALL, END .. "-" .. CALL -- for classes in patterns
local CUE = START .. "assistant"

---@type table<qhost.Tokenizer, table<integer, string>>
local marks_by_id = setmetatable({}, { __mode = "k" })

---The byte for each marker's id. There are none unless the model chats in harmony.
---@param tokenizer qhost.Tokenizer
---@return table<integer, string>
function harmony.marks(tokenizer)
  if not marks_by_id[tokenizer] then
    marks_by_id[tokenizer] = {}
    for name, id in pairs(tokenizers.harmony(tokenizer) or {}) do
      marks_by_id[tokenizer][id] = MARKS[name]
    end
  end
  return marks_by_id[tokenizer]
end

---As tokenizer:decode, but with a byte for each marker.
---@param tokenizer qhost.Tokenizer
---@param ids integer[]
---@return string
function harmony.decode(tokenizer, ids)
  if not tokenizers.harmony(tokenizer) then return tokenizer:decode(ids) end
  local marks, parts, run = harmony.marks(tokenizer), {}, {}
  for _, id in ipairs(ids) do
    if marks[id] then
      parts[#parts + 1], run = tokenizer:decode(run) .. marks[id], {}
    else
      run[#run + 1] = id
    end
  end
  return table.concat(parts) .. tokenizer:decode(run)
end

---The header, so far, of the assistant's message in which a prompt ends. Nil if it ends in none.
---@param tokenizer qhost.Tokenizer
---@param tokens integer[]
---@param last integer the prompt's length
---@return string?
function harmony.open_header(tokenizer, tokens, last)
  local ids = tokenizers.harmony(tokenizer)
  if not ids then return nil end
  for first = last, 1, -1 do
    if tokens[first] == ids.start then
      local text = harmony.decode(tokenizer, tables.slice(tokens, first, last))
      if text:find("[" .. CLOSERS .. "]") then return nil end
      return text:match(("^%s[^%s]*%s?"):format(CUE, MESSAGE, MESSAGE))
    end
  end
  return nil
end

---@class qhost.harmony.Message
---@field channel? string nil unless the assistant wrote it
---@field recipient? string
---@field body? string nil if the header never ends
---@field header string
---@field closer string "" for the message that the text ends in

---@param text string
---@return string
local function unmarked(text) return (text:gsub("[" .. ANY .. "]", "")) end

---@param text string
---@return qhost.harmony.Message[]
local function messages_in(text)
  local messages = {}
  for whole, closer in text:gmatch(("([^%s]+)([%s]?)"):format(CLOSERS, CLOSERS)) do
    local at = whole:find(MESSAGE, 1, true)
    local header = at and whole:sub(1, at - 1) or whole
    local is_own = header:find("^" .. CUE) ~= nil
    messages[#messages + 1] = {
      channel = is_own and header:match(CHANNEL .. "%s*(%a*)") or nil,
      recipient = is_own and header:match("%sto=([^%s" .. ANY .. "]*)") or nil,
      body = at and whole:sub(at + 1),
      header = header,
      closer = closer,
    }
  end
  return messages
end

---The last message of the final channel, or "".
---@param text string from the start of a header
---@return string
function harmony.answer(text)
  local answer = ""
  for _, message in ipairs(messages_in(text)) do
    if message.channel == "final" and not message.recipient then answer = message.body or answer end
  end
  return unmarked(answer)
end

---@param message qhost.harmony.Message
---@return qhost.ToolCall
local function call_of(message)
  local name, body = (message.recipient or ""):gsub("^functions%.", ""), message.body
  if name == "" then return { fault = "it names no tool" } end
  if not body then return { name = name, fault = "it has no arguments" } end
  if unmarked(body) ~= body then return { name = name, fault = "its arguments hold a special token" } end
  return calls.named(name, body)
end

---What a header without a body says, beyond a role and a channel.
---@param header string
---@return string
local function stray_text(header)
  if CUE:sub(1, #header) == header then return "" end
  return unmarked((header:gsub("^" .. CUE, ""):gsub("^" .. CHANNEL .. "%a*", "")))
end

---Takes the arguments of reply.read. What can't be read goes last, so that the content only ever grows.
---@param text string
---@param form qhost.ReplyForm
---@param is_whole boolean
---@return qhost.Reply
function harmony.read(text, form, is_whole)
  local reasoning, content, found, spelt, stray, is_malformed = {}, {}, {}, {}, {}, false
  local function add(list, part) list[#list + 1] = part ~= "" and part or nil end
  for _, message in ipairs(messages_in(text)) do
    local body = unmarked(message.body or "")
    if message.recipient or message.closer == CALL then
      found[#found + 1] = call_of(message)
      is_malformed = is_malformed or found[#found].fault ~= nil
      add(spelt, message.recipient and ("to=%s %s"):format(message.recipient, body) or "")
    end
    if not (message.body or message.recipient) then add(stray, stray_text(message.header)) end
    if body ~= "" and not message.recipient then
      if message.channel == "final" or message.channel == "commentary" then
        add(content, body)
      elseif form.separates_reasoning then
        add(reasoning, body)
      else
        add(content, "<think>" .. body .. (message.closer ~= "" and "</think>" or ""))
      end
    end
  end
  local read = { reasoning = reasoning[1] and table.concat(reasoning, "\n\n"), calls = {} }
  if is_whole then
    tables.extend(content, stray)
    if is_malformed or not form.schemas then tables.extend(content, spelt) end
    read.calls, read.is_malformed, read.answer =
      form.schemas and found or {}, is_malformed or nil, harmony.answer(text)
  end
  read.content = table.concat(content, "\n\n")
  return read
end

return harmony
