-- Each loss, through a whole model, against what tools/reference/make_losses.py got from PyTorch.
local ffi = require "ffi"
local fixtures = require "tests.lua.fixtures"
local json = require "qhost.json"
local q = require "qhost"
local t = require "tests.lua.testing"

local STORED = t.read "tests/lua/losses.json"
local stored = json.decode(STORED)
local model, frozen = fixtures.open "llama"
local on_cpu = model.device == "cpu"
local TOLERANCE = on_cpu and 2e-5 or 0.08

-- The recipe's own losses, so that what is checked is what people run.
local source = t.read("recipes/algorithms.lua"):match "\n(local clipped =.-\n})\n"
local ALGORITHMS = assert(loadstring("local q, cfg = ...\n" .. source .. "\nreturn ALGORITHMS"))(q, stored)

local function fresh_sequences() return json.decode(STORED).sequences end

local function with_advantages(sequences, opts)
  local groups, batch = {}, {}
  for _, s in ipairs(sequences) do
    groups[s.group] = groups[s.group] or {}
    table.insert(groups[s.group], s)
  end
  for _, group in ipairs(groups) do
    q.rl.add_advantages(group, batch, opts)
  end
  return batch
end

local folder = t.folder()
local function shown_factor(policy)
  policy:save(folder, { dtype = "f32" })
  local bytes = t.read(folder .. "/adapter_model.safetensors")
  local header_size = tonumber(ffi.cast("const uint64_t *", bytes)[0])
  local first, last = unpack(json.decode(bytes:sub(9, 8 + header_size))[stored.shown].data_offsets)
  local floats, values =
    ffi.cast("const float *", ffi.cast("const char *", bytes) + 8 + header_size + first), {}
  for i = 1, (last - first) / 4 do
    values[i] = floats[i - 1]
  end
  return values
end
local untrained = shown_factor(frozen)

-- The raw gradient, from a step of plain SGD. Also returns how many micro-batches there were.
local function measure(batch, loss, micro_batch_tokens)
  local policy, calls, lr = model:lora { from = "tests/cases/llama/adapter" }, 0, 64
  local stats = policy:backward(batch, function(v)
    calls = calls + 1
    return loss(v)
  end, { micro_batch_tokens = micro_batch_tokens })
  stats.grad_norm = policy:step({ optimizer = "sgd", lr = lr, max_grad_norm = math.huge }).grad_norm
  stats.gradient = shown_factor(policy)
  for i, after in ipairs(stats.gradient) do
    stats.gradient[i] = (untrained[i] - after) / lr
  end
  policy:close()
  return stats, calls
end

local function distance(got, want)
  local error, norm = 0, 0
  for i, value in ipairs(want) do
    error, norm = error + (got[i] - value) ^ 2, norm + value ^ 2
  end
  return math.sqrt(error / norm)
end

local function policy_loss(name, weights)
  return function(v) return { policy = ALGORITHMS[name].loss(v, weights and weights(v) or v.logp:le(0)) } end
end

local function reinforce(v) return -(v.advantage * v.logp):mean() end

-- Each returns a batch and its loss.
local CASES = {}
for name, algorithm in pairs(ALGORITHMS) do
  CASES[name] = function(sequences)
    for _, s in ipairs(algorithm.shaping and sequences or {}) do
      s.reward = s.reward + algorithm.shaping(s)
    end
    return with_advantages(sequences, algorithm.advantages), policy_loss(name)
  end
end

for name, weights in pairs {
  truncated = function(v) return q.rl.importance(v.old_logp - v.sample_logp) end,
  masked = function(v) return q.rl.importance(v.old_logp - v.sample_logp, { mode = "mask", low = 0.5 }) end,
  masked_by_sequence = function(v)
    return q.rl.importance((v.old_logp - v.sample_logp):sequence_sum(), { mode = "mask", high = 3 })
  end,
} do
  CASES[name] = function(sequences) return with_advantages(sequences), policy_loss("grpo", weights) end
end

function CASES.k1_in_reward(sequences)
  q.rl.add_reference(model, sequences)
  for _, s in ipairs(sequences) do
    s.reward = s.reward - 0.1 * s.kl
  end
  return with_advantages(sequences), policy_loss "grpo"
end

function CASES.regularized(sequences)
  q.rl.add_reference(model, sequences)
  return with_advantages(sequences),
    function(v)
      return {
        policy = reinforce(v),
        k1 = 0.05 * q.rl.kl(v.logp, v.ref_logp, "k1"):mean(),
        k2 = 0.2 * q.rl.kl(v.logp, v.ref_logp, "k2"):mean(),
        k3 = 0.3 * q.rl.kl(v.logp, v.ref_logp):mean(),
        entropy = -0.1 * v.entropy:mean(),
      }
    end
end

function CASES.mixed(sequences)
  return with_advantages(sequences),
    function(v) return { policy = reinforce(v), both = (0.3 * v.logp + v.entropy):mean() } end
end

function CASES.dpo(sequences)
  local preferences = {}
  for i, pair in ipairs(stored.pairs) do
    preferences[i] = { chosen = sequences[pair[1]], rejected = sequences[pair[2]] }
  end
  return q.rl.pair_up(frozen, model, preferences),
    function(v) return { dpo = -(0.1 * q.rl.margin(v)):log_sigmoid():mean() } end
end

local SMOOTH = { regularized = true, mixed = true, dpo = true } -- bf16 moves the others' ratios across a bound

