local fixtures = require "tests.lua.fixtures"
local q = require "qhost"
local t = require "tests.lua.testing"

local function completion_scores(policy, sequence)
  local logp = policy:score({ sequence })[1].logp
  for i, masked in ipairs(sequence.mask) do
    logp[i] = masked == 1 and logp[i] or 0
  end
  return logp
end

for _, case in ipairs { "glm_moe_dsa", "glm_everything", "llama", "qwen3", "qwen3_5_moe", "gpt_oss" } do
  t.test(case .. ": the sampler's log-probs are the trainer's", function()
    local _, policy = fixtures.open(case, { exact = true })
    local prompts = { fixtures.tokens(1, 1), fixtures.tokens(2, 16), fixtures.tokens(3, 37) }
    for _, opts in ipairs {
      { temperature = 0.6 },
      { temperature = 1.4, top_p = 0.8 },
      { top_k = 5 },
      { allowed = { 3, 40, 66 } },
    } do
      opts.n, opts.max_tokens = 3, 20
      for _, group in ipairs(policy:sample(prompts, opts)) do
        for _, s in ipairs(group) do
          t.equal(s.sample_logp, completion_scores(policy, s))
        end
        t.equal(policy:backward(group, fixtures.cross_entropy).logp_gap, 0)
      end
    end
  end)
end

local model, policy = fixtures.open "llama"
local prompt = fixtures.tokens(1, 5)

