-- Supervised fine-tuning, with the loss on the assistant's tokens.
--
--   qhost recipes/sft.lua model=HuggingFaceTB/SmolLM2-135M-Instruct quantize=nvfp4 data=chats.jsonl
local q = require "qhost"

local COUNT, TEXT = { type = "integer", min = 1 }, { type = "string" }
local cfg = q.config {
  model = q.fixed "builtin:glm-mini",
  quantize = q.fixed(false, { choices = { "nvfp4" } }), -- nvfp4 quantizes a bf16 model as it loads
  from = q.fixed(false, TEXT), -- an adapter to start from
  rank = q.fixed(64, COUNT),
  alpha = q.fixed(false, { type = "number", min = 0 }), -- the update is scaled by alpha / rank; by default by 1
  targets = q.fixed "mlp",

  data = q.fixed(false, TEXT), -- chats, texts, or prompts and completions; by default, the game's turns
  eval_data = q.fixed(false, TEXT), -- by default, some of `data` is held out
  held_out = q.fixed(false, COUNT), -- how many; by default a tenth, and at most 200
  columns = q.fixed(false, TEXT), -- the file's names for fields, such as prompt=Question,completion=Reply
  chat = q.fixed(true), -- false leaves out the chat template
  system = q.fixed(false, TEXT), -- a system message, in place of the records' own
  template_variables = q.fixed(false, { type = "table" }), -- such as enable_thinking=false
  max_length = q.fixed(2048, COUNT), -- longer examples are left out
  stream_mib = q.setting(8, { min = 0, was = 32 }), -- larger data is read as it is needed
  preview = false, -- N prints record N's tokens beside its loss mask, and trains nothing

  batch_size = q.setting(8, COUNT),
  lr = 3e-4,
  lr_scale = q.setting("1", { schedule = true }), -- multiplies lr, such as cosine:from=1,warmup=10

  out = "runs/sft",
  seed = q.fixed(1, { type = "integer" }),
  steps = 60,
  epochs = q.setting(false, { type = "number", resume = "free" }), -- passes over the data, in place of steps
  save_every = 20,
  eval_every = q.setting(20, { type = "integer", min = 0, resume = "free", was = 0 }), -- 0: first and last
}
assert(cfg.data or cfg.eval_data or not cfg.columns, "columns= needs data=FILE")
assert(not (cfg.eval_data and cfg.held_out), "with eval_data=, nothing is held out: give held_out=false")

local records = cfg.data
    and q.data.open(cfg.data, { columns = cfg.columns, stream = cfg.stream_mib * 2 ^ 20 })
  or q.game.demonstrations(q.random.new(cfg.seed), 2000)
local eval_records = cfg.eval_data and q.data.read(cfg.eval_data, { columns = cfg.columns })
local encoding = { chat = cfg.chat, system = cfg.system, variables = cfg.template_variables or nil }
if cfg.preview then
  encoding.index = cfg.preview
  return q.data.preview(cfg.model, records, encoding)
end

local model = q.load(cfg.model, { quantize = cfg.quantize, adapter = cfg.from })
encoding.max_length = cfg.max_length
local train = q.data.sequences(model.tokenizer, records, encoding)
local held_out = eval_records and q.data.sequences(model.tokenizer, eval_records, encoding)
if not held_out then
  train, held_out = q.data.split(train, { seed = cfg.seed, held_out = cfg.held_out or nil })
end

local shape = { rank = cfg.rank, alpha = cfg.alpha or nil, targets = cfg.targets, seed = cfg.seed }
local policy = model:lora(cfg.from and { from = cfg.from } or shape)
local run = q.run(policy, cfg, { examples = train, batch_size = cfg.batch_size })

run:evaluate(function()
  local sum, count = 0, 0
  for index, score in ipairs(policy:score(held_out)) do
    for i = 2, #score.logp do
      if held_out[index].mask[i] == 1 then
        sum, count = sum - score.logp[i], count + 1
      end
    end
  end
  return { loss = sum / count }
end)

for _ in run:steps(cfg.steps) do
  local stats = policy:backward(
    run:batch(),
    function(t) return { cross_entropy = -t.logp:sum() / t.total_tokens } end
  )
  run:log(stats, policy:step { lr = run:value "lr" * run:value "lr_scale" })
end

run:finish()
