-- GRPO on questions with checkable answers, with DAPO's dynamic sampling, clip-higher, overlong shaping and
-- token-level loss.
--
--   qhost recipes/grpo_text.lua model=HuggingFaceTB/SmolLM2-135M-Instruct quantize=nvfp4 data=questions.jsonl
local q = require "qhost"

local COUNT, SCHEDULE, TEXT = { type = "integer", min = 1 }, { schedule = true }, { type = "string" }
local cfg = q.config {
  model = q.fixed "builtin:glm-mini",
  quantize = q.fixed(false, { choices = { "nvfp4" } }), -- nvfp4 quantizes a bf16 model as it loads
  from = q.fixed(false, TEXT), -- an adapter to start from, such as runs/sft/adapter
  rank = q.fixed(64, COUNT),
  alpha = q.fixed(false, { type = "number", min = 0 }), -- the update is scaled by alpha / rank; by default by 1
  targets = q.fixed "mlp",
  shared_outer = q.fixed(false, { type = "boolean" }), -- experts share the factor on the residual's side
  moments = q.setting("f32", { choices = { "f32", "bf16" } }), -- AdamW's

  data = q.fixed(false, TEXT), -- records with a `prompt` and an `answer`
  eval_data = q.fixed(false, TEXT), -- by default, some of `data` is held out
  held_out = q.fixed(false, COUNT), -- how many; by default a tenth, and at most 200
  columns = q.fixed(false, TEXT), -- the file's names for fields, such as prompt=Question,answer=Reply
  chat = q.fixed(true), -- false leaves out the chat template
  system = q.fixed(false, TEXT), -- a system message, in place of the records' own
  template_variables = q.fixed(false, { type = "table" }), -- such as enable_thinking=false
  max_length = q.fixed(2048, COUNT), -- longer prompts are left out
  stream_mib = q.setting(8, { min = 0, was = 32 }), -- larger data is read as it is needed
  preview = false, -- N prints record N's tokens and reference, and trains nothing

  reward = "answer", -- or exact, numeric, math_verify, FILE.py:NAME, FILE.lua or a URL; several with commas
  groups = q.setting(4, COUNT), -- questions a step
  group_size = q.setting(8, COUNT), -- completions a question
  max_rounds = q.setting(3, COUNT), -- of drawing questions, until `groups` of them have rewards that differ
  max_tokens = q.setting(32, COUNT), -- of a completion
  overlong = q.setting(0, { min = 0, max = 1 }), -- the reward falls by 1 over this last share of max_tokens
  temperature = q.setting(1, { min = 0 }),
  top_p = q.setting(1, { min = 0, max = 1 }),

  -- updates a step; the clip acts from the second
  minibatches = q.setting(2, { type = "integer", min = 1, was = 1 }),
  clip_low = 0.2,
  clip_high = 0.28,
  kl_coef = q.setting(false, { schedule = true, min = 0 }), -- of the KL to `from`, or to the base; or a schedule
  entropy_bonus = q.setting(false, SCHEDULE), -- a number or a schedule, such as linear:from=0.01,to=0
  lr = 1e-4,
  lr_scale = q.setting("1", SCHEDULE), -- multiplies lr, such as cosine:from=1,warmup=10
  adam_beta2 = q.setting(0.999, { min = 0, max = 1 }),
  weight_decay = q.setting(0, { min = 0 }),

  out = "runs/grpo_text",
  seed = q.fixed(1, { type = "integer" }),
  steps = 20,
  epochs = q.setting(false, { type = "number", resume = "free" }), -- passes over the data, in place of steps
  save_every = 10,
  eval_every = q.setting(10, { type = "integer", min = 0, resume = "free", was = 0 }), -- 0: first and last
  eval_samples = q.setting(4, { type = "integer", min = 0 }), -- the k of pass@k
}
assert(cfg.data, 'give data=FILE, with lines such as {"prompt": "What is 2 + 3?", "answer": 5}')
assert(not (cfg.eval_data and cfg.held_out), "with eval_data=, nothing is held out: give held_out=false")

