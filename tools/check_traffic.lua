-- Measures how far the sampler's log-probs are from the trainer's while requests join and leave, in a cache so
-- small that sequences are pre-empted. Steps are queued ahead, and on a GPU they replay graphs.
-- It prints one JSON object, and fails unless the gap is 0.
--
--   qhost --ranks 8 tools/check_traffic.lua model=builtin:glm-mini
local engine = require "qhost.model.engine"
local inference = require "qhost.model.inference"
local json = require "qhost.json"
local q = require "qhost"

local cfg = q.config {
  model = "builtin:glm-mini",
  tokens = 40, -- in the longest prompt
  new_tokens = 40,
  requests = 12,
  speculate = "siblings", -- in the later half of them
}
local MOST_SAMPLES = 4

local model = q.load(cfg.model, { exact = true })
local policy, rng = model:lora { rank = 8, targets = "all" }, q.random.new(1)

local text = {}
for i = 1, cfg.tokens do
  text[i] = rng:integer(2, model.vocab_size - 1)
end
policy:backward({ { tokens = text } }, function(t) return -t.logp:mean() end)
policy:step { lr = 1e-3 }

local sampler, context = engine.new(model._handle, true), cfg.tokens + cfg.new_tokens
sampler.handle:reserve { context = context, n = MOST_SAMPLES, cache_tokens = cfg.tokens + 2 * cfg.new_tokens }

---@type { owner: qhost.Model|qhost.Policy, prompt: integer[], allowed?: integer[], request: qhost.SampleRequest }[]
local jobs = {}

local function submit()
  local owner = #jobs % 4 == 3 and model or policy
  local prompt = table.move(text, 1, rng:integer(math.max(cfg.tokens - 39, 1), cfg.tokens), 1, {})
  local o = inference.engine_options(model, {
    n = rng:integer(1, MOST_SAMPLES),
    max_tokens = rng:integer(math.ceil(cfg.new_tokens / 2), cfg.new_tokens),
    seed = #jobs,
    allowed = #jobs % 2 == 1 and { 3, 4 } or nil, -- among which drafts are often right
    speculate = #jobs >= cfg.requests / 2 and cfg.speculate,
  })
  local request = sampler:submit(owner == policy and policy._handle or nil, { prompt }, o)
  jobs[#jobs + 1] = { owner = owner, prompt = prompt, allowed = o.allowed, request = request }
end

local slices = 0
while #jobs < cfg.requests or next(sampler.requests) do
  if #jobs < cfg.requests and slices % 3 == 0 then submit() end
  if slices == 20 then sampler:abort(jobs[2].request) end
  sampler:advance(0)
  slices = slices + 1
end

---@type table<string, number>
local result = sampler.handle:counts()
result.tokens, result.accepted_drafts, result.largest_gap = 0, 0, 0
for _, job in ipairs(jobs) do
  local batch = {}
  for i, completion in ipairs(job.request.completions) do
    batch[i] = inference.join(job.prompt, completion)
    batch[i].allowed, result.accepted_drafts =
      job.allowed, result.accepted_drafts + completion.accepted_drafts
  end
  for i, score in ipairs(job.owner:score(batch)) do
    for at = #job.prompt + 1, #batch[i].tokens do
      result.largest_gap = math.max(result.largest_gap, math.abs(batch[i].sample_logp[at] - score.logp[at]))
      result.tokens = result.tokens + 1
    end
  end
end
print(json.encode(result))
if result.largest_gap ~= 0 then os.exit(1) end
