-- qhost's side of the whole-model benchmarks. Prints one JSON object for each workload.
--
--   qhost tools/bench/model.lua train=8x1024 groups=4x16x512x256 decode=1x16x512x256
local builtin = require "qhost.model.builtin"
local clock = require("qhost.native.system").clock
local common_settings = require "qhost.common_settings"
local declare = require "qhost.model.declare"
local json = require "qhost.json"
local launch = require "qhost.launch"
local models = require "qhost.model"
local q = require "qhost"
local quantization = require "qhost.model.quantization"

local cfg = q.config {
  model = "builtin:glm-5.2-5layer",
  quantize = false,
  seeded = false, -- reads only the model's config, and draws weights in the formats that it names
  rank = 64,
  warmups = 2,
  runs = 5,
  -- Each is a list of shapes, with commas between them.
  train = "", -- SEQUENCESxTOKENS
  groups = "", -- a training step on PROMPTSxSAMPLESxPROMPT_TOKENSxNEW_TOKENS
  decode = "", -- sampling that shape
  grpo = "", -- sampling that shape, then a training step on the samples
}

---@return qhost.Model
local function load_seeded()
  assert(not cfg.quantize, "seeded=true takes its formats from the config, so it can't quantize")
  local folder, placement =
    models.locate(cfg.model, "config"), models.placement(launch.parallel, launch.device)
  local handle, declared = declare(folder, { family = common_settings.get "family", on_every_rank = true })
  placement.memory_limit = math.ceil(common_settings.get "max_memory_gib" * 2 ^ 30)
  placement.exact = common_settings.get "exact"
  placement.input_scale = common_settings.get "activations" and "dynamic"
  handle:load(
    builtin.SEED,
    (quantization.nvfp4_modules(declared.quantization, handle:modules(), {})),
    placement
  )
  return models.wrap(handle, cfg.model, folder)
end

local model = cfg.seeded and load_seeded() or q.load(cfg.model, { quantize = cfg.quantize })
local policy = model:lora { rank = cfg.rank }
local rng = q.random.new(1)

---@param count integer
---@param prefix? integer[]
---@return integer[]
local function random_tokens(count, prefix)
  local tokens = { unpack(prefix or {}) }
  for _ = 1, count do
    tokens[#tokens + 1] = rng:integer(2, model.vocab_size - 1)
  end
  return tokens
end

---The median of several runs, after those that warm up.
---@param work fun()
---@return number
local function seconds(work)
  local times = {}
  for run = 1 - cfg.warmups, cfg.runs do
    local start = clock()
    work()
    if run > 0 then times[run] = clock() - start end
  end
  table.sort(times)
  return times[math.ceil(#times / 2)]
end

---@param batch qhost.Sequence[]
---@return table
local function time_step(batch)
  local step = seconds(function()
    policy:backward(batch, function(t) return -t.logp:sum() / t.total_tokens end)
    policy:step { lr = 1e-6 }
  end)
  return { seconds = step, tokens_per_s = #batch * #batch[1].tokens / step }
end

local workloads = {}

---@param sequences integer
---@param length integer
function workloads.train(sequences, length)
  local batch = {}
  for i = 1, sequences do
    batch[i] = { tokens = random_tokens(length) }
  end
  return time_step(batch)
end

---@param prompts integer
---@param samples integer
---@param length integer
---@param new integer
function workloads.groups(prompts, samples, length, new)
  local batch, mask = {}, {}
  for i = 1, length + new do
    mask[i] = i > length and 1 or 0
  end
  for _ = 1, prompts do
    local prompt = random_tokens(length)
    for _ = 1, samples do
      batch[#batch + 1] = { tokens = random_tokens(new, prompt), mask = mask }
    end
  end
  return time_step(batch)
end

---The prompts are new, so none is cached.
---@param prompts integer
---@param samples integer
---@param length integer
---@param new integer
---@return qhost.Sequence[][]
local function sample(prompts, samples, length, new)
  local given = {}
  for i = 1, prompts do
    given[i] = random_tokens(length)
  end
  return policy:sample(given, { n = samples, max_tokens = new, ignore_eos = true, speculate = false })
end

---A decoding step is what each token after the first adds.
---@param prompts integer
---@param samples integer
---@param length integer
---@param new integer
function workloads.decode(prompts, samples, length, new)
  local function sampling(max_tokens)
    return seconds(function() sample(prompts, samples, length, max_tokens) end)
  end
  local whole = sampling(new)
  local step = (whole - sampling(1)) / (new - 1)
  return { seconds = step, tokens_per_s = prompts * samples / step, whole_seconds = whole }
end

---@param prompts integer
---@param samples integer
---@param length integer
---@param new integer
function workloads.grpo(prompts, samples, length, new)
  local gap
  local step = seconds(function()
    local batch = {}
    for _, group in ipairs(sample(prompts, samples, length, new)) do
      for _, sequence in ipairs(group) do
        sequence.reward = rng:uniform()
      end
      q.rl.add_advantages(group, batch)
    end
    gap = policy:backward(
      batch,
      function(t) return -((t.logp - t.sample_logp):exp() * t.advantage):mean() end
    ).logp_gap
    policy:step { lr = 1e-6 }
  end)
  return { seconds = step, tokens_per_s = prompts * samples * new / step, logp_gap = gap }
end

---What the card holds, the CUDA context and the back end's scratch space included.
---@return number?
local function card_gib()
  if model.device ~= "cuda" then return nil end
  local pipe = assert(io.popen "nvidia-smi --id=0 --query-gpu=memory.used --format=csv,noheader,nounits")
  local mebibytes = pipe:read "*n"
  pipe:close()
  return mebibytes and mebibytes / 1024
end

for _, name in ipairs { "train", "groups", "decode", "grpo" } do
  for shape in cfg[name]:gmatch "[^,]+" do
    local sizes = {}
    for size in shape:gmatch "%d+" do
      sizes[#sizes + 1] = tonumber(size)
    end
    local result = workloads[name](unpack(sizes))
    result.name, result.folder, result.card_gib = name .. " " .. shape, model.folder, card_gib()
    result.peak_gib = model:memory().peak_gib
    print(json.encode(result))
    io.stdout:flush()
  end
end
