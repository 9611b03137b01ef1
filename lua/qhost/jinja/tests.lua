-- Jinja's tests, as in `x is defined`, by name.
local operators = require "qhost.jinja.operators"
local values = require "qhost.jinja.values"

---@type table<string, qhost.jinja.Builtin>
local tests = {}

for name, kinds in pairs {
  undefined = { undefined = true },
  none = { none = true },
  boolean = { boolean = true },
  integer = { integer = true },
  float = { float = true },
  number = { integer = true, float = true, boolean = true },
  string = { string = true },
  mapping = { dict = true },
  sequence = { string = true, list = true, tuple = true, dict = true, undefined = true },
  iterable = { string = true, list = true, tuple = true, dict = true, undefined = true },
  callable = { ["function"] = true, undefined = true },
} do
  tests[name] = values.builtin({}, function(value) return kinds[values.kind(value)] == true end)
end

for symbol, names in pairs {
  ["=="] = { "eq", "equalto" },
  ["!="] = { "ne" },
  ["<"] = { "lt", "lessthan" },
  ["<="] = { "le" },
  [">"] = { "gt", "greaterthan" },
  [">="] = { "ge" },
  ["in"] = {},
} do
  tests[symbol] = values.builtin(
    { "other" },
    function(value, other) return operators[symbol](value, values.given(other)) end
  )
  for _, name in ipairs(names) do
    tests[name] = tests[symbol]
  end
end

---@param value any
---@param divisor any
---@return number?
local function remainder(value, divisor) return values.number(operators["%"](value, divisor)) end

tests.defined = values.builtin({}, function(value) return value ~= values.undefined end)
tests["true"] = values.builtin({}, function(value) return value == true end)
tests["false"] = values.builtin({}, function(value) return value == false end)
tests.sameas = values.builtin({ "other" }, function(value, other) return value == other end)
tests.odd = values.builtin({}, function(value) return remainder(value, 2) == 1 end)
tests.even = values.builtin({}, function(value) return remainder(value, 2) == 0 end)
tests.divisibleby = values.builtin(
  { "num" },
  function(value, divisor) return remainder(value, values.given(divisor)) == 0 end
)

return tests
