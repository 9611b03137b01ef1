-- Reverse-mode autodiff over the tokens of one micro-batch.
--
-- A loss sees one micro-batch at a time, so only operations whose result is the same for every split of the
-- batch exist here. A vector's `span` says what one of its values stands for:
--   "token"     a masked token
--   "field"     the masked tokens of a sequence, which all have that value; stored once per sequence
--   "sequence"  a sequence
--   "sum"       this micro-batch's part of a sum over the batch
local bit = require "bit"
local options = require "qhost.options"

local vector = {}

---What a vector was computed from, as bits. The collapse monitor reads a loss by them.
vector.FROM_LOGP, vector.FROM_REWARD = 1, 2

---The shape of a micro-batch, and the record of what was computed on it.
---@class qhost.Tape
---@field owner integer[] the sequence of each masked token
---@field lengths integer[] the masked tokens of each sequence
---@field totals { tokens: integer, sequences: integer } of the whole batch
---@field nodes qhost.Vector[] in order of creation
---@field clips table<qhost.Vector, qhost.Vector> each clamp of something computed from logp, and its operand

---@alias qhost.Span "token"|"field"|"sequence"|"sum"
---@alias qhost.Operand qhost.Vector|number
---@alias qhost.Gradients table<qhost.Vector, number[]>
---@alias qhost.Partial fun(a: number, b: number, result: number): number

---@class qhost.Vector
---@field package tape qhost.Tape
---@field package span qhost.Span
---@field package values number[]
---@field package origins integer
---@field package backward fun(upstream: number[], gradients: qhost.Gradients)|false
---@operator add(qhost.Operand): qhost.Vector
---@operator sub(qhost.Operand): qhost.Vector
---@operator mul(qhost.Operand): qhost.Vector
---@operator div(qhost.Operand): qhost.Vector
---@operator pow(qhost.Operand): qhost.Vector
---@operator unm: qhost.Vector
local Vector = {}
local meta = {}

---Raises an error at the line of the loss that called into this file.
---@param message string
local function fail(message)
  local here, level = debug.getinfo(1, "S").source, 2
  while (debug.getinfo(level, "S") or {}).source == here do
    level = level + 1
  end
  error(message, level)
end

---@param count integer
---@param value number
---@return number[]
local function filled(count, value)
  local values = {}
  for i = 1, count do
    values[i] = value
  end
  return values
end

