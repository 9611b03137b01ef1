-- Seeded random numbers that are the same on every machine, and can be saved.
local bit = require "bit"

local random = {}

---Plain data: `state` is four 32-bit words of Marsaglia's xorshift128, whose output is then hashed.
---@class qhost.Random
---@field state integer[]
local Random = {}
Random.__index = Random

---The low 32 bits of a product, which a double can't hold whole.
---@param a integer
---@param b integer
---@return integer
local function multiply(a, b)
  return bit.tobit(bit.lshift(bit.tobit(bit.rshift(a, 16) * b), 16) + bit.band(a, 0xffff) * b)
end

---Makes every bit of the result depend on every bit of `x`.
---@param x integer
---@return integer
local function mix(x)
  x = multiply(bit.bxor(x, bit.rshift(x, 16)), 0x85ebca6b)
  x = multiply(bit.bxor(x, bit.rshift(x, 13)), 0xc2b2ae35)
  return bit.bxor(x, bit.rshift(x, 16))
end

---A generator for a key of numbers and strings, such as `(seed, "levels", step)`. Keys are independent.
---@param ... number|string
---@return qhost.Random
function random.new(...)
  local state = { 1, 2, 3, 4 }
  for index = 1, math.max(select("#", ...), 1) do
    local part = select(index, ...)
    if type(part) ~= "number" and type(part) ~= "string" then
      error(
        ("q.random: part %d of the key must be a number or a string, got %s"):format(index, type(part)),
        2
      )
    end
    local text = (type(part) == "number" and ("%.17g"):format(part) or part) .. "\0"
    for i = 1, #text do
      for word = 1, 4 do
        state[word] = mix(bit.tobit(state[word] + text:byte(i) + word * 0x9e3779b9))
      end
    end
  end
  return setmetatable({ state = state }, Random)
end

---Uniform in [0, 1).
---@return number
function Random:uniform()
  local state = self.state
  local first, last = bit.bxor(state[1], bit.lshift(state[1], 11)), state[4]
  state[1], state[2], state[3] = state[2], state[3], last
  state[4] = bit.bxor(last, bit.rshift(last, 19), first, bit.rshift(first, 8))
  return mix(state[4]) % 2 ^ 32 / 2 ^ 32
end

---Uniform from `low` to `high`, both included.
---@param low integer
---@param high integer
---@return integer
function Random:integer(low, high)
  if type(low) ~= "number" or type(high) ~= "number" or low % 1 ~= 0 or high % 1 ~= 0 or low > high then
    error(
      ("integer: needs whole numbers low <= high, got %s and %s"):format(tostring(low), tostring(high)),
      2
    )
  end
  return low + math.floor(self:uniform() * (high - low + 1))
end

---@generic T
---@param list T[]
---@return T
function Random:choice(list)
  if #list == 0 then error("choice: the list is empty", 2) end
  return list[self:integer(1, #list)]
end

---Shuffles `list` in place, and returns it.
---@generic T
---@param list T[]
---@return T[]
function Random:shuffle(list)
  for i = #list, 2, -1 do
    local j = self:integer(1, i)
    list[i], list[j] = list[j], list[i]
  end
  return list
end

return random
