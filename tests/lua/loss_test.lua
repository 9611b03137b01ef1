local array = require "qhost.native.array"
local loss = require "qhost.loss"
local random = require "qhost.random"
local t = require "tests.lua.testing"

-- Ragged sequences with holes in their masks. One has no mask, and one no masked token.
local function make_batch(seed)
  local rng, batch = random.new(seed), {}
  for index = 1, 6 do
    local s = { tokens = {}, mask = {}, old = {}, scores = {}, advantage = rng:uniform() * 4 - 2 }
    for i = 1, rng:integer(3, 9) do
      s.tokens[i], s.mask[i] = i, (index ~= 4 and rng:uniform() < 0.7) and 1 or 0
      s.scores[i] = { logp = -0.1 - 2 * rng:uniform(), entropy = 0.1 + rng:uniform() }
      s.old[i] = s.scores[i].logp + rng:uniform() - 0.5
    end
    if index == 2 then s.mask = nil end
    batch[index] = s
  end
  return batch
end

local function masked(s)
  local positions = {}
  for i = 2, #s.tokens do
    if not s.mask or s.mask[i] == 1 then positions[#positions + 1] = i end
  end
  return positions
end

local function scores_of(batch, first, last)
  local scores = {}
  for index = first or 1, last or #batch do
    for _, i in ipairs(masked(batch[index])) do
      scores[#scores + 1] = batch[index].scores[i]
    end
  end
  return scores
end

-- loss.evaluate, with lists in place of its arrays.
local function evaluate(fn, sequences, logp, entropy, totals)
  local terms, d_logp, d_entropy =
    loss.evaluate(fn, sequences, array.from_list(logp), array.from_list(entropy), totals)
  local function list(a) return table.move(array.by_token(a, 0, #a + 1), 2, #a + 1, 1, {}) end
  return terms, list(d_logp), list(d_entropy)
end

-- The loss and its gradients over micro-batches of `size` sequences.
local function run(fn, batch, size)
  size = size or #batch
  local totals = loss.totals(batch)
  local result = { loss = 0, logp = {}, entropy = {} }
  for first = 1, #batch, size do
    local last, logp, entropy = math.min(first + size - 1, #batch), {}, {}
    for i, score in ipairs(scores_of(batch, first, last)) do
      logp[i], entropy[i] = score.logp, score.entropy
    end
    local terms, d_logp, d_entropy = evaluate(fn, { unpack(batch, first, last) }, logp, entropy, totals)
    for _, value in pairs(terms) do
      result.loss = result.loss + value
    end
    for i = 1, #logp do
      table.insert(result.logp, d_logp[i])
      table.insert(result.entropy, d_entropy[i])
    end
  end
  return result
end

local function clipped(ratio, advantage) return (ratio * advantage):min(ratio:clamp(0.8, 1.28) * advantage) end
local function token_gain(x) return clipped((x.logp - x.old):exp(), x.advantage) end

local losses = {
  dapo = function(x)
    return { policy = -token_gain(x):sum() / x.total_tokens, bonus = -0.1 * x.entropy:mean() }
  end,
  grpo = function(x) return -token_gain(x):sequence_mean():mean() end,
  gspo = function(x) return -clipped((x.logp - x.old):sequence_mean():exp(), x.advantage):mean() end,
  arithmetic = function(x) return ((2 - x.logp) / x.entropy + 3 / x.logp - x.logp * x.logp / 4):sum() end,
  powers = function(x) return (x.logp ^ 2 + 2 ^ x.logp + x.entropy ^ x.logp):sum() end,
  functions = function(x) return (x.entropy:log() * x.entropy:sqrt() + (x.logp + 1):abs():sigmoid()):sum() end,
  softplus = function(x) return ((x.logp + 1):log_sigmoid() + (900 * x.logp):log_sigmoid() / 900):sum() end,
  bounds = function(x) return (x.logp:max(-x.entropy) + x.logp:clamp(x.old, nil) + x.logp:min(-1)):sum() end,
  centred = function(x) return ((x.logp - x.logp:sequence_mean()) ^ 2 * x.entropy:sequence_sum()):sum() end,
  gated = function(x) return (x.logp:gt(x.old) * x.logp):sum() end,
  affine = function(x) return { a = 2 * (1 - x.logp:sum()) + x.entropy:sum() / 3 + 5, b = 7 } end,
}

for name, fn in pairs(losses) do
  t.test(name .. " agrees with finite differences, however it is split", function()
    for seed = 1, 5 do
      local batch = make_batch(seed)
      local whole = run(fn, batch)
      for i, score in ipairs(scores_of(batch)) do
        for input, value in pairs { logp = score.logp, entropy = score.entropy } do
          score[input] = value + 1e-6
          local above = run(fn, batch).loss
          score[input] = value - 1e-6
          local below = run(fn, batch).loss
          score[input] = value
          t.near(whole[input][i], (above - below) / 2e-6, 1e-5)
        end
      end
      for _, size in ipairs { 1, 2, 4 } do
        t.near(run(fn, batch, size), whole, 1e-10)
      end
    end
  end)
end

t.test("the reductions of GRPO, GSPO and DAPO equal plain loops", function()
  local batch, want, tokens = make_batch(7), { grpo = 0, gspo = 0, dapo = 0 }, 0
  local function gain(ratio, a) return math.min(ratio * a, math.max(0.8, math.min(1.28, ratio)) * a) end
  for _, s in ipairs(batch) do
    local count, log_ratio = #masked(s), 0
    for _, i in ipairs(masked(s)) do
      local token = gain(math.exp(s.scores[i].logp - s.old[i]), s.advantage)
      want.grpo, want.dapo = want.grpo - token / count / #batch, want.dapo - token - 0.1 * s.scores[i].entropy
      log_ratio = log_ratio + (s.scores[i].logp - s.old[i]) / count
    end
    want.gspo, tokens = want.gspo - gain(math.exp(log_ratio), s.advantage) / #batch, tokens + count
  end
  want.dapo = want.dapo / tokens
  for name, value in pairs(want) do
    t.near(run(losses[name], batch).loss, value, 1e-12)
  end
end)

-- Evaluates `fn` on one sequence with these log-probs.
local function on(logp, fn, fields)
  local s = fields or {}
  s.tokens = { 0, unpack(logp) }
  return evaluate(fn, { s }, logp, logp, loss.totals { s })
end

local function gradient(logp, fn)
  return (select(2, on(logp, function(x) return fn(x.logp):sum() end)))
end

t.test("ties and edges follow PyTorch", function()
  t.equal(gradient({ 0, 1, 2 }, function(x) return x:min(1) end), { 1, 0.5, 0 })
  t.equal(gradient({ 0, 1, 2 }, function(x) return x:max(1) end), { 0, 0.5, 1 })
  t.equal(gradient({ 0, 1, 2, 3 }, function(x) return x:clamp(1, 2) end), { 0, 1, 1, 0 })
  t.equal(gradient({ -1, 0, 1 }, function(x) return x:abs() end), { -1, 0, 1 })
  t.equal(gradient({ 0, 2 }, function(x) return x ^ 0 + 0 ^ x end), { 0, 0 })
  t.equal(gradient({ 2, 3 }, function(x) return x * x:detach() end), { 2, 3 })
end)

t.test("comparisons give 0 or 1", function()
  local want = { lt = { 1, 0, 0 }, le = { 1, 1, 0 }, gt = { 0, 0, 1 }, ge = { 0, 1, 1 } }
  want.eq, want.ne = { 0, 1, 0 }, { 1, 0, 1 }
  for name, values in pairs(want) do
    t.equal(gradient({ 0, 1, 2 }, function(x) return x[name](x, 1) * x end), values)
  end
end)

t.test("a zero gradient never becomes NaN", function()
  t.equal(gradient({ 0, 4 }, function(x) return x:sqrt() * x:gt(0) end), { 0, 0.25 })
  t.equal(gradient({ 1000, 0 }, function(x) return x:exp():min(2) end), { 0, 1 })
  t.equal(gradient({ -1, 4 }, function(x) return x:clamp(0):sqrt() end), { 0, 0.25 })
end)

t.test("a scalar field counts once per token, until it meets one value per sequence", function()
  local function terms(x) return { tokens = x.a:sum(), sequences = (x.a * x.logp:sequence_mean()):sum() } end
  t.equal(on({ 1, 1, 1 }, terms, { a = 2 }), { tokens = 6, sequences = 2 })
  t.equal(on({ 1, 2 }, function(x) return x.logp:sum() + 1 end), { loss = 4 })
end)

t.test("a field may be a number in one sequence and an array in another", function()
  local batch = make_batch(1)
  batch[3].advantage = batch[3].old
  t.near(run(losses.gspo, batch, 1), run(losses.gspo, batch), 1e-12)
end)

t.test("what would depend on the split is refused", function()
  for _, fn in ipairs {
    function(x) return x.logp:sum():exp() end,
    function(x) return x.logp:sum() ^ 2 end,
    function(x) return 1 / x.logp:sum() end,
    function(x) return x.logp:sum():max(0) end,
    function(x) return x.logp:sum() / x.entropy:sum() end,
    function(x) return x.logp:sum() * x.entropy:sum() end,
    function(x) return (x.logp - x.logp:mean()):sum() end,
  } do
    t.raises("would depend on how the batch is split", on, { 1, 2 }, fn)
  end
  local kept
  t.raises("from another", run, function(x)
    kept = kept or x.logp
    return (kept * x.logp):sum()
  end, make_batch(1), 1)
end)

t.test("micro-batches that reuse each other's memory give the same result", function()
  local batch, rng = {}, random.new(1)
  for index, length in ipairs { 5000, 4200, 7000, 30, 4500 } do
    local s = { tokens = {}, old = {}, scores = {}, advantage = index - 2.5 }
    for i = 1, length do
      s.tokens[i], s.old[i], s.scores[i] =
        i, -rng:uniform(), { logp = -rng:uniform(), entropy = rng:uniform() }
    end
    batch[index] = s
  end
  local kept, shown = {}, {}
  local function keeping(x)
    kept[#kept + 1] = x.logp:detach()
    shown[#kept] = tostring(x.logp)
    return losses.dapo(x)
  end
  t.near(run(keeping, batch, 1), run(losses.dapo, batch), 1e-12)
  for i, old in ipairs(kept) do
    t.equal(tostring(old), shown[i])
  end
  t.raises("lasts for one call", kept[1].sum, kept[1])
end)

t.test("faults in a field are named", function()
  local function weighted(x) return (x.weight * x.logp):sum() end
  t.raises("no sequence has a field 'weight' (did you mean 'weigth'?)", on, { 1 }, weighted, { weigth = 1 })
  t.raises("has 1 entries, but the sequence has 2 tokens", on, { 1 }, weighted, { weight = { 1 } })
  t.raises("'weight' of sequence 1 is inf at token 2", on, { 1 }, weighted, { weight = { 0, 1 / 0 } })
  t.raises("'weight' of sequence 1 is nan", on, { 1 }, weighted, { weight = 0 / 0 })
  t.raises("is a string", on, { 1 }, weighted, { weight = "1" })
  local batch = make_batch(1)
  batch[5].advantage = nil
  t.raises("field 'advantage' of sequence 5 is missing", run, losses.dapo, batch, 2)
end)

t.test("faults in a term are named", function()
  t.raises("term 'kl' is nan", on, { -1 }, function(x) return { ok = 0, kl = x.logp:log():min(1):sum() } end)
  t.raises("gradient of term 'root'", on, { 0 }, function(x) return { root = x.logp:sqrt():sum() } end)
  t.raises("no masked tokens", on, {}, function(x) return x.logp:mean() end)
  t.raises("term 'loss' is not a scalar", on, { 1 }, function(x) return x.logp end)
  t.raises("needs a name", on, { 1 }, function(x) return { x.logp:sum() } end)
  t.raises("must return", on, { 1 }, function() end)
  t.raises("no method 'clmap' (did you mean 'clamp'?)", on, { 1 }, function(x) return x.logp:clmap() end)
  t.raises("loss_test.lua", on, { 1 }, function(x) return (x.logp * nil):sum() end)
  t.raises("lower bound 2 above", on, { 1 }, function(x) return x.logp:clamp(2, 1) end)
end)

t.finish()
