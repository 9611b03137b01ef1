-- Runs a recipe's loss function on one micro-batch, and differentiates it.
local array = require "qhost.native.array"
local options = require "qhost.options"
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

---@class qhost.Totals
---@field tokens integer
---@field sequences integer
---@field batch? table[] the whole batch, where it was split: fields are checked against all of it

---What a micro-batch shows of how its loss works.
---@class qhost.LossInsight
---@field terms table<string, { d_logp?: qhost.Array, d_entropy?: qhost.Array, rewarded: boolean }>
---@field clipped? qhost.Array 1 at each masked token that a clamp changed

local ORIGINS = { advantage = vector.FROM_REWARD, reward = vector.FROM_REWARD }

---@param value any
---@return boolean
local function is_finite(value) return type(value) == "number" and value - value == 0 end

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

---@param sequences table[]
---@param totals qhost.Totals
---@return qhost.Tape
local function new_tape(sequences, totals)
  local counts = {}
  for index, sequence in ipairs(sequences) do
    counts[index] = #loss.masked(sequence, 0)
  end
  local lengths = array.from_list(counts)
  return { tokens = array.sum(lengths), lengths = lengths, totals = totals, nodes = {}, clips = {} }
end

---What is wrong with a sequence's field, or nil.
---@param sequence table
---@param value any
---@return string?
local function field_fault(sequence, value)
  if value == nil then return "is missing" end
  if type(value) == "number" then return not is_finite(value) and "is " .. value or nil end
  if type(value) ~= "table" then return ("is a %s, not a number or an array of them"):format(type(value)) end
  if #value ~= #sequence.tokens then
    return ("has %d entries, but the sequence has %d tokens"):format(#value, #sequence.tokens)
  end
  local faulty = array.first_not_finite(loss.masked(sequence, value))
  if not faulty then return nil end
  local i = loss.masked_positions(sequence)[faulty]
  return ("is %s at token %d"):format(type(value[i]) == "number" and value[i] or "not a number", i)
end

---The spans of the fields that a batch's micro-batches have used so far.
---@type table<qhost.Totals, table<string, qhost.Span>>
local spans = setmetatable({}, { __mode = "k" })

---Checks a field throughout the batch. It is stored per sequence only if it is a number in every one.
---@param batch table[]
---@param name string
---@return qhost.Span
local function field_span(batch, name)
  local span = "field"
  for index, sequence in ipairs(batch) do
    local fault = field_fault(sequence, sequence[name])
    if fault then error(("loss: field '%s' of sequence %d %s"):format(name, index, fault), 0) end
    if type(sequence[name]) == "table" then span = "token" end
  end
  return span
end

---@param sequences table[]
---@param name string
---@param span qhost.Span
---@return qhost.Array
local function field_values(sequences, name, span)
  local parts = {}
  for index, sequence in ipairs(sequences) do
    parts[index] = span == "field" and sequence[name] or loss.masked(sequence, sequence[name])
  end
  return span == "field" and array.from_list(parts) or array.concat(parts)
end

---Raises an error unless some sequence has the field `name`.
---@param t qhost.LossInput
---@param batch table[]
---@param name any
local function require_field(t, batch, name)
  local known = {}
  for key in pairs(t) do
    known[key] = true
  end
  for _, sequence in ipairs(batch) do
    if sequence[name] ~= nil then return end
    for key in pairs(sequence) do
      known[key] = true
    end
  end
  error(("loss: no sequence has a field '%s'%s"):format(tostring(name), options.suggest(name, known)), 0)
end

---@param tape qhost.Tape
---@param sequences table[]
---@param totals qhost.Totals
---@param logp qhost.Array
---@param entropy qhost.Array
---@return qhost.LossInput
local function new_input(tape, sequences, totals, logp, entropy)
  local batch, checked = totals.batch or sequences, totals.batch and spans[totals] or {}
  spans[totals] = checked
  local function field(t, name)
    if not checked[name] then
      require_field(t, batch, name)
      checked[name] = field_span(batch, name)
    end
    t[name] = vector.new(tape, checked[name], field_values(sequences, name, checked[name]), ORIGINS[name])
    return t[name]
  end
  return setmetatable({
    logp = vector.new(tape, "token", logp, vector.FROM_LOGP),
    entropy = vector.new(tape, "token", entropy),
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
    error("loss: it must return a :sum(), or named ones, as in `return { policy = -t.logp:sum() }`", 0)
  end
  local names = {}
  for name in pairs(result) do
    if type(name) ~= "string" then error("loss: each term needs a name, as in `{ policy = ... }`", 0) end
    names[#names + 1] = name
  end
  table.sort(names)
  return result, names
end

---@param tape qhost.Tape
---@param name string
---@param term any
---@return number, qhost.Gradients
local function differentiate(tape, name, term)
  if type(term) == "number" then term = vector.share(tape, term) end
  if not vector.is(term) then
    error(("loss: term '%s' is a %s, not a :sum() or a number"):format(name, type(term)), 0)
  end
  local value, gradients = vector.differentiate(tape, term)
  if not (value and gradients) then
    error(("loss: term '%s' is not a scalar of this call: end it with :sum() or :mean()"):format(name), 0)
  end
  if not is_finite(value) then
    local cause = tape.totals.tokens == 0 and ": the batch has no masked tokens" or ""
    error(("loss: term '%s' is %s%s"):format(name, value, cause), 0)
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
    error(
      ("loss: the gradient of term '%s' with respect to t.%s is %s"):format(term, input, gradient[faulty]),
      0
    )
  end
  return total and array.apply("add", total, gradient) or gradient
end

---Returns this micro-batch's part of each term, and the gradients of their sum.
---@param fn qhost.Loss
---@param sequences table[] one micro-batch
---@param logp qhost.Array over its masked tokens, sequence by sequence
---@param entropy qhost.Array likewise
---@param totals qhost.Totals
---@return table<string, number> terms, qhost.Array d_logp, qhost.Array d_entropy, qhost.LossInsight
function loss.evaluate(fn, sequences, logp, entropy, totals)
  local tape = new_tape(sequences, totals)
  assert(#logp == tape.tokens and #entropy == tape.tokens, "logp and entropy must cover the masked tokens")
  local t = new_input(tape, sequences, totals, logp, entropy)
  local logp_vector, entropy_vector = t.logp, t.entropy -- the loss may assign to t
  local result, names = named_terms(fn(t))

  local terms, insight, d_logp, d_entropy = {}, { terms = {} }, nil, nil
  for _, name in ipairs(names) do
    local value, gradients = differentiate(tape, name, result[name])
    terms[name] = value
    d_logp = accumulate(d_logp, gradients[logp_vector], name, "logp")
    d_entropy = accumulate(d_entropy, gradients[entropy_vector], name, "entropy")
    insight.clipped = vector.mark_clipped(insight.clipped, tape, gradients)
    insight.terms[name] = {
      d_logp = gradients[logp_vector],
      d_entropy = gradients[entropy_vector],
      rewarded = vector.is(result[name]) and vector.comes_from(result[name], vector.FROM_REWARD),
    }
  end
  return terms, d_logp or array.zeros(#logp), d_entropy or array.zeros(#logp), insight
end

return loss
