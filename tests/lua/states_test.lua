-- A recurrent state and a sliding window (of 18), through what the sampler and the trainer do to them.
local engine = require "qhost.model.engine"
local fixtures = require "tests.lua.fixtures"
local inference = require "qhost.model.inference"
local q = require "qhost"
local t = require "tests.lua.testing"

local function assert_no_gap(policy, groups)
  for _, group in ipairs(groups) do
    t.equal(policy:backward(group, fixtures.cross_entropy).logp_gap, 0)
  end
end

for _, case in ipairs { "qwen3_5", "gpt_oss" } do
  t.test(case .. ": later turns resume the state, and their log-probs are the trainer's", function()
    local _, policy = fixtures.open(case, { exact = true })
    local prompts, turns = {}, {}
    for i, length in ipairs { 1, 3, 15, 16, 17, 18, 19, 33 } do
      prompts[i] = fixtures.tokens(i, length)
    end
    for turn = 1, 3 do
      turns[turn] = policy:sample(prompts, { n = 3, max_tokens = 14 + turn, seed = turn, ignore_eos = true })
      for i, group in ipairs(turns[turn]) do
        prompts[i] = { unpack(group[turn].tokens) }
        table.insert(prompts[i], 7)
      end
    end
    for _, groups in ipairs(turns) do
      assert_no_gap(policy, groups)
    end
  end)

  t.test(
    case .. ": pre-emption and a lack of states change no sample, with steps queued ahead or not",
    function()
      local prompts = {}
      for i = 1, 6 do
        prompts[i] = fixtures.tokens(i, 9 * i)
      end
      local function run(max_memory_gib, is_pipelined)
        local model =
          q.load(("tests/cases/%s/model"):format(case), { exact = true, max_memory_gib = max_memory_gib })
        local sampler = engine.new(model._handle, is_pipelined)
        local opts =
          { n = 4, max_tokens = 120, seed = 3, ignore_eos = true, temperature = 0.3, speculate = "siblings" }
        local request = sampler:submit(nil, prompts, inference.engine_options(model, opts))
        sampler:advance(1e9)
        local results = {}
        for i, completion in ipairs(request.completions) do
          results[i] = { completion.tokens, completion.logp }
        end
        return results, sampler.handle:counts().preemptions
      end
      local wanted, none = run(nil, false)
      assert(#wanted == 24 and none == 0)
      for _, is_pipelined in ipairs { false, true } do
        local total = 0
        for _, gib in ipairs { 7e-4, 1.3e-3, 2e-3, 3e-3, 4e-3, 6e-3 } do -- each is divided differently
          local got, preemptions = run(gib, is_pipelined)
          t.equal(got, wanted)
          total = total + preemptions
        end
        assert(total > 0)
      end
    end
  )

  t.test(case .. ": branches of a shared prompt get the gradient that they would apart", function()
    local batch = {}
    for i, shared in ipairs { 1, 2, 3, 4, 17, 18, 20, 20, 21, 40 } do -- within a convolution's or window's reach
      batch[i] = { tokens = fixtures.tokens(1, shared) }
      for _, token in ipairs(fixtures.tokens(10 + i, 1 + i)) do
        table.insert(batch[i].tokens, token)
      end
    end
    local function trained(batches)
      local model, policy = fixtures.open(case)
      if model.device ~= "cpu" then t.skip "bf16 rounds a shared row's gradient differently" end
      for _, part in ipairs(batches) do
        policy:backward(part, function(v) return -v.logp:sum() end, { recompute = #batches == 1 })
      end
      policy:step { optimizer = "sgd", lr = 1, max_grad_norm = math.huge }
      return fixtures.masters(policy)
    end
    local apart = {}
    for i, sequence in ipairs(batch) do
      apart[i] = { sequence }
    end
    local wanted = trained(apart)
    for i, value in ipairs(trained { batch }) do
      t.near(value, wanted[i], 1e-4 * (1 + math.abs(wanted[i])))
    end
  end)
end

t.finish()
