-- Does a 4-bit base learn as a bf16 one does? Runs sft.lua and a GRPO recipe on both with the same seeds,
-- and plots the gap between them beside the spread between seeds.
--
--   qhost recipes/experiments/precision_parity.lua
--   qhost recipes/experiments/precision_parity.lua model=MODEL sft_data=chats.jsonl data=questions.jsonl
local q = require "qhost"

local cfg = q.config {
  model = "builtin:glm-mini-bf16",
  data = false, -- questions for grpo_text.lua; without them, grpo_dapo.lua plays the game
  sft_data = false, -- chats for sft.lua; without them, it learns the game's demonstrations
  out = "runs/precision_parity",
  seed = 1, -- the first
  seeds = q.setting(5, { type = "integer", min = 1 }),
  steps = false, -- by default, each recipe's own
  save_every = 0,
  -- 1 to 2 * seeds trains only that share, so that processes can divide the work
  part = q.setting(0, { type = "integer", min = 0 }),
}
assert(cfg.part <= 2 * cfg.seeds, "part must be from 0 to 2 * seeds")

local BASES = { { name = "bf16", quantize = false }, { name = "NVFP4", quantize = "nvfp4" } }
local TASKS = {
  { name = "SFT", recipe = "sft.lua", data = cfg.sft_data, metric = "loss" },
  {
    name = "GRPO",
    recipe = cfg.data and "grpo_text.lua" or "grpo_dapo.lua",
    data = cfg.data,
    metric = "reward_mean",
    minibatches = 1,
    lr = not cfg.data and 6e-4 or nil,
  },
}

---@return qhost.Trial
local function trial(task, base, seed)
  return q.trial("../" .. task.recipe, {
    model = cfg.model,
    quantize = base.quantize,
    data = task.data or nil,
    out = ("%s/%s-%s-%d"):format(cfg.out, task.name:lower(), base.name:lower(), seed),
    seed = seed,
    steps = cfg.steps or nil,
    save_every = cfg.save_every,
    minibatches = task.minibatches,
    lr = task.lr,
  })
end

if cfg.part > 0 then
  for _, task in ipairs(TASKS) do
    trial(task, BASES[(cfg.part - 1) % 2 + 1], cfg.seed + math.floor((cfg.part - 1) / 2))
  end
  return
end

local function map(list, f)
  local results = {}
  for i, item in ipairs(list) do
    results[i] = f(item, i)
  end
  return results
end

---The mean, and the standard deviation: NaN for a single value.
local function moments(values)
  local mean, squares = 0, 0
  for _, value in ipairs(values) do
    mean = mean + value / #values
  end
  for _, value in ipairs(values) do
    squares = squares + (value - mean) ^ 2
  end
  return mean, math.sqrt(squares / (#values - 1))
end

---Compares the bases by `measure(trial)`. The gap is NVFP4's less bf16's, and its error comes from the pairs
---that share a seed. The spread is the standard deviation between seeds, pooled over the two bases.
local function compare(trials, measure)
  local full, quantized = map(trials.bf16, measure), map(trials.NVFP4, measure)
  local full_mean, full_std = moments(full)
  local quantized_mean, quantized_std = moments(quantized)
  local gap, gap_std = moments(map(full, function(value, i) return quantized[i] - value end))
  return {
    bf16 = full_mean,
    NVFP4 = quantized_mean,
    gap = gap,
    error = gap_std / math.sqrt(#full),
    spread = math.sqrt((full_std ^ 2 + quantized_std ^ 2) / 2),
  }
end

local panels, rows = {}, {}
for column, task in ipairs(TASKS) do
  local trials, curves = { bf16 = {}, NVFP4 = {} }, {}
  for b, base in ipairs(BASES) do
    for i = 1, cfg.seeds do
      trials[base.name][i] = trial(task, base, cfg.seed + i - 1)
    end
    local function curve(run)
      return map(run.metrics, function(step) return step[task.metric] end)
    end
    curves[b] = q.plot.spread(base.name, map(trials[base.name], curve))
  end
  if task.name == "SFT" and trials.bf16[1].summary.before.loss == trials.NVFP4[1].summary.before.loss then
    error(cfg.model .. " is quantized already, so both bases are the same; give a bf16 model", 0)
  end

  local steps = map(curves[1].y, function(_, step)
    return compare(trials, function(run) return run.metrics[step][task.metric] end)
  end)
  local gap = {
    name = "NVFP4 less bf16, in a band of one standard deviation between seeds",
    y = map(steps, function(at) return at.gap end),
    low = map(steps, function(at) return -at.spread end),
    high = map(steps, function(at) return at.spread end),
  }
  panels[column] = { title = task.name, x_label = "step", y_label = task.metric, series = curves }
  panels[column + 2] =
    { title = task.name .. ": gap and spread", x_label = "step", y_label = task.metric, series = { gap } }

  for _, when in ipairs { "before", "after" } do
    local c = compare(trials, function(run) return run.summary[when][task.metric] end)
    local label = ("%s %s %s"):format(task.name, task.metric, when)
    rows[#rows + 1] = ("%-24s %9.4f %9.4f %+9.4f %9.4f %9.4f"):format(
      label,
      c.bf16,
      c.NVFP4,
      c.gap,
      c.error,
      c.spread
    )
  end
end

local path = cfg.out .. "/precision_parity.svg"
q.plot.save(path, { title = ("%s, %d seeds"):format(cfg.model, cfg.seeds), panels = panels })
print(("\n%-24s %9s %9s %9s %9s %9s"):format("held-out", "bf16", "NVFP4", "gap", "its error", "spread"))
print(table.concat(rows, "\n"))
print("the plot is in " .. path)
