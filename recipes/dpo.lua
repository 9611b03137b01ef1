-- Direct preference optimization. Without data= it learns to prefer the buttons that survive in the game.
--
--   qhost recipes/dpo.lua model=HuggingFaceTB/SmolLM2-135M-Instruct from=runs/sft/adapter data=pairs.jsonl
local q = require "qhost"

local cfg = q.config {
  model = "builtin:glm-mini",
  quantize = false, -- "nvfp4" quantizes a bf16 model as it loads
  from = false, -- a PEFT adapter to start from, and to be the reference; by default the base is
  data = false, -- JSONL, JSON, CSV or TSV of `prompt`, `chosen` and `rejected`
  columns = false, -- the file's names for fields, such as chosen=Better,rejected=Worse
  preview = false, -- N prints record N's tokens beside its loss mask, and trains nothing
  chat = true, -- false leaves out the chat template
  max_length = 2048, -- longer pairs are left out
  held_out = false, -- a count; by default a tenth of the pairs, and at most 200
  out = "runs/dpo",
  seed = 1,
  steps = 60,
  save_every = 20,
  batch_size = 8, -- pairs
  rank = 64,
  beta = 0.1,
  lr = 3e-4,
}

---Moments of the game at which one button ends it and another doesn't.
local function game_preferences(count)
  local rng, records = q.random.new(cfg.seed), {}
  while #records < count do
    local game = q.game.new(rng:integer(1, 2 ^ 31))
    while game.outcome == "playing" do
      local buttons, prompt, other = rng:shuffle { unpack(q.game.buttons) }, game:observe(), game:clone()
      game:step(buttons[1])
      other:step(buttons[2])
      if game.outcome == "playing" and (other.outcome == "pit" or other.outcome == "enemy") then
        records[#records + 1] = { prompt = prompt, chosen = buttons[1], rejected = buttons[2] }
      end
    end
  end
  return records
end
local records = cfg.data and q.data.open(cfg.data, { columns = cfg.columns }) or game_preferences(500)
if cfg.preview then
  local opts = { index = cfg.preview, as = "preferences", chat = cfg.data and cfg.chat }
  return q.data.preview(cfg.model, records, opts)
end

local model = q.load(cfg.model, { quantize = cfg.quantize })
local encoding = { chat = cfg.data and cfg.chat, max_length = cfg.max_length }
local preferences = q.data.preferences(model.tokenizer, records, encoding)
local train, held_out = q.data.split(preferences, { seed = cfg.seed, held_out = cfg.held_out or nil })
local policy = model:lora { from = cfg.from or nil, rank = not cfg.from and cfg.rank or nil, seed = cfg.seed }
local reference = cfg.from and policy:snapshot() or model -- before q.run takes the policy to a checkpoint
local run = q.run(policy, cfg)

---@return { loss: number, accuracy: number, margin: number }
local function evaluate()
  local batch, stats = q.rl.pair_up(policy, reference, held_out)
  local sum = 0
  for _, s in ipairs(batch) do
    local x = -run:value "beta" * s.margin
    sum = sum + math.max(x, 0) + math.log(1 + math.exp(-math.abs(x)))
  end
  return { loss = sum / #batch, accuracy = stats.accuracy, margin = stats.margin }
end

local function loss(t) return { dpo = -(run:value "beta" * q.rl.margin(t)):log_sigmoid():mean() } end

local before = run:once("first evaluation", evaluate)

for step in run:steps(cfg.steps) do
  local drawn = q.data.batch(train, { seed = cfg.seed, step = step, size = cfg.batch_size })
  local batch, stats = q.rl.pair_up(policy, reference, drawn)
  run:log(stats, policy:backward(batch, loss), policy:step { lr = run:value "lr" })
end

run:finish { before = before, after = evaluate() }
