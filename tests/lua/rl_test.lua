local progress = require "qhost.progress"
local random = require "qhost.random"
local rl = require "qhost.rl"
local t = require "tests.lua.testing"

local function group_of(...)
  local group = {}
  for i, reward in ipairs { ... } do
    group[i] = { reward = reward }
  end
  return group
end

local function advantages(batch)
  local list = {}
  for i, sequence in ipairs(batch) do
    list[i] = sequence.advantage
  end
  return list
end

t.test("advantages are relative to their own group, whatever its size", function()
  local batch = {}
  for _, group in ipairs { group_of(1, 0, 0, 0), group_of(7), group_of(10, 20, 30) } do
    rl.add_advantages(group, batch)
  end
  t.near(advantages(batch), { 1.499997, -0.499999, -0.499999, -0.499999, 0, -1, 0, 1 }, 2e-7)
  t.equal(advantages(rl.add_advantages(group_of(1, 3), nil, { normalize = false })), { -1, 1 })
end)

t.test("a constant group is exactly zero, and rounding is no variance", function()
  t.equal(advantages(rl.add_advantages(group_of(0.1, 0.1, 0.1))), { 0, 0, 0 })
  t.equal(rl.has_variance(group_of(0.1 + 0.2, 0.3)), false)
  t.equal(rl.has_variance(group_of(0, 1e-9)), true)
  t.equal(rl.has_variance {}, false)
end)

t.test("an episode's turns share its advantage", function()
  local group = { { reward = 0, turns = { {}, {} } }, { reward = 2, turns = { {} } } }
  t.equal(advantages(rl.add_advantages(group, {}, { normalize = false })), { -1, -1, 1 })
end)

t.test("a reward that isn't a finite number is named", function()
  t.raises("member 2 is nan", rl.has_variance, group_of(1, 0 / 0))
  t.raises("member 1 is nil", rl.add_advantages, { {} })
  t.raises("member 1 is true", rl.add_advantages, group_of(true))
end)

t.test("reward statistics", function()
  local want = { reward_mean = 2, reward_std = math.sqrt(8 / 3), zero_variance_groups = 0.5 }
  t.near(rl.reward_stats { group_of(0, 4), group_of(2, 2) }, want, 1e-12)
end)

-- Dynamic sampling where one group in `period` has variance.
local function sample(period, opts)
  local made, said = 0, {}
  rawset(progress, "say", function(text) said[#said + 1] = text end)
  local kept, drawn = rl.dynamic_sampling(function(count)
    local groups = {}
    for i = 1, count do
      made = made + 1
      groups[i] = group_of(0, made % period == 0 and 1 or 0)
    end
    return groups
  end, opts)
  return { #kept, #drawn, rl.reward_stats(kept).zero_variance_groups, said[1] and said[1]:match("ran dry") }
end

t.test("dynamic sampling refills, is bounded, and says when it runs dry", function()
  t.equal(sample(1, { groups = 4 }), { 4, 4, 0 })
  t.equal(sample(1, { groups = 9000 }), { 9000, 9000, 0 })
  t.equal(sample(2, { groups = 4 }), { 4, 8, 0 })
  t.equal(sample(6, { groups = 4, max_rounds = 3 }), { 2, 12, 0, "ran dry" })
  t.equal(sample(99, { groups = 4, max_rounds = 2 }), { 1, 8, 1, "ran dry" })
end)

t.test("a truncated sample may count in the baseline alone", function()
  local group = group_of(0, 3, 6)
  group[1].finish = "length"
  t.equal(advantages(rl.add_advantages(group, {}, { normalize = false, skip_truncated = true })), { 0, 3 })
end)

t.test("each epoch's minibatches hold the batch once", function()
  local batch = { 1, 2, 3, 4, 5, 6, 7 }
  t.equal(rl.minibatches(batch, { count = 3 }), { { 1, 2 }, { 3, 4 }, { 5, 6, 7 } })
  t.equal(
    { rl.minibatches({ 1, 2 }, { count = 3 }), rl.minibatches({}, { count = 3 }) },
    { { { 1 }, { 2 } }, { {} } }
  )
  local parts, orders = rl.minibatches(batch, { count = 2, epochs = 2, rng = random.new(1) }), {}
  for epoch = 1, 2 do
    local seen = { unpack(parts[2 * epoch - 1]) }
    for _, item in ipairs(parts[2 * epoch]) do
      seen[#seen + 1] = item
    end
    orders[epoch] = table.concat(seen)
    table.sort(seen)
    t.equal(seen, batch)
  end
  assert(orders[1] ~= orders[2])
end)

t.test("the statistics of several updates become one", function()
  local merged = rl.merge_stats {
    { tokens = 1, sequences = 1, loss = 4, terms = { a = 4 }, logp_gap = 0 },
    { grad_norm = 1 },
    { tokens = 3, sequences = 2, loss = 8, terms = { a = 8 }, logp_gap = 0.5 },
    { grad_norm = 2 },
  }
  t.equal(merged, { tokens = 4, sequences = 3, loss = 7, terms = { a = 7 }, logp_gap = 0, grad_norm = 1.5 })
end)

t.finish()
