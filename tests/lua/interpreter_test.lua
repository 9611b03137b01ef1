-- Loops that the compilers of Debian 12's LuaJITs get wrong. qhost turns on only one that gets them right.
local t = require "tests.lua.testing"

jit.on(true, true) -- as the library is, wherever the compiler is on; a recipe is interpreted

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

local function pick_fields(records)
  local picked = {}
  for i, record in ipairs(records) do
    picked[i] = {}
    for _, field in ipairs { "tokens", "mask", "temperature", "allowed", "routes" } do
      picked[i][field] = rawget(record, field)
    end
  end
  return picked
end

-- Miscompiled, it fails in only some runs: 5 of 100 with libluajit-5.1, and 12 of 500 with libluajit2-5.1.
t.test("a hot loop that copies nils loses no field", function()
  for round = 1, 300 do
    local records = {}
    for i = 1, round % 13 do
      records[i] = { tokens = {}, mask = {}, routes = {}, temperature = 1 }
    end
    t.equal(pick_fields(records), records)
  end
end)

t.test(
  "the compiler is off in the releases before 2.1's timestamped ones",
  function() assert(not (jit.version:find "beta" and jit.status())) end
)

t.finish()
