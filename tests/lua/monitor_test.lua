local json = require "qhost.json"
local progress = require "qhost.progress"
local q = require "qhost"
local t = require "tests.lua.testing"

local said = {}
rawset(progress, "say", function(text) said[#said + 1] = text end)

local model = q.load "tests/cases/llama/model"

local function metrics_of(out)
  local lines = {}
  for line in t.read(out .. "/metrics.jsonl"):gmatch "[^\n]+" do
    lines[#lines + 1] = json.decode(line)
  end
  return lines
end

-- Each warning as "step kind".
local function warnings_of(out)
  local list = {}
  for step, metrics in ipairs(metrics_of(out)) do
    for _, warning in ipairs(metrics.warnings or {}) do
      list[#list + 1] = step .. " " .. warning.kind
    end
  end
  return list
end

-- A run that logs `at(step)` and trains nothing.
local function replay(steps, at, opts, out)
  out = out or t.folder()
  local run = q.run(model:lora { rank = 1 }, { out = out })
  run:monitor(opts or {})
  for step in run:steps(steps) do
    run:log(at(step))
  end
  run:finish {}
  return out
end

local function attempt(reward, token, finish)
  return { reward = reward, tokens = { 1, token }, finish = finish }
end

local function collapsing_at(first)
  return function(step)
    local group = step < first and { attempt(step, 2), attempt(0, 3) }
      or { attempt(0.25, 2), attempt(0.25, 2) }
    return q.rl.reward_stats { group }
  end
end

t.test("a collapse is put in words, with its numbers, and repeated now and then", function()
  said = {}
  local out = replay(12, collapsing_at(4), { remind_every = 6 })
  t.equal(
    warnings_of(out),
    { "5 degenerate_groups", "6 frozen_reward", "11 degenerate_groups", "12 frozen_reward" }
  )
  t.equal({ said[1], said[2] }, {
    "warning at step 5: groups have degenerated for 2 steps: in 100% of them every attempt earns the same, so"
      .. " their advantages are 0. Distinct completions a group: 1.0, so the policy repeats itself."
      .. " The mean reward is 0.25, down from 1.5 at step 3.",
    "warning at step 6: the reward has frozen: its mean has been 0.25 for 3 steps, down from 1.5 at step 3.",
  })
end)

t.test("a sign that comes back is repeated at once only for a hook", function()
  local function twice(step)
    return q.rl.reward_stats { { attempt(step, 2), attempt(step == 3 and 0 or step, 3) } }
  end
  t.equal(warnings_of(replay(6, twice)), { "2 degenerate_groups" })
  t.equal(
    warnings_of(replay(6, twice, { on_warning = function() end })),
    { "2 degenerate_groups", "5 degenerate_groups" }
  )
  assert(said[#said - 1]:find("The mean reward is 5, as high as it has been.", 1, true))
end)

t.test("a resume at any step changes no warning", function()
  local unbroken = metrics_of(replay(8, collapsing_at(4)))
  for stop = 3, 6 do
    local resumed = metrics_of(replay(8, collapsing_at(4), {}, replay(stop, collapsing_at(4))))
    for step = 1, 8 do
      t.equal(resumed[step].warnings, unbroken[step].warnings)
    end
  end
end)

t.test("a lone flat step, a mean that repeats by chance, and SFT raise no alarm", function()
  local function flicker(step) return q.rl.reward_stats { { attempt(step % 2, 2), attempt(0, 3) } } end
  t.equal(warnings_of(replay(8, flicker)), {})
  local function steady() return q.rl.reward_stats { { attempt(1, 2), attempt(0, 3) } } end
  t.equal(warnings_of(replay(10, steady)), { "10 frozen_reward" })
  t.equal(warnings_of(replay(4, function() return { loss = 1, sequences = 0, reward_mean = "n/a" } end)), {})
  t.equal(warnings_of(replay(4, collapsing_at(1), { warn = false })), {})
  t.raises("did you mean 'patience'", replay, 1, steady, { patient = 1 })
end)

t.test("distinct completions and truncation", function()
  local function pressed(token) return { tokens = { 1, token }, finish = "length", allowed = { 2, 3 } } end
  local groups = {
    { attempt(0, 2, "length"), attempt(0, 2, "stop"), attempt(0, 3, "stop") },
    {
      { reward = 0, turns = { pressed(2), pressed(3) } },
      { reward = 0, turns = { pressed(2), pressed(3) } },
    },
  }
  local metrics = metrics_of(replay(1, function() return q.rl.reward_stats(groups) end))[1]
  t.equal({ metrics.distinct_completions, metrics.truncation_rate }, { 1.5, 0.2 })
end)

-- A loop that uses nothing but sample, backward and step, and drops flat groups unless there is a bonus.
local function train(cfg, reward, on_warning)
  local policy = model:lora { rank = 2 }
  local run = q.run(policy, cfg)
  run:monitor { on_warning = on_warning and function(...) on_warning(run, ...) end }
  for step in run:steps(5) do
    local batch = {}
    for _, group in ipairs(policy:sample({ { 3 }, { 4, 5 } }, { n = 4, max_tokens = 3 })) do
      for _, s in ipairs(group) do
        s.reward = reward(step, s)
      end
      if cfg.bonus or q.rl.has_variance(group) then q.rl.add_advantages(group, batch) end
    end
    local stats = policy:backward(
      batch,
      function(v)
        return { pg = -(v.advantage * v.logp):mean(), bonus = -run:value "bonus" * v.entropy:mean() }
      end
    )
    run:log(stats, policy:step { lr = 1e-3 })
  end
  return metrics_of(cfg.out)
end

local function dying_reward(step, s) return step == 1 and s.tokens[#s.tokens] or 0 end

t.test("a recipe that logs no groups is still measured, and a hook can drop its regularizer", function()
  local cfg = { out = t.folder(), bonus = 0.1 }
  local steps = train(cfg, dying_reward, function(_, warning, metrics)
    if warning.kind ~= "regularizer_dominates" then return end
    assert(warning.message:find("(bonus 100%, pg 0%)", 1, true) and metrics.step == 3)
    cfg.bonus = 0
  end)
  t.equal(
    { steps[1].zero_variance_groups, steps[1].distinct_completions, steps[1].clip_fraction },
    { 0, 4, 0 }
  )
  assert(steps[1].regularizer_share > 0 and steps[1].regularizer_share < 0.2)
  t.equal(warnings_of(cfg.out), { "3 degenerate_groups", "3 regularizer_dominates", "4 frozen_reward" })
  assert(steps[3].warnings[1].message:find "the reward doesn't tell them apart")
  t.equal({ steps[3].bonus, steps[4].bonus, steps[4].grad_norm }, { 0.1, 0, 0 })
end)

t.test("a recipe that drops every group is told so, and a hook can stop it", function()
  local cfg = { out = t.folder(), bonus = false }
  t.equal(#train(cfg, dying_reward, function(run) run:stop() end), 3)
  t.equal(warnings_of(cfg.out), { "3 empty_batch" })
end)

t.test("a scheduled setting is logged, follows the metrics, and resumes", function()
  local function values(out, steps)
    local cfg = {
      out = out,
      bonus = "target_entropy:target=2,rate=0.5,max=2",
      lr = 3,
      echo = function(step, latest) return step + (latest.entropy or 0) end,
    }
    local run = q.run(model:lora { rank = 1 }, cfg)
    for step in run:steps(steps) do
      t.equal(run:value "bonus", run:value "bonus")
      run:log { entropy = step % 4, lr = run:value "lr" / 2, unused = run:value "echo" }
    end
    t.raises("no setting 'bonsu' (did you mean 'bonus'?)", run.value, run, "bonsu")
    run:finish {}
    local columns = { {}, {}, {} }
    for step, metrics in ipairs(metrics_of(out)) do
      columns[1][step], columns[2][step], columns[3][step] = metrics.bonus, metrics.echo, metrics.lr
    end
    return columns
  end
  local want = { { 0, 0.5, 0.5, 0, 1, 1.5 }, { 1, 3, 5, 7, 5, 7 }, { 1.5, 1.5, 1.5, 1.5, 1.5, 1.5 } }
  t.equal(values(t.folder(), 6), want)
  local out = t.folder()
  values(out, 2)
  t.equal(values(out, 6), want)
end)

t.finish()