for name, want in pairs(stored.cases) do
  t.test(name .. " agrees with PyTorch, however the batch is split", function()
    if not (on_cpu or SMOOTH[name]) then t.skip "it needs the CPU's precision" end
    local splits = {}
    for _, tokens in ipairs { 1, 24, 1000 } do
      local batch, loss = CASES[name](fresh_sequences())
      local got, calls = measure(batch, loss, tokens)
      splits[calls] = true
      t.near(got.terms, want.terms, TOLERANCE)
      t.near(got.gradient_shares, want.gradient_shares, TOLERANCE)
      t.near(got.clip_fraction, want.clip_fraction, 1e-12)
      t.near(got.grad_norm / want.grad_norm, 1, TOLERANCE)
      t.near(distance(got.gradient, want.gradient), 0, TOLERANCE)
    end
    assert(splits[1] and splits[10], "the batch went whole, and a sequence at a time")
  end)
end

t.test("pitfall 12: a globally normalised loss isn't divided again by the count of micro-batches", function()
  local batch, results = fixtures.batch { 21, 20, 19, 18 }, {}
  for i, s in ipairs(batch) do
    s.advantage = i - 2.2
  end
  for _, tokens in ipairs { 1000, 40, 1 } do
    local stats, calls = measure(batch, reinforce, tokens)
    results[calls] = stats
  end
  for _, calls in ipairs { 2, 4 } do
    t.near(distance(results[calls].gradient, results[1].gradient), 0, TOLERANCE)
  end
end)

t.test("pitfall 13: each group is normalised alone, whatever the sizes and the order", function()
  for seed = 1, 5 do
    local rng, groups, batch = q.random.new(seed), {}, {}
    for g, rewards in ipairs { { 1, 0, 0, 5 }, { 100, 200, 400 }, { 7 }, { 0.1, 0.1, 0.1 } } do
      groups[g] = { constant = g > 2 }
      for i, reward in ipairs(rng:shuffle(rewards)) do
        groups[g][i] = { reward = reward }
      end
    end
    for _, opts in ipairs { {}, { normalize = false }, { normalize = false, leave_one_out = true } } do
      for _, group in ipairs(rng:shuffle(groups)) do
        q.rl.add_advantages(group, batch, opts)
      end
      for _, group in ipairs(groups) do
        local sum, size = 0, 0
        for _, s in ipairs(group) do
          sum, size = sum + s.advantage, size + math.abs(s.advantage)
        end
        t.near(sum, 0, 1e-12)
        t.equal(size == 0, group.constant)
      end
    end
  end
end)

t.test("pitfall 14: ratios start at 1 at any temperature, with top-p, and among buttons", function()
  for _, temperature in ipairs { 0.6, 1, 1.4 } do
    for _, opts in ipairs { {}, { top_p = 0.7 }, { allowed = { 5, 9, 11, 40 } } } do
      opts.n, opts.max_tokens, opts.temperature = 3, 5, temperature
      local batch = frozen:sample({ { 3, 4, 5 } }, opts)[1]
      q.rl.add_old_logp(frozen, batch)
      local terms = frozen:backward(batch, function(v)
        local weight = q.rl.importance(v.old_logp - v.sample_logp)
        return {
          ratio = ((v.logp - v.sample_logp):exp() - 1):abs():mean(),
          weight = (weight - 1):abs():mean(),
        }
      end).terms
      t.near(terms, { ratio = 0, weight = 0 }, fixtures.tolerance(model))
    end
  end
end)

t.test("a snapshot stays as the policy was, and outlives it", function()
  local policy, batch = model:lora { from = "tests/cases/llama/adapter" }, fixtures.batch { 9, 4 }
  local function sample(from) return from:sample({ { 3, 4 } }, { n = 2, max_tokens = 4, seed = 1 }) end
  local snapshot, scores, samples = policy:snapshot(), policy:score(batch), sample(policy)
  policy:backward(batch, fixtures.cross_entropy)
  policy:step { lr = 0.01 }
  assert(policy:score(batch)[1].logp[9] > scores[1].logp[9] + 0.1)
  policy:close()
  t.equal({ snapshot:score(batch), sample(snapshot) }, { scores, samples })
  snapshot:close()
  t.raises("closed", snapshot.score, snapshot, batch)
end)

t.test("shares stay exact where the policy is all but certain", function()
  -- With two ids, u = (1 - p)(1, -1) and v = p (1 - p) log((1 - p) / p) (1, -1).
  local prompt, allowed = { 3, 4, 5 }, { 7, 8 }
  local function ending(token)
    return { tokens = { 3, 4, 5, token }, mask = { 0, 0, 0, 1 }, allowed = allowed }
  end
  local scores = frozen:score { ending(7), ending(8) }
  local likely = frozen:sample({ prompt }, { max_tokens = 1, temperature = 0, allowed = allowed })[1][1]
  likely.temperature = math.abs(scores[1].logp[4] - scores[2].logp[4]) / 18 -- so that 1 - p is about e^-18
  local shares = frozen:backward({ likely }, function(v) return { a = v.logp:sum(), b = v.entropy:sum() } end)
  t.near(shares.gradient_shares.b / shares.gradient_shares.a, 18, on_cpu and 1e-3 or 3)
end)

t.test("faults are named", function()
  local batch = fresh_sequences()
  t.raises(
    "k1, k2 or k3, not 'k4'",
    frozen.backward,
    frozen,
    batch,
    function(v) return q.rl.kl(v.logp, 0, "k4") end
  )
  t.raises("the ratio must be a vector", q.rl.clipped, 1, 1)
  t.raises("expected a model, a policy or a snapshot", q.rl.add_reference, batch, batch)
  t.raises("attempt 1 has no sample_logp", q.rl.add_reference, model, fixtures.batch { 3 })
  t.raises("pair 1 needs", q.rl.pair_up, frozen, model, { { chosen = batch[1] } })
end)

t.finish()
