-- Direct preference optimization. Without data= it learns to prefer the buttons that survive in the game.
--
--   qhost recipes/dpo.lua model=HuggingFaceTB/SmolLM2-135M-Instruct from=runs/sft/adapter data=pairs.jsonl
local q = require "qhost"

local COUNT, TEXT = { type = "integer", min = 1 }, { type = "string" }
local cfg = q.config {
  model = q.fixed "builtin:glm-mini",
  quantize = q.fixed(false, { choices = { "nvfp4" } }), -- nvfp4 quantizes a bf16 model as it loads
  from = q.fixed(false, TEXT), -- an adapter to start from, and to be the reference; by default the base is
  rank = q.fixed(64, COUNT),
  alpha = q.fixed(false, { type = "number", min = 0 }), -- the update is scaled by alpha / rank; by default by 1

  data = q.fixed(false, TEXT), -- records with a `prompt`, a `chosen` and a `rejected`
  eval_data = q.fixed(false, TEXT), -- by default, some of `data` is held out
  held_out = q.fixed(false, COUNT), -- how many; by default a tenth, and at most 200
  columns = q.fixed(false, TEXT), -- the file's names for fields, such as chosen=Better,rejected=Worse
  chat = q.fixed(true), -- false leaves out the chat template
  system = q.fixed(false, TEXT), -- a system message, in place of the records' own
  template_variables = q.fixed(false, { type = "table" }), -- such as enable_thinking=false
  max_length = q.fixed(2048, COUNT), -- longer pairs are left out
  stream_mib = q.setting(8, { min = 0, was = 32 }), -- larger data is read as it is needed
  preview = false, -- N prints record N's tokens beside its loss mask, and trains nothing

  batch_size = q.setting(8, COUNT), -- pairs
  beta = 0.1,
  lr = 3e-4,

  out = "runs/dpo",
  seed = q.fixed(1, { type = "integer" }),
  steps = 60,
  epochs = q.setting(false, { type = "number", resume = "free" }), -- passes over the data, in place of steps
  save_every = 20,
  eval_every = q.setting(20, { type = "integer", min = 0, resume = "free", was = 0 }), -- 0: first and last
}
assert(cfg.data or cfg.eval_data or not cfg.columns, "columns= needs data=FILE")
assert(not (cfg.eval_data and cfg.held_out), "with eval_data=, nothing is held out: give held_out=false")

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
local records = cfg.data
    and q.data.open(cfg.data, { columns = cfg.columns, stream = cfg.stream_mib * 2 ^ 20 })
  or game_preferences(500)
local eval_records = cfg.eval_data and q.data.read(cfg.eval_data, { columns = cfg.columns })
local encoding =
  { chat = cfg.data and cfg.chat, system = cfg.system, variables = cfg.template_variables or nil }
if cfg.preview then
  encoding.index, encoding.as = cfg.preview, "preferences"
  return q.data.preview(cfg.model, records, encoding)
end

local model = q.load(cfg.model, { quantize = cfg.quantize, adapter = cfg.from })
encoding.max_length = cfg.max_length
local train = q.data.preferences(model.tokenizer, records, encoding)
local held_out = eval_records and q.data.preferences(model.tokenizer, eval_records, encoding)
if not held_out then
  train, held_out = q.data.split(train, { seed = cfg.seed, held_out = cfg.held_out or nil })
end

local shape = { rank = cfg.rank, alpha = cfg.alpha or nil, seed = cfg.seed }
local policy = model:lora(cfg.from and { from = cfg.from, seed = cfg.seed } or shape)
local reference = cfg.from and policy:snapshot() or model -- before q.run takes the policy to a checkpoint
local run = q.run(policy, cfg, { examples = train, batch_size = cfg.batch_size })

run:evaluate(function()
  local batch, stats = q.rl.pair_up(policy, reference, held_out)
  local sum = 0
  for _, s in ipairs(batch) do
    local x = -run:value "beta" * s.margin
    sum = sum + math.max(x, 0) + math.log(1 + math.exp(-math.abs(x)))
  end
  return { loss = sum / #batch, accuracy = stats.accuracy, margin = stats.margin }
end)

local function loss(t) return { dpo = -(run:value "beta" * q.rl.margin(t)):log_sigmoid():mean() } end

for _ in run:steps(cfg.steps) do
  local batch, stats = q.rl.pair_up(policy, reference, run:batch())
  run:log(stats, policy:backward(batch, loss), policy:step { lr = run:value "lr" })
end

run:finish()
