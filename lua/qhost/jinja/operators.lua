-- Python's binary operators, by symbol.
local fail = require "qhost.fail"
local format = require "qhost.jinja.format"
local limits = require "qhost.jinja.limits"
local native = require "qhost.native.tokenizer"
local strings = require "qhost.jinja.strings"
local values = require "qhost.jinja.values"

---@type table<string, fun(a: any, b: any): any>
local operators = {}

---@param symbol string
---@param a any
---@param b any
---@param compute fun(x: number, y: number): number
---@return any
local function arithmetic(symbol, a, b, compute)
  local x, y = values.number(a), values.number(b)
  if not (x and y) then
    fail("can't apply '%s' to values of type %s and %s", symbol, values.kind(a), values.kind(b))
  end
  ---@cast x number
  ---@cast y number
  if y == 0 and symbol:find("[/%%]") then fail("division by zero") end
  local is_float = symbol == "/" or values.kind(a) == "float" or values.kind(b) == "float"
  return is_float and values.float(compute(x, y)) or compute(x, y)
end

---A new list with the items of each list, all `times` over.
---@param lists table[]
---@param times number
---@return table
local function chain(lists, times)
  local chained = values.list({}, lists[1].kind)
  for _ = 1, times do
    for _, list in ipairs(lists) do
      limits.spend(1)
      for _, item in ipairs(values.items(list)) do
        chained[#chained + 1] = item
      end
    end
  end
  return chained
end

-- stylua: ignore
for symbol, compute in pairs {
  ["+"] = function(x, y) return x + y end,
  ["-"] = function(x, y) return x - y end,
  ["*"] = function(x, y) return x * y end,
  ["/"] = function(x, y) return x / y end,
  ["//"] = function(x, y) return math.floor(x / y) end,
  ["%"] = function(x, y) return x % y end,
  ["**"] = function(x, y) return x ^ y end,
} do
  operators[symbol] = function(a, b) return arithmetic(symbol, a, b, compute) end
end
local add, multiply, modulo = operators["+"], operators["*"], operators["%"]

operators["~"] = function(a, b)
  a, b = format.text(a), format.text(b)
  limits.spend_text(#a + #b)
  return a .. b
end

operators["+"] = function(a, b)
  if type(a) == "string" and type(b) == "string" then return operators["~"](a, b) end
  if values.is_list(a) and values.kind(b) == a.kind then return chain({ a, b }, 1) end
  return add(a, b)
end

operators["*"] = function(a, b)
  if values.kind(a) == "integer" then
    a, b = b, a
  end
  if values.kind(b) == "integer" then
    if type(a) == "string" then return strings.times(a, b) end
    if values.is_list(a) then return chain({ a }, b) end
  end
  return multiply(a, b)
end

operators["%"] = function(a, b)
  if type(a) == "string" then fail("formatting a string with '%%' is not supported") end
  return modulo(a, b)
end

operators["in"] = function(item, container)
  if type(container) == "string" then
    limits.spend_text(#container)
    return native.search(container, values.expect(item, "string"), 1) ~= nil
  end
  if values.kind(container) == "dict" then return container.map[item] ~= nil end
  for _, candidate in ipairs(values.items(container)) do
    if values.equal(item, candidate) then return true end
  end
  return false
end

operators["not in"] = function(item, container) return not operators["in"](item, container) end
operators["=="] = values.equal
operators["!="] = function(a, b) return not values.equal(a, b) end
operators["<"] = values.less
operators[">"] = function(a, b) return values.less(b, a) end
operators["<="] = function(a, b) return values.less(a, b) or values.equal(a, b) end
operators[">="] = function(a, b) return values.less(b, a) or values.equal(a, b) end

return operators
