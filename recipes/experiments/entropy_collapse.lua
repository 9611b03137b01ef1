-- Does an entropy bonus cause a collapse, and does dynamic sampling prevent one? Runs single_prompt.lua with
-- and without each, on the same seeds, and plots what happens.
--
--   qhost recipes/experiments/entropy_collapse.lua
local q = require "qhost"

local cfg = q.config {
  model = "builtin:glm-mini",
  out = "runs/entropy_collapse",
  seed = 1, -- the first
  seeds = q.setting(5, { type = "integer", min = 1 }),
  steps = q.setting(200, { type = "integer", min = 1 }),
  save_every = 0,
  lr = 6e-4,
  entropy_bonus = 0.1,
  -- 1 to `seeds` trains only that seed, so that processes can divide the work
  part = q.setting(0, { type = "integer", min = 0 }),
}
assert(cfg.part <= cfg.seeds, "part must be from 0 to seeds")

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
  return q.trial("../single_prompt.lua", {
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

---@param steps table<string, any>[]
---@return number
local function mean(steps, name, first, last)
  local sum = 0
  for step = first, last do
    sum = sum + steps[step][name]
  end
  return sum / (last - first + 1)
end

---What became of one run. A fall is between means over ten steps.
---@param run qhost.Trial
---@return { [1]: string, [2]: number }[]
local function measure(run)
  local steps, late = run.metrics, math.floor(0.75 * #run.metrics) + 1
  local peak, fall, flat, longest, warned = -math.huge, 0, 0, 0, 0
  for step, metrics in ipairs(steps) do
    local recent = mean(steps, "reward_mean", math.max(step - 9, 1), step)
    peak, flat = math.max(peak, recent), metrics.zero_variance_groups == 1 and flat + 1 or 0
    fall, longest = math.max(fall, peak - recent), math.max(longest, flat)
    if metrics.warnings then warned = 1 end
  end
  return {
    { "reward at the end", run.summary.after.reward_mean },
    { "reward, last quarter", mean(steps, "reward_mean", late, #steps) },
    { "largest fall", fall },
    { "distinct plans, last quarter", mean(steps, "distinct_completions", late, #steps) },
    { "steps in a row without variance", longest },
    { "the bonus's % of the gradient", 100 * mean(steps, "regularizer_share", 1, #steps) },
    { "the monitor warned", warned },
  }
end

local panels, rows, header = {}, {}, ("%-32s"):format "mean (least to greatest)"
for i, plotted in ipairs(PLOTTED) do
  panels[i] = { title = plotted[2], x_label = "step", series = {} }
end
for _, arm in ipairs(ARMS) do
  local runs, measured = {}, {}
  for r = 1, cfg.seeds do
    runs[r] = trial(arm, cfg.seed + r - 1)
    for i, pair in ipairs(measure(runs[r])) do
      measured[i] = measured[i] or { name = pair[1] }
      measured[i][r] = { pair[2] }
    end
  end
  for i, seeds in ipairs(measured) do
    local spread = q.plot.spread(nil, { unpack(seeds) })
    local cell = ("%.1f (%.1f to %.1f)"):format(spread.y[1], spread.low[1], spread.high[1])
    rows[i] = ("%s %-22s"):format(rows[i] or ("%-32s"):format(seeds.name), cell)
  end
  header = ("%s %-22s"):format(header, arm.name)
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
print(("\n%s\n%s"):format(header, table.concat(rows, "\n")))
print("the plot is in " .. path)
