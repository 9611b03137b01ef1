-- Runs a recipe's loss function on one micro-batch, and differentiates it.
local array = require "qhost.native.array"
local fail = require "qhost.fail"
local is_finite = require "qhost.is_finite"
local options = require "qhost.options"
local tables = require "qhost.tables"
local vector = require "qhost.vector"

local loss = {}

---What a loss function is given. Every numeric field of the sequences is a vector here too.
---@class qhost.LossInput
---@field logp qhost.Vector
---@field entropy qhost.Vector
---@field total_tokens integer
---@field total_sequences integer
---@field [string] qhost.Vector

---@alias qhost.Loss fun(t: qhost.LossInput): table<string, qhost.Operand>|qhost.Operand

---A whole batch, as its micro-batches see it. Each list of its sequences is read once.
---@class qhost.Totals
---@field tokens integer that are masked
---@field sequences integer
---@field batch table[]
---@field lengths table<table, integer> each sequence's masked tokens
---@field fields table<string, table<table, qhost.Array>> those read so far, by name and then by sequence
---@field spans table<string, qhost.Span> of those that have been checked
---@field tape? qhost.Tape of the latest micro-batch

---Each term's gradients and the clipped tokens of a micro-batch, for the metrics gradient_shares and clip_fraction.
---@class qhost.LossDiagnostics
---@field terms table<string, { d_logp?: qhost.Array, d_entropy?: qhost.Array, rewarded: boolean }>
---@field clipped? qhost.Array 1 at each masked token that a clamp changed

local ORIGINS = { advantage = vector.FROM_REWARD, reward = vector.FROM_REWARD }

