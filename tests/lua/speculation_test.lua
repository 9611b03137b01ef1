local engine = require "qhost.model.engine"
local fixtures = require "tests.lua.fixtures"
local inference = require "qhost.model.inference"
local q = require "qhost"
local t = require "tests.lua.testing"

-- Returns the samples without their counts of accepted drafts, and the sum of those.
local function sample(owner, prompts, opts, speculate)
  opts.speculate = speculate
  local groups, accepted = owner:sample(prompts, opts), 0
  for _, group in ipairs(groups) do
    for _, s in ipairs(group) do
      accepted, s.accepted_drafts = accepted + s.accepted_drafts, nil
    end
  end
  return groups, accepted
end

for _, case in ipairs { "glm_moe_dsa", "qwen3" } do
  t.test(case .. ": drafts from siblings change no token or log-prob", function()
    local _, policy = fixtures.open(case, { exact = true })
    local prompts = { fixtures.tokens(1, 1), fixtures.tokens(2, 16), fixtures.tokens(3, 37) }
    for seed, opts in ipairs {
      { temperature = 0.1 },
      { temperature = 0.3, top_p = 0.5 },
      { allowed = { 3, 40, 66 } },
      { allowed = { 3, 4, 5, 6, 7, 8, 40, 66 }, stop = 66, temperature = 50 },
    } do
      opts.n, opts.max_tokens, opts.seed = 3, 24, seed
      local wanted, none = sample(policy, prompts, opts, false)
      local got, accepted = sample(policy, prompts, opts, "siblings")
      t.equal(got, wanted)
      assert(none == 0 and accepted > 0, seed)
      t.equal(sample(policy, prompts, opts, "auto"), wanted)
    end
  end)
end

t.test("a stop string ends a sample inside a run of accepted drafts", function()
  local mini = q.load("builtin:glm-mini", { exact = true })
  local prompts = { mini.tokenizer:encode "a" }
  local opts = { allowed = mini.tokenizer:encode "ab", n = 4, seed = 1, max_tokens = 30, temperature = 100 }
  sample(mini, prompts, opts, "siblings") -- whose samples then go on past the stop
  opts.stop = "abba"
  local got, accepted = sample(mini, prompts, opts, "siblings")
  t.equal(got, (sample(mini, prompts, opts, false)))
  assert(accepted > 0 and (got[1][1].finish == "stop" or got[1][2].finish == "stop"), accepted)
end)

t.test("a prompt's earlier samples are drafts, for that prompt alone", function()
  local model = fixtures.open("llama", { exact = true })
  local prompts, opts =
    { fixtures.tokens(1, 5) }, { max_tokens = 60, seed = 1, ignore_eos = true, temperature = 9 }
  local _, first = sample(model, prompts, opts, "siblings")
  local _, other = sample(model, { fixtures.tokens(2, 5) }, opts, "siblings")
  local _, again = sample(model, prompts, opts, "siblings")
  assert(first < 6 and other < 6 and again > 40, ("%d, %d, %d"):format(first, other, again))
end)

t.test("auto drafts what is sure, and nothing where drafts are useless", function()
  local model = fixtures.open("llama", { exact = true })
  for _, is_pipelined in ipairs { false, true } do
    local sampler = engine.new(model._handle, is_pipelined)
    local function run(opts)
      opts.max_tokens, opts.seed, opts.ignore_eos = 200, 1, true
      local tokens_per_decode = engine.watch_speculation()
      local request = sampler:submit(nil, { { 5 } }, inference.engine_options(model, opts))
      sampler:advance(1e9) -- in one slice, so the clock has no say
      t.equal(request.unfinished, 0)
      return tokens_per_decode()
    end
    assert(run { allowed = { 9 } } > 4)
    sampler = engine.new(model._handle, is_pipelined)
    assert(run { temperature = 100 } < 1.02)
  end
end)

t.test("a bad speculate is named", function()
  local model = fixtures.open "llama"
  for _, value in ipairs { true, "ngram" } do
    t.raises(
      "must be 'auto', 'siblings', 'mtp' or false",
      model.sample,
      model,
      { { 1 } },
      { speculate = value }
    )
  end
end)

t.finish()
