-- GRPO on one prompt: the model writes a whole plan of buttons for one level of the built-in game. With nothing
-- to vary but its own samples, it is the quickest way to watch a run collapse, and to try a cure.
--
--   qhost recipes/single_prompt.lua entropy_bonus=0.1 dynamic_sampling=true
local q = require "qhost"

local cfg = q.config {
  model = "builtin:glm-mini",
  out = "runs/single_prompt",
  seed = 1,
  steps = 200,
  save_every = 20,
  rank = 64,
  level = 1,
  plan = 24, -- buttons
  groups = 2,
  group_size = 16,
  temperature = 1,
  dynamic_sampling = false,
  minibatches = q.setting(1, { type = "integer", min = 1 }), -- updates a step; the clip acts from the second
  lr = 6e-4,
  entropy_bonus = false, -- a number or a schedule, such as target_entropy:target=0.5
  on_warning = q.setting(false, { choices = { "stop", "roll_back" } }), -- stop, or roll_back, which halves lr too
}
q.schedule.check(cfg, "entropy_bonus")

local model = q.load(cfg.model)
local policy = model:lora { rank = cfg.rank, seed = cfg.seed }
local player = q.env.player(policy, { buttons = q.game.buttons, plan = cfg.plan })
local run = q.run(policy, cfg)

---@param warning qhost.Warning
local function respond(warning)
  if cfg.on_warning == "stop" then run:stop() end
  if cfg.on_warning == "roll_back" and warning.kind == "degenerate_groups" then
    run:roll_back()
    cfg.lr = run:value "lr" / 2
  end
end
if cfg.on_warning then run:monitor { on_warning = respond } end

---@param count integer
---@return qhost.Group[]
local function play_groups(count)
  local games = {}
  for i = 1, count do
    games[i] = q.game.new(cfg.level)
  end
  return player:play_groups(games, cfg.group_size, { temperature = run:value "temperature" })
end

---On the one level: there is nothing else to hold out.
---@return { reward_mean: number }
local function evaluate() return { reward_mean = q.rl.reward_stats(play_groups(16)).reward_mean } end

local before = run:once("first evaluation", evaluate)
local next_groups = q.rl.prefetch(policy, function()
  if not cfg.dynamic_sampling then return play_groups(cfg.groups) end
  return q.rl.dynamic_sampling(play_groups, { groups = cfg.groups })
end)

for _ in run:steps(cfg.steps) do
  local groups, drawn = next_groups()
  local batch, stats = {}, {}
  for _, group in ipairs(groups) do
    q.rl.add_advantages(group, batch)
  end
  for _, minibatch in ipairs(q.rl.minibatches(batch, { count = cfg.minibatches })) do
    stats[#stats + 1] = policy:backward(minibatch, function(t)
      local ratio = (t.logp - t.sample_logp):exp()
      return {
        policy = q.rl.clipped(ratio, t.advantage, 0.2, 0.28):mean(),
        entropy = -run:value "entropy_bonus" * t.entropy:mean(),
      }
    end)
    stats[#stats + 1] = policy:step { lr = run:value "lr" }
  end
  run:log(q.rl.reward_stats(drawn or groups), q.rl.merge_stats(stats))
end

run:finish { before = before, after = evaluate() }
