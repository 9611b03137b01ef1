-- Six policy-gradient algorithms on one loop, with a KL penalty, an entropy bonus, importance weights, and
-- several updates from each rollout. Without data= it learns to count on from a digit.
--
--   qhost recipes/algorithms.lua algorithm=gspo minibatches=4 epochs=2 kl_coef=0.01
--   qhost recipes/algorithms.lua algorithm=cispo model=MODEL data=questions.jsonl max_tokens=256 lr=1e-5
local q = require "qhost"

local cfg = q.config {
  -- or grpo, dr_grpo, rloo, gspo, cispo
  algorithm = q.setting("dapo", { choices = { "grpo", "dr_grpo", "rloo", "dapo", "gspo", "cispo" } }),
  model = "builtin:glm-mini",
  quantize = false, -- "nvfp4" quantizes a bf16 model as it loads
  from = false, -- a PEFT adapter to start from. KL is then to that, and otherwise to the base
  data = false, -- a file of `prompt` and `answer`
  out = "runs/algorithms",
  seed = 1,
  steps = 40,
  save_every = 20,
  rank = 16,
  groups = 8, -- questions a step
  group_size = 8, -- completions a question
  max_tokens = 10, -- of a completion
  temperature = 1,
  minibatches = 1, -- updates an epoch
  epochs = 1, -- over each rollout
  -- "truncate" or "mask" corrects for a sampler that differs from the trainer
  importance = q.setting(false, { choices = { "truncate", "mask" } }),
  kl_coef = false, -- a number or a schedule, such as adaptive_kl:target=0.05
  kl_estimator = q.setting("k3", { choices = { "k1", "k2", "k3" } }), -- or k2; or k1, which goes into the reward
  entropy_bonus = false, -- a number or a schedule, such as target_entropy:target=1
  lr = 2e-3,
}
q.schedule.check(cfg, "kl_coef", "entropy_bonus")

local clipped = q.rl.clipped
local function ratio(t) return (t.logp - t.old_logp):exp() end

-- `w` is each token's importance weight.
local ALGORITHMS = {
  grpo = {
    loss = function(t, w) return (w * clipped(ratio(t), t.advantage, 0.2)):sequence_mean():mean() end,
  },
  dr_grpo = {
    advantages = { normalize = false },
    loss = function(t, w)
      return (w * clipped(ratio(t), t.advantage, 0.2)):sum() / (t.total_sequences * cfg.max_tokens)
    end,
  },
  rloo = {
    advantages = { normalize = false, leave_one_out = true },
    loss = function(t, w) return (w * clipped(ratio(t), t.advantage, 0.2)):sequence_sum():mean() end,
  },
  dapo = {
    dynamic_sampling = true,
    shaping = q.reward.length { free = math.floor(0.8 * cfg.max_tokens), max = cfg.max_tokens },
    loss = function(t, w) return (w * clipped(ratio(t), t.advantage, 0.2, 0.28)):mean() end,
  },
  gspo = {
    loss = function(t, w)
      local sequence_ratio = (t.logp - t.old_logp):sequence_mean():exp()
      return (w * clipped(sequence_ratio, t.advantage, 3e-4, 4e-4)):sequence_mean():mean()
    end,
  },
  cispo = {
    loss = function(t, w) return -(w * ratio(t):clamp(nil, 5):detach() * t.advantage * t.logp):mean() end,
  },
}
local algorithm = ALGORITHMS[cfg.algorithm]

local records = cfg.data and q.data.open(cfg.data) or {}
for i = 1, cfg.data and 0 or 200 do
  records[i] = { prompt = ("%d) %d"):format(i, i % 6 + 3), answer = ("456789"):sub(i % 6 + 1) .. "." }
end

local model = q.load(cfg.model, { quantize = cfg.quantize, adapter = cfg.from })
local questions = q.data.questions(model.tokenizer, records, { chat = cfg.data ~= false })
local train, held_out = q.data.split(questions, { seed = cfg.seed })
local policy = model:lora { from = cfg.from or nil, rank = not cfg.from and cfg.rank or nil, seed = cfg.seed }
local reference = cfg.from and policy:snapshot() or model -- before q.run takes the policy to a checkpoint
local run = q.run(policy, cfg)
local rng = run:keep("rng", q.random.new(cfg.seed))

---The share of the count that is right before its first mistake.
local function counted(sample, question)
  local written, right = sample.text .. (sample.finish == "stop" and "." or ""), 0
  while right < #question.answer and written:byte(right + 1) == question.answer:byte(right + 1) do
    right = right + 1
  end
  return right / #question.answer
end
local reward = q.reward.new { correct = cfg.data and q.reward.answer() or counted }

---@param asked { tokens: integer[], answer: string }[]
---@return qhost.Group[]
local function answer(asked)
  local prompts = {}
  for i, question in ipairs(asked) do
    prompts[i] = question.tokens
  end
  local groups = policy:sample(prompts, {
    n = cfg.group_size,
    max_tokens = cfg.max_tokens,
    temperature = cfg.temperature,
    allowed = not cfg.data and model.tokenizer:encode "456789." or nil,
    stop = not cfg.data and "." or nil,
  })
  return reward:score(groups, asked)
end

local function evaluate() return { reward_mean = q.rl.reward_stats(answer(held_out)).reward_mean } end

local function draw_groups(count)
  local asked = {}
  for i = 1, count do
    asked[i] = rng:choice(train)
  end
  return answer(asked)
end

local next_groups = q.rl.prefetch(policy, function()
  if not algorithm.dynamic_sampling then return draw_groups(cfg.groups) end
  return q.rl.dynamic_sampling(draw_groups, { groups = cfg.groups })
end)

---Samples, logs the rewards as they were earned, shapes them, and returns sequences with their advantages.
local function rollout()
  local groups, drawn = next_groups()
  run:log(q.rl.reward_stats(drawn or groups))

  local samples, batch = {}, {}
  for _, group in ipairs(groups) do
    for _, s in ipairs(group) do
      samples[#samples + 1], s.old_logp = s, s.sample_logp
    end
  end
  if cfg.importance then q.rl.add_old_logp(policy, samples) end
  if cfg.kl_coef then run:log(q.rl.add_reference(reference, samples)) end
  for _, s in ipairs(samples) do
    if algorithm.shaping then s.reward = s.reward + algorithm.shaping(s) end
    if cfg.kl_coef and cfg.kl_estimator == "k1" then s.reward = s.reward - run:value "kl_coef" * s.kl end
  end
  for _, group in ipairs(groups) do
    q.rl.add_advantages(group, batch, algorithm.advantages)
  end
  return batch
end

local function loss(t)
  local w = q.rl.importance(t.old_logp - t.sample_logp, { mode = cfg.importance or nil })
  local has_kl = cfg.kl_coef and cfg.kl_estimator ~= "k1"
  return {
    policy = algorithm.loss(t, w),
    kl = has_kl and run:value "kl_coef" * q.rl.kl(t.logp, t.ref_logp, cfg.kl_estimator):mean() or nil,
    entropy = -run:value "entropy_bonus" * t.entropy:mean(),
  }
end

local before = run:once("first evaluation", evaluate)

for _ in run:steps(cfg.steps) do
  local stats = {}
  for _, minibatch in
    ipairs(q.rl.minibatches(rollout(), { count = cfg.minibatches, epochs = cfg.epochs, rng = rng }))
  do
    stats[#stats + 1] = policy:backward(minibatch, loss)
    stats[#stats + 1] = policy:step { lr = run:value "lr" }
  end
  run:log(q.rl.merge_stats(stats))
end

run:finish { before = before, after = evaluate() }
