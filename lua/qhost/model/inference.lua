-- Scoring and sampling, which a model and a policy share.
local array = require "qhost.native.array"
local common_settings = require "qhost.common_settings"
local engine = require "qhost.model.engine"
local fail = require "qhost.fail"
local harmony = require "qhost.reply.harmony"
local launch = require "qhost.launch"
local native_tokenizer = require("qhost.tokenizer").handle
local new_table = require "table.new"
local options = require "qhost.options"
local phases = require "qhost.phases"
local progress = require "qhost.progress"
local ranks = require "qhost.ranks"
local system = require "qhost.native.system"
local tables = require "qhost.tables"
local vocabulary = require "qhost.model.vocabulary"

---@module "qhost.native.micro_batches"
local native_loop = ranks.mirror "qhost.native.micro_batches"
---@module "qhost.native.tokenizer"
local tokenizers = ranks.mirror "qhost.native.tokenizer"

local inference = {}

local SLICE_SECONDS = 0.1 -- between which Ctrl-C acts, and progress shows
local QUIET_SECONDS = 1.5 -- a shorter call leaves the terminal to its caller's progress

---Every per-token array lines up with `tokens`.
---@class qhost.Sequence
---@field tokens integer[]
---@field mask? integer[] 1 where the loss applies; by default all but the first
---@field temperature? number
---@field allowed? integer[] the ids that a masked token is chosen among
---@field routes? (string|false)[] the experts that a policy must use for each token
---@field sample_logp? number[]
---@field text? string in a harmony chat, the final channel alone
---@field transcript? string then, all channels
---@field finish? "stop"|"length"
---@field accepted_drafts? integer its tokens that speculation guessed, each of which saved it a step
---@field [string] any
---@internal
---@field sampled_by? string the model's name

---@class qhost.Score
---@field logp number[]
---@field entropy number[]

---@class qhost.SampleOptions
---@field n? integer
---@field max_tokens? integer
---@field temperature? number 0 is greedy
---@field top_p? number
---@field top_k? integer
---@field stop? string|integer|(string|integer)[]
---@field ignore_eos? boolean
---@field allowed? integer[]
---@field seed? integer
---@field speculate? "auto"|"siblings"|"mtp"|false where drafts come from; they never change a sample

local SAMPLE_OPTIONS = {
  n = { type = "integer", min = 1, default = 1 },
  max_tokens = { type = "integer", min = 1, default = 256 },
  temperature = { type = "number", min = 0, default = 1 },
  top_p = { type = "number", min = 0, max = 1, default = 1 },
  top_k = { type = "integer", min = 0, default = 0 },
  stop = { type = "string|integer|table", default = {} },
  ignore_eos = { type = "boolean", default = false },
  allowed = { type = "table" },
  seed = { type = "integer" },
  speculate = { type = "string|boolean" },
}
local SPECULATE = { auto = true, siblings = true, mtp = true, [false] = true }

---@param caller string
---@param list any
---@param expected string
function inference.check_list(caller, list, expected)
  local count = 0
  for _ in pairs(type(list) == "table" and list or {}) do
    count = count + 1
  end
  if type(list) ~= "table" or count ~= #list then fail("%s: expected a list of %s", caller, expected) end
end

---Reads a batch on rank 0, which later sends the other ranks its flat buffers.
---@param model qhost.Model
---@param adapter? qhost.AdapterHandle
---@param batch qhost.Sequence[]
---@param plan qhost.MicroBatchOptions
---@return qhost.MicroBatchesHandle
function inference.micro_batches(model, adapter, batch, plan)
  return native_loop.begin(model._handle, adapter, ranks.unsent(batch), plan)
end

---Iterates over the micro-batches, between which Ctrl-C can act. In the REPL, it shows a bar.
---@param micro_batches qhost.MicroBatchesHandle
---@param label string
---@param sequences integer
---@return fun(): integer[]?, qhost.Array, qhost.Array, qhost.Array[]?
function inference.each(micro_batches, label, sequences)
  local bar, done = launch.at_prompt and progress.new(label, sequences), 0
  local function count(members, ...)
    done = done + #(members or {})
    if bar and not members then bar:finish() end
    return members, ...
  end
  return function()
    if bar then bar:update(done) end
    return count(micro_batches:forward())
  end
end

