-- Data sets: reading files, turning records into examples, and seeded splits and batches.
local encoders = require "qhost.data.examples"
local fields = require "qhost.data.fields"
local model = require "qhost.model"
local options = require "qhost.options"
local preview = require "qhost.data.preview"
local progress = require "qhost.progress"
local random = require "qhost.random"
local source = require "qhost.data.source"
local stream = require "qhost.data.stream"

local data = {}

---@class qhost.ReadOptions
---@field columns? string|table<string, string>|false the file's names for fields, as in "prompt=Question"

---@class qhost.OpenOptions: qhost.ReadOptions
---@field stream? boolean by default, for over 32 MiB of text

local COLUMNS = { type = "string|table|boolean" }
local STREAM_BYTES = 32 * 2 ^ 20

---@param caller string
---@param path any
---@param columns any
---@return qhost.data.Source
local function open_source(caller, path, columns)
  if type(path) ~= "string" then fields.fail("%s: expected a file's path, got %s", caller, type(path)) end
  if columns == true then fields.fail("%s: option 'columns' must be such as prompt=question", caller) end
  return source.open(path, fields.parse_columns(columns))
end

---The records of a JSONL, JSON, CSV or TSV file, plain or gzipped. A field that is null is left out.
---@param path string
---@param opts? qhost.ReadOptions
---@return table[]
function data.read(path, opts)
  local o = options.check("q.data.read", type(opts) == "table" and opts or nil, { columns = COLUMNS })
  return open_source("q.data.read", path, o.columns):read_all()
end

---As `read`, but a large file gives a stream: a list for `#` and `[i]` that reads a record when it is asked for.
---@param path string
---@param opts? qhost.OpenOptions
---@return table[]
function data.open(path, opts)
  local o = options.check("q.data.open", opts, { columns = COLUMNS, stream = { type = "boolean" } })
  local file = open_source("q.data.open", path, o.columns)
  if o.stream == false or (not o.stream and file.size <= STREAM_BYTES) then return file:read_all() end
  file:record(file.count) -- a file that was cut short fails now, not hours into a run
  progress.say(("streaming %d records from %s"):format(file.count, path))
  return stream.new { count = file.count, make = function(index) return file:record(index) end }
end

---@class qhost.EncodeOptions
---@field chat? boolean false leaves out the chat template
---@field max_length? integer examples with more tokens are left out, and reported

local CHAT = { type = "boolean", default = true }
local ENCODING = { chat = CHAT, max_length = { type = "integer", min = 1, default = math.huge } }

---@alias qhost.data.Kind "sequences"|"questions"|"preferences"

---@param kind qhost.data.Kind
---@param tokenizer qhost.Tokenizer
---@param records table[]
---@param index integer
---@param use_template boolean
---@return table example
---@return integer length
---@return string origin
local function encode(kind, tokenizer, records, index, use_template)
  local record = records[index]
  local origin = fields.sources[record] and fields.sources[record].origin or ("record " .. index)
  local ok, example, length = pcall(encoders[kind], tokenizer, record, use_template)
  if not ok then fields.fail("%s: %s", origin, tostring(example)) end
  return example, length, origin
end

---Encodes the records, a stream's when they are asked for, and leaves out those that are too long.
---@param kind qhost.data.Kind
---@param tokenizer qhost.Tokenizer
---@param records table[]
---@param opts? qhost.EncodeOptions
---@return table[]
local function encode_all(kind, tokenizer, records, opts)
  local o, is_stream = options.check("q.data." .. kind, opts, ENCODING), stream.of(records) ~= nil
  if not tokenizer then fields.fail("q.data.%s: the model has no tokenizer", kind) end
  local seen, long, first_long, next_report = 0, 0, nil, 1
  local function report()
    local text = "%d of %d examples%s have over max_length=%d tokens and are left out; the first is %s"
    return text:format(long, seen, is_stream and " read so far" or "", o.max_length, first_long)
  end
  local function make(index)
    local example, length, origin = encode(kind, tokenizer, records, index, o.chat)
    seen = seen + 1
    if length <= o.max_length then return example end
    long, first_long = long + 1, first_long or ("%s, with %d"):format(origin, length)
    if is_stream and long == next_report then
      progress.say(report())
      next_report = 4 * next_report
    end
    return nil
  end
  if is_stream then return stream.new { count = #records, make = make, report = report } end

  local kept, bar = {}, progress.new("tokenizing", #records)
  for index = 1, #records do
    kept[#kept + 1] = make(index)
    bar:update(index)
  end
  bar:finish()
  if long > 0 and #kept == 0 then error(report(), 0) end
  if long > 0 then progress.say(report()) end
  return kept
end

---Sequences for SFT, from chats or from prompts with their completions.
---@param tokenizer qhost.Tokenizer
---@param records table[]
---@param opts? qhost.EncodeOptions
---@return table[]
function data.sequences(tokenizer, records, opts) return encode_all("sequences", tokenizer, records, opts) end

---Prompts for RL, from records with `prompt` and `answer`.
---@param tokenizer qhost.Tokenizer
---@param records table[]
---@param opts? qhost.EncodeOptions
---@return { tokens: integer[], answer: string, record: table }[]
function data.questions(tokenizer, records, opts) return encode_all("questions", tokenizer, records, opts) end

---Pairs of sequences, from records with `chosen` and `rejected`. A pair is left out if either is too long.
---@param tokenizer qhost.Tokenizer
---@param records table[]
---@param opts? qhost.EncodeOptions
---@return { chosen: table, rejected: table }[]
function data.preferences(tokenizer, records, opts) return encode_all("preferences", tokenizer, records, opts) end

local PREVIEW = {
  index = { type = "integer|boolean", min = 1, default = 1 },
  as = { type = "string", choices = { "sequences", "questions", "preferences" }, default = "sequences" },
  chat = CHAT,
}

---Prints an example's tokens beside its loss mask.
---@param of string|qhost.Model|qhost.Tokenizer a model's name loads its tokenizer, and no weights
---@param examples table an example or a record, or a list of them
---@param opts? { index?: integer|boolean, as?: qhost.data.Kind, chat?: boolean } `as` and `chat` encode a record
function data.preview(of, examples, opts)
  local o = options.check("q.data.preview", opts, PREVIEW)
  local tokenizer = type(of) == "string" and model.load_tokenizer(of)
    or type(of) == "table" and (of.tokenizer or of)
  if not (tokenizer and tokenizer.decode) then fields.fail "q.data.preview: the model has no tokenizer" end
  ---@cast tokenizer qhost.Tokenizer
  if type(examples) ~= "table" and not stream.of(examples) then
    fields.fail("q.data.preview: expected an example or a list of them, got %s", type(examples))
  end
  local list, index = #examples > 0 and examples or { examples }, tonumber(o.index) or 1
  local example = list[index] or fields.fail("there is no example %d to preview, only %d", index, #list)
  local is_encoded = type(example.chosen) == "table" and example.chosen.tokens
    or type(example.tokens) == "table"
  if not is_encoded then example = encode(o.as, tokenizer, list, index, o.chat) end
  if example.chosen and not example.tokens then
    print("chosen\n" .. preview.format(tokenizer, example.chosen))
    print("\nrejected\n" .. preview.format(tokenizer, example.rejected))
  else
    -- A question's loss falls on what is sampled after it.
    print(preview.format(tokenizer, example.record and { tokens = example.tokens, mask = {} } or example))
  end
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
  local order, streamed = permutation(#examples, "split", o.seed), stream.of(examples)
  if streamed then return stream.split(streamed, order, o.held_out) end
  local train, held_out = {}, {}
  for place, index in ipairs(order) do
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
