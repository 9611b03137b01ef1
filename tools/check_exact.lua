-- Measures how far the sampler's log-probs are from the trainer's, and whether training repeats.
-- It prints one JSON object, and with exact=true it fails unless the gaps are 0 and the run repeats.
--
--   qhost tools/check_exact.lua model=builtin:glm-5.2-5layer tokens=2300
local json = require "qhost.json"
local q = require "qhost"

local cfg = q.config {
  model = "builtin:glm-mini",
  exact = true,
  tokens = 90, -- in the longest prompt, which should pass the indexer's top-k
  new_tokens = 24,
  rank = 8,
  lr = 1e-3,
}
local model = q.load(cfg.model, { exact = cfg.exact })
local rng = q.random.new(1)

---@type integer[][]
local prompts = {}
for i, length in ipairs { cfg.tokens, 1, math.ceil(cfg.tokens * 0.6), 17, cfg.tokens - 3 } do
  prompts[i] = {}
  for at = 1, length do
    local shared = i == 3 and at < length - 5
    prompts[i][at] = shared and prompts[1][at] or rng:integer(2, model.vocab_size - 1)
  end
end

---A policy with an adapter on every module, after two steps, and what it then makes of the first prompt.
---@return qhost.Policy, string
local function train()
  local policy, batch, norms = model:lora { rank = cfg.rank, targets = "all" }, {}, {}
  for i, tokens in ipairs(prompts) do
    batch[i] = { tokens = tokens }
  end
  for step = 1, 2 do
    policy:backward(batch, function(t) return -t.logp:mean() - 0.01 * (step - 1) * t.entropy:mean() end)
    norms[step] = policy:step({ lr = cfg.lr }).grad_norm
  end
  return policy, json.encode { norms, policy:score({ batch[1] })[1].logp }
end

local first, first_outcome = train()
first:close()
local policy, outcome = train()

local result = { exact = model.exact, repeats = outcome == first_outcome, tokens = 0, largest_gap = 0 }
local total_gap = 0

---@param batch qhost.Sequence[]
local function compare(batch)
  for index, score in ipairs(policy:score(batch)) do
    for i, sampled in ipairs(batch[index].sample_logp) do
      if batch[index].mask[i] == 1 then
        local gap = math.abs(sampled - score.logp[i])
        result.tokens, result.largest_gap, total_gap =
          result.tokens + 1, math.max(result.largest_gap, gap), total_gap + gap
      end
    end
  end
end

result.backward_gap = 0
for _, temperature in ipairs { 0.6, 1, 1.4 } do
  local batch = {}
  ---@param given integer[][]
  ---@param n integer
  local function sample(given, n)
    local opts = { n = n, max_tokens = cfg.new_tokens, temperature = temperature, ignore_eos = true }
    for _, group in ipairs(policy:sample(given, opts)) do
      table.move(group, 1, #group, #batch + 1, batch)
    end
  end
  sample(prompts, 3)
  local next_turn = table.move(batch[#batch].tokens, 1, #batch[#batch].tokens, 1, {})
  table.move(prompts[1], 1, 3, #next_turn + 1, next_turn)
  -- The second call resumes from the cache, after two prompts and a sample, and has another number of rows.
  sample({ prompts[3], prompts[1], next_turn }, 1)
  compare(rng:shuffle(batch))
  compare { batch[1] }
  for _, opts in ipairs { {}, { micro_batch_tokens = cfg.tokens + 2 * cfg.new_tokens, recompute = true } } do
    local stats = policy:backward(batch, function(t) return t.logp:mean() end, opts)
    result.backward_gap = math.max(result.backward_gap, stats.logp_gap)
  end
end
result.mean_gap = total_gap / result.tokens

local tuned, base =
  policy:score({ { tokens = prompts[1] } })[1].logp, model:score({ { tokens = prompts[1] } })[1].logp
result.adapter_effect = 0
for i = 2, #base do
  result.adapter_effect = result.adapter_effect + math.abs(tuned[i] - base[i]) / (#base - 1)
end

print(json.encode(result))
local is_exact = result.largest_gap == 0 and result.backward_gap == 0 and result.repeats
if cfg.exact and not is_exact then os.exit(1) end
