-- One record as tokens: a sequence for SFT, a question for RL, or a preference pair.
local fields = require "qhost.data.fields"
local messages = require "qhost.data.messages"
local tool_calls = require "qhost.data.tool_calls"

local examples = {}

---@param tokenizer qhost.Tokenizer
---@param record table
---@param chat table[]
---@param add_generation_prompt? boolean
---@return { tokens: integer[], mask: integer[] }
local function render(tokenizer, record, chat, add_generation_prompt)
  tool_calls.fit(tokenizer, chat)
  return tokenizer:chat(
    chat,
    { tools = messages.tools(record), add_generation_prompt = add_generation_prompt }
  )
end

---Renders `chat`, teaching none of its first `given` messages.
---@param tokenizer qhost.Tokenizer
---@param record table
---@param chat table[]
---@param given integer
---@return table sequence
local function render_reply(tokenizer, record, chat, given)
  local context = given > 1 and #render(tokenizer, record, table.move(chat, 1, given, 1, {})).tokens or 0
  local sequence = render(tokenizer, record, chat)
  for i = 1, math.min(context, #sequence.tokens) do
    sequence.mask[i] = 0
  end
  return sequence
end

---@param tokenizer qhost.Tokenizer
---@param record table
---@param reply string the field that follows the prompt
---@return table sequence
local function plain_sequence(tokenizer, record, reply)
  local tokens, mask = tokenizer:encode(messages.prompt_text(record, fields.need(record, "prompt"))), {}
  local prompt_length = #tokens
  for _, id in ipairs(tokenizer:encode(fields.text(record, fields.need(record, reply)))) do
    tokens[#tokens + 1] = id
  end
  tokens[#tokens + 1] = tokenizer.stop_ids[1]
  for i = 1, #tokens do
    mask[i] = i > prompt_length and 1 or 0
  end
  return { tokens = tokens, mask = mask }
end

---@param sequence table
---@return table sequence
local function teaches(sequence)
  for i = 2, #sequence.tokens do
    if sequence.mask[i] == 1 then return sequence end
  end
  error("there is nothing to learn: the record has no turn with the role 'assistant'", 0)
end

---@alias qhost.data.Encoder fun(tokenizer: qhost.Tokenizer, record: table, use_template: boolean): table, integer

---Each of these returns the example and its length in tokens.
---@type qhost.data.Encoder
function examples.sequences(tokenizer, record, use_template)
  local whole = messages.chat_key(record)
  local sequence
  if not use_template then
    sequence = plain_sequence(tokenizer, record, "completion")
  elseif whole then
    sequence = render(tokenizer, record, messages.opening(record, whole))
  else
    local chat = messages.opening(record, fields.need(record, "prompt"))
    local given = #chat
    messages.append(chat, record, fields.need(record, "completion"), "assistant")
    sequence = render_reply(tokenizer, record, chat, given)
  end
  return teaches(sequence), #sequence.tokens
end

---@type qhost.data.Encoder
function examples.questions(tokenizer, record, use_template)
  local key = record.prompt ~= nil and not record.messages and "prompt"
    or messages.chat_key(record)
    or fields.need(record, "prompt")
  local tokens = use_template and render(tokenizer, record, messages.opening(record, key), true).tokens
    or tokenizer:encode(messages.prompt_text(record, key))
  local answer = fields.text(record, fields.need(record, "answer"))
  if #tokens == 0 then fields.fail "the prompt is empty" end
  if not answer:find "%S" then fields.fail "the answer is empty" end
  return { tokens = tokens, answer = answer, record = record }, #tokens
end

---How many messages open both chats alike, leaving each at least its last.
---@param a table[]
---@param b table[]
---@return integer
local function shared_messages(a, b)
  local count = 0
  for i = 1, math.min(#a, #b) - 1 do
    if a[i].role ~= b[i].role or a[i].content ~= b[i].content or a[i].tool_calls or b[i].tool_calls then
      break
    end
    count = i
  end
  return count
end

---@param tokenizer qhost.Tokenizer
---@param record table
---@return table chosen, table rejected
local function chat_pair(tokenizer, record)
  local chats, given = {}, nil
  for i, side in ipairs { "chosen", "rejected" } do
    local key = fields.need(record, side)
    chats[i] = messages.append({}, record, key, "assistant")
    if chats[i][1].role == "assistant" then -- else it is a whole chat, which repeats the prompt
      local chat = messages.opening(
        record,
        fields.find(record, "prompt") or messages.chat_key(record) or fields.need(record, "prompt")
      )
      given, chats[i] = #chat, chat
      messages.append(chat, record, key, "assistant")
    end
  end
  given = given or shared_messages(chats[1], chats[2])
  return render_reply(tokenizer, record, chats[1], given), render_reply(tokenizer, record, chats[2], given)
end

---@type qhost.data.Encoder
function examples.preferences(tokenizer, record, use_template)
  local chosen, rejected
  if use_template then
    chosen, rejected = chat_pair(tokenizer, record)
  else
    chosen, rejected =
      plain_sequence(tokenizer, record, "chosen"), plain_sequence(tokenizer, record, "rejected")
  end
  return { chosen = teaches(chosen), rejected = teaches(rejected) },
    math.max(#chosen.tokens, #rejected.tokens)
end

return examples
