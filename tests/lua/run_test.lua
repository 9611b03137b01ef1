local files = require "qhost.files"
local json = require "qhost.json"
local open = require("qhost.run").open
local random = require "qhost.random"
local t = require "tests.lua.testing"

-- All that a run asks of a policy is to save and load itself.
local function new_policy()
  local policy = { weight = 0 }
  function policy:save_state(folder) json.write(folder .. "/weight", self.weight) end
  function policy:load_state(folder) self.weight = json.read(folder .. "/weight") end
  function policy:save(folder)
    files.make_folder(folder)
    self:save_state(folder)
  end
  return policy
end

-- A recipe that fails at step `fail_at`. Returns how often it warmed up, and the steps it began.
local function train(out, settings, fail_at)
  local cfg = { out = out, steps = 7, save_every = 3, model = "a", lr = 1, limit = math.huge }
  for key, value in pairs(settings or {}) do
    cfg[key] = value
  end
  local policy, warm_starts, steps = new_policy(), 0, {}
  local run = open(policy, cfg)
  local rng, best = run:keep("rng", random.new(1)), run:keep("best", { low = -math.huge })
  local before = run:once("warm start", function()
    policy.weight, warm_starts = 100 * rng:uniform(), warm_starts + 1
    return { weight = policy.weight }
  end)
  for step in run:steps(cfg.steps) do
    steps[#steps + 1], policy.weight = step, policy.weight + rng:uniform()
    run:log({ loss = policy.weight }, { tokens = 10 })
    if step == fail_at then error("killed") end
  end
  t.equal(best.low, -math.huge)
  run:finish { before = before, after = { weight = policy.weight } }
  return warm_starts, steps
end

local function outcome(out)
  local losses = {}
  for line in t.read(out .. "/metrics.jsonl"):gmatch("[^\n]+") do
    local metrics = json.decode(line)
    assert(metrics.tokens_per_s > 0)
    losses[#losses + 1] = { metrics.step, metrics.loss }
  end
  return {
    losses,
    t.read(out .. "/summary.json"),
    t.read(out .. "/adapter/weight"),
    files.exists(out .. "/checkpoints/partial"),
  }
end

local unbroken = t.folder() .. "/made/on/demand"
train(unbroken)

t.test("a run that dies at any step goes on from its checkpoint to the same end", function()
  t.equal(#outcome(unbroken)[1], 7)
  for fail_at = 1, 7 do
    local out = t.folder()
    t.raises("killed", train, out, nil, fail_at)
    t.write(out .. "/metrics.jsonl", t.read(out .. "/metrics.jsonl") .. '{"step":')
    files.make_folder(out .. "/checkpoints/partial")
    local warm_starts, steps = train(out)
    t.equal({ warm_starts, steps[1] }, { 0, fail_at - (fail_at - 1) % 3 })
    t.equal(outcome(out), outcome(unbroken))
  end
end)

t.test("more steps go on, and as many or fewer change nothing", function()
  local out = t.folder()
  train(out, { steps = 4 })
  t.equal({ train(out) }, { 0, { 5, 6, 7 } })
  t.equal({ train(out) }, { 0, {} })
  t.equal({ train(out, { steps = 2 }) }, { 0, {} })
  t.equal(outcome(out), outcome(unbroken))
end)

t.test("settings that describe another run are refused, and the run is left alone", function()
  local out = t.folder()
  train(out)
  t.raises('with model="a", not "b"', train, out, { model = "b", steps = 9 })
  t.raises("with lr=1, not 2", train, out, { lr = 2 })
  t.equal({ outcome(out), json.read(out .. "/config.json").lr }, { outcome(unbroken), 1 })
  t.equal({ train(out, { lr = 2, steps = 8 }) }, { 0, { 8 } })
end)

t.test("nothing else is overwritten", function()
  for _, name in ipairs { "config.json", "metrics.jsonl", "run.json" } do
    local out = t.folder()
    t.write(out .. "/" .. name, "mine")
    t.raises("give another out=", train, out)
    t.equal({ files.list(out), t.read(out .. "/" .. name) }, { { name }, "mine" })
  end
  local out = t.folder()
  t.write(out .. "/notes.txt", "mine")
  train(out)
  t.equal(t.read(out .. "/notes.txt"), "mine")
  files.remove(out .. "/checkpoints")
  t.raises("no checkpoint to go on from", train, out)
  json.write(out .. "/run.json", { format = "qhost.run", recipe = "other.lua" })
  t.raises("holds a run of 'other.lua'", train, out)
end)

t.test("finish records a step that was left by break", function()
  local out = t.folder()
  local run = open(new_policy(), { out = out })
  t.raises("call it inside", run.log, run, {})
  for step in run:steps(5) do
    if step == 2 then break end
  end
  run:finish {}
  t.equal({ json.read(out .. "/summary.json"), files.exists(out .. "/adapter") }, { { steps = 2 }, true })
end)

t.finish()
