-- Reads what an assistant wrote as reasoning, content and tool calls, whole or as it grows. Text that it has returned
-- never changes, so the pieces of a stream add up to the whole.
local calls = require "qhost.reply.calls"
local harmony = require "qhost.reply.harmony"
local json = require "qhost.json"
local native_tokenizer = require("qhost.tokenizer").handle
local search = require("qhost.native.tokenizer").search
local tables = require "qhost.tables"
local trim = require("qhost.text").trim

local reply = { admits = calls.admits, decode = harmony.decode }

local THINK, END_THINK = "<think>", "</think>"
local LONGEST_TAG = 32 -- bytes

---@class qhost.Reply
---@field reasoning? string
---@field content string what stands outside the reasoning and the calls
---@field calls qhost.ToolCall[] none until the reply is whole
---@field is_malformed? boolean a call has a fault, so the content keeps the text of them all
---@field answer? string harmony's final channel

---How the replies to one prompt are read.
---@class qhost.ReplyForm
---@field start string the reply's first characters, which are in the prompt
---@field is_harmony? boolean
---@field is_reasoning? boolean the prompt ends inside <think>, as those of GLM and Qwen3.5 do
---@field separates_reasoning boolean
---@field calls qhost.CallForm
---@field schemas? table<string, any> of the tools, if it may call any
---@field one_call? boolean

---@param tokenizer qhost.Tokenizer
---@param prompt integer[]
---@param schemas? table<string, any> from reply.schemas
---@param call_form? qhost.CallForm by default, the tagged ones
---@return qhost.ReplyForm
function reply.form(tokenizer, prompt, schemas, call_form)
  local header = harmony.open_header(tokenizer, prompt, #prompt)
  local ending = tables.slice(prompt, math.max(#prompt - 11, 1))
  return {
    start = header or "",
    is_harmony = header ~= nil,
    is_reasoning = tokenizer:decode(ending):find(THINK .. "%s*$") ~= nil,
    separates_reasoning = true,
    calls = call_form or calls.tagged,
    schemas = schemas,
  }
end

---Writes the start of a reply for the model, with no reasoning before it.
---@param tokenizer qhost.Tokenizer
---@param prompt integer[] which is extended
---@param form qhost.ReplyForm which is changed to suit
---@param start string
function reply.prefill(tokenizer, prompt, form, start)
  local ids = tokenizer:encode((form.is_reasoning and END_THINK or "") .. start)
  tables.extend(prompt, ids)
  form.start, form.is_reasoning = harmony.open_header(tokenizer, prompt, #prompt) or start, false
end

---Whether reply.read needs this special token in the text, as it does <think>.
---@param tokenizer qhost.Tokenizer
---@param form qhost.ReplyForm
---@param id integer
---@return boolean
function reply.is_read(tokenizer, form, id)
  if form.is_harmony then return harmony.marks(tokenizer)[id] ~= nil end
  local text = native_tokenizer(tokenizer):token_bytes(id)
  if text == THINK or text == END_THINK then return form.separates_reasoning end
  for _, tag in ipairs(form.schemas and form.calls.tags or {}) do
    if text == tag then return true end
  end
  return false
end

---The text of a whole turn for reply.read, without its stop token, unless that is a harmony marker.
---@param tokenizer qhost.Tokenizer
---@param ids integer[]
---@return string
function reply.decode_turn(tokenizer, ids)
  local last = #ids
  for _, id in ipairs(tokenizer.stop_ids) do
    if id == ids[#ids] and not harmony.marks(tokenizer)[id] then last = #ids - 1 end
  end
  return reply.decode(tokenizer, tables.slice(ids, 1, last))
end

---@param text string
---@param is_reasoning? boolean whether the prompt ended inside the reasoning
---@return string? reasoning
---@return string rest
function reply.split_reasoning(text, is_reasoning)
  local start = text:match("^%s*" .. THINK .. "()") or is_reasoning and 1
  if not start then return nil, text end
  local close = search(text, END_THINK, start)
  return trim(text:sub(start, close and close - 1)),
    close and text:match("^%s*(.*)", close + #END_THINK) or ""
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

---The text without an ending that may yet become a tag.
---@param text string
---@param form qhost.ReplyForm
---@return string
local function settled(text, form)
  local tail = text:sub(-LONGEST_TAG):match "<[^<]*$"
  for _, tag in ipairs(tail and { THINK, END_THINK, unpack(form.calls.tags) } or {}) do
    if #tail < #tag and tag:sub(1, #tail) == tail then return text:sub(1, -#tail - 1) end
  end
  return text
end

---Never fails, whatever the text. A call inside the reasoning doesn't count.
---@param text string the completion so far, from reply.decode
---@param form qhost.ReplyForm
---@param is_whole boolean
---@return qhost.Reply
function reply.read(text, form, is_whole)
  if form.is_harmony then return harmony.read(form.start .. text, form, is_whole) end
  local read = { content = form.start .. (is_whole and text or settled(text, form)), calls = {} }
  if form.separates_reasoning then
    read.reasoning, read.content = reply.split_reasoning(read.content, form.is_reasoning)
    if not (is_whole or read.content:find "%S") then read.content = "" end -- <think> may follow
  end
  if not form.schemas then return read end
  local rest = read.content:sub(1, (form.calls.first(read.content) or 0) - 1)
  if is_whole then
    read.calls, rest = form.calls.take(read.content, form.schemas)
  end
  for _, call in ipairs(read.calls) do
    if call.fault then read.is_malformed = true end
  end
  read.content = trim(read.is_malformed and read.content or rest)
  return read
end

return reply