local function next_token_probabilities(temperature)
  local batch, probabilities = {}, {}
  for id = 0, model.vocab_size - 1 do
    batch[id + 1] = { tokens = { unpack(prompt) }, temperature = temperature }
    table.insert(batch[id + 1].tokens, id)
  end
  for i, score in ipairs(policy:score(batch)) do
    probabilities[i] = { id = i - 1, p = math.exp(score.logp[#prompt + 1]) }
  end
  table.sort(probabilities, function(a, b) return a.p > b.p end)
  return probabilities
end

local function first_token_shares(opts)
  opts.n, opts.max_tokens, opts.seed = 20000, 1, 1
  local shares, distinct = setmetatable({}, { __index = function() return 0 end }), 0
  for _, s in ipairs(policy:sample({ prompt }, opts)[1]) do
    local id = s.tokens[#prompt + 1]
    distinct = distinct + (shares[id] == 0 and 1 or 0)
    shares[id] = shares[id] + 1 / opts.n
  end
  return shares, distinct
end

t.test("draws follow the distribution", function()
  local shares = first_token_shares { temperature = 0.7 }
  for _, entry in ipairs(next_token_probabilities(0.7)) do
    t.near(shares[entry.id], entry.p, 5 * math.sqrt(entry.p / 20000))
  end
end)

t.test("top_k, top_p and temperature 0 keep the likeliest", function()
  local ranked = next_token_probabilities(1)
  local three = ranked[1].p + ranked[2].p + ranked[3].p
  for _, opts in ipairs { { top_k = 3 }, { top_p = three - ranked[3].p / 2 } } do
    local shares, distinct = first_token_shares(opts)
    t.equal(distinct, 3)
    t.near(shares[ranked[3].id], ranked[3].p / three, 0.02)
  end
  t.near(first_token_shares({ temperature = 0 })[ranked[1].id], 1, 1e-9)
end)

t.test("a seed repeats, and calls without one differ", function()
  local function tokens(seed)
    return policy:sample({ prompt }, { seed = seed, ignore_eos = true, max_tokens = 12 })[1][1].tokens
  end
  t.equal(tokens(7), tokens(7))
  t.raises("expected", t.equal, tokens(7), tokens(8))
  t.raises("expected", t.equal, tokens(), tokens())
end)

t.test("equal prompts get their own samples", function()
  local groups = policy:sample({ prompt, prompt }, { seed = 1, max_tokens = 12, ignore_eos = true })
  t.raises("expected", t.equal, groups[1][1].tokens, groups[2][1].tokens)
end)

t.test("a sequence holds its prompt, mask and reason for ending", function()
  local s = policy:sample({ { 5, 6 } }, { allowed = { 9 }, max_tokens = 2 })[1][1]
  t.equal(
    { s.tokens, s.mask, s.finish, s.sample_logp },
    { { 5, 6, 9, 9 }, { 0, 0, 1, 1 }, "length", { 0, 0, 0, 0 } }
  )
  s = policy:sample({ { 5 } }, { allowed = { 1 } })[1][1]
  t.equal({ s.tokens, s.mask, s.finish }, { { 5, 1 }, { 0, 1 }, "stop" })
  t.equal(#policy:sample({ { 5 } }, { allowed = { 1 }, ignore_eos = true, max_tokens = 4 })[1][1].tokens, 5)
  t.equal(policy:sample({ { 5 } }, { allowed = { 9 }, stop = 9 })[1][1].tokens, { 5, 9 })
  t.equal(policy:sample({}), {})
end)

t.test("stop strings span tokens, and text leaves them out", function()
  local mini = q.load "builtin:glm-mini"
  local opts = { allowed = mini.tokenizer:encode "ab", stop = { "ab", "bbb" }, n = 20, seed = 1 }
  for _, s in ipairs(mini:sample({ mini.tokenizer:encode "a" }, opts)[1]) do
    local whole = mini.tokenizer:decode(s.tokens):sub(2)
    t.equal(s.finish, "stop")
    assert(whole == s.text .. "ab" or whole == s.text .. "bbb", whole)
    assert(not (s.text:find "ab" or s.text:find "bbb"), s.text)
  end
end)

t.test("a completion ends at the model's last position", function()
  local s = model:sample({ fixtures.tokens(1, 4093) }, { ignore_eos = true })[1][1]
  t.equal({ #s.tokens, s.finish }, { 4096, "length" })
end)

t.test("little memory changes the schedule and not the samples", function()
  local prompts, opts = {}, { n = 6, max_tokens = 40, seed = 3, speculate = false }
  for i = 1, 12 do
    prompts[i] = fixtures.tokens(i, 10 * i)
  end
  local roomy, tight = fixtures.open "glm_moe_dsa", fixtures.open("glm_moe_dsa", { max_memory_gib = 1e-3 })
  local wanted, got = roomy:sample(prompts, opts), tight:sample(prompts, opts)
  assert(tight:memory().peak_gib <= 1e-3 and roomy:memory().peak_gib > 2e-3)
  if tight.device == "cpu" then t.equal(got, wanted) end
  local unused = { max_tokens = 4000, allowed = { 1 } } -- it stops at once
  t.equal(tight:sample({ prompts[1] }, unused)[1][1].finish, "stop")
  t.raises("sampling needs", tight.sample, tight, { prompts[1] }, { max_tokens = 4000, ignore_eos = true })
end)

t.test("a cache that is short of memory borrows the gradient's, and the moments' if they may move", function()
  local prompts, lent, wanted = { fixtures.tokens(1, 9) }, {}, nil
  for _, offload in ipairs { false, true } do
    for _, max_tokens in ipairs { 4, 4000 } do
      local base = q.load("tests/cases/llama/model", { max_memory_gib = 4e-3 })
      local own = base:lora { rank = 16, targets = "all", offload = offload }
      local function lasting()
        local facts = base._handle:describe()
        return facts.held_bytes - facts.workspace_bytes
      end
      local function sample()
        local before = lasting()
        own:sample(prompts, { n = 16, max_tokens = max_tokens, allowed = { 1 } })
        return before - lasting()
      end
      for _ = 1, 2 do
        own:backward(fixtures.batch { 9 }, fixtures.cross_entropy)
        sample() -- which must leave a gradient that has something in it
        own:step { lr = 0.01 }
        lent[#lent + 1] = sample()
      end
      own:save_state(t.folder())
      wanted = wanted or fixtures.masters(own)
      t.equal(fixtures.masters(own), wanted)
      base:close()
    end
  end
  local gradient = lent[3]
  assert(gradient > 0)
  t.equal(lent, { 0, 0, gradient, gradient, 0, 0, 3 * gradient, 3 * gradient })
end)

t.test("a later turn reuses the cache, and an update or a loaded state empties it", function()
  local base, own = fixtures.open "glm_everything"
  local state, history = t.folder(), { tokens = fixtures.tokens(1, 40) }
  own:save_state(state)
  local function take_turn()
    history = own:sample({ history.tokens }, { n = 2, max_tokens = 11, ignore_eos = true })[1][1]
    return history
  end
  local function check(turns)
    for _, s in ipairs(turns) do
      t.near(s.sample_logp, completion_scores(own, s), fixtures.tolerance(base))
    end
  end
  check { take_turn(), take_turn(), take_turn() }
  own:backward({ history }, fixtures.cross_entropy)
  take_turn()
  own:step { lr = 0.05 }
  check { take_turn() }
  take_turn()
  own:load_state(state)
  check { take_turn() }
  base:sample({ history.tokens }, { max_tokens = 2 })
  check { take_turn() }
end)

t.test("an update reaches the sampler", function()
  local _, own = fixtures.open "qwen3"
  for _ = 1, 30 do
    own:backward({ { tokens = { 5, 9, 30, 2 } } }, fixtures.cross_entropy)
    own:step { lr = 1e-2 }
  end
  t.equal(own:sample({ { 5 } }, { temperature = 0, max_tokens = 3 })[1][1].tokens, { 5, 9, 30, 2 })
end)

t.test("a long call, which shows progress, gives the same samples", function()
  local system, opts = require "qhost.native.system", { seed = 1, max_tokens = 4 }
  local wanted, clock, now = policy:sample({ prompt }, opts), system.clock, 0
  system.clock = function()
    now = now + 10
    return now
  end
  local _, got = pcall(policy.sample, policy, { prompt }, opts)
  system.clock = clock
  assert(now > 0)
  t.equal(got[1][1].tokens, wanted[1][1].tokens)
end)

t.test("bad requests are named", function()
  local function sample(prompts, opts) policy:sample(prompts, opts) end
  t.raises("prompts[1] must be a list of token ids", sample, { 1, 2 })
  t.raises("prompts[2][1] is 67", sample, { { 1 }, { 67 } })
  t.raises("prompts[1] has 0 token ids", sample, { {} })
  t.raises("did you mean 'max_tokens'", sample, { prompt }, { max_token = 1 })
  t.raises("allowed[1] is -1", sample, { prompt }, { allowed = { -1 } })
  t.raises("at least one token id", sample, { prompt }, { allowed = {} })
  t.raises("need a model with a tokenizer", sample, { prompt }, { stop = "x" })
  t.raises("n must be an integer", sample, { prompt }, { n = 2 ^ 40 })
  t.raises("with a colon", policy.sample, { prompt })
end)

t.finish()
