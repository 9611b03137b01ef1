-- Rank 0's processor time in a GRPO step, in seconds per million tokens, over a device that computes nothing.
--
--   ninja -C build bench_host
--   build/bench_host --device cpu tools/bench/host.lua sequences=8000
--   build/bench_host --device cpu --ranks 2 tools/bench/host.lua routes=true
local apis = require "qhost.rollout.apis"
local ffi = require "ffi"
local files = require "qhost.files"
local json = require "qhost.json"
local q = require "qhost"
local routes = require "qhost.rollout.routes"
local tokenizer = require "qhost.tokenizer"

local cfg = q.config {
  sequences = 512,
  tokens = 2000, -- of a completion
  turns = 1, -- more makes each completion an episode with history
  steps = 2,
  routes = false, -- gives each token the experts of GLM-5.2's 78 layers, as a rollout server does
  server = "vllm", -- whose form they have: vllm sends a byte a pick, and sglang four
  allowed = false, -- gives the sequences a list of 154,879 ids
  out = os.tmpname() .. ".run",
}
jit.off() -- as on a LuaJIT whose compiler isn't sound
local GROUP_SIZE, LAYERS, EXPERTS, TOP_K = 16, cfg.routes and 78 or 1, 256, 8

local folder = cfg.out .. ".model"
tokenizer.write_byte_level(folder)
json.write(folder .. "/config.json", {
  model_type = "qwen3_moe",
  vocab_size = cfg.allowed and 154880 or 272,
  hidden_size = 16,
  intermediate_size = 16,
  moe_intermediate_size = 16,
  num_hidden_layers = LAYERS,
  num_attention_heads = 1,
  num_experts = EXPERTS,
  num_experts_per_tok = TOP_K,
  max_position_embeddings = 2 ^ 20,
})
local shape = require "qhost.model.declare"(folder)
shape:export(1, {}, folder, 2 ^ 30)
local model = q.load(folder, { parallel = { tp = 1 } })
local policy = model:lora { rank = 8, targets = "q_proj" }
local run = q.run(policy, cfg)

local prompts, allowed = {}, cfg.allowed and {} or nil
for i = 1, cfg.sequences / GROUP_SIZE do
  prompts[i] = model.tokenizer:encode(("Question %d. "):format(i):rep(8))
end
for id = 1, allowed and model.vocab_size - 1 or 0 do
  allowed[id] = id
end

ffi.cdef [[
  extern double collective_seconds, transfer_seconds; // of idle_device.c
  int EVP_EncodeBlock(char *text, const char *bytes, int size);
]]

local NPY_HEADER = "\147NUMPY\1\0\118\0"
  .. "{'descr': '|u1', 'fortran_order': False}"
  .. (" "):rep(77)
  .. "\n"

