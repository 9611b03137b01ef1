-- What checkpoints hold, which are kept, and what happens to damaged ones. test_stopping.py has signals and errors.
local files = require "qhost.files"
local fixtures = require "tests.lua.fixtures"
local json = require "qhost.json"
local progress = require "qhost.progress"
local q = require "qhost"
local t = require "tests.lua.testing"

local said = ""
function progress.say(text) said = said .. text .. "\n" end

local function was_said(text)
  assert(said:find(text, 1, true), said)
  said = ""
end

local CASE = "tests/cases/qwen3/model"
local batch = fixtures.batch { 6, 4 }

local function open(cfg, lora)
  local policy = q.load(cfg.model or CASE, { exact = true }):lora(lora or { rank = 1 })
  return q.run(policy, cfg), policy
end

local function learn(policy, sequences)
  policy:backward(sequences or batch, fixtures.cross_entropy)
  return policy:step { lr = 0.01 }
end

local function train(cfg, lora)
  local run, policy = open(cfg, lora)
  local begun = {}
  for step in run:steps(cfg.steps) do
    begun[#begun + 1] = step
    run:log(learn(policy))
  end
  return begun, policy
end

local function checkpoints(out) return files.list(out .. "/checkpoints") end

local function last_state(out)
  local path, state = ("%s/checkpoints/%s/"):format(out, table.remove(checkpoints(out))), {}
  for _, name in ipairs { "adapter_model", "adam_mean", "adam_variance" } do
    state[name] = files.digest(path .. name .. ".safetensors", "sha256")
  end
  return state
end

local function flip_byte(path, from_end)
  local bytes = t.read(path)
  local at = #bytes - from_end
  t.write(path, bytes:sub(1, at - 1) .. string.char(bit.bxor(bytes:byte(at), 1)) .. bytes:sub(at + 1))
end

t.test(
  "pitfall 19: six steps equal three, a restart and three, in prompts, samples, weights and moments",
  function()
    local function play(out, steps, seen)
      math.randomseed(7)
      local cfg = { out = out, scale = 1 }
      local run, policy = open(cfg)
      local state = run:keep("state", { rng = q.random.new(1) })
      local offset = math.random(5) -- these three come before the loop in every start
      policy:sample({ { 1 } }, { max_tokens = 1 })
      cfg.scale = cfg.scale * 2
      run:once("noise", function() return math.random() end)
      for step in run:steps(steps) do
        local prompt = { state.rng:integer(2, 50), math.random(50) + offset }
        local group = policy:sample({ prompt }, { n = 2, max_tokens = 3 })[1]
        local base = policy.model:sample({ prompt }, { max_tokens = 3 })[1][1]
        cfg.scale = cfg.scale + 1
        seen[step] = { group[1].tokens, group[2].tokens, base.tokens, cfg.scale }
        learn(policy, group)
      end
      return seen
    end
    local straight, broken = t.folder(), t.folder()
    t.equal(play(broken, 6, play(broken, 3, {})), play(straight, 6, {}))
    t.equal(last_state(broken), last_state(straight))
  end
)

t.test("pitfall 18: a step at learning rate zero after a resume changes no weight", function()
  local out = t.folder()
  local _, trained = train { out = out, steps = 2 }
  local _, policy = open { out = out }
  policy:backward(batch, fixtures.cross_entropy)
  policy:step { lr = 0 }
  t.equal(
    { fixtures.masters(policy), policy:score(batch) },
    { fixtures.masters(trained), trained:score(batch) }
  )
end)

t.test("kept state comes back exactly", function()
  local function odd()
    return {
      bytes = "\255\0",
      sparse = { [3] = 1, [0.5] = true },
      ["$number"] = -math.huge,
      big = 2 ^ 60,
      1 / 3,
    }
  end
  local out = t.folder()
  local run = open { out = out }
  run:keep("odd", odd())
  run:save()
  run = open { out = out }
  t.equal(run:keep("odd", {}), odd())
  run:keep("hooks", { print })
  t.raises("run:keep can't save 'hooks': it holds a function", run.save, run)
end)

t.test("what code assigns to the config survives, unless the next start is given a new value", function()
  local out = t.folder()
  local function start(steps, lr, change)
    local cfg = { out = out, lr = lr, bonus = 0, limit = 1 }
    for _ in open(cfg):steps(steps) do
      if change then
        cfg.lr, cfg.bonus, cfg.limit = 5, "linear:from=1", math.exp
      end
    end
    return { cfg.lr, cfg.bonus, cfg.limit }
  end
  start(1, 1, true)
  t.equal(start(2, 1), { 5, "linear:from=1", 1 })
  was_said "lr goes on as 5"
  t.equal(start(3, 2), { 2, "linear:from=1", 1 })
  t.equal(start(4, 2), { 2, "linear:from=1", 1 })
end)

t.test("the last few and the best are kept, and a resumed run rolls back to the best", function()
  for best_by, metric in pairs { [false] = "reward_mean", ["-error"] = "error" } do
    local cfg, best = { out = t.folder(), save_every = 1, keep_checkpoints = 2, best_by = best_by }, nil
    local run, policy = open(cfg)
    t.equal(run:roll_back(), nil)
    for step in run:steps(6) do
      learn(policy)
      run:log { [metric] = (best_by and 1 or -1) * math.abs(step - 2), loss = -step }
      if step == 2 then best = fixtures.masters(policy) end
    end
    t.equal(checkpoints(cfg.out), { "000002", "000005", "000006" })
    run, policy = open(cfg)
    for step in run:steps(7) do
      t.equal({ step, run:roll_back(), fixtures.masters(policy) }, { 7, 2, best })
      learn(policy)
    end
    local three_steps = t.folder()
    train { out = three_steps, steps = 3 }
    t.equal(last_state(cfg.out), last_state(three_steps))
  end
end)

t.test("a checkpoint waits for a gradient that is added up over several steps", function()
  local cfg = { out = t.folder(), save_every = 3 }
  local run, policy = open(cfg)
  for step in run:steps(9) do
    policy:backward(batch, fixtures.cross_entropy)
    if step % 2 == 0 then policy:step { lr = 0.01 } end
    if step == 6 then break end
  end
  t.equal(open(cfg):steps(9)(), 5)
end)

local function add_to_sums(line)
  return function(path) t.write(path .. "/SHA256SUMS", t.read(path .. "/SHA256SUMS") .. line) end
end

local function with_kept(value)
  return function(path)
    files.remove(path .. "/SHA256SUMS")
    json.write(path .. "/run.json", { version = 1, state = { kept = value } })
  end
end

local DAMAGE = {
  ["names a file outside the checkpoint"] = add_to_sums "00  ../000002/run.json\n",
  ["over the limit of 65536 bytes"] = add_to_sums(("0"):rep(2 ^ 16)),
  ["tagged $pairs is garbled"] = with_kept { ["$pairs"] = true },
  ["tagged $bytes is garbled"] = with_kept { ["$bytes"] = {} },
  ["tagged $number is garbled"] = with_kept { ["$number"] = "x" },
  ["adam_mean.safetensors fails its checksum"] = function(path)
    flip_byte(path .. "/adam_mean.safetensors", 3)
  end,
  ["adapter_model.safetensors is missing"] = function(path)
    files.remove(path .. "/adapter_model.safetensors")
  end,
  ["policy.json fails its checksum"] = function(path) t.write(path .. "/policy.json", "") end,
  ["run.json fails its checksum"] = function(path)
    t.write(path .. "/run.json", (t.read(path .. "/run.json"):gsub('"step": 3', '"step": 4')))
  end,
  ["run.json: "] = function(path) t.write(path .. "/run.json", "{") end,
  ["has no table at 'state.kept.rng'"] = function(path)
    files.remove(path .. "/SHA256SUMS")
    json.write(
      path .. "/run.json",
      { version = 1, state = { step = 3, config = {}, once = {}, kept = { rng = 1 } } }
    )
  end,
  ["has no checksum in tensors.sfv"] = function(path) files.remove(path .. "/tensors.sfv") end,
  ["tensors.sfv is garbled"] = function(path) t.write(path .. "/tensors.sfv", "adam") end,
  ["SHA256SUMS is garbled"] = function(path) t.write(path .. "/SHA256SUMS", "") end,
  ["SHA256SUMS: No such file"] = function(path) files.remove(path .. "/SHA256SUMS") end,
}

t.test("a damaged checkpoint is reported and kept, and the one before it is used", function()
  local sound = t.folder()
  train { out = sound, steps = 4 }
  for report, damage in pairs(DAMAGE) do
    local out = t.folder()
    train { out = out, steps = 3, save_every = 1 }
    damage(out .. "/checkpoints/000003")
    t.equal(train { out = out, steps = 4, keep_checkpoints = 1 }, { 3, 4 })
    was_said(report)
    t.equal(
      { last_state(out), files.exists(out .. "/checkpoints/000003.damaged") },
      { last_state(sound), true }
    )
  end
end)

t.test("without room for a copy in host memory, a save is written at once, with the same bytes", function()
  local out, handle =
    { t.folder(), t.folder() }, getmetatable(q.load(CASE):lora({ rank = 1 })._handle).__index
  local open_save = handle.open_save
  train { out = out[1], steps = 2, save_every = 1 }
  function handle.open_save(self, paths, checksums) return open_save(self, paths, checksums, false) end
  local run, policy = open { out = out[2], save_every = 1 }
  for step in run:steps(2) do
    t.equal(files.exists(out[2] .. "/checkpoints/000001"), step == 2)
    learn(policy)
  end
  handle.open_save = open_save
  t.equal(last_state(out[2]), last_state(out[1]))
end)

t.test("a damaged best checkpoint isn't rolled back to", function()
  local out = t.folder()
  train { out = out, steps = 2, save_every = 1 }
  local run = open { out = out }
  flip_byte(out .. "/checkpoints/000002/adapter_model.safetensors", 3)
  t.equal({ run:roll_back(), checkpoints(out) }, { 1, { "000001", "000002.damaged" } })
end)

t.test("a newer format, or damage to every checkpoint, is refused and changes nothing", function()
  local cfg = { out = t.folder(), steps = 2, save_every = 1 }
  train(cfg)
  json.write(cfg.out .. "/checkpoints/000002/run.json", { version = 4 })
  t.raises("in format 4, from a newer qhost", train, cfg)
  for _, name in ipairs(checkpoints(cfg.out)) do
    json.write(("%s/checkpoints/%s/run.json"):format(cfg.out, name), { version = 1 })
  end
  t.raises("every checkpoint in", train, cfg)
  t.equal(checkpoints(cfg.out), { "000001", "000002" })
end)

local function copy_model()
  local copy = t.folder()
  for _, name in ipairs(files.list(CASE)) do
    t.write(copy .. "/" .. name, t.read(CASE .. "/" .. name))
  end
  return copy
end

t.test("the base is known by its content", function()
  local out, moved = t.folder(), copy_model()
  train { out = out, steps = 1, model = CASE }
  t.equal(train { out = out, steps = 2, model = moved }, { 2 })

  local config = json.read(moved .. "/config.json")
  config.rms_norm_eps = 0.5
  json.write(moved .. "/config.json", config)
  t.raises("whose config.json has rms_norm_eps=", train, { out = out, steps = 3, model = moved })
  local quantized = q.load(CASE, { quantize = "nvfp4" }):lora { rank = 1 }
  t.raises("loaded with 0 modules to quantize, not", q.run, quantized, { out = out })
  moved = copy_model()
  flip_byte(moved .. "/model-00002-of-00002.safetensors", 1)
  t.raises("another base model", train, { out = out, steps = 3, model = moved })
end)

t.test("a huge base is fingerprinted from samples, in whatever order its tensors are stored", function()
  local GIB = 2 ^ 30
  local function fingerprint(names, marked)
    local folder, header = t.folder(), {}
    for i, name in ipairs(names) do
      header[name] =
        { dtype = "U8", shape = { 16, GIB }, data_offsets = { (i - 1) * 16 * GIB, i * 16 * GIB } }
    end
    local text = (json.encode(header) .. (" "):rep(1024)):sub(1, 1024)
    local file = assert(io.open(folder .. "/model.safetensors", "wb"))
    file:write("\0\4\0\0\0\0\0\0", text)
    file:seek("set", 8 + #text + #names * 16 * GIB - 1) -- a hole, which takes no room
    file:write "\0"
    file:seek("set", 8 + #text + header[marked].data_offsets[1] + 4 * GIB)
    file:write "\1"
    file:close()
    return files.fingerprint_model(folder)
  end
  t.equal(fingerprint({ "a", "b" }, "a"), fingerprint({ "b", "a" }, "a"))
  assert(fingerprint({ "a", "b" }, "a") ~= fingerprint({ "a", "b" }, "b"))
end)

t.test("another shape of adapter is refused, though no setting shows it", function()
  local cfg = { out = t.folder(), steps = 1 }
  train(cfg)
  t.raises("holds rank 1 and alpha 1, not 2 and 2", train, cfg, { rank = 2 })
  t.raises("gate_proj", train, cfg, { rank = 1, targets = "down_proj" })
end)

t.test("data may move, and an edit is noticed", function()
  local out, here = t.folder(), t.folder()
  train { out = out, steps = 1, data = t.write(here .. "/a", "one") }
  t.equal(train { out = out, steps = 2, data = t.write(here .. "/b", "one") }, { 2 })
  assert(not said:find "has changed")
  train { out = out, steps = 3, data = t.write(here .. "/b", "two") }
  was_said "/b has changed since the checkpoint"
  t.raises("holds a run with data=", train, { out = out, steps = 4, data = here .. "/a" })
end)

t.test("a killed job's drafts are cleared, and nothing else", function()
  local out = t.folder()
  train { out = out, steps = 1 }
  local drafts = { "summary.json.77.part", "adapter.partial", "checkpoints/partial" }
  for _, name in ipairs { "film.mp4.1.part", unpack(drafts) } do
    t.write(out .. "/" .. name, "")
  end
  open { out = out }
  for _, name in ipairs(drafts) do
    assert(not files.exists(out .. "/" .. name), name)
  end
  assert(files.exists(out .. "/film.mp4.1.part"))
end)

t.test("a gradient that isn't finite, or that AdamW can't square, is named and changes nothing", function()
  local policy = q.load(CASE):lora { rank = 1 }
  local before = fixtures.masters(policy)
  policy:backward(batch, function(v) return v.logp:sum() * 3e38 end)
  t.raises("gradient isn't finite in model.layers.1.", policy.step, policy, { lr = 1 })
  policy:backward(batch, function(v) return v.logp:sum() * 1e25 end)
  t.raises("too large for AdamW", policy.step, policy, { lr = 1, max_grad_norm = math.huge })
  t.equal(fixtures.masters(policy), before)
end)

t.test("a reward that isn't finite is named by its group and member", function()
  local groups =
    { { { reward = 0 }, { reward = 1 } }, { { reward = 0 }, { reward = 1 }, { reward = 0 / 0 } } }
  t.raises("member 3 of group 2 is nan", q.rl.reward_stats, groups)
  t.raises("member 3 of group 2 is nan", q.rl.dynamic_sampling, function() return groups end, { groups = 2 })
end)

t.finish()
