-- Does an entropy bonus cause a collapse, and does dynamic sampling prevent one? Runs single_prompt.lua with
-- and without each, on the same seeds, and plots what happens.
--
--   qhost recipes/entropy_collapse.lua
local q = require "qhost"

local cfg = q.config {
  model = "builtin:glm-mini",
  out = "runs/entropy_collapse",
  seed = 1, -- the first
  seeds = 5,
  steps = 200,
  save_every = 0,
  lr = 6e-4,
  entropy_bonus = 0.1,
  part = 0, -- 1 to `seeds` trains only that seed, so that processes can divide the work
}
assert(cfg.seeds >= 1 and cfg.seeds % 1 == 0, "seeds must be a whole number above 0")
assert(cfg.part >= 0 and cfg.part <= cfg.seeds and cfg.part % 1 == 0, "part must be from 0 to seeds")
assert(cfg.steps >= 1, "steps must be at least 1")

local ARMS = {
  { name = "neither", bonus = false, dynamic = false },
  { name = "bonus", bonus = cfg.entropy_bonus, dynamic = false },
  { name = "dynamic sampling", bonus = false, dynamic = true },
  { name = "both", bonus = cfg.entropy_bonus, dynamic = true },
}
local PLOTTED = {
  { "reward_mean", "Reward" },
  { "entropy", "Entropy" },
  { "distinct_completions", "Distinct plans in a group of 16" },
  { "zero_variance_groups", "Share of groups without variance" },
}

---@return qhost.Trial
local function trial(arm, seed)
  return q.trial("single_prompt.lua", {
    model = cfg.model,
    out = ("%s/%s-%d"):format(cfg.out, arm.name:gsub(" ", "_"), seed),
    seed = seed,
    steps = cfg.steps,
    save_every = cfg.save_every,
    lr = cfg.lr,
    entropy_bonus = arm.bonus,
    dynamic_sampling = arm.dynamic,
  })
end

if cfg.part > 0 then
  for _, arm in ipairs(ARMS) do
    trial(arm, cfg.seed + cfg.part - 1)
  end
  return
end

---One run in a line. It has collapsed if its last steps, ten or more, had no group with variance.
---@param run qhost.Trial
---@return string
local function describe(run)
  local peak, warned, last_signal = -math.huge, nil, 0
  for step, metrics in ipairs(run.metrics) do
    peak, warned = math.max(peak, metrics.reward_mean), warned or metrics.warnings and step
    if metrics.zero_variance_groups < 1 then last_signal = step end
  end
  local collapsed = #run.metrics - last_signal >= 10 and last_signal + 1
  local final = run.metrics[#run.metrics]
  return ("%8.1f %8.1f %8.3f %14s %13s"):format(
    peak,
    run.summary.after.reward_mean,
    final.entropy,
    warned or "-",
    collapsed or "-"
  )
end

local panels, rows = {}, {}
for i, plotted in ipairs(PLOTTED) do
  panels[i] = { title = plotted[2], x_label = "step", series = {} }
end
for _, arm in ipairs(ARMS) do
  local runs = {}
  for seed = cfg.seed, cfg.seed + cfg.seeds - 1 do
    runs[#runs + 1] = trial(arm, seed)
    rows[#rows + 1] = ("%-16s %4d %s"):format(arm.name, seed, describe(runs[#runs]))
  end
  for i, plotted in ipairs(PLOTTED) do
    local curves = {}
    for r, run in ipairs(runs) do
      curves[r] = {}
      for step, metrics in ipairs(run.metrics) do
        curves[r][step] = metrics[plotted[1]]
      end
    end
    table.insert(panels[i].series, q.plot.spread(arm.name, curves))
  end
end

local path = cfg.out .. "/entropy_collapse.svg"
local title = ("One prompt, entropy bonus %s, lr %s, %d seeds"):format(cfg.entropy_bonus, cfg.lr, cfg.seeds)
q.plot.save(path, { title = title, panels = panels })
print(
  ("\n%-16s %4s %8s %8s %8s %14s %13s"):format(
    "",
    "seed",
    "peak",
    "after",
    "entropy",
    "first warning",
    "collapsed at"
  )
)
print(table.concat(rows, "\n"))
print("the plot is in " .. path)
