-- Reverse-mode autodiff over the tokens of one micro-batch.
--
-- A loss sees one micro-batch at a time, so only operations whose result is the same for every split of the
-- batch exist here. A vector's `span` says what one of its values stands for:
--   "token"     a masked token
--   "field"     the masked tokens of a sequence, which all have that value; stored once per sequence
--   "sequence"  a sequence
--   "sum"       this micro-batch's part of a sum over the batch
local array = require "qhost.native.array"
local bit = require "bit"
local options = require "qhost.options"

local vector = {}

---What a vector was computed from, as bits. They tell a loss's reward terms from its regularizers.
vector.FROM_LOGP, vector.FROM_REWARD, vector.FROM_ENTROPY = 1, 2, 4
local FROM_MODEL = vector.FROM_LOGP + vector.FROM_ENTROPY -- no other vector needs a gradient

---The shape of a micro-batch, and the record of what was computed on it.
---@class qhost.Tape
---@field tokens integer that are masked
---@field lengths qhost.Array the masked tokens of each sequence
---@field totals { tokens: integer, sequences: integer } of the whole batch
---@field nodes qhost.Vector[] in order of creation
---@field gradients qhost.Gradients[] one for each term
---@field clips table<qhost.Vector, qhost.Vector> each clamp of something computed from logp, and its operand

---@alias qhost.Span "token"|"field"|"sequence"|"sum"
---@alias qhost.Operand qhost.Vector|number
---@alias qhost.Gradients table<qhost.Vector, qhost.Array>

---@class qhost.Vector
---@field package tape qhost.Tape
---@field package span qhost.Span
---@field package values qhost.Array
---@field package shown? string its text, kept for printing once its values are freed
---@field package origins integer
---@field package backward fun(upstream: qhost.Array, gradients: qhost.Gradients)|false
---@operator add(qhost.Operand): qhost.Vector
---@operator sub(qhost.Operand): qhost.Vector
---@operator mul(qhost.Operand): qhost.Vector
---@operator div(qhost.Operand): qhost.Vector
---@operator pow(qhost.Operand): qhost.Vector
---@operator unm: qhost.Vector
local Vector = {}
local meta = {}

local EXPIRED = "a vector lasts for one call of the loss, and this one is from another"

---Raises an error at the line of the loss that called into this file.
---@param message string
local function fail(message)
  local here, level = debug.getinfo(1, "S").source, 2
  while (debug.getinfo(level, "S") or {}).source == here do
    level = level + 1
  end
  error(message, level)
end