local POOL_LAYERS, RUN_LAYERS = 4096, 26 -- a token's route is three runs of a pool of random layers
local pool, pick_bytes = {}, cfg.server == "vllm" and 1 or 4
for _ = 1, POOL_LAYERS do
  local first, stride = math.random(EXPERTS), math.random(EXPERTS / TOP_K - 1)
  for k = 1, TOP_K do
    pool[#pool + 1] = string.char((first + stride * k) % EXPERTS) .. ("\0"):rep(pick_bytes - 1)
  end
end
local runs = {}
for first = 1, POOL_LAYERS - RUN_LAYERS do
  runs[first] = table.concat(pool, "", (first - 1) * TOP_K + 1, (first - 1 + RUN_LAYERS) * TOP_K)
end

local OPENING, header = '{"routed_experts": "', cfg.server == "vllm" and NPY_HEADER or ""
local room = cfg.routes and #header + (cfg.tokens + 1000) * LAYERS * TOP_K * pick_bytes or 0
local bytes, reply = ffi.new("char[?]", room), ffi.new("char[?]", 2 * room + 100, OPENING)

---A reply with a route for each token. Hardly two are equal, so that none is stored once for several tokens.
---It is the only garbage made here, since the decoder's time includes the collector's.
---@param sequence qhost.Sequence
---@return string
local function sent_routes(sequence)
  local size = #header
  ffi.copy(bytes, header)
  for _ = 1, (#sequence.tokens - 1) * LAYERS / RUN_LAYERS do
    assert(size + #runs[1] <= room, "routes=true takes one turn")
    ffi.copy(bytes + size, runs[math.random(#runs)], #runs[1])
    size = size + #runs[1]
  end
  size = #OPENING + ffi.C.EVP_EncodeBlock(reply + #OPENING, bytes, size)
  ffi.copy(reply + size, '"}')
  return ffi.string(reply, size + 2)
end

---@return qhost.Group[]
local function draw()
  if cfg.turns == 1 then
    return policy:sample(prompts, { n = GROUP_SIZE, max_tokens = cfg.tokens, allowed = allowed })
  end
  local player =
    q.env.player(policy, { history = true, max_turns = cfg.turns, max_tokens = cfg.tokens / cfg.turns })
  local function endless()
    return { observe = function() return "Go on. " end, step = function() return 0, false end }
  end
  return player:play_groups(endless, GROUP_SIZE, { seeds = prompts })
end

local times, tokens, since = { collectives = 0 }, 0, { clock = 0, collectives = 0 }

---@param part? string to which the time since the last call goes, less that in collectives and the device's transfers
local function lap(part)
  local now = { clock = os.clock() - ffi.C.transfer_seconds, collectives = ffi.C.collective_seconds }
  if part then
    local collectives = now.collectives - since.collectives
    times[part] = (times[part] or 0) + now.clock - since.clock - collectives
    times.collectives = times.collectives + collectives
  end
  since = now
end

for _ in run:steps(cfg.steps) do
  lap(tokens > 0 and "logging" or nil)
  local groups = draw()
  lap(not cfg.routes and "sampling" or nil) -- with routes it stands in for a server
  local batch = {}
  for _, group in ipairs(groups) do
    for _, sample in ipairs(group) do
      sample.reward = (sample.turns and sample.turns[1] or sample).text:byte(-1)
    end
    q.rl.add_advantages(group, batch)
  end
  lap "training"
  for _, sequence in ipairs(cfg.routes and batch or {}) do
    local text = sent_routes(sequence)
    lap()
    local encoded = apis.decode(text).routed_experts
    sequence.routes = routes.decode(shape, encoded, apis[cfg.server].routes_layout, #sequence.tokens)
    lap "decoding"
  end
  if cfg.routes then collectgarbage() end -- of what that left over
  lap()
  local stats = policy:backward(batch, function(t)
    local weight = q.rl.importance(t.logp - t.sample_logp)
    local loss = q.rl.clipped(weight * (t.logp - t.sample_logp):exp(), t.advantage, 0.2, 0.28)
    return { policy = loss:mean(), entropy = -0.01 * t.entropy:mean() }
  end, { micro_batch_tokens = 16384 })
  run:log(q.rl.reward_stats(groups), stats, policy:step { lr = 1e-5 })
  tokens = tokens + stats.tokens
  lap "training"
end
lap "logging"

local total = 0
for _, part in ipairs { "sampling", "training", "logging" } do
  if times[part] then print(("%-9s %.3f"):format(part, times[part] / tokens * 1e6)) end
  total = total + (times[part] or 0)
end
print(
  ("%-9s %.3f s per million tokens, at %.1f million a step"):format(
    "total",
    total / tokens * 1e6,
    tokens / cfg.steps / 1e6
  )
)
print(("%-9s %.3f more in MPI's collectives"):format("and", times.collectives / tokens * 1e6))
if cfg.routes then
  print(("%-9s %.3f more to decode a server's routes"):format("and", times.decoding / tokens * 1e6))
end
files.remove(folder)
files.remove(cfg.out)
