-- GRPO on all of GLM-5.2, on one node of 8 H200s or B200s. On H100s, add shared_outer=true moments=bf16.
--
--   qhost plan nvidia/GLM-5.2-NVFP4 --ranks 8 --gpu-memory 139
--   qhost --ranks 8 recipes/glm52_744b.lua data=questions.jsonl
local q = require "qhost"

local cfg = q.config {
  model = "nvidia/GLM-5.2-NVFP4",
  data = false, -- JSONL, JSON, CSV or TSV of `prompt` and `answer`
  columns = false, -- the file's names for fields, such as prompt=Question,answer=Reply
  preview = false, -- N prints record N's tokens beside its loss mask, and trains nothing
  out = "runs/glm52_744b",
  seed = 1,
  steps = 200,
  save_every = 50, -- a checkpoint of 30 billion parameters with their moments is 360 GB
  keep_checkpoints = 2, -- and the best
  rank = 64,
  shared_outer = false,
  moments = "f32",
  groups = 8, -- questions a step
  group_size = 16,
  max_length = 512, -- of a prompt
  max_tokens = 1536, -- of a completion
  lr = 1e-5,
}
if not cfg.data then error("give data=FILE, with a `prompt` and an `answer` on each line", 0) end
local records = q.data.open(cfg.data, { columns = cfg.columns })
if cfg.preview then return q.data.preview(cfg.model, records, { index = cfg.preview, as = "questions" }) end

local model = q.load(cfg.model)
local questions = q.data.questions(model.tokenizer, records, { max_length = cfg.max_length })
local train, held_out = q.data.split(questions, { seed = cfg.seed })
local policy =
  model:lora { rank = cfg.rank, shared_outer = cfg.shared_outer, moments = cfg.moments, seed = cfg.seed }
local run = q.run(policy, cfg)
local rng = run:keep("rng", q.random.new(cfg.seed))

---@param count integer
---@param ask fun(i: integer): { tokens: integer[], answer: string }
---@param n integer completions of each question
---@return qhost.Group[]
local function answer(count, ask, n)
  local asked, prompts = {}, {}
  for i = 1, count do
    asked[i] = ask(i)
    prompts[i] = asked[i].tokens
  end
  local groups = policy:sample(prompts, { n = n, max_tokens = cfg.max_tokens })
  for i, group in ipairs(groups) do
    for _, s in ipairs(group) do
      s.reward = s.finish == "stop" and q.rl.gives_answer(s.text, asked[i].answer) and 1 or 0
    end
  end
  return groups
end

---@return { reward_mean: number }
local function evaluate()
  local groups = answer(#held_out, function(i) return held_out[i] end, 1)
  return { reward_mean = q.rl.reward_stats(groups).reward_mean }
end

---@param count integer
---@return qhost.Group[]
local function draw_groups(count)
  return answer(count, function() return rng:choice(train) end, cfg.group_size)
end

local before = run:once("first evaluation", evaluate)
-- With rollout=URL rollout_async=true, each call also starts the next batch on the servers.
local next_groups = q.rl.prefetch(
  policy,
  function() return q.rl.dynamic_sampling(draw_groups, { groups = cfg.groups }) end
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
    return { policy = -(ratio * t.advantage):min(ratio:clamp(0.8, 1.28) * t.advantage):mean() }
  end)
  run:log(
    q.rl.reward_stats(drawn),
    stats,
    policy:step { lr = run:value "lr", betas = { 0.9, 0.98 }, weight_decay = 0.1 }
  )
end

run:finish { before = before, after = evaluate() }
