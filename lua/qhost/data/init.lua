-- Data sets: reading files, turning records into examples, and seeded splits and batches.
local encoders = require "qhost.data.examples"
local fail = require "qhost.fail"
local fields = require "qhost.data.fields"
local model = require "qhost.model"
local options = require "qhost.options"
local preview = require "qhost.data.preview"
local progress = require "qhost.progress"
local random = require "qhost.random"
local set = require "qhost.data.set"
local stream = require "qhost.data.stream"

local data = {}

---@class qhost.ReadOptions
---@field columns? string|table<string, string>|false the file's names for fields, as in "prompt=Question"

---@class qhost.OpenOptions: qhost.ReadOptions
---@field stream? boolean|number always, never, or above so many bytes of text; by default 32 MiB

local COLUMNS = { type = "string|table|boolean" }
local STREAM_BYTES = 32 * 2 ^ 20

---@param caller string
---@param path any
---@param columns any
---@return qhost.data.Set
local function open_set(caller, path, columns)
  local names = type(path) == "table" and path or { path }
  for i = 1, math.max(#names, 1) do
    if type(names[i]) ~= "string" then fail("%s: expected a file's path, got %s", caller, type(names[i])) end
  end
  if columns == true then fail("%s: option 'columns' must be such as prompt=question", caller) end
  return set.open(names, fields.parse_columns(columns))
end

---The records of a JSONL, JSON, CSV or TSV file, plain or gzipped. A field that is null is left out.
---@param path string|string[] several as a list, with commas, or by a pattern such as train-*.jsonl
---@param opts? qhost.ReadOptions
---@return table[]
function data.read(path, opts)
  local o = options.check("q.data.read", type(opts) == "table" and opts or nil, { columns = COLUMNS })
  return open_set("q.data.read", path, o.columns):read_all()
end

---As `read`, but a large file gives a stream: a list for `#` and `[i]` that reads a record when it is asked for.
---@param path string|string[] several as a list, with commas, or by a pattern such as train-*.jsonl
---@param opts? qhost.OpenOptions
---@return table[]
function data.open(path, opts)
  local o = options.check(
    "q.data.open",
    opts,
    { columns = COLUMNS, stream = { type = "boolean|number", default = STREAM_BYTES } }
  )
  local file = open_set("q.data.open", path, o.columns)
  if not o.stream or (o.stream ~= true and file.size <= o.stream) then return file:read_all() end
  file:check_ends()
  progress.sayf("streaming %d records from %s", file.count, file.name)
  return stream.new { count = file.count, make = function(index) return file:record(index) end }
end

---@class qhost.EncodeOptions
---@field chat? boolean false leaves out the chat template
---@field max_length? integer examples with more tokens are left out, and reported
---@field system? string|false a system prompt, in place of the records' own
---@field variables? table<string, any>|false for the template, such as enable_thinking

local CHAT, SYSTEM, VARIABLES =
  { type = "boolean", default = true }, { type = "string|boolean" }, { type = "table|boolean" }
local ENCODING = {
  chat = CHAT,
  system = SYSTEM,
  variables = VARIABLES,
  max_length = { type = "integer", min = 1, default = math.huge },
}

---@alias qhost.data.Kind "sequences"|"questions"|"preferences"

---@param tokenizer qhost.Tokenizer
---@param o table
---@return qhost.data.Encoding
local function encoding_of(tokenizer, o)
  if o.system == true or o.variables == true then fail "'system' must be text, and 'variables' a table" end
  if not o.chat and next(o.variables or {}) then fail "a template's variables have no use with chat=false" end
  local system = o.system ~= "" and o.system or nil
  return { tokenizer = tokenizer, chat = o.chat, system = system, variables = o.variables or nil }
end

---@param kind qhost.data.Kind
---@param encoding qhost.data.Encoding
---@param records table[]
---@param index integer
---@return table example
---@return integer length
---@return string origin
local function encode(kind, encoding, records, index)
  local record = records[index]
  local origin = fields.origin(record) or ("record " .. index)
  local ok, example, length = pcall(encoders[kind], encoding, record)
  if not ok then fail("%s: %s", origin, tostring(example)) end
  return example, length, origin
end

---Names the columns that leave no trace in the tokens, such as a question's `choices`.
---@param kind qhost.data.Kind
---@param record table
local function note_unread(kind, record)
  local unread = table.concat(fields.unread(record, kind == "questions"), ", "):sub(1, 500)
  local fate = kind == "questions" and "aren't in the prompt, and only a reward can read them"
    or "aren't used"
  if unread ~= "" then fields.note(("these columns %s: %s"):format(fate, unread)) end
end

---Counts the examples of which something is true, to report them. A stream reports the 1st, 4th, 16th and so on.
---@param what string
---@param is_stream boolean
---@return { count: fun(first: string|false|nil), report: (fun(): string), found: integer }
local function tally(what, is_stream)
  local self, seen, first, next_report = { found = 0 }, 0, nil, 1
  function self.report()
    return ("%d of %d examples%s %s; the first is %s"):format(
      self.found,
      seen,
      is_stream and " read so far" or "",
      what,
      first
    )
  end
  function self.count(place)
    seen = seen + 1
    if not place then return end
    self.found, first = self.found + 1, first or place
    if is_stream and self.found == next_report then
      progress.say(self.report())
      next_report = 4 * next_report
    end
  end
  return self
end

---Encodes the records, a stream's when they are asked for, and leaves out those that are too long.
---@param kind qhost.data.Kind
---@param tokenizer qhost.Tokenizer
---@param records table[]
---@param opts? qhost.EncodeOptions
---@return table[]
local function encode_all(kind, tokenizer, records, opts)
  local o, is_stream = options.check("q.data." .. kind, opts, ENCODING), stream.of(records) ~= nil
  if not tokenizer then fail("q.data.%s: the model has no tokenizer", kind) end
  local encoding = encoding_of(tokenizer, o)
  local long = tally(("have over max_length=%.0f tokens and are left out"):format(o.max_length), is_stream)
  local unanswered = tally("have no answer as text, which only a reward that needs none can score", is_stream)
  local unread = tally("have a reference in which the answer checker can't read a final answer", is_stream)
  local empty = tally("are empty and are left out", is_stream)
  local is_first = true
  local function make(index)
    local example, length, origin = encode(kind, encoding, records, index)
    if is_first then note_unread(kind, records[index]) end
    is_first = false
    empty.count(length == 0 and origin)
    long.count(length > o.max_length and ("%s, with %d"):format(origin, length))
    if length == 0 or length > o.max_length then return nil end
    unanswered.count(example.record and not example.answer and origin)
    unread.count(example.answer and not example.reference and origin)
    return example
  end
  local function report() return (long.found > 0 and long or empty).report() end
  if is_stream then return stream.new { count = #records, make = make, report = report } end

  local kept, bar = {}, progress.new("tokenizing", #records)
  for index = 1, #records do
    kept[#kept + 1] = make(index)
    bar:update(index)
  end
  bar:finish()
  if #records > 0 and #kept == 0 then error(report(), 0) end
  for _, counted in ipairs { long, empty, unanswered, unread } do
    if counted.found > 0 then progress.say(counted.report()) end
  end
  return kept
end

---Sequences for SFT, from chats, prompts with their completions, or plain `text`.
---@param tokenizer qhost.Tokenizer
---@param records table[]
---@param opts? qhost.EncodeOptions
---@return table[]
function data.sequences(tokenizer, records, opts) return encode_all("sequences", tokenizer, records, opts) end

---Prompts for RL, from records with a `prompt` and perhaps an `answer`.
---@param tokenizer qhost.Tokenizer
---@param records table[]
---@param opts? qhost.EncodeOptions
---@return qhost.Question[]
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
  system = SYSTEM,
  variables = VARIABLES,
}

---Prints an example's tokens beside its loss mask.
---@param of string|qhost.Model|qhost.Tokenizer a model's name loads its tokenizer, and no weights
---@param examples table an example or a record, or a list of them
---@param opts? { index?: integer|boolean, as?: qhost.data.Kind, chat?: boolean, system?: string|false, variables?: table|false } all but `index` encode a record
function data.preview(of, examples, opts)
  local o = options.check("q.data.preview", opts, PREVIEW)
  local tokenizer = type(of) == "string" and model.load_tokenizer(of)
    or type(of) == "table" and (of.tokenizer or of)
  if not (tokenizer and tokenizer.decode) then fail "q.data.preview: the model has no tokenizer" end
  ---@cast tokenizer qhost.Tokenizer
  if type(examples) ~= "table" and not stream.of(examples) then
    fail("q.data.preview: expected an example or a list of them, got %s", type(examples))
  end
  local list, index = #examples > 0 and examples or { examples }, tonumber(o.index) or 1
  local example = list[index] or fail("there is no example %d to preview, only %d", index, #list)
  local is_encoded = type(example.chosen) == "table" and example.chosen.tokens
    or type(example.tokens) == "table"
  if not is_encoded then
    example = encode(o.as, encoding_of(tokenizer, o), list, index)
    note_unread(o.as, list[index])
  end
  if example.chosen and not example.tokens then
    print("chosen\n" .. preview.format(tokenizer, example.chosen))
    print("\nrejected\n" .. preview.format(tokenizer, example.rejected))
  elseif example.record then
    print(preview.question(tokenizer, example))
  else
    print(preview.format(tokenizer, example))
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
    fail("q.data.split: holding out %d of %d examples leaves none to train on", o.held_out, #examples)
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
  if #examples == 0 then fail "q.data.batch: there are no examples" end
  for position = (o.step - 1) * o.size, o.step * o.size - 1 do
    local key = ("epoch %d of %d, seed %d"):format(math.floor(position / #examples), #examples, o.seed)
    if key ~= epoch.key then epoch = { key = key, order = permutation(#examples, key) } end
    batch[#batch + 1] = examples[epoch.order[position % #examples + 1]]
  end
  return batch
end

return data
