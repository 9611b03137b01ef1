-- A chat or a plain text as tokens, with its loss mask.
local fields = require "qhost.data.fields"
local messages = require "qhost.data.messages"
local older_run = require "qhost.older_run"
local tables = require "qhost.tables"
local tokenizers = require "qhost.tokenizer"
local tool_calls = require "qhost.data.tool_calls"
local trim = require("qhost.text").trim

local render = {}

---How records are encoded.
---@class qhost.data.Encoding
---@field tokenizer qhost.Tokenizer
---@field chat boolean whether the template is used
---@field system? string
---@field variables? table<string, any>

---@param sequence table
---@param ids integer[]
---@param flag integer
local function append(sequence, ids, flag)
  for _, id in ipairs(ids) do
    local place = #sequence.tokens + 1
    sequence.tokens[place], sequence.mask[place] = id, flag
  end
end

---The tokenizer's BOS and `prompt`, then any `reply` and a stop token. The loss applies to those last two.
---@param tokenizer qhost.Tokenizer
---@param prompt string
---@param reply? string
---@return { tokens: integer[], mask: integer[] }
function render.plain(tokenizer, prompt, reply)
  local sequence, given, trained =
    { tokens = {}, mask = {} }, tokenizer:encode(prompt), tokenizer:encode(reply or "")
  local lacks_start = tokenizer.start_ids[1] and (given[1] or trained[1]) ~= tokenizer.start_ids[1]
  if lacks_start and not older_run.omits "a BOS token before plain text" then
    append(sequence, tokenizer.start_ids, 0)
  end
  append(sequence, given, 0)
  append(sequence, trained, 1)
  if reply and trained[#trained] ~= tokenizer.stop_ids[1] then
    append(sequence, { tokenizer.stop_ids[1] }, 1)
  elseif reply then
    older_run.differs "a text that ends with a stop token"
  end
  sequence.mask[1] = sequence.tokens[1] and 0
  return sequence
end

---@param encoding qhost.data.Encoding
---@param record table
---@param chat table[]
---@param add_generation_prompt? boolean
---@return { tokens: integer[], mask: integer[] }
function render.chat(encoding, record, chat, add_generation_prompt)
  local variables = tables.merge(encoding.variables, messages.template_variables(record))
  for name in pairs(variables) do
    if not tokenizers.template_names(encoding.tokenizer)[name] then
      fields.note(("this model's chat template never reads '%s', so setting it changes nothing"):format(name))
    end
  end
  local opts = {
    tools = tool_calls.fit_tools(encoding.tokenizer, messages.tools(record)),
    add_generation_prompt = add_generation_prompt,
    enable_thinking = variables.enable_thinking,
    variables = variables,
  }
  variables.enable_thinking = nil
  tool_calls.fit(encoding.tokenizer, chat)
  return encoding.tokenizer:chat(chat, opts)
end

---@param message table
---@return string? reasoning nil if it has none
local function reasoning_of(message)
  local reasoning = message.reasoning_content or message.thinking or message.reasoning
  local stop = type(message.content) == "string" and message.content:find("</think>", 1, true)
  if type(reasoning) ~= "string" then
    reasoning = stop and message.content:sub(1, stop - 1):gsub("^%s*<think>", "")
  end
  return reasoning and reasoning:find "%S" and trim(reasoning) or nil
end

---The chat with its last turn as the model would write it, for a template such as DeepSeek-R1's, which opens
---`<think>` for sampling but drops reasoning from every turn that it is given. Nil for another template.
---@param encoding qhost.data.Encoding
---@param record table
---@param chat table[]
---@param rendered table the template's own sequence
---@return table? sequence
local function with_last_reasoning(encoding, record, chat, rendered)
  local tokenizer, last = encoding.tokenizer, #rendered.tokens
  local sequence = render.chat(encoding, record, tables.slice(chat, 1, #chat - 1), true)
  if not tokenizer:decode(sequence.tokens):find "<think>%s*$" then return nil end
  while last > 1 and rendered.mask[last] == 0 do
    last = last - 1
  end
  local first = last
  while rendered.mask[first - 1] == 1 do
    first = first - 1
  end
  local reply = tokenizer:decode(tables.slice(rendered.tokens, first, last)):gsub("^%s*</think>", "")
  append(
    sequence,
    tokenizer:encode(reasoning_of(chat[#chat]) .. "\n</think>\n\n" .. reply:gsub("^\n+", "")),
    1
  )
  return sequence
end

---Renders `chat` with no loss on its first `given` messages. Reports any reasoning that the template drops.
---@param encoding qhost.data.Encoding
---@param record table
---@param chat table[]
---@param given integer
---@return table sequence
function render.for_training(encoding, record, chat, given)
  for index = 1, given do
    if chat[index].role == "assistant" then chat[index].weight = 0 end
  end
  local sequence, text = render.chat(encoding, record, chat), nil
  for index = 1, #chat do
    local reasoning = chat[index].role == "assistant"
      and chat[index].weight ~= 0
      and reasoning_of(chat[index])
    text = text or reasoning and encoding.tokenizer:decode(sequence.tokens)
    if reasoning and not text:find(reasoning, 1, true) then
      local restored = index == #chat and index > 1 and with_last_reasoning(encoding, record, chat, sequence)
      if restored then
        older_run.differs "a reply's reasoning"
        return restored
      end
      local turns = index == #chat and "a reply's reasoning" or "the reasoning of earlier turns"
      fields.note(("this model's chat template drops %s, so that isn't taught"):format(turns))
    end
  end
  return sequence
end

return render
