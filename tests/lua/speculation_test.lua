local engine = require "qhost.model.engine"
local fixtures = require "tests.lua.fixtures"
local inference = require "qhost.model.inference"
local json = require "qhost.json"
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

for _, case in ipairs { "glm_moe_dsa", "qwen3", "qwen3_5", "gpt_oss" } do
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

-- What "auto" chooses depends on the clock, so tests/unit/speculation_test.c judges that with one of its own.
t.test("auto tries drafts that are sure, and they are counted", function()
  local model = fixtures.open("llama", { exact = true })
  local opts =
    inference.engine_options(model, { allowed = { 9 }, max_tokens = 60, seed = 1, ignore_eos = true })
  for _, is_pipelined in ipairs { false, true } do
    local tokens_per_decode, calls, accepted = engine.watch_speculation(), 0, 0
    while accepted == 0 do -- a busy machine may use up a sampler's allowance
      calls = calls + 1
      assert(calls < 20)
      local sampler = engine.new(model._handle, is_pipelined)
      local request = sampler:submit(nil, { { 5 } }, opts)
      sampler:advance(1e9)
      accepted = request.completions[1].accepted_drafts
    end
    t.equal(tokens_per_decode(), 60 * calls / (60 * calls - accepted))
  end
end)

local function mtp_case(family)
  local folder, case = t.folder(), json.read("tests/mtp_case/" .. family .. ".json")
  json.write(folder .. "/config.json", case.config)
  t.write(folder .. "/model.safetensors", t.read "tests/mtp_case/model.safetensors")
  return folder, case.runs
end

for _, family in ipairs { "glm_moe_dsa", "deepseek_v3" } do
  t.test(family .. ": the MTP layer drafts what PyTorch does", function()
    local folder, runs = mtp_case(family)
    local model, compared, accepted = q.load(folder, { exact = true }), 0, 0
    if model.device ~= "cpu" then t.skip "rounding may flip a greedy token" end
    for _, run in ipairs(runs) do
      local sampler = engine.new(model._handle)
      local opts =
        { temperature = 0, max_tokens = #run.tokens, ignore_eos = true, speculate = "mtp", seed = 1 }
      opts.allowed = #run.allowed > 0 and run.allowed or nil
      local completion =
        sampler:submit(nil, { run.prompt }, inference.engine_options(model, opts)).completions[1]
      while not completion.finish do
        local wanted = run.drafts[#completion.tokens]
        sampler:advance(0)
        for i, draft in ipairs(sampler.handle:mtp_drafts()) do
          t.near({ draft.token, draft.logp, draft.entropy }, wanted[i], 2e-5)
          compared = compared + 1
        end
      end
      t.equal(completion.tokens, run.tokens)
      accepted = accepted + completion.accepted_drafts
    end
    assert(compared > 60 and accepted > 0, compared .. " " .. accepted)
  end)

  t.test(family .. ": drafts from the MTP layer change no token or log-prob", function()
    local model = q.load(mtp_case(family), { exact = true, quantize = "nvfp4" })
    local policy = model:lora { rank = 2, targets = "all" }
    policy:backward(fixtures.batch { 9 }, fixtures.cross_entropy)
    policy:step { lr = 0.01 }
    local prompts = { fixtures.tokens(1, 1), fixtures.tokens(2, 16), fixtures.tokens(3, 37) }
    for seed, opts in ipairs {
      { top_p = 0.9, allowed = { 3, 40 } },
      { allowed = { 3, 4, 5, 6, 66 }, stop = 66 },
    } do
      opts.n, opts.max_tokens, opts.seed = 3, 24, seed
      local wanted = sample(policy, prompts, opts, false)
      local got, accepted = sample(policy, prompts, opts, "mtp")
      t.equal(got, wanted)
      assert(accepted > 0, seed)
      t.equal(sample(policy, prompts, opts, "auto"), wanted)
    end
  end)
end

t.test("the MTP layer takes memory, and changes nothing that an adapter holds", function()
  local folder = mtp_case "glm_moe_dsa"
  local with, without = q.load(folder), q.load(folder, { mtp = false })
  assert(with:memory().held_gib > without:memory().held_gib)
  t.equal(fixtures.masters(with:lora { targets = "all" }), fixtures.masters(without:lora { targets = "all" }))
  for _, model in ipairs { without, (fixtures.open "glm_moe_dsa") } do -- whose config alone names one
    t.raises(
      "needs a model that was loaded with an MTP layer",
      model.sample,
      model,
      { { 1 } },
      { speculate = "mtp" }
    )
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
