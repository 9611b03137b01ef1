local random = require "qhost.random"
local t = require "tests.lua.testing"

t.test("a key always gives the same numbers, since stored runs depend on them", function()
  local rng = random.new(1, "levels")
  t.equal({ rng:integer(1, 1e6), rng:integer(1, 1e6), rng:integer(1, 1e6) }, { 115113, 6218, 980846 })
end)

t.test("neighbouring keys are unrelated, and each stream is uniform", function()
  local rng, across, along = random.new(1), {}, {}
  for i = 1, 10000 do
    local first, next = random.new(i):integer(1, 10), rng:integer(1, 10)
    across[first], along[next] = (across[first] or 0) + 1, (along[next] or 0) + 1
  end
  for digit = 1, 10 do
    t.near({ across[digit], along[digit] }, { 1000, 1000 }, 120) -- four standard deviations
  end
  assert(random.new(1, 23):uniform() ~= random.new(12, 3):uniform())
end)

t.test("every order of a shuffle is as likely", function()
  local rng, seen = random.new(2), {}
  for _ = 1, 6000 do
    local order = table.concat(rng:shuffle { 1, 2, 3 })
    seen[order] = (seen[order] or 0) + 1
  end
  for _, order in ipairs { "123", "132", "213", "231", "312", "321" } do
    t.near(seen[order], 1000, 120)
  end
end)

t.test("bad arguments are named", function()
  t.raises("part 1 of the key", random.new)
  t.raises("part 2 of the key", random.new, 1, nil)
  t.raises("low <= high", random.new(1).integer, random.new(1), 2, 1)
  t.raises("empty", random.new(1).choice, random.new(1), {})
end)

t.finish()
