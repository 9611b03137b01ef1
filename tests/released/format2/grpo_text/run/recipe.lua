-- GRPO on questions with checkable answers, with DAPO's dynamic sampling, clip-higher and token-level loss.
--
--   qhost recipes/grpo_text.lua model=HuggingFaceTB/SmolLM2-135M-Instruct quantize=nvfp4 data=questions.jsonl
local q = require "qhost"

local cfg = q.config {
  model = "builtin:glm-mini",
  quantize = false, -- "nvfp4" quantizes a bf16 model as it loads
  data = false, -- JSONL, JSON, CSV or TSV of `prompt` and `answer`
  columns = false, -- the file's names for fields, such as prompt=Question,answer=Reply
  preview = false, -- N prints record N's tokens beside its loss mask, and trains nothing
  chat = true, -- false leaves out the chat template
  max_length = 2048, -- longer prompts are left out
  held_out = false, -- a count; by default a tenth of the questions, and at most 200
  out = "runs/grpo_text",
  seed = 1,
  steps = 20,
  save_every = 10,
  rank = 64,
  targets = "mlp",
  groups = 4, -- questions a step
  group_size = 8, -- completions a question
  max_rounds = 3, -- of dynamic sampling
  max_tokens = 32, -- of a completion
  temperature = 1,
  clip_low = 0.2,
  clip_high = 0.28,
  lr = 1e-4,
  lr_scale = "1", -- a schedule that multiplies lr, such as cosine:from=1,warmup=10
  entropy_bonus = false, -- a number or a schedule, such as linear:from=0.01,to=0,steps=20
}
q.schedule.check(cfg, "lr_scale", "entropy_bonus")
if not cfg.data then
  error('give data=FILE, with lines such as {"prompt": "What is 2 + 3?", "answer": 5}', 0)
end
local records = q.data.open(cfg.data, { columns = cfg.columns })
if cfg.preview then
  return q.data.preview(cfg.model, records, { index = cfg.preview, as = "questions", chat = cfg.chat })
end

local model = q.load(cfg.model, { quantize = cfg.quantize })
local questions = q.data.questions(model.tokenizer, records, { chat = cfg.chat, max_length = cfg.max_length })
local train, held_out = q.data.split(questions, { seed = cfg.seed, held_out = cfg.held_out or nil })
local policy = model:lora { rank = cfg.rank, targets = cfg.targets, seed = cfg.seed }
local run = q.run(policy, cfg)
local rng = run:keep("rng", q.random.new(cfg.seed))

local reward = q.reward.new {
  correct = q.reward.answer(),
  -- brevity = { score = q.reward.length { max = cfg.max_tokens }, weight = 0.1 },
}

---A group of rewarded completions for each question.
---@param asked { tokens: integer[], answer: string }[]
---@param n integer
---@return qhost.Group[]
local function answer(asked, n)
  local prompts = {}
  for i, question in ipairs(asked) do
    prompts[i] = question.tokens
  end
  local groups = policy:sample(prompts, { n = n, max_tokens = cfg.max_tokens, temperature = cfg.temperature })
  return reward:score(groups, asked)
end

---@param count integer
---@return qhost.Group[]
local function draw_groups(count)
  local asked = {}
  for i = 1, count do
    asked[i] = rng:choice(train)
  end
  return answer(asked, cfg.group_size)
end

---At least 128 completions, however few the questions, so that the mean is steady.
---@return { reward_mean: number }
local function evaluate()
  local groups = answer(held_out, math.ceil(128 / #held_out))
  return { reward_mean = q.rl.reward_stats(groups).reward_mean }
end

local before = run:once("first evaluation", evaluate)
-- With rollout=URL rollout_async=true, each call also starts the next batch on the servers.
local next_groups = q.rl.prefetch(
  policy,
  function() return q.rl.dynamic_sampling(draw_groups, { groups = cfg.groups, max_rounds = cfg.max_rounds }) end
)

for _ in run:steps(cfg.steps) do
  local groups, drawn = next_groups()
  local batch = {}
  for _, group in ipairs(groups) do
    q.rl.add_advantages(group, batch)
  end
  local stats = policy:backward(batch, function(t)
    local weight = q.rl.importance(t.logp - t.sample_logp) -- 1, unless the sample is stale; at most 2
    local ratio = weight * (t.logp - t.logp:detach()):exp()
    local clipped = ratio:clamp(1 - run:value "clip_low", 1 + run:value "clip_high")
    local gain = (ratio * t.advantage):min(clipped * t.advantage)
    return {
      policy = -gain:sum() / t.total_tokens,
      entropy = -run:value "entropy_bonus" * t.entropy:sum() / t.total_tokens,
    }
  end)
  run:log(q.rl.reward_stats(drawn), stats, policy:step { lr = run:value "lr" * run:value "lr_scale" })
end

run:finish { before = before, after = evaluate() }
