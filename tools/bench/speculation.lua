-- Times sampling with each `speculate` beside plain decoding, and fails if any sample differs.
-- Every round has prompts of its own, so no drafter has seen the samples that it guesses. The first warms up.
--
--   qhost tools/bench/speculation.lua model=ibm-granite/granite-3.1-1b-a400m-instruct data=openai/gsm8k:main:train
local clock = require("qhost.native.system").clock
local internals = require "qhost.model.internals"
local json = require "qhost.json"
local q = require "qhost"

local cfg = q.config {
  model = "builtin:glm-mini",
  quantize = false,
  adapter = false, -- a PEFT folder
  data = false, -- questions; by default, prompts of random tokens
  system = false,
  groups = "1,16,128", -- a row of the result for each
  group_size = 8,
  max_tokens = 384,
  temperature = 1,
  speculate_with = "auto", -- the values to time, with commas between them
  rounds = 3,
  cpu_time = false, -- for one thread on a shared machine
}
local model = q.load(cfg.model, { quantize = cfg.quantize, adapter = cfg.adapter, exact = true })
local owner = cfg.adapter and model:lora { from = cfg.adapter } or model
local questions = cfg.data
  and q.data.questions(model.tokenizer, q.data.read(cfg.data), { system = cfg.system })
local now, rng, used = cfg.cpu_time and os.clock or clock, q.random.new(1), 0

---@return integer[]
local function next_prompt()
  used = used + 1
  if questions then return assert(questions[used], "the data has too few questions").tokens end
  local tokens = {}
  for i = 1, 32 do
    tokens[i] = rng:integer(2, model.vocab_size - 1)
  end
  return tokens
end

---@param prompts integer[][]
---@param speculate string|false
---@return { seconds: number, tokens: integer, accepted: integer, samples: string }
local function sample(prompts, speculate)
  internals.sampler(owner).engine.handle:flush() -- so that each call pays for its prefill
  local began = now()
  local groups = owner:sample(prompts, {
    n = cfg.group_size,
    max_tokens = cfg.max_tokens,
    temperature = cfg.temperature,
    seed = used,
    speculate = speculate,
  })
  local result, samples = { seconds = now() - began, tokens = 0, accepted = 0 }, {}
  for i, group in ipairs(groups) do
    for _, s in ipairs(group) do
      result.tokens, result.accepted =
        result.tokens + #s.tokens - #prompts[i], result.accepted + s.accepted_drafts
      samples[#samples + 1] = table.concat(s.tokens, " ")
    end
  end
  result.samples = table.concat(samples, "\n")
  return result
end

---@param groups integer
---@param speculate string
local function compare(groups, speculate)
  local tokens, accepted, seconds, plain_seconds = 0, 0, 0, 0
  for round = 0, cfg.rounds do
    local prompts = {}
    for i = 1, groups do
      prompts[i] = next_prompt()
    end
    local plain, drafted = sample(prompts, false), sample(prompts, speculate)
    assert(drafted.samples == plain.samples, "speculation changed a sample")
    if round > 0 then
      tokens, accepted = tokens + drafted.tokens, accepted + drafted.accepted
      seconds, plain_seconds = seconds + drafted.seconds, plain_seconds + plain.seconds
    end
  end
  print(json.encode {
    sequences = groups * cfg.group_size,
    speculate = speculate,
    tokens_per_decode = tokens / (tokens - accepted),
    seconds = seconds / cfg.rounds,
    plain_seconds = plain_seconds / cfg.rounds,
    speedup = plain_seconds / seconds,
  })
end

for groups in tostring(cfg.groups):gmatch "%d+" do
  for speculate in cfg.speculate_with:gmatch "%a+" do
    compare(tonumber(groups) --[[@as integer]], speculate)
  end
end
