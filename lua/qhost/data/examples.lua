-- One record as tokens: a sequence for SFT, a question for RL, or a preference pair.
local answers = require "qhost.answers"
local common_prefix_size = require("qhost.text").common_prefix_size
local fail = require "qhost.fail"
local fields = require "qhost.data.fields"
local json = require "qhost.json"
local messages = require "qhost.data.messages"
local older_run = require "qhost.older_run"
local render = require "qhost.data.render"
local tables = require "qhost.tables"
local truncate = require("qhost.text").truncate

local examples = {}

---@param sequence table
---@return table sequence
local function require_trained_token(sequence)
  for i = 2, #sequence.tokens do
    if sequence.mask[i] == 1 then return sequence end
  end
  fail "there is nothing to learn: the record has no turn with the role 'assistant' and a weight of 1"
end

---The key of a document, in a record that has neither a chat nor a prompt.
---@param record table
---@return string?
local function document_key(record)
  if fields.is_named(record, "text") then return "text" end
  if messages.chat_key(record) or fields.find(record, "prompt") then return nil end
  local key = fields.find(record, "text")
  local reply = key and fields.find(record, "completion")
  if reply then
    fail("'%s' has no prompt; give columns=prompt=%s, or columns=text=%s for it alone", reply, key, key)
  end
  return key
end

---@alias qhost.data.Encoder fun(encoding: qhost.data.Encoding, record: table): table, integer