local records = q.data.open(cfg.data, { columns = cfg.columns, stream = cfg.stream_mib * 2 ^ 20 })
local eval_records = cfg.eval_data and q.data.read(cfg.eval_data, { columns = cfg.columns })
local encoding = { chat = cfg.chat, system = cfg.system, variables = cfg.template_variables or nil }
if cfg.preview then
  encoding.index, encoding.as = cfg.preview, "questions"
  return q.data.preview(cfg.model, records, encoding)
end

local reward = q.reward.new(q.reward.terms(cfg.reward))
local free_tokens = cfg.max_tokens - math.max(math.ceil(cfg.overlong * cfg.max_tokens), 1)
local overlong = q.reward.length { free = free_tokens, max = cfg.max_tokens }

local model = q.load(cfg.model, { quantize = cfg.quantize, adapter = cfg.from })
encoding.max_length = cfg.max_length
local train = q.data.questions(model.tokenizer, records, encoding)
local held_out = eval_records and q.data.questions(model.tokenizer, eval_records, encoding)
if not held_out then
  train, held_out = q.data.split(train, { seed = cfg.seed, held_out = cfg.held_out or nil })
end

local lora = cfg.from and { from = cfg.from }
  or { rank = cfg.rank, alpha = cfg.alpha or nil, targets = cfg.targets, shared_outer = cfg.shared_outer }
lora.moments, lora.seed = cfg.moments, cfg.seed
local policy = model:lora(lora)
local reference = cfg.kl_coef and (cfg.from and policy:snapshot() or model) -- before a resume moves the policy
local run = q.run(policy, cfg, { examples = train, batch_size = cfg.groups })

run:evaluate(
  function()
    return q.evaluate(policy, held_out, reward, {
      samples = cfg.eval_samples,
      max_tokens = cfg.max_tokens,
      temperature = cfg.temperature,
      top_p = cfg.top_p,
    })
  end
)

-- With rollout=URL rollout_async=true, each call also starts the next batch on the servers.
local dynamic_sampling = q.rl.prefetch(policy, q.rl.dynamic_sampling)

for _ in run:steps(cfg.steps) do
  local groups, drawn = dynamic_sampling(function(count)
    local questions, prompts = run:batch(count), {}
    for i, question in ipairs(questions) do
      prompts[i] = question.tokens
    end
    local samples = policy:sample(prompts, {
      n = cfg.group_size,
      max_tokens = cfg.max_tokens,
      temperature = cfg.temperature,
      top_p = cfg.top_p,
    })
    return reward:score(samples, questions)
  end, { groups = cfg.groups, max_rounds = cfg.max_rounds })
  run:log(q.rl.reward_stats(drawn))

  local batch, stats = {}, {}
  for _, group in ipairs(groups) do
    for _, sample in ipairs(cfg.overlong > 0 and group or {}) do -- after the filter, which must not see length
      sample.reward_terms.overlong = overlong(sample)
      sample.reward = sample.reward + sample.reward_terms.overlong
    end
    q.rl.add_advantages(group, batch)
  end
  if cfg.kl_coef then run:log(q.rl.add_reference(reference, batch)) end

  for _, minibatch in ipairs(q.rl.minibatches(batch, { count = cfg.minibatches })) do
    stats[#stats + 1] = policy:backward(minibatch, function(t)
      local ratio = (t.logp - t.sample_logp):exp()
      local clipped = ratio:clamp(1 - run:value "clip_low", 1 + run:value "clip_high")
      return {
        policy = -(ratio * t.advantage):min(clipped * t.advantage):mean(),
        kl = cfg.kl_coef and run:value "kl_coef" * q.rl.kl(t.logp, t.ref_logp):mean() or nil,
        entropy = -run:value "entropy_bonus" * t.entropy:mean(),
      }
    end)
    stats[#stats + 1] = policy:step {
      lr = run:value "lr" * run:value "lr_scale",
      betas = { 0.9, cfg.adam_beta2 },
      weight_decay = cfg.weight_decay,
    }
  end
  run:log(q.rl.merge_stats(stats))
end

run:finish()
