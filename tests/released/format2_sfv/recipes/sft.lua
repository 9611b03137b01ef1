-- Supervised fine-tuning, with the loss on the assistant's tokens.
--
--   qhost recipes/sft.lua model=HuggingFaceTB/SmolLM2-135M-Instruct quantize=nvfp4 data=chats.jsonl
local q = require "qhost"

local cfg = q.config {
  model = "builtin:glm-mini",
  quantize = false, -- "nvfp4" quantizes a bf16 model as it loads
  data = false, -- JSONL, JSON, CSV or TSV of chats or prompts and completions; by default, the game's turns
  columns = false, -- the file's names for fields, such as prompt=Question,completion=Reply
  preview = false, -- N prints record N's tokens beside its loss mask, and trains nothing
  chat = true, -- false leaves out the chat template
  max_length = 2048, -- longer examples are left out
  held_out = false, -- a count; by default a tenth of the examples, and at most 200
  out = "runs/sft",
  seed = 1,
  steps = 60,
  save_every = 20,
  batch_size = 8,
  rank = 64,
  targets = "mlp",
  lr = 3e-4,
  lr_scale = "1", -- a schedule that multiplies lr, such as cosine:from=1,warmup=10
}
q.schedule.check(cfg, "lr_scale")
local records = cfg.data and q.data.open(cfg.data, { columns = cfg.columns })
  or q.game.demonstrations(q.random.new(cfg.seed), 2000)
if cfg.preview then return q.data.preview(cfg.model, records, { index = cfg.preview, chat = cfg.chat }) end

local model = q.load(cfg.model, { quantize = cfg.quantize })
local examples = q.data.sequences(model.tokenizer, records, { chat = cfg.chat, max_length = cfg.max_length })
local train, held_out = q.data.split(examples, { seed = cfg.seed, held_out = cfg.held_out or nil })
local policy = model:lora { rank = cfg.rank, targets = cfg.targets, seed = cfg.seed }
local run = q.run(policy, cfg)

---@return { loss: number }
local function evaluate()
  local sum, count = 0, 0
  for index, score in ipairs(policy:score(held_out)) do
    for i = 2, #score.logp do
      if held_out[index].mask[i] == 1 then
        sum, count = sum - score.logp[i], count + 1
      end
    end
  end
  return { loss = sum / count }
end

local before = run:once("first evaluation", evaluate)

for step in run:steps(cfg.steps) do
  local batch = q.data.batch(train, { seed = cfg.seed, step = step, size = cfg.batch_size })
  local stats = policy:backward(
    batch,
    function(t) return { cross_entropy = -t.logp:sum() / t.total_tokens } end
  )
  run:log(stats, policy:step { lr = run:value "lr" * run:value "lr_scale" })
end

run:finish { before = before, after = evaluate() }