---Each of these returns the example and its length in tokens.
---@type qhost.data.Encoder
function examples.sequences(encoding, record)
  local document, whole = document_key(record), messages.chat_key(record)
  local sequence
  if document then
    if fields.text(record, document) == "" then return { tokens = {}, mask = {} }, 0 end
    if encoding.system then fields.note "system= is ignored for a record of plain 'text'" end
    sequence = render.plain(encoding.tokenizer, "", fields.text(record, document))
  elseif not encoding.chat then
    local prompt = messages.plain_prompt(record, fields.need(record, "prompt"), encoding.system)
    sequence =
      render.plain(encoding.tokenizer, prompt, fields.text(record, fields.need(record, "completion")))
  elseif whole then
    local chat = messages.opening(record, whole, encoding.system)
    local reply = chat[#chat].role ~= "assistant" and fields.find(record, "completion")
    if reply then
      older_run.differs "a completion beside a chat"
      messages.append(chat, record, reply, "assistant")
    end
    sequence = render.for_training(encoding, record, chat, 0)
  else
    local chat = messages.opening(record, fields.need(record, "prompt"), encoding.system)
    local given = #chat
    messages.append(chat, record, fields.need(record, "completion"), "assistant")
    sequence = render.for_training(encoding, record, chat, given)
  end
  return require_trained_token(sequence), #sequence.tokens
end

---Cuts a chat that ends in a reply back to its user's last message, since the reply is what is to be sampled.
---@param chat table[]
---@return string? reply
local function take_reply(chat)
  local reply, last = chat[#chat], #chat
  while last > 0 and chat[last].role ~= "user" do
    last = last - 1
  end
  if last == 0 and reply.role == "assistant" then fail "the prompt has no turn with the role 'user'" end
  if last == 0 then
    fields.note "a prompt has no turn with the role 'user'; columns=prompt=NAME picks another"
  end
  if reply.role ~= "assistant" then return nil end
  for index = #chat, last + 1, -1 do
    chat[index] = nil
  end
  older_run.differs "a prompt that ends in a reply"
  fields.note "what follows a chat's last user's message is left out of its prompt"
  return type(reply.content) == "string" and reply.content or nil
end

---@class qhost.Question
---@field tokens integer[] they end with the generation prompt
---@field prompt string|table[] the text or the messages that they stand for
---@field answer? string as the record has it
---@field reference? string the final answer that the checker reads in `answer`
---@field record table
---@internal
---@field origin? string the record's file and line

---@type qhost.data.Encoder
function examples.questions(encoding, record)
  local key = record.prompt ~= nil and not record.messages and "prompt"
    or messages.chat_key(record)
    or not fields.find(record, "prompt") and fields.find(record, "text")
    or fields.need(record, "prompt")
  local question, reply = { record = record, origin = fields.origin(record) }, nil
  if encoding.chat then
    local chat = messages.opening(record, key, encoding.system)
    reply = take_reply(chat)
    question.prompt = #chat == 1 and type(record[key]) ~= "table" and chat[1].content or chat
    question.tokens = render.chat(encoding, record, chat, true).tokens
  else
    local text = messages.plain_prompt(record, key, encoding.system)
    if text == "" then fail "the prompt is empty" end
    question.prompt, question.tokens = text, render.plain(encoding.tokenizer, text).tokens
  end
  question.answer = fields.answer(record) or reply
  question.reference = question.answer and answers.read(question.answer)
  return question, #question.tokens
end

---@param a table
---@param b table?
---@return boolean
local function same_message(a, b)
  return b ~= nil
    and a.role == b.role
    and json.encode { a.content, a.tool_calls or {} } == json.encode { b.content, b.tool_calls or {} }
end

---How many messages open both chats alike, leaving each at least its last.
---@param a table[]
---@param b table[]
---@return integer
local function shared_messages(a, b)
  local count = 0
  while count < math.min(#a, #b) - 1 and same_message(a[count + 1], b[count + 1]) do
    count = count + 1
  end
  return count
end

---One side of a pair as a whole chat. The side is a reply, the turns that follow a prompt of messages, or a chat
---that repeats the prompt, perhaps without its system message and earlier turns.
---@param encoding qhost.data.Encoding
---@param record table
---@param prompt_key string?
---@param key string
---@return table[] chat
---@return integer? given how many of its messages are the prompt, if that is known
local function side_of(encoding, record, prompt_key, key)
  local side = messages.from_transcript(record[key]) or messages.append({}, record, key, "assistant")
  local is_reply = side[1].role == "assistant"
  if not (is_reply or side[1].role ~= "system" and type(record[prompt_key]) == "table") then
    messages.add_system(side, record, encoding.system)
    return side
  end
  local chat = messages.opening(record, prompt_key or fields.need(record, "prompt"), encoding.system)
  if is_reply then take_reply(chat) end
  local given = #chat - (not is_reply and chat[#chat].role == "user" and 1 or 0)
  for index = #chat, 1, -1 do
    if not is_reply and same_message(chat[index], side[1]) then given = index - 1 end
  end
  if not is_reply and given > 0 then older_run.differs "a pair of chats beside a prompt" end
  return table.move(side, 1, #side, given + 1, tables.slice(chat, 1, given)), is_reply and given or nil
end

---@param encoding qhost.data.Encoding
---@param record table
---@param prompt_key string?
---@return table chosen, table rejected
local function chat_pair(encoding, record, prompt_key)
  local chosen, given = side_of(encoding, record, prompt_key, fields.need(record, "chosen"))
  local rejected, also_given = side_of(encoding, record, prompt_key, fields.need(record, "rejected"))
  given = given or also_given or shared_messages(chosen, rejected)
  return render.for_training(encoding, record, chosen, given),
    render.for_training(encoding, record, rejected, given)
end

---The words that open both texts alike.
---@param a string
---@param b string
---@return string
local function shared_opening(a, b)
  local shared = truncate(a, common_prefix_size(a, b))
  return shared:match "^(.*)%s" or shared
end

---@param encoding qhost.data.Encoding
---@param record table
---@param prompt_key string? without one, the prompt is what the two texts share
---@return table chosen, table rejected
local function plain_pair(encoding, record, prompt_key)
  local chosen = fields.text(record, fields.need(record, "chosen"))
  local rejected = fields.text(record, fields.need(record, "rejected"))
  local shared = prompt_key and "" or shared_opening(chosen, rejected)
  if not prompt_key and shared == "" then fields.need(record, "prompt") end
  local prompt = messages.plain_prompt(record, prompt_key, encoding.system) .. shared
  return render.plain(encoding.tokenizer, prompt, chosen:sub(#shared + 1)),
    render.plain(encoding.tokenizer, prompt, rejected:sub(#shared + 1))
end

---@type qhost.data.Encoder
function examples.preferences(encoding, record)
  local prompt_key, text =
    fields.find(record, "prompt") or messages.chat_key(record) or fields.prompt(record),
    record[fields.need(record, "chosen")]
  local is_plain = not prompt_key and type(text) == "string" and not messages.from_transcript(text)
  if is_plain and encoding.chat then
    fields.note "a pair of texts without a prompt is encoded without the chat template"
  end
  local chosen, rejected = (encoding.chat and not is_plain and chat_pair or plain_pair)(
    encoding,
    record,
    prompt_key
  )
  return { chosen = require_trained_token(chosen), rejected = require_trained_token(rejected) },
    math.max(#chosen.tokens, #rejected.tokens)
end

return examples