---@param model qhost.Model
---@param adapter? qhost.AdapterHandle
---@param batch qhost.Sequence[]
---@param with_likeliest? boolean for the server: adds `likeliest`, as a completion has it
---@return qhost.Score[]
function inference.score(model, adapter, batch, with_likeliest)
  inference.check_list("score", batch, "sequences, such as { { tokens = { 1, 2 } } }")
  local stop_timing = phases.start "scoring"
  local micro_batches, scores =
    inference.micro_batches(model, adapter, batch, { row_limit = 0, likeliest = with_likeliest }), {}
  for members, logp, entropy in inference.each(micro_batches, "score", #batch) do
    local at, best, best_logp = 0, {}, {}
    if with_likeliest then
      best, best_logp = micro_batches:likeliest()
    end
    for _, index in ipairs(members) do
      local tokens = #batch[index].tokens
      scores[index] =
        { logp = array.by_token(logp, at, tokens), entropy = array.by_token(entropy, at, tokens) }
      scores[index].likeliest = with_likeliest and {} or nil
      for i = 2, with_likeliest and tokens or 0 do
        scores[index].likeliest[i] = { token = best[at + i - 1], logp = best_logp[at + i - 1] }
      end
      at = at + tokens - 1
    end
  end
  micro_batches:close()
  return stop_timing(scores)
end

---Every rank looks for stop strings, so each needs the tokenizer.
---@param model qhost.Model
---@return qhost.TokenizerHandle
local function shared_tokenizer(model)
  if ranks.size == 1 then return native_tokenizer(model.tokenizer) end
  model._shared_tokenizer = model._shared_tokenizer or tokenizers.load(model.folder .. "/tokenizer.json")
  return model._shared_tokenizer
end

---Sorts the `stop` option and the model's own stop tokens into `o.stop_ids` and `o.stop_strings`.
---@param model qhost.Model
---@param o table
local function sort_stops(model, o)
  o.stop_ids, o.stop_strings = {}, {}
  for _, stop in ipairs(type(o.stop) == "table" and o.stop or { o.stop }) do
    table.insert(type(stop) == "string" and o.stop_strings or o.stop_ids, stop)
  end
  if not o.ignore_eos then tables.extend(o.stop_ids, model._stop_ids) end
  if #o.stop_strings > 0 and not model.tokenizer then
    fail "sample: stop strings need a model with a tokenizer"
  end
  o.tokenizer = #o.stop_strings > 0 and shared_tokenizer(model) or nil
end

---The completion's text, without what stopped it.
---@param tokenizer qhost.Tokenizer
---@param tokens integer[]
---@param o table
---@param decode? fun(tokenizer: qhost.Tokenizer, ids: integer[]): string
---@return string
local function completion_text(tokenizer, tokens, o, decode)
  for _, id in ipairs(o.stop_ids) do
    if tokens[#tokens] == id then
      tokens = tables.slice(tokens, 1, #tokens - 1)
      break
    end
  end
  local text = (decode or tokenizer.decode)(tokenizer, tokens)
  local ending = #text
  for _, stop in ipairs(o.stop_strings) do
    ending = math.min(ending, (text:find(stop, 1, true) or math.huge) - 1)
  end
  return text:sub(1, ending)
end

---@param prompt integer[]
---@param completion qhost.Completion
---@return qhost.Sequence
function inference.join(prompt, completion)
  local given, drawn = #prompt, #completion.tokens
  local tokens, mask, sample_logp =
    new_table(given + drawn, 0), new_table(given + drawn, 0), new_table(given + drawn, 0)
  for i = 1, given do
    mask[i], sample_logp[i] = 0, 0
  end
  for i = given + 1, given + drawn do
    mask[i] = 1
  end
  table.move(prompt, 1, given, 1, tokens)
  table.move(completion.tokens, 1, drawn, given + 1, tokens)
  table.move(completion.logp, 1, drawn, given + 1, sample_logp)
  return { tokens = tokens, mask = mask, sample_logp = sample_logp, routes = completion.routes }
end

---Sets the sequence's `text`, `finish` and sampling fields from the completion at its end.
---@param model qhost.Model
---@param sequence qhost.Sequence
---@param completion qhost.Completion
---@param o table from inference.engine_options
function inference.describe(model, sequence, completion, o)
  sequence.temperature, sequence.allowed = o.temperature, o.allowed
  sequence.finish = completion.finish --[[@as "stop"|"length"]]
  sequence.sampled_by = vocabulary.note(model)
  sequence.text = model.tokenizer and completion_text(model.tokenizer, completion.tokens, o)
  local header = sequence.text
    and not o.allowed
    and harmony.open_header(model.tokenizer, sequence.tokens, #sequence.tokens - #completion.tokens)
  if header then
    local marked = header .. completion_text(model.tokenizer, completion.tokens, o, harmony.decode)
    sequence.transcript, sequence.text = sequence.text, harmony.answer(marked)
  end
  sequence.accepted_drafts = (sequence.accepted_drafts or 0) + (completion.accepted_drafts or 0)
end

---@class qhost.Sampler
---@field engine qhost.Engine
---@field adapter? qhost.AdapterHandle
---@field seed integer with `calls`, seeds the calls that bring no seed of their own
---@field calls integer
local Sampler = {}

---@param value any
---@return boolean
function inference.is_sampler(value) return getmetatable(value) == Sampler end

---@param model qhost.ModelHandle
---@param adapter? qhost.AdapterHandle
---@param seed integer
---@return qhost.Sampler
function inference.sampler(model, adapter, seed)
  return setmetatable({ engine = engine.new(model), adapter = adapter, seed = seed, calls = 0 }, Sampler)
end

---Checks the options of `sample`, and puts them as the engine takes them.
---@param model qhost.Model
---@param opts? qhost.SampleOptions
---@return table
function inference.engine_options(model, opts)
  local o = options.check("sample", opts, SAMPLE_OPTIONS)
  if o.speculate == nil then
    local setting = common_settings.get "speculate"
    o.speculate = setting ~= "false" and setting
  end
  if not SPECULATE[o.speculate] then
    local message = "sample: option 'speculate' must be 'auto', 'siblings', 'mtp' or false, got '%s'"
    fail(message, tostring(o.speculate))
  end
  sort_stops(model, o)
  if o.temperature == 0 then
    o.temperature, o.top_k = 1, 1
  end
  o.allowed, o.stream = o.allowed and tables.slice(o.allowed), 0
  return o
end

---@param sampler qhost.Sampler
---@param prompts integer[][]
---@param o table
---@return qhost.Completion[]
local function complete(sampler, prompts, o)
  sampler.engine:abort_all() -- what an interrupted call left
  local request = sampler.engine:submit(sampler.adapter, prompts, o)
  local bar, began = progress.new("sampling", #request.completions * o.max_tokens), system.clock()
  local function is_long() return system.clock() - began > QUIET_SECONDS end
  local drawn = 0
  while request.unfinished > 0 do
    drawn = drawn + sampler.engine:advance(SLICE_SECONDS)
    if request.failure then error(request.failure, 0) end
    if is_long() then bar:update(drawn + request.unused_tokens) end
  end
  if is_long() then progress.clear() end
  return request.completions
end

---@param model qhost.Model
---@param sampler qhost.Sampler
---@param prompts integer[][]
---@param opts? qhost.SampleOptions
---@param remote? fun(o: table): qhost.Completion[] samples elsewhere, and then `sampler` gives only the seeds
---@return qhost.Sequence[][]
function inference.sample(model, sampler, prompts, opts, remote)
  inference.check_list("sample", prompts, "prompts, each a list of token ids")
  local stop_timing = phases.start "sampling"
  local o = inference.engine_options(model, opts)
  if not o.seed then
    sampler.calls = sampler.calls + 1
    o.seed, o.stream = sampler.seed, sampler.calls
  end
  local completions = remote and remote(o) or complete(sampler, prompts, o)

  local groups = {}
  for index, prompt in ipairs(prompts) do
    groups[index] = {}
    for i = 1, o.n do
      local completion = completions[(index - 1) * o.n + i]
      local sequence = inference.join(prompt, completion)
      inference.describe(model, sequence, completion, o)
      groups[index][i] = sequence
    end
  end
  return stop_timing(groups)
end

---Samples one completion, and hands over its text as it grows.
---@param model qhost.Model
---@param owner table the model itself, or a policy on it
---@param prompt integer[]
---@param opts qhost.SampleOptions with a seed, and no stop strings
---@param show fun(text: string, is_whole: boolean) the text is as qhost.reply reads it
---@return string finish
function inference.stream(model, owner, prompt, opts, show)
  local sampler, o = owner._sampler, inference.engine_options(model, opts)
  local request = sampler.engine:submit(sampler.adapter, { prompt }, o)
  local completion = request.completions[1]
  while request.unfinished > 0 do
    sampler.engine:advance(SLICE_SECONDS)
    if request.failure then error(request.failure, 0) end
    local text = completion_text(model.tokenizer, completion.tokens, o, harmony.decode)
    if completion.finish or not text:find "\239\191\189$" then -- else its last character is unfinished
      show(text, completion.finish ~= nil)
    end
  end
  return completion.finish
end

return inference