---@param tape qhost.Tape
---@param span qhost.Span
---@param values number[]
---@param origins? integer
---@param backward? fun(upstream: number[], gradients: qhost.Gradients)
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
---@return number[]
local function gradient_of(gradients, node)
  gradients[node] = gradients[node] or filled(#node.values, 0)
  return gradients[node]
end

---One step of the chain rule. A zero on either side wins over an infinity or a NaN on the other.
---@param upstream number
---@param slope number
---@return number
local function chain(upstream, slope) return (upstream == 0 or slope == 0) and 0 or upstream * slope end

---Repeats each sequence's value over its tokens.
---@param x qhost.Vector
---@return qhost.Vector
local function per_token(x)
  if x.span == "token" then return x end
  local owner, values = x.tape.owner, {}
  for i, sequence in ipairs(owner) do
    values[i] = x.values[sequence]
  end
  return vector.new(x.tape, "token", values, x.origins, function(upstream, gradients)
    local gradient = gradient_of(gradients, x)
    for i, sequence in ipairs(owner) do
      gradient[sequence] = gradient[sequence] + upstream[i]
    end
  end)
end

---Adds value i of `x` into result `target[i]`.
---@param x qhost.Vector
---@param span qhost.Span
---@param count integer
---@param target integer[]
---@return qhost.Vector
local function reduce(x, span, count, target)
  local values = filled(count, 0)
  for i, value in ipairs(x.values) do
    values[target[i]] = values[target[i]] + value
  end
  return vector.new(x.tape, span, values, x.origins, function(upstream, gradients)
    local gradient = gradient_of(gradients, x)
    for i = 1, #gradient do
      gradient[i] = gradient[i] + upstream[target[i]]
    end
  end)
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
  return vector.new(tape, "sum", { constant * (#tape.lengths / tape.totals.sequences) })
end

---Makes a vector of the number `value`, which is to meet `other` in the operation `name`.
---@param name string
---@param value any
---@param other qhost.Vector
---@return qhost.Vector
local function from_number(name, value, other)
  if type(value) ~= "number" then
    fail(("'%s' takes vectors or numbers, got %s"):format(name, type(value)))
  end
  if other.span == "sum" and (name == "+" or name == "-") then return vector.share(other.tape, value) end
  return vector.new(other.tape, other.span, filled(#other.values, value))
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

---Brings two operands to the same length, and gives the span of their result.
---@param name string
---@param a any
---@param b any
---@return qhost.Vector, qhost.Vector, qhost.Span
local function align(name, a, b)
  local has_sum = (vector.is(a) and a.span == "sum") or (vector.is(b) and b.span == "sum")
  if has_sum and not is_linear(name, a, b) then refuse_sum(name) end
  if not vector.is(a) then a = from_number(name, a, b) end
  if not vector.is(b) then b = from_number(name, b, a) end
  if a.tape ~= b.tape then fail("a vector lasts for one call of the loss, and this one is from another") end
  if a.span == "token" or b.span == "token" then return per_token(a), per_token(b), "token" end
  return a, b, a.span == "field" and b.span or a.span
end

---@param name string
---@param compute fun(a: number, b: number): number
---@param by_a qhost.Partial
---@param by_b qhost.Partial
---@return fun(left: qhost.Operand, right: qhost.Operand): qhost.Vector
local function binary(name, compute, by_a, by_b)
  return function(left, right)
    local a, b, span = align(name, left, right)
    local values = {}
    for i, value in ipairs(a.values) do
      values[i] = compute(value, b.values[i])
    end
    return vector.new(a.tape, span, values, bit.bor(a.origins, b.origins), function(upstream, gradients)
      local d_a, d_b = gradient_of(gradients, a), gradient_of(gradients, b)
      for i, result in ipairs(values) do
        d_a[i] = d_a[i] + chain(upstream[i], by_a(a.values[i], b.values[i], result))
        d_b[i] = d_b[i] + chain(upstream[i], by_b(a.values[i], b.values[i], result))
      end
    end)
  end
end

---@param name string
---@param compute fun(x: number): number
---@param slope fun(x: number, result: number): number
---@return fun(self: qhost.Vector): qhost.Vector
local function unary(name, compute, slope)
  return function(x)
    if x.span == "sum" then refuse_sum(name) end
    local values = {}
    for i, value in ipairs(x.values) do
      values[i] = compute(value)
    end
    return vector.new(x.tape, x.span, values, x.origins, function(upstream, gradients)
      local gradient = gradient_of(gradients, x)
      for i, result in ipairs(values) do
        gradient[i] = gradient[i] + chain(upstream[i], slope(x.values[i], result))
      end
    end)
  end
end

local function zero() return 0 end
local function one() return 1 end

-- Unlike math.min and math.max, these two always pass a NaN on.
local function smaller(a, b) return (a <= b or a ~= a) and a or b end
local function larger(a, b) return (a >= b or a ~= a) and a or b end

---The slopes of an operation whose result is one of its operands.
---@param tie number the first operand's part of the gradient when both are equal
---@return qhost.Partial, qhost.Partial
local function chosen(tie)
  local function by_a(a, b, result) return a == b and tie or (a == result and 1 or 0) end
  return by_a, function(a, b, result) return 1 - by_a(a, b, result) end
end

---@param name string
---@param holds fun(a: number, b: number): boolean
---@return fun(left: qhost.Operand, right: qhost.Operand): qhost.Vector
local function comparison(name, holds)
  return binary(name, function(a, b) return holds(a, b) and 1 or 0 end, zero, zero)
end

-- stylua: ignore start
meta.__add = binary("+", function(a, b) return a + b end, one, one)
meta.__sub = binary("-", function(a, b) return a - b end, one, function() return -1 end)
meta.__mul = binary("*", function(a, b) return a * b end, function(_, b) return b end, function(a) return a end)
meta.__div = binary("/", function(a, b) return a / b end,
  function(_, b) return 1 / b end,
  function(_, b, result) return -result / b end)
meta.__pow = binary("^", function(a, b) return a ^ b end,
  function(a, b) return chain(b, a ^ (b - 1)) end,
  function(a, b, result) return (a == 0 and b >= 0) and 0 or result * math.log(a) end)

Vector.exp = unary("exp", math.exp, function(_, result) return result end)
Vector.log = unary("log", math.log, function(x) return 1 / x end)
Vector.sqrt = unary("sqrt", math.sqrt, function(_, result) return 0.5 / result end)
Vector.abs = unary("abs", math.abs, function(x) return x > 0 and 1 or (x < 0 and -1 or 0) end)
Vector.sigmoid = unary("sigmoid", function(x) return 1 / (1 + math.exp(-x)) end,
  function(_, result) return result * (1 - result) end)
Vector.log_sigmoid = unary("log_sigmoid", function(x) return math.min(x, 0) - math.log(1 + math.exp(-math.abs(x))) end,
  function(x) return 1 / (1 + math.exp(x)) end)
-- stylua: ignore end

Vector.min = binary("min", smaller, chosen(0.5))
Vector.max = binary("max", larger, chosen(0.5))
Vector.lt = comparison("lt", function(a, b) return a < b end)
Vector.le = comparison("le", function(a, b) return a <= b end)
Vector.gt = comparison("gt", function(a, b) return a > b end)
Vector.ge = comparison("ge", function(a, b) return a >= b end)
Vector.eq = comparison("eq", function(a, b) return a == b end)
Vector.ne = comparison("ne", function(a, b) return a ~= b end)

local at_least = binary("clamp", larger, chosen(1))
local at_most = binary("clamp", smaller, chosen(1))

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
  return reduce(x, "sum", 1, filled(#x.values, 1))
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
  return reduce(per_token(self), "sequence", #self.tape.lengths, self.tape.owner)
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
  return Vector[key]
    or fail(("a vector has no method '%s'%s"):format(tostring(key), options.suggest(key, Vector)))
end

function meta.__tostring(x)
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
  local gradients = { [root] = { 1 } }
  for i = #tape.nodes, 1, -1 do
    local node = tape.nodes[i]
    if node.backward and gradients[node] then node.backward(gradients[node], gradients) end
  end
  return root.values[1], gradients
end

---Marks the tokens at which a clamp changed a value that the differentiated term went on to use.
---@param clipped table<integer, true>
---@param tape qhost.Tape
---@param gradients qhost.Gradients
function vector.mark_clipped(clipped, tape, gradients)
  for clamped, operand in pairs(tape.clips) do
    for token, sequence in ipairs(gradients[clamped] and tape.owner or {}) do
      local at, from =
        clamped.span == "token" and token or sequence, operand.span == "token" and token or sequence
      if gradients[clamped][at] ~= 0 and clamped.values[at] ~= operand.values[from] then
        clipped[token] = true
      end
    end
  end
end

return vector
