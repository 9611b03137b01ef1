-- Learns the built-in side-scroller: imitation of a poor player, then GRPO with DAPO's dynamic sampling,
-- clip-higher and token-level loss.
--
--   qhost recipes/grpo_dapo.lua
local q = require "qhost"

local cfg = q.config {
  model = "builtin:glm-mini",
  quantize = false, -- "nvfp4" quantizes a bf16 model as it loads
  out = "runs/grpo_dapo",
  seed = 1,
  steps = 150,
  save_every = 50,
  rank = 64,
  targets = "mlp",
  warm_steps = 150,
  warm_batch_size = 128,
  warm_lr = 1e-3,
  groups = 8, -- levels a step
  levels = q.setting(0, { type = "integer", min = 0 }), -- how many to train on; 0 draws new ones without end
  group_size = q.setting(16, { type = "integer", min = 1 }), -- episodes a level
  max_rounds = 3, -- of dynamic sampling
  -- updates a step; the clip acts from the second
  minibatches = q.setting(2, { type = "integer", min = 1, was = 1 }),
  clip_low = 0.2,
  clip_high = 0.28,
  lr = q.setting(3e-4, { schedule = true, was = 6e-4 }),
  lr_scale = "linear:from=1,to=0.1,steps=150", -- a schedule that multiplies lr
  entropy_bonus = false, -- a number or a schedule, such as linear:from=0.01,to=0,steps=20
  shuffle_rewards = false, -- the control: rewards go to the wrong episodes of a group
}
q.schedule.check(cfg, "lr_scale", "entropy_bonus")
local HELD_OUT_LEVELS = 100 -- levels 1 to 100; training draws from those above

local model = q.load(cfg.model, { quantize = cfg.quantize })
local policy = model:lora { rank = cfg.rank, targets = cfg.targets, seed = cfg.seed }
local player = q.env.player(policy, { buttons = q.game.buttons })
local run = q.run(policy, cfg)
local rng = run:keep("rng", q.random.new(cfg.seed))

local function warm_start()
  for _ = 1, cfg.warm_steps do
    local batch = {}
    for i, shown in ipairs(q.game.demonstrations(rng, cfg.warm_batch_size)) do
      batch[i] = player:turn(shown.prompt, shown.completion)
    end
    policy:backward(batch, function(t) return -t.logp:sum() / t.total_tokens end)
    policy:step { lr = cfg.warm_lr }
  end
end

---@param source qhost.Random
---@return integer|string
local function training_level(source)
  if cfg.levels == 0 then return source:integer(HELD_OUT_LEVELS + 1, 2 ^ 31) end
  return ("%d of seed %s"):format(source:integer(1, cfg.levels), cfg.seed)
end

---@param seen? boolean whether to play training levels rather than the held-out ones
---@return { reward_mean: number, flag_rate: number }
local function evaluate(seen)
  local games, reward, flags = {}, 0, 0
  for level = 1, HELD_OUT_LEVELS do
    games[level] = q.game.new(seen and training_level(q.random.new(level)) or level)
  end
  for i, episode in ipairs(player:play(games)) do
    reward, flags = reward + episode.reward, flags + (games[i].outcome == "flag" and 1 or 0)
  end
  return { reward_mean = reward / #games, flag_rate = flags / #games }
end

---@param group qhost.Group
local function shuffle_rewards(group)
  for i = #group, 2, -1 do
    local other = group[rng:integer(1, i)]
    group[i].reward, other.reward = other.reward, group[i].reward
  end
end

---Plays `count` levels, each `group_size` times.
---@param count integer
---@return qhost.Group[]
local function play_groups(count)
  local games = {}
  for i = 1, count do
    games[i] = q.game.new(training_level(rng))
  end
  local groups = player:play_groups(games, cfg.group_size)
  for _, group in ipairs(cfg.shuffle_rewards and groups or {}) do
    shuffle_rewards(group)
  end
  return groups
end

run:once("warm start", warm_start)
local before = run:once("first evaluation", evaluate)
-- With rollout=URL rollout_async=true, each call also starts the next batch on the servers.
local next_groups = q.rl.prefetch(
  policy,
  function() return q.rl.dynamic_sampling(play_groups, { groups = cfg.groups, max_rounds = cfg.max_rounds }) end
)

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
        policy = q.rl.clipped(ratio, t.advantage, run:value "clip_low", run:value "clip_high"):mean(),
        entropy = -run:value "entropy_bonus" * t.entropy:mean(),
      }
    end)
    stats[#stats + 1] = policy:step { lr = run:value "lr" * run:value "lr_scale" }
  end
  run:log(q.rl.reward_stats(drawn), q.rl.merge_stats(stats))
end

run:finish { before = before, after = evaluate(), seen = cfg.levels > 0 and evaluate(true) or nil }