---@param tape qhost.Tape
---@param span qhost.Span
---@param values qhost.Array
---@param origins? integer
---@param backward? fun(upstream: qhost.Array, gradients: qhost.Gradients)
---@return qhost.Vector
function vector.new(tape, span, values, origins, backward)
  local node =
    { tape = tape, span = span, values = values, origins = origins or 0, backward = backward or false }
  tape.nodes[#tape.nodes + 1] = node
  return setmetatable(node, meta)
end

---@param value any
---@return boolean
function vector.is(value) return getmetatable(value) == meta end

---@param x qhost.Vector
---@param origin integer
---@return boolean
function vector.comes_from(x, origin) return bit.band(x.origins, origin) ~= 0 end

---The array into which the gradient of `node` is added.
---@param gradients qhost.Gradients
---@param node qhost.Vector
---@return qhost.Array
local function gradient_of(gradients, node)
  gradients[node] = gradients[node] or array.zeros(#node.values)
  return gradients[node]
end

---@param tape qhost.Tape
---@param span qhost.Span
---@param values qhost.Array
---@return qhost.Array values one for each token
local function spread(tape, span, values)
  return span == "token" and values or array.add_repeated(array.zeros(tape.tokens), values, tape.lengths)
end

---Repeats each sequence's value over its tokens.
---@param x qhost.Vector
---@return qhost.Vector
local function per_token(x)
  if x.span == "token" then return x end
  local function backward(upstream, gradients)
    array.add_sums(gradient_of(gradients, x), upstream, x.tape.lengths)
  end
  return vector.new(x.tape, "token", spread(x.tape, x.span, x.values), x.origins, backward)
end

---Cuts `x` into runs of these lengths, and sums each.
---@param x qhost.Vector
---@param span qhost.Span
---@param lengths qhost.Array
---@return qhost.Vector
local function reduce(x, span, lengths)
  local function backward(upstream, gradients)
    array.add_repeated(gradient_of(gradients, x), upstream, lengths)
  end
  return vector.new(
    x.tape,
    span,
    array.add_sums(array.zeros(#lengths), x.values, lengths),
    x.origins,
    backward
  )
end

---@param name string
local function refuse_sum(name)
  fail(
    ("'%s' on a :sum() would depend on how the batch is split. A sum may only be scaled by numbers and "):format(
      name
    )
      .. "added to sums or numbers. Apply it before :sum(), or to a :sequence_sum(); for a statistic of the "
      .. "whole batch use t.total_tokens, t.total_sequences or a number computed before backward"
  )
end

---This micro-batch's part of a constant, so that the parts add up to the constant itself.
---@param tape qhost.Tape
---@param constant number
---@return qhost.Vector
function vector.share(tape, constant)
  return vector.new(tape, "sum", array.from_list { constant * (#tape.lengths / tape.totals.sequences) })
end

---Checks `value`, the operand of `name` that isn't a vector. A constant added to a sum is split over micro-batches.
---@param name string
---@param value any
---@param other qhost.Vector
---@return qhost.Operand
local function check_number(name, value, other)
  if type(value) ~= "number" then
    fail(("'%s' takes vectors or numbers, got %s"):format(name, type(value)))
  end
  return other.span == "sum" and (name == "+" or name == "-") and vector.share(other.tape, value) or value
end

---Whether `a name b`, of which at least one is a sum, is linear in the sums.
---@param name string
---@param a any
---@param b any
---@return boolean
local function is_linear(name, a, b)
  local additive = name == "+" or name == "-"
  if vector.is(a) and vector.is(b) then return additive and a.span == b.span end
  return additive or name == "*" or (name == "/" and vector.is(a))
end

---Brings two operands to the same length. The third result is one that has the span of their result.
---@param name string
---@param a any
---@param b any
---@return qhost.Operand, qhost.Operand, qhost.Vector
local function align(name, a, b)
  local has_sum = (vector.is(a) and a.span == "sum") or (vector.is(b) and b.span == "sum")
  if has_sum and not is_linear(name, a, b) then refuse_sum(name) end
  if not vector.is(a) then return check_number(name, a, b), b, b end
  if not vector.is(b) then return a, check_number(name, b, a), a end
  if a.tape ~= b.tape then fail(EXPIRED) end
  if a.span == "token" or b.span == "token" then
    a, b = per_token(a), per_token(b)
  end
  return a, b, a.span == "field" and b or a
end

---@param operand qhost.Operand
---@return qhost.Array|number values
---@return integer origins
local function contents(operand)
  if type(operand) == "number" then return operand, 0 end
  return operand.values, operand.origins
end

---@param name string for messages
---@param operation? string array.apply's name for it, if that differs
---@return fun(left: qhost.Operand, right: qhost.Operand): qhost.Vector
local function binary(name, operation)
  operation = operation or name
  return function(left, right)
    local a, b, like = align(name, left, right)
    local a_values, a_origins = contents(a)
    local b_values, b_origins = contents(b)
    local values = array.apply(operation, a_values, b_values)
    return vector.new(
      like.tape,
      like.span,
      values,
      bit.bor(a_origins, b_origins),
      function(upstream, gradients)
        local d_a = bit.band(a_origins, FROM_MODEL) ~= 0 and gradient_of(gradients, a --[[@as qhost.Vector]])
        local d_b = bit.band(b_origins, FROM_MODEL) ~= 0 and gradient_of(gradients, b --[[@as qhost.Vector]])
        array.add_gradients(operation, a_values, b_values, values, upstream, d_a, d_b)
      end
    )
  end
end

---@param name string
---@return fun(self: qhost.Vector): qhost.Vector
local function unary(name)
  local apply = binary(name)
  return function(x) return apply(x, 0) end
end

meta.__add = binary("+", "add")
meta.__sub = binary("-", "sub")
meta.__mul = binary("*", "mul")
meta.__div = binary("/", "div")
meta.__pow = binary("^", "pow")

Vector.exp = unary("exp")
Vector.log = unary("log")
Vector.sqrt = unary("sqrt")
Vector.abs = unary("abs")
Vector.sigmoid = unary("sigmoid")
Vector.log_sigmoid = unary("log_sigmoid")

Vector.min = binary("min")
Vector.max = binary("max")
Vector.lt = binary("lt")
Vector.le = binary("le")
Vector.gt = binary("gt")
Vector.ge = binary("ge")
Vector.eq = binary("eq")
Vector.ne = binary("ne")

local at_least = binary("clamp", "at_least")
local at_most = binary("clamp", "at_most")

---Either bound may be nil. A value that lies on a bound keeps its gradient.
---@param low qhost.Operand?
---@param high qhost.Operand?
---@return qhost.Vector
function Vector:clamp(low, high)
  if not (low or high) then fail("'clamp' needs a lower or an upper bound") end
  if type(low) == "number" and type(high) == "number" and low > high then
    fail(("'clamp' has its lower bound %g above its upper bound %g"):format(low, high))
  end
  local raised = low and at_least(self, low) or self
  local clamped = high and at_most(raised, high) or raised
  if vector.comes_from(self, vector.FROM_LOGP) then self.tape.clips[clamped] = self end
  return clamped
end

---The same values, with no gradient.
---@return qhost.Vector
function Vector:detach()
  local detached = vector.new(self.tape, self.span, self.values, self.origins)
  self.tape.clips[detached] = self.tape.clips[self]
  return detached
end

---The sum over the batch's masked tokens or, for one value per sequence, over its sequences.
---@return qhost.Vector
function Vector:sum()
  local x = self.span == "field" and per_token(self) or self
  return reduce(x, "sum", array.from_list { #x.values })
end

---The sum, divided by the whole batch's count of what was summed.
---@return qhost.Vector
function Vector:mean()
  if self.span == "sum" then return self end
  return self:sum() / self.tape.totals[self.span == "sequence" and "sequences" or "tokens"]
end

---One value per sequence: the sum over its masked tokens.
---@return qhost.Vector
function Vector:sequence_sum()
  if self.span == "sum" or self.span == "sequence" then
    fail("a sum or mean within each sequence needs one value per token, and this vector is already reduced")
  end
  return reduce(per_token(self), "sequence", self.tape.lengths)
end

---One value per sequence: the mean over its masked tokens, or 0 where it has none.
---@return qhost.Vector
function Vector:sequence_mean()
  return self:sequence_sum() / vector.new(self.tape, "sequence", self.tape.lengths):max(1)
end

function meta.__unm(x) return x * -1 end
function meta.__lt() fail("compare vectors with :lt, :le, :gt and :ge, which give 0 or 1") end
meta.__le = meta.__lt

function meta.__index(_, key)
  if key == "values" then fail(EXPIRED) end
  return Vector[key]
    or fail(("a vector has no method '%s'%s"):format(tostring(key), options.suggest(key, Vector)))
end

function meta.__tostring(x)
  if rawget(x, "shown") then return x.shown end
  local shown = {}
  for i = 1, math.min(#x.values, 8) do
    shown[i] = ("%.6g"):format(x.values[i])
  end
  if #x.values > #shown then shown[#shown + 1] = ("... %d in all"):format(#x.values) end
  return ("%s vector [%s]"):format(x.span, table.concat(shown, ", "))
end

---The value of `root`, and its gradient for each vector that it depends on; nil unless it is a sum on `tape`.
---@param tape qhost.Tape
---@param root qhost.Vector
---@return number?, qhost.Gradients?
function vector.differentiate(tape, root)
  if root.tape ~= tape or root.span ~= "sum" then return nil end
  local gradients = { [root] = array.from_list { 1 } }
  table.insert(tape.gradients, gradients)
  for i = #tape.nodes, 1, -1 do
    local node = tape.nodes[i]
    if node.backward and gradients[node] then node.backward(gradients[node], gradients) end
  end
  return root.values[1], gradients
end

---Marks the tokens at which a clamp changed a value that the differentiated term went on to use.
---@param clipped qhost.Array? 1 at those that are marked already
---@param tape qhost.Tape
---@param gradients qhost.Gradients
---@return qhost.Array? clipped nil while no term has a clamp
function vector.mark_clipped(clipped, tape, gradients)
  for clamped, operand in pairs(tape.clips) do
    if gradients[clamped] then
      local is_used = array.apply("ne", spread(tape, clamped.span, gradients[clamped]), 0)
      local is_changed = array.apply(
        "ne",
        spread(tape, operand.span, operand.values),
        spread(tape, clamped.span, clamped.values)
      )
      local marks = array.apply("mul", is_used, is_changed)
      array.recycle(is_used)
      array.recycle(is_changed)
      clipped = clipped and array.apply("max", clipped, marks) or marks
    end
  end
  return clipped
end

---Frees the tape's vectors and their gradients, so that the next micro-batch can reuse their memory.
---@param tape qhost.Tape
function vector.release(tape)
  for _, node in ipairs(tape.nodes) do
    node.shown = tostring(node) -- first, since a detached vector shares its values
  end
  for _, node in ipairs(tape.nodes) do
    if node.span == "token" then
      array.recycle(node.values)
      node.values = nil
    end
  end
  for _, gradients in ipairs(tape.gradients) do
    for _, gradient in pairs(gradients) do
      array.recycle(gradient)
    end
  end
end

return vector
