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

t.test("points", function()
  t.equal(values(schedule.piecewise { [2] = 4, [4] = 0, [6] = 1 }, 7), { 4, 4, 2, 0, 0.5, 1, 1 })
  t.equal(values(schedule.parse("piecewise:1=0,3=1", 9), 4), { 0, 0.5, 1, 1 })
  t.equal(values(schedule.parse "stairs:1=4,3=2,4=1", 5), { 4, 4, 2, 1, 1 })
  t.raises("each point is step=number, not from=1", schedule.parse, "piecewise:from=1")
  t.raises("expected points", schedule.stairs, {})
end)

t.test("controllers move their last value toward a target", function()
  local bonus = schedule.parse "target_entropy:target=1,rate=0.5,max=0.75"
  t.equal({ bonus(1, {}), bonus(2, { entropy = 0.5 }, 0.25), bonus(2, { entropy = 3 }, 0.25) }, { 0, 0.5, 0 })
  t.equal({ bonus(2, { entropy = 0 }, 0.5), bonus(2, { sequences = 0 }, 0.5) }, { 0.75, 0.5 })
  local beta = schedule.adaptive_kl { target = 0.1, from = 2 }
  t.near(
    { beta(1, {}), beta(2, { kl = 0.11 }, 1), beta(2, { kl = 9 }, 1), beta(2, { kl = 0 }, 1) },
    { 2, 1.05, 1.1, 0.9 },
    1e-12
  )
  t.raises("the metric 'kl', which the last step didn't log", beta, 2, { loss = 1 }, 1)
  t.raises("read it with run:value", beta, 1)
end)

t.test("faults in the text are named", function()
  t.raises("did you mean 'cosine'", schedule.parse, "cosin:from=1")
  t.raises("did you mean 'warmup'", schedule.parse, "cosine:from=1,warmpu=2", 5)
  t.raises("'from=x' should be name=number", schedule.parse, "cosine:from=x")
  t.raises("'steps' is required", schedule.parse, "cosine:from=1")
  t.raises("'true' is not a number or a schedule", schedule.parse, true)
end)

t.finish()
