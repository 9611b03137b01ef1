-- How far W4A4's log-probs are from W4A16's, on answers that the W4A16 model samples.
--
--   qhost tools/w4a4_gap.lua
local q = require "qhost"

local cfg =
  q.config { model = "HuggingFaceTB/SmolLM2-135M-Instruct", quantize = "nvfp4", samples = 4, max_tokens = 64 }
local QUESTIONS = {
  "Why is the sky blue?",
  "Write a Python function that reverses a string.",
  "Give me a recipe for pancakes.",
  "What is 17 times 23? Show your working.",
  "Write a short poem about the sea.",
  "Explain what a mortgage is.",
  "Who was Ada Lovelace?",
  "Plan a weekend in Lisbon.",
}

local model, prompts, batch = q.load(cfg.model, { quantize = cfg.quantize }), {}, {}
for i, question in ipairs(QUESTIONS) do
  prompts[i] =
    model.tokenizer:chat({ { role = "user", content = question } }, { add_generation_prompt = true }).tokens
end
for _, group in ipairs(model:sample(prompts, { n = cfg.samples, max_tokens = cfg.max_tokens, seed = 1 })) do
  table.move(group, 1, #group, #batch + 1, batch)
end
model:close()

---@param name string
---@param opts qhost.LoadOptions
local function compare(name, opts)
  local other, count, distance, loss = q.load(cfg.model, opts), 0, 0, 0
  for index, score in ipairs(other:score(batch)) do
    for i, sampled in ipairs(batch[index].sample_logp) do
      local gap = batch[index].mask[i] * (sampled - score.logp[i])
      count, distance, loss = count + batch[index].mask[i], distance + math.abs(gap), loss + gap
    end
  end
  other:close()
  print(
    ("%-22s mean |gap| %.3f, mean gap %.3f, over %d tokens"):format(
      name,
      distance / count,
      loss / count,
      count
    )
  )
end

compare("W4A4", { quantize = cfg.quantize, activations = "nvfp4" })
compare("the weights as stored", {})
