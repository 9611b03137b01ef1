local files = require "qhost.files"
local fixtures = require "tests.lua.fixtures"
local json = require "qhost.json"
local launch = require "qhost.launch"
local q = require "qhost"
local t = require "tests.lua.testing"

local cross_entropy, masters = fixtures.cross_entropy, fixtures.masters
local PLAIN = { optimizer = "sgd", lr = 1, max_grad_norm = math.huge }
local model = fixtures.open "glm_everything"

local function fresh(base) return (base or model):lora { from = "tests/cases/glm_everything/adapter" } end

local function gradient_of(accumulate, base)
  local policy = fresh(base)
  local values = masters(policy)
  accumulate(policy)
  policy:step(PLAIN)
  for i, after in ipairs(masters(policy)) do
    values[i] = values[i] - after
  end
  return values
end

local function norm(values, minus)
  local sum = 0
  for i, value in ipairs(values) do
    sum = sum + (value - (minus and minus[i] or 0)) ^ 2
  end
  return math.sqrt(sum)
end

local function same_gradient(a, b)
  assert(norm(a) > 0.1)
  t.near(norm(a, b) / norm(a), 0, model.device == "cpu" and 1e-5 or 0.03)
end

local batch = fixtures.batch { 30, 2, 1, 55, 17 }
for i = 1, 3 do -- a group on one prompt, with a repeat
  batch[#batch + 1] = { tokens = { unpack(batch[4].tokens, 1, 20) } }
  table.insert(batch[#batch].tokens, 5 + i % 2)
  table.insert(batch[#batch].tokens, 9)
end
local whole = gradient_of(function(policy) policy:backward(batch, cross_entropy) end)

t.test("the gradient doesn't depend on the split, the sharing of prefixes or recomputation", function()
  for _, opts in ipairs { { micro_batch_tokens = 1 }, { micro_batch_tokens = 64 }, { recompute = true } } do
    same_gradient(whole, gradient_of(function(policy) policy:backward(batch, cross_entropy, opts) end))
  end
end)

t.test("micro-batches follow the memory limit", function()
  local long, limit = fixtures.batch { 200, 190, 180, 170, 160, 150, 100, 90 }, 3e-3
  local tight, calls = fixtures.open("glm_everything", { max_memory_gib = limit }), 0
  local function counted(v)
    calls = calls + 1
    return cross_entropy(v)
  end
  same_gradient(
    gradient_of(function(policy) policy:backward(long, cross_entropy) end),
    gradient_of(function(policy) policy:backward(long, counted) end, tight)
  )
  assert(calls > 1 and tight:memory().peak_gib <= limit)
end)

local function recomputes_to_fit()
  local long = fixtures.batch { 1000 }
  local function peak(limit, recompute)
    local base = q.load("builtin:glm-mini", { max_memory_gib = limit })
    base:lora({ rank = 8 }):backward(long, cross_entropy, { recompute = recompute })
    return base:memory().peak_gib
  end
  -- Recomputation saves less on a GPU, where attention's scratch space is most of so small a model's memory.
  -- So the room is halfway between the two needs. A step may take three quarters of a small limit.
  local most, least = peak(0, false), peak(0, true)
  local limit = (most + least) / 2 / 0.75
  t.raises("memory: sequence 1, of 1000 tokens, needs", peak, limit, false)
  local chosen = peak(limit, nil) -- left to choose, it recomputes only what it must
  assert(peak(limit, true) < chosen and chosen < math.min(most, limit))
end

t.test("a sequence that doesn't fit is recomputed", recomputes_to_fit)

t.test("the same holds for a GPU's sizes, in a dry run", function()
  local device = launch.device
  launch.device = "dry-run"
  local passed, failure = pcall(recomputes_to_fit)
  launch.device = device
  assert(passed, failure)
end)

t.test("a loss may use the model", function()
  same_gradient(
    whole,
    gradient_of(function(policy)
      policy:backward(batch, function(v)
        model:score(fixtures.batch { 200 })
        return cross_entropy(v)
      end)
    end)
  )
end)

t.test("calls to backward add up, and step clears them", function()
  same_gradient(
    whole,
    gradient_of(function(policy)
      policy:backward(batch, cross_entropy)
      policy:step { lr = 0 }
      for _ = 1, 2 do
        policy:backward(batch, function(v) return cross_entropy(v) / 2 end)
      end
    end)
  )
end)

t.test("backward reports what score gives", function()
  local policy, sum, count = fresh(), 0, 0
  for _, score in ipairs(policy:score(batch)) do
    t.equal({ score.logp[1], score.entropy[1] }, { 0, 0 })
    for i = 2, #score.logp do
      sum, count = sum - score.logp[i], count + 1
    end
  end
  local stats = policy:backward(
    batch,
    function(v) return { a = cross_entropy(v), b = 2 * cross_entropy(v) } end
  )
  t.equal({ stats.tokens, stats.sequences }, { count, #batch })
  t.near({ stats.terms.a, stats.loss }, { sum / count, 3 * sum / count }, 1e-9 + fixtures.tolerance(model))
  t.equal(policy:backward({}, cross_entropy).tokens, 0)
end)

t.test("AdamW, with clipping and decay, follows its definition", function()
  local policy, lr, decay, beta1, beta2, eps = fresh(), 1e-3, 0.1, 0.8, 0.9, 1e-4
  local expected, mean, variance = masters(policy), {}, {}
  for step, limit in ipairs { norm(whole) / 2, math.huge } do
    local folder = t.folder()
    policy:save(folder, { dtype = "f32" })
    local twin = model:lora { from = folder }
    local before = masters(twin)
    twin:backward(batch, cross_entropy)
    twin:step(PLAIN)
    local after = masters(twin)
    policy:backward(batch, cross_entropy)
    local stats = policy:step {
      lr = lr,
      betas = { beta1, beta2 },
      eps = eps,
      weight_decay = decay,
      max_grad_norm = limit,
    }
    t.near(stats.grad_norm / norm(before, after), 1, 1e-4)
    for i in ipairs(expected) do
      local g = (before[i] - after[i]) * math.min(1, limit / stats.grad_norm)
      mean[i] = beta1 * (mean[i] or 0) + (1 - beta1) * g
      variance[i] = beta2 * (variance[i] or 0) + (1 - beta2) * g * g
      local direction = mean[i] / (1 - beta1 ^ step) / (math.sqrt(variance[i] / (1 - beta2 ^ step)) + eps)
      expected[i] = expected[i] * (1 - lr * decay) - lr * direction
    end
    t.near(masters(policy), expected, lr / 500)
  end
end)

t.test("half a batch never reaches the weights", function()
  local policy, calls = fresh(), 0
  local before = masters(policy)
  local function failing(v)
    calls = calls + 1
    assert(calls < 3, "planted")
    return cross_entropy(v)
  end
  t.raises("planted", policy.backward, policy, batch, failing, { micro_batch_tokens = 1 })
  t.raises("failed partway", policy.step, policy, PLAIN)
  t.equal(policy:step(PLAIN).grad_norm, 0)
  t.equal(masters(policy), before)
end)

t.test("a gradient that isn't finite never reaches the weights", function()
  local policy = fresh()
  local before = masters(policy)
  policy:backward(batch, function(v) return v.logp:sum() * 3e38 end)
  t.raises("gradient isn't finite", policy.step, policy, PLAIN)
  t.equal(masters(policy), before)
end)

t.test("a new adapter changes nothing, until it trains", function()
  for _, targets in ipairs {
    "mlp",
    "attention",
    "all",
    "kv_b_proj",
    "experts.down_proj",
    { "layers.1", "q_a_proj" },
  } do
    local policy = model:lora { targets = targets, rank = 5 }
    t.near(policy:score(batch), model:score(batch), fixtures.tolerance(model))
    local first = policy:backward(batch, cross_entropy).loss
    for _ = 1, 5 do
      policy:step { lr = 1e-2 }
      policy:backward(batch, cross_entropy)
    end
    assert(policy:backward(batch, cross_entropy).loss < first - 0.01)
  end
  t.equal(model:lora().rank, 64)
end)

t.test("shared outer factors get the sum of their experts' gradients", function()
  local shared, folder = model:lora { targets = "experts", rank = 2, shared_outer = true }, t.folder()
  shared:backward(batch, cross_entropy)
  shared:step { lr = 0.05 }
  shared:save_state(folder)
  local separate = model:lora { from = folder }
  t.raises("shared_outer = true", separate.load_state, separate, folder)
  t.near(separate:score(batch), shared:score(batch), fixtures.tolerance(model))
  local before = masters(shared)
  for _, policy in ipairs { shared, separate } do
    policy:backward(batch, cross_entropy)
    policy:step(PLAIN)
  end
  -- The file has gate, up and down; in each, three experts; in each of those, A and then B.
  local got, own, wanted, size = masters(shared), masters(separate), {}, 2 * (48 + 16)
  for i = 1, #before do
    local module, offset = math.floor((i - 1) / (3 * size)), (i - 1) % size
    local is_shared = module < 2 and offset < 2 * 48 or module == 2 and offset >= 2 * 16
    wanted[i], got[i] = is_shared and 0 or before[i] - own[i], before[i] - got[i]
    for expert = 0, is_shared and 2 or -1 do
      local at = (3 * module + expert) * size + offset + 1
      wanted[i] = wanted[i] + before[at] - own[at]
    end
  end
  t.near(norm(got, wanted) / norm(wanted), 0, model.device == "cpu" and 1e-4 or 0.03)

  separate:save(folder) -- whose experts differ by now, and so overwrite each other in a shared factor
  t.raises(
    "load audit: base_model.model.model.layers.1.mlp.experts.0.gate_proj.lora_A",
    shared.load_state,
    shared,
    folder
  )
end)

t.test("bf16 moments follow fp32 ones, and resume exactly", function()
  local function open(moments)
    return model:lora { from = "tests/cases/glm_everything/adapter", moments = moments }
  end
  local function train(policy)
    for _ = 1, 10 do
      policy:backward(batch, cross_entropy)
      policy:step { lr = 1e-4 }
    end
    return masters(policy)
  end
  local start, compact, resumed, folder = masters(fresh()), open "bf16", open "bf16", t.folder()
  local wide, narrow = train(open "f32"), train(compact)
  assert(norm(wide, narrow) > 0 and norm(wide, narrow) < 0.1 * norm(wide, start))
  compact:save_state(folder)
  resumed:load_state(folder)
  t.equal(train(resumed), train(compact))
end)

t.test("a saved adapter loads as it was", function()
  local policy, folder = model:lora { targets = "shared_experts,kv_b_proj", rank = 3, alpha = 12 }, t.folder()
  policy:backward(batch, cross_entropy)
  policy:step { lr = 1e-2 }
  policy:save(folder)
  t.equal(model:lora({ from = folder }):score(batch), policy:score(batch))
  local config = json.read(folder .. "/adapter_config.json")
  t.equal({ config.r, config.lora_alpha, #config.target_modules }, { 3, 12, 5 })
  t.equal(config.target_modules[3], "model.layers.1.mlp.shared_experts.gate_proj")
  config.use_rslora, config.lora_alpha = true, 4 * math.sqrt(3)
  json.write(folder .. "/adapter_config.json", config)
  t.near(model:lora({ from = folder }):score(batch), policy:score(batch), 1e-6)
end)

t.test("training goes on exactly from a saved state", function()
  local function train(policy)
    policy:backward(policy:sample({ { 4, 5 } }, { n = 2, max_tokens = 6 })[1], cross_entropy)
    policy:step { lr = 1e-2 }
    return masters(policy)
  end
  local policy, resumed, folder = fresh(), fresh(), t.folder()
  train(policy)
  policy:save_state(folder)
  resumed:load_state(folder)
  t.equal(train(resumed), train(policy))

  files.remove(folder .. "/adam_variance.safetensors")
  t.raises("adam_variance.safetensors", resumed.load_state, resumed, folder)
  t.equal(train(resumed), train(policy))
  local other = model:lora { rank = 4 }
  t.raises("holds rank 3", other.load_state, other, folder)
end)

t.test("bad batches and options are named", function()
  local policy = fresh()
  local function backward(sequence) policy:backward({ batch[1], sequence }, cross_entropy) end
  t.raises(
    "sequence 2: tokens[2] is 67, but token ids are integers in the range 0 to 66",
    backward,
    { tokens = { 1, 67 } }
  )
  t.raises("tokens[1] is 1.5", backward, { tokens = { 1.5, 2 } })
  t.raises("sequence 2 must be a table", backward, { 1, 2 })
  t.raises("sequence 2 has 0 tokens", backward, { tokens = {} })
  t.raises("max_position_embeddings", backward, { tokens = fixtures.tokens(1, 4097) })
  t.raises("an entry for each of its 2 tokens", backward, { tokens = { 1, 2 }, mask = { 1 } })
  t.raises("mask[2] must be 0 or 1", backward, { tokens = { 1, 2 }, mask = { 0, 2 } })
  t.raises("temperature must be", backward, { tokens = { 1, 2 }, temperature = 0 })
  t.raises("isn't among its allowed ids", backward, { tokens = { 1, 2 }, allowed = { 3 } })
  t.raises("expected a list of sequences", policy.score, policy, batch[1])
  t.raises("no masked token", policy.backward, policy, { { tokens = { 1 } } }, cross_entropy)
  t.raises("'lr' is required", policy.step, policy)
  t.raises("beta2 must be a number", policy.step, policy, { lr = 1, betas = { 0.9, 1 } })
  t.raises("did you mean 'gate_proj'", model.lora, model, { targets = "gate_prj" })
  t.raises("matches no attention or MLP module", model.lora, model, { targets = "lm_head" })
  t.raises("rank must be an integer", model.lora, model, { rank = 1e6 })
  t.raises("no key that matches", model.lora, model, {
    from = (function()
      local folder = t.folder()
      fixtures.open("llama"):lora({ targets = "k_proj" }):save(folder)
      return folder
    end)(),
  })
end)

t.test("closed handles raise errors", function()
  local own, policy = fixtures.open "llama"
  own:close()
  own:close()
  t.raises("this model is closed", policy.score, policy, batch)
  policy:close()
  t.raises("this policy is closed", policy.step, policy, PLAIN)
end)

t.finish()
