-- host/cli/iteration.h says why qhost has its own `pairs` and `next`.
local t = require "tests.lua.testing"

t.test("a hot loop over nested tables misses nothing", function()
  local groups = {}
  for _, name in ipairs { "red", "green", "blue", "black" } do
    groups[name] = { 10, 20, 30, 40, 50, 60 }
  end
  local function other_work(...) -- its return leaves the compiled code
    local sum = 0
    for i = 1, 80 do
      sum = sum + i
    end
    return sum, ...
  end
  for _ = 1, 100000 do
    other_work()
    local seen = 0
    for _, group in pairs(groups) do
      for _ in pairs(group) do
        seen = seen + 1
      end
    end
    assert(seen == 24, seen)
  end
end)

t.test("they behave as Lua's own", function()
  t.equal({ pairs(t) }, { next, t })
  t.equal({ next { 7 } }, { 1, 7 })
  t.equal(select("#", next({ 7 }, 1)), 1)
  t.raises("table expected", pairs, nil)
  t.raises("table expected", next, 1)
end)

t.finish()
