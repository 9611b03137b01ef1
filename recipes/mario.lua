-- Super Mario Bros., from your own ROM, with the built-in game's observations, buttons and reward. A warm
-- start on that game's demonstrations, then GRPO as in grpo_dapo.lua.
--
--   qhost recipes/mario.lua rom=smb.nes
local q = require "qhost"

local cfg = q.config {
  rom = "",
  core = "", -- a libretro core; by default Debian's libretro-nestopia
  model = "builtin:glm-mini",
  quantize = false, -- "nvfp4" quantizes a bf16 model as it loads
  out = "runs/mario",
  seed = 1,
  steps = 30,
  save_every = 10,
  rank = 64,
  targets = "mlp",
  warm_steps = 150,
  warm_batch_size = 128,
  warm_lr = 1e-3,
  groups = 4, -- starts a step
  group_size = 8, -- episodes a start
  max_rounds = 3, -- of dynamic sampling
  random_start = 20, -- a group starts after up to this many random moves; 0 for the level's start
  max_turns = 200,
  patience = 5, -- an episode ends after this many turns without progress
  evaluation_episodes = 32,
  -- updates a step; the clip acts from the second
  minibatches = q.setting(2, { type = "integer", min = 1, was = 1 }),
  clip_low = 0.2,
  clip_high = 0.28,
  lr = 6e-4,
  lr_scale = "1", -- a schedule that multiplies lr
  entropy_bonus = false, -- a number or a schedule, such as linear:from=0.01,to=0,steps=20
}
q.schedule.check(cfg, "lr_scale", "entropy_bonus")
if cfg.rom == "" then error("give rom=FILE, your own copy of Super Mario Bros. as a .nes file", 0) end

local level =
  q.env.mario { rom = cfg.rom, core = cfg.core ~= "" and cfg.core or nil, patience = cfg.patience }
local model = q.load(cfg.model, { quantize = cfg.quantize })
local policy = model:lora { rank = cfg.rank, targets = cfg.targets, seed = cfg.seed }
local player = q.env.player(policy, { buttons = q.game.buttons, max_turns = cfg.max_turns })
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

---@return { reward_mean: number, flag_rate: number }
local function evaluate()
  local episodes = player:play_groups({ level:after {} }, cfg.evaluation_episodes)[1]
  local reward, flags = 0, 0
  for _, episode in ipairs(episodes) do
    reward, flags = reward + episode.reward, flags + (episode.environment:outcome() == "flag" and 1 or 0)
  end
  return { reward_mean = reward / #episodes, flag_rate = flags / #episodes }
end

---@param count integer
---@return qhost.Group[]
local function play_groups(count)
  local games = {}
  for i = 1, count do
    local buttons = {}
    for move = 1, rng:integer(0, cfg.random_start) do
      buttons[move] = rng:choice(q.game.buttons)
    end
    games[i] = level:after(buttons)
  end
  return player:play_groups(games, cfg.group_size)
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

run:finish { before = before, after = evaluate() }
