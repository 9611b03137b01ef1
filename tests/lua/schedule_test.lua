local schedule = require "qhost.schedule"
local t = require "tests.lua.testing"

local function values(fn, count)
  local list = {}
  for step = 1, count do
    list[step] = fn(step)
  end
  return list
end

t.test("each shape", function()
  t.equal(values(schedule.constant { value = 4, warmup = 4 }, 5), { 1, 2, 3, 4, 4 })
  t.equal(values(schedule.linear { from = 4, to = 1, steps = 4 }, 5), { 4, 3, 2, 1, 1 })
  t.equal(values(schedule.linear { from = 4, steps = 4, warmup = 2 }, 5), { 2, 4, 2, 0, 0 })
  t.near(values(schedule.cosine { from = 4, steps = 4 }, 5), { 4, 3, 1, 0, 0 }, 1e-12)
  t.equal(values(schedule.linear { from = 4, steps = 1 }, 2), { 4, 0 })
end)

t.test("a setting is a number, a function or text", function()
  t.equal(schedule.parse(0.5)(9), 0.5)
  t.equal(schedule.parse("1e-3")(9), 1e-3)
  t.equal(schedule.parse(math.sqrt)(9), 3)
  t.equal(values(schedule.parse("linear: from=4, to=1", 4), 5), { 4, 3, 2, 1, 1 })
  t.equal(values(schedule.parse("linear:from=2,steps=3", 100), 3), { 2, 1, 0 })
  t.equal(values(schedule.parse("constant:value=2,warmup=2", 100), 3), { 1, 2, 2 })
end)

t.test("faults in the text are named", function()
  t.raises("did you mean 'cosine'", schedule.parse, "cosin:from=1")
  t.raises("did you mean 'warmup'", schedule.parse, "cosine:from=1,warmpu=2", 5)
  t.raises("'from=x' should be name=number", schedule.parse, "cosine:from=x")
  t.raises("'steps' is required", schedule.parse, "cosine:from=1")
  t.raises("'true' is not a number or a schedule", schedule.parse, true)
end)

t.finish()