---The values of a sequence at the tokens where the loss applies.
---@param sequence table
---@param values number[]|number one for each token, or one for all
---@return qhost.Array
function loss.masked(sequence, values) return array.masked(values, sequence.mask, #sequence.tokens) end

---The positions of those tokens.
---@param sequence table
---@return integer[]
function loss.masked_positions(sequence)
  local positions, mask = {}, sequence.mask
  for i = 2, #sequence.tokens do
    if not mask or mask[i] == 1 then positions[#positions + 1] = i end
  end
  return positions
end

---@param batch table[]
---@return qhost.Totals
function loss.totals(batch)
  local totals = { tokens = 0, sequences = #batch, batch = batch, lengths = {}, fields = {}, spans = {} }
  for _, sequence in ipairs(batch) do
    totals.lengths[sequence] = #loss.masked(sequence, 0)
    totals.tokens = totals.tokens + totals.lengths[sequence]
  end
  return totals
end

---A sequence's field at its masked tokens. It is NaN where it is no number.
---@param totals qhost.Totals
---@param sequence table
---@param name string
---@return qhost.Array
local function masked_field(totals, sequence, name)
  local read, value = totals.fields[name] or {}, sequence[name]
  totals.fields[name] = read
  read[sequence] = read[sequence]
    or loss.masked(sequence, (type(value) == "table" or type(value) == "number") and value or 0 / 0)
  return read[sequence]
end

---The same over a micro-batch.
---@param totals qhost.Totals
---@param sequences table[]
---@param name string
---@return qhost.Array
function loss.token_field(totals, sequences, name)
  local parts = {}
  for index, sequence in ipairs(sequences) do
    parts[index] = masked_field(totals, sequence, name)
  end
  return array.concat(parts)
end

---@param sequences table[]
---@param totals qhost.Totals
---@return qhost.Tape
local function new_tape(sequences, totals)
  local counts = {}
  for index, sequence in ipairs(sequences) do
    counts[index] = totals.lengths[sequence]
  end
  local lengths = array.from_list(counts)
  return {
    tokens = array.sum(lengths),
    lengths = lengths,
    totals = totals,
    nodes = {},
    gradients = {},
    clips = {},
  }
end

---What is wrong with a sequence's field, or nil.
---@param totals qhost.Totals
---@param sequence table
---@param name string
---@return string?
local function field_fault(totals, sequence, name)
  local value = sequence[name]
  if value == nil then return "is missing" end
  if type(value) == "number" then return not is_finite(value) and "is " .. value or nil end
  if type(value) ~= "table" then return ("is a %s, not a number or an array of them"):format(type(value)) end
  if #value ~= #sequence.tokens then
    return ("has %d entries, but the sequence has %d tokens"):format(#value, #sequence.tokens)
  end
  local faulty = array.first_not_finite(masked_field(totals, sequence, name))
  if not faulty then return nil end
  local i = loss.masked_positions(sequence)[faulty]
  return ("is %s at token %d"):format(type(value[i]) == "number" and value[i] or "not a number", i)
end

---Checks a field throughout the batch. It is stored per sequence only if it is a number in every one.
---@param totals qhost.Totals
---@param name string
---@return qhost.Span
local function field_span(totals, name)
  local span = "field"
  for index, sequence in ipairs(totals.batch) do
    local fault = field_fault(totals, sequence, name)
    if fault then fail("loss: field '%s' of sequence %d %s", name, index, fault) end
    if type(sequence[name]) == "table" then span = "token" end
  end
  return span
end

---@param totals qhost.Totals
---@param sequences table[]
---@param name string
---@return qhost.Array
local function field_values(totals, sequences, name)
  if totals.spans[name] == "token" then return loss.token_field(totals, sequences, name) end
  local values = {}
  for index, sequence in ipairs(sequences) do
    values[index] = sequence[name]
  end
  return array.from_list(values)
end

---Raises an error unless some sequence has the field `name`.
---@param t qhost.LossInput
---@param batch table[]
---@param name any
local function require_field(t, batch, name)
  local known = tables.merge(t)
  for _, sequence in ipairs(batch) do
    if sequence[name] ~= nil then return end
    for key in pairs(sequence) do
      known[key] = true
    end
  end
  fail("loss: no sequence has a field '%s'%s", tostring(name), options.suggest(name, known))
end

---@param tape qhost.Tape
---@param sequences table[]
---@param totals qhost.Totals
---@param logp qhost.Array
---@param entropy qhost.Array
---@return qhost.LossInput
local function new_input(tape, sequences, totals, logp, entropy)
  local function field(t, name)
    if not totals.spans[name] then
      require_field(t, totals.batch, name)
      totals.spans[name] = field_span(totals, name)
    end
    t[name] = vector.new(tape, totals.spans[name], field_values(totals, sequences, name), ORIGINS[name])
    return t[name]
  end
  return setmetatable({
    logp = vector.new(tape, "token", logp, vector.FROM_LOGP),
    entropy = vector.new(tape, "token", entropy, vector.FROM_ENTROPY),
    total_tokens = totals.tokens,
    total_sequences = totals.sequences,
  }, { __index = field })
end

---The terms that a loss returned, and their names in a fixed order, so that gradients add up the same way.
---@param result any
---@return table<string, any>, string[]
local function named_terms(result)
  if type(result) == "number" or vector.is(result) then result = { loss = result } end
  if type(result) ~= "table" or next(result) == nil then
    fail "loss: it must return a :sum(), or named ones, as in `return { policy = -t.logp:sum() }`"
  end
  for name in pairs(result) do
    if type(name) ~= "string" then fail "loss: each term needs a name, as in `{ policy = ... }`" end
  end
  return result, tables.sorted_keys(result)
end

---@param tape qhost.Tape
---@param name string
---@param term any
---@return number, qhost.Gradients
local function differentiate(tape, name, term)
  if type(term) == "number" then term = vector.share(tape, term) end
  if not vector.is(term) then fail("loss: term '%s' is a %s, not a :sum() or a number", name, type(term)) end
  local value, gradients = vector.differentiate(tape, term)
  if not (value and gradients) then
    fail("loss: term '%s' is not a scalar of this call: end it with :sum() or :mean()", name)
  end
  if not is_finite(value) then
    local cause = tape.totals.tokens == 0 and ": the batch has no masked tokens" or ""
    fail("loss: term '%s' is %s%s", name, value, cause)
  end
  return value, gradients
end

---@param total qhost.Array?
---@param gradient qhost.Array?
---@param term string
---@param input string
---@return qhost.Array?
local function accumulate(total, gradient, term, input)
  if not gradient then return total end
  local faulty = array.first_not_finite(gradient)
  if faulty then
    fail("loss: the gradient of term '%s' with respect to t.%s is %s", term, input, gradient[faulty])
  end
  return total and array.apply("add", total, gradient) or gradient
end

---Returns this micro-batch's part of each term, and the gradients of their sum. The arrays, `logp` and
---`entropy` too, last until the call for the next micro-batch.
---@param fn qhost.Loss
---@param sequences table[] one micro-batch
---@param logp qhost.Array over its masked tokens, sequence by sequence
---@param entropy qhost.Array likewise
---@param totals qhost.Totals
---@return table<string, number> terms, qhost.Array d_logp, qhost.Array d_entropy, qhost.LossDiagnostics
function loss.evaluate(fn, sequences, logp, entropy, totals)
  if totals.tape then vector.release(totals.tape) end
  local tape = new_tape(sequences, totals)
  totals.tape = tape
  assert(#logp == tape.tokens and #entropy == tape.tokens, "logp and entropy must cover the masked tokens")
  local t = new_input(tape, sequences, totals, logp, entropy)
  local logp_vector, entropy_vector = t.logp, t.entropy -- the loss may assign to t
  local result, names = named_terms(fn(t))

  local terms, diagnostics, d_logp, d_entropy = {}, { terms = {} }, nil, nil
  for _, name in ipairs(names) do
    local value, gradients = differentiate(tape, name, result[name])
    terms[name] = value
    d_logp = accumulate(d_logp, gradients[logp_vector], name, "logp")
    d_entropy = accumulate(d_entropy, gradients[entropy_vector], name, "entropy")
    diagnostics.clipped = vector.mark_clipped(diagnostics.clipped, tape, gradients)
    diagnostics.terms[name] = {
      d_logp = gradients[logp_vector],
      d_entropy = gradients[entropy_vector],
      rewarded = vector.is(result[name]) and vector.comes_from(result[name], vector.FROM_REWARD),
    }
  end
  return terms, d_logp or array.zeros(#logp), d_entropy or array.zeros(#logp), diagnostics
end

return loss
