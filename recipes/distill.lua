-- On-policy distillation: the student samples, and a teacher with the same vocabulary grades every token.
-- A token's advantage is how much likelier the teacher finds it, which lowers the reverse KL.
--
--   qhost recipes/distill.lua model=Qwen/Qwen3-0.6B teacher=Qwen/Qwen3-8B data=prompts.jsonl
--   qhost recipes/distill.lua model=MODEL teacher_adapter=runs/grpo_text/adapter data=prompts.jsonl rank=8
local q = require "qhost"

local COUNT, TEXT = { type = "integer", min = 1 }, { type = "string" }
local cfg = q.config {
  model = q.fixed "builtin:glm-mini",
  quantize = q.fixed(false, { choices = { "nvfp4" } }), -- nvfp4 quantizes a bf16 model as it loads
  from = q.fixed(false, TEXT), -- an adapter to start from, such as runs/sft/adapter
  rank = q.fixed(64, COUNT),
  targets = q.fixed "mlp",
  teacher = q.fixed(false, TEXT), -- by default the student's own base, which is then loaded once
  teacher_quantize = q.fixed(false, { choices = { "nvfp4" } }),
  teacher_adapter = q.fixed(false, TEXT),

  data = q.fixed(false, TEXT), -- records with a `prompt`
  held_out = q.fixed(false, COUNT), -- how many; by default a tenth, and at most 200
  columns = q.fixed(false, TEXT), -- the file's names for fields, such as prompt=Question
  chat = q.fixed(true), -- false leaves out the chat template
  template_variables = q.fixed(false, { type = "table" }), -- such as enable_thinking=false
  max_length = q.fixed(2048, COUNT), -- longer prompts are left out

  groups = q.setting(16, COUNT), -- prompts a step
  group_size = q.setting(2, COUNT), -- completions a prompt
  max_tokens = q.setting(256, COUNT), -- of a completion
  lr = 3e-4,

  out = "runs/distill",
  seed = q.fixed(1, { type = "integer" }),
  steps = 50,
  save_every = 10,
  eval_every = q.setting(10, { type = "integer", min = 0, resume = "free" }), -- 0 is only first and last
}
assert(cfg.data, 'give data=FILE, with lines such as {"prompt": "Why is the sky blue?"}')
assert(cfg.teacher or cfg.teacher_adapter or cfg.from, "give teacher=MODEL, teacher_adapter=FOLDER, or both")
assert(cfg.teacher or not cfg.teacher_quantize, "teacher_quantize= needs teacher=")

local records = q.data.open(cfg.data, { columns = cfg.columns, stream = 2 ^ 23 })
local model = q.load(cfg.model, { quantize = cfg.quantize, adapter = cfg.from })
local encoding = { chat = cfg.chat, variables = cfg.template_variables or nil, max_length = cfg.max_length }
local questions = q.data.questions(model.tokenizer, records, encoding)
local train, held_out = q.data.split(questions, { seed = cfg.seed, held_out = cfg.held_out or nil })

local base = cfg.teacher
    and q.load(cfg.teacher, { quantize = cfg.teacher_quantize, adapter = cfg.teacher_adapter })
  or model
local teacher = cfg.teacher_adapter and base:lora({ from = cfg.teacher_adapter, rollout = false }):snapshot()
  or base

local lora = cfg.from and { from = cfg.from } or { rank = cfg.rank, targets = cfg.targets }
lora.seed = cfg.seed
local policy = model:lora(lora)
local run = q.run(policy, cfg, { examples = train, batch_size = cfg.groups })

---The student's completions, each with the teacher's `ref_logp`.
---@param asked { tokens: integer[] }[]
---@param opts qhost.SampleOptions
---@return qhost.Sequence[] batch, { kl: number } stats
local function graded(asked, opts)
  local prompts, batch = {}, {}
  for i, question in ipairs(asked) do
    prompts[i] = question.tokens
  end
  for _, group in ipairs(policy:sample(prompts, opts)) do
    table.move(group, 1, #group, #batch + 1, batch)
  end
  return batch, q.rl.add_reference(teacher, batch)
end

run:evaluate(function() return (select(2, graded(held_out, { max_tokens = cfg.max_tokens, seed = 0 }))) end)

for _ in run:steps(cfg.steps) do
  local batch, kl = graded(run:batch(cfg.groups), { n = cfg.group_size, max_tokens = cfg.max_tokens })
  local stats = policy:backward(batch, function(t)
    local advantage = t.ref_logp - t.sample_logp
    return { policy = -((t.logp - t.sample_logp):exp() * advantage):mean() }
  end)
  run:log(kl, stats, policy:step { lr = run:value "lr" })
end

run:finish()
