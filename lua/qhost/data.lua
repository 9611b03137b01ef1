-- Data sets: reading JSONL, turning records into sequences and prompts, and seeded splits and batches.
local files = require "qhost.files"
local json = require "qhost.json"
local options = require "qhost.options"
local progress = require "qhost.progress"
local random = require "qhost.random"

local data = {}

---"file:line" of each record that was read, for messages.
---@type table<table, string>
local origins = setmetatable({}, { __mode = "k" })

---The objects of a JSONL file. A field that is null is left out.
---@param path string
---@return table[]
function data.read(path)
  local text = files.read(path):gsub("^\239\187\191", ""):gsub("\r\n?", "\n")
  if text:find("%z") then error(path .. " is not UTF-8 text: is it compressed, or saved as UTF-16?", 0) end
  local records, number = {}, 0
  for line in (text .. "\n"):gmatch("([^\n]*)\n") do
    number = number + 1
    if line:find("%S") then
      local origin, ok, record = path .. ":" .. number, pcall(json.decode, line)
      if not (ok and json.is_object(record)) then
        error(
          ("%s: each line must be one JSON object%s"):format(origin, ok and "" or ": " .. tostring(record)),
          0
        )
      end
      for key, value in pairs(record) do
        if value == json.null then record[key] = nil end
      end
      records[#records + 1], origins[record] = record, origin
    end
  end
  if #records == 0 then error(path .. " has no records", 0) end
  return records
end

---The shortest exact form of `number` without an exponent, as a person would write it.
---@param number number
---@return string
local function decimal(number)
  for places = 0, 30 do
    local text = ("%." .. places .. "f"):format(number)
    if tonumber(text) == number then return text end
  end
  return tostring(number)
end

---A field as text. Numbers and booleans count, since spreadsheets and scripts write answers that way.
---@param record table
---@param name string
---@return string
local function text_of(record, name)
  local value = record[name]
  if value == nil then
    error(("the record has no '%s', only: %s"):format(name, table.concat(json.keys(record), ", ")), 0)
  end
  if type(value) == "number" then return decimal(value) end
  if type(value) == "boolean" then return tostring(value) end
  if type(value) ~= "string" then error(("'%s' must be text"):format(name), 0) end
  return value
end

local ROLES = { system = true, developer = true, user = true, assistant = true, tool = true }

---A template would pass over a misspelt role, or print a missing content, without a word.
---@param message any
---@param label string
---@return table message
local function tidy_message(message, label)
  if type(message) ~= "table" or type(message.role) ~= "string" then error(label .. " has no role", 0) end
  local role = message.role:lower():gsub("%s", "")
  if not ROLES[role] then
    error(("%s has the unknown role '%s'%s"):format(label, message.role, options.suggest(role, ROLES)), 0)
  end
  local content = message.content ~= json.null and message.content
  if not (content or message.tool_calls) then error(label .. " has no content", 0) end
  message.role, message.content = role, type(content) == "number" and decimal(content) or content or ""
  return message
end

---Appends a field to `messages`: a list of messages as it is, and text as one message from `role`.
---@param messages table[]
---@param record table
---@param name string
---@param role string
---@return table[] messages
local function add_messages(messages, record, name, role)
  local value = record[name]
  if type(value) ~= "table" then value = { { role = role, content = text_of(record, name) } } end
  if #value == 0 then error(("'%s' must be a list of messages"):format(name), 0) end
  for index, message in ipairs(value) do
    messages[#messages + 1] = tidy_message(message, ("message %d of '%s'"):format(index, name))
  end
  return messages
end

---@param tokenizer table
---@param record table
---@return table sequence
local function chat_sequence(tokenizer, record)
  if record.messages then return tokenizer:chat(add_messages({}, record, "messages", "user")) end
  local messages = add_messages({}, record, "prompt", "user")
  local context = #messages > 1 and #tokenizer:chat(messages).tokens or 0
  local sequence = tokenizer:chat(add_messages(messages, record, "completion", "assistant"))
  for i = 1, math.min(context, #sequence.tokens) do
    sequence.mask[i] = 0 -- an assistant's turn inside the prompt isn't taught
  end
  return sequence
end

---@param tokenizer table
---@param record table
---@return table sequence
local function plain_sequence(tokenizer, record)
  local tokens, mask = tokenizer:encode(text_of(record, "prompt")), {}
  local prompt_length = #tokens
  for _, id in ipairs(tokenizer:encode(text_of(record, "completion"))) do
    tokens[#tokens + 1] = id
  end
  tokens[#tokens + 1] = tokenizer.stop_ids[1]
  for i = 1, #tokens do
    mask[i] = i > prompt_length and 1 or 0
  end
  return { tokens = tokens, mask = mask }
end

local ENCODING = {
  chat = { type = "boolean", default = true },
  max_length = { type = "integer", min = 1, default = math.huge },
}

---Encodes every record, and leaves out those that are too long, saying how many.
---@param records table[]
---@param max_length number
---@param encode fun(record: table): { tokens: integer[] }
---@return table[]
local function encode_all(records, max_length, encode)
  local kept, first_long, bar = {}, nil, progress.new("tokenizing", #records)
  for index, record in ipairs(records) do
    local origin, ok, encoded = origins[record] or ("record " .. index), pcall(encode, record)
    if not ok then error(("%s: %s"):format(origin, tostring(encoded)), 0) end
    if #encoded.tokens <= max_length then
      kept[#kept + 1] = encoded
    else
      first_long = first_long or ("%s, with %d"):format(origin, #encoded.tokens)
    end
    bar:update(index)
  end
  bar:finish()
  if first_long then
    local report = "%d of %d examples have over max_length=%d tokens and are left out; the first is %s"
    report = report:format(#records - #kept, #records, max_length, first_long)
    if #kept == 0 then error(report, 0) end
    progress.say(report)
  end
  return kept
end

---Sequences for SFT, from records with `messages`, or with `prompt` and `completion`.
---@param tokenizer table
---@param records table[]
---@param opts? { chat?: boolean, max_length?: integer }
---@return table[]
function data.sequences(tokenizer, records, opts)
  local o = options.check("q.data.sequences", opts, ENCODING)
  if not tokenizer then error("q.data.sequences: the model has no tokenizer", 0) end
  return encode_all(records, o.max_length, function(record)
    local sequence = (o.chat and chat_sequence or plain_sequence)(tokenizer, record)
    for i = 2, #sequence.tokens do
      if sequence.mask[i] == 1 then return sequence end
    end
    error("there is nothing to learn: the record has no turn with the role 'assistant'", 0)
  end)
end

---Prompts for RL, from records with `prompt` and `answer`.
---@param tokenizer table
---@param records table[]
---@param opts? { chat?: boolean, max_length?: integer }
---@return { tokens: integer[], answer: string, record: table }[]
function data.questions(tokenizer, records, opts)
  local o = options.check("q.data.questions", opts, ENCODING)
  if not tokenizer then error("q.data.questions: the model has no tokenizer", 0) end
  return encode_all(records, o.max_length, function(record)
    local name = record.messages and "messages" or "prompt"
    local tokens = o.chat
        and tokenizer:chat(add_messages({}, record, name, "user"), { add_generation_prompt = true }).tokens
      or tokenizer:encode(text_of(record, name))
    local answer = text_of(record, "answer")
    if #tokens == 0 then error("the prompt is empty", 0) end
    if not answer:find("%S") then error("the answer is empty", 0) end
    return { tokens = tokens, answer = answer, record = record }
  end)
end

---@param count integer
---@param ... number|string the generator's key
---@return integer[]
local function permutation(count, ...)
  local order = {}
  for i = 1, count do
    order[i] = i
  end
  return random.new(...):shuffle(order)
end

local SEED = { type = "integer", required = true }

---Holds out `held_out` examples: by default a tenth, and at most 200.
---@generic T
---@param examples T[]
---@param opts { seed: integer, held_out?: integer }
---@return T[] train, T[] held_out
function data.split(examples, opts)
  local default = math.min(math.ceil(#examples / 10), 200)
  local o = options.check(
    "q.data.split",
    opts,
    { seed = SEED, held_out = { type = "integer", min = 1, default = default } }
  )
  if o.held_out >= #examples then
    error(
      ("q.data.split: holding out %d of %d examples leaves none to train on"):format(o.held_out, #examples),
      0
    )
  end
  local train, held_out = {}, {}
  for place, index in ipairs(permutation(#examples, "split", o.seed)) do
    table.insert(place <= o.held_out and held_out or train, examples[index])
  end
  return train, held_out
end

local COUNT = { type = "integer", min = 1, required = true }
local epoch = { key = "", order = {} } -- the latest one, so that a batch costs no more than its size

---Batch number `step` of endless epochs, each in a new order. It depends on its arguments alone.
---@generic T
---@param examples T[]
---@param opts { seed: integer, step: integer, size: integer }
---@return T[]
function data.batch(examples, opts)
  local o, batch = options.check("q.data.batch", opts, { seed = SEED, step = COUNT, size = COUNT }), {}
  if #examples == 0 then error("q.data.batch: there are no examples", 0) end
  for position = (o.step - 1) * o.size, o.step * o.size - 1 do
    local key = ("epoch %d of %d, seed %d"):format(math.floor(position / #examples), #examples, o.seed)
    if key ~= epoch.key then epoch = { key = key, order = permutation(#examples, key) } end
    batch[#batch + 1] = examples[epoch.order[position % #examples + 1]]
  end
  return batch
end

return data
