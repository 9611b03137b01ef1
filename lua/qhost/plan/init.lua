-- `qhost plan`: one rank's memory, from config.json alone.
--
-- It makes a dry run of a training step: the ordinary code, on a device that allocates and computes nothing.
-- --rehearse runs the same on a real device, with seeded weights and no other rank, and then times some work.
local Costs = require "qhost.plan.costs"
local builtin = require "qhost.model.builtin"
local common_settings = require "qhost.common_settings"
local declare = require "qhost.model.declare"
local engine = require "qhost.model.engine"
local internals = require "qhost.model.internals"
local json = require "qhost.json"
local launch = require "qhost.launch"
local model = require "qhost.model"
local modules = require "qhost.model.modules"
local quantization = require "qhost.model.quantization"
local rehearsal = require "qhost.plan.rehearsal"
local setting = require "qhost.setting"
local stand_in = require "qhost.native.stand_in"
local traffic = require "qhost.plan.traffic"

local plan = {}

local GIB = 2 ^ 30
local MIN_STATES = 2 -- recurrent states or sliding windows: a sequence's own, and the snapshot that it starts from
local RESERVE_GIB = 1.5 -- the CUDA context, cuBLASLt and the graphs
-- NCCL's buffers, as reported for H100s on NVLink: a communicator's, and each peer's in an all-to-all.
local COMMUNICATOR_GIB, PEER_GIB, MAX_PEERS = 0.6, 0.44, 8
local DEFAULT_GPU_GIB = 79 -- an H100
local DEFAULT_TOKENS = 4096
local SAMPLES = 16

---@alias qhost.PlanSettings table<string, any> the values of `plan.SETTINGS`

plan.SETTINGS = {
  rank = setting.new(64, { help = "of the LoRA" }),
  targets = setting.new("mlp", { help = "lora's option: the modules to adapt" }),
  shared_outer = setting.new(false, { help = "lora's option: experts share their widest factors" }),
  moments = setting.new("f32", { help = "lora's option: f32 or bf16, for AdamW" }),
  tokens = setting.new(false, {
    type = "integer",
    min = 2,
    max = 2 ^ 24,
    help = ("of the longest sequence; by default %d, or the model's positions"):format(DEFAULT_TOKENS),
  }),
  quantize = setting.new(false, { choices = { "nvfp4" }, help = "nvfp4 quantizes on load" }),
  decode = setting.new("", { help = "steps to rehearse: PROMPTSxSAMPLESxPROMPT_TOKENS[,...]" }),
  train = setting.new("", { help = "steps to rehearse: SEQUENCESxTOKENS[,...]" }),
  groups = setting.new("", { help = "GRPO's steps: PROMPTSxSAMPLESxPROMPT_TOKENSxNEW_TOKENS[,...]" }),
  drafts = setting.new("", { help = "numbers of MTP drafts to time for each decoding shape, such as 1,3" }),
  skew = setting.new(
    0,
    { min = 0, max = 2, help = "the n-th most popular expert is picked in proportion to n^-skew" }
  ),
  copy_tb_s = setting.new(4.2, { min = 1e-6, help = "the GPU's copy rate, for floors; this is an H200's" }),
  matmul_tflops = setting.new(770, { min = 1e-6, help = "its bf16 rate" }),
  link_gb_s = setting.new(traffic.LINK_GB_S, { min = 1e-6, help = "of each GPU, within a node" }),
  network_gb_s = setting.new(45, { min = 1e-6, help = "of each GPU, between nodes" }),
}

---@class qhost.Planned
---@field folder string
---@field family? string
---@field quantize_on_load boolean
---@field ranks integer
---@field settings qhost.PlanSettings

---@class qhost.PlanTarget
---@field device? string
---@field gpu_gib? number limits the memory, and then the cache is sized too
---@field work? qhost.Workload[] to time afterwards

---The most tokens that a replica can cache, by the sampler's own sizing.
---@param handle qhost.ModelHandle
---@param context integer
---@return number
local function cache_capacity(handle, context)
  local sampler = engine.new(handle).handle
  sampler:reserve { context = context, n = SAMPLES, cache_tokens = 2 ^ 28 }
  local counts = sampler:counts()
  sampler:close()
  return counts.homes * counts.home_tokens
end

---Trains on one sequence with every layer recomputed, which needs the least memory.
---@param job qhost.Planned
---@param parallel? table<string, integer>
---@param target qhost.PlanTarget
---@return table<string, any>
local function measure(job, parallel, target)
  local handle, declared = declare(job.folder, { family = job.family })
  local placement, all, s = model.placement(parallel, target.device), handle:modules(), job.settings
  placement.stand_in_ranks, placement.memory_limit = job.ranks, math.floor((target.gpu_gib or 0) * GIB)
  placement.mtp = true
  placement.exact = common_settings.get "exact"
  placement.input_scale = common_settings.get "activations" and "dynamic" -- which takes the same memory
  local chosen = job.quantize_on_load and modules.to_quantize("quantize", all) or {}
  local quantized, widened = quantization.nvfp4_modules(declared.quantization, all, chosen)
  handle:load(builtin.SEED, quantized, placement)
  local base, facts = model.wrap(handle, job.folder, job.folder), handle:describe()
  local communicators, peers = stand_in.links(handle)
  local result = {
    parallel = base.parallel,
    widened = widened,
    base = facts.base_bytes / GIB,
    kv_cache = (facts.cache_bytes_per_token * s.tokens + MIN_STATES * facts.state_bytes) / GIB,
    state = facts.state_bytes / GIB,
    window = facts.window,
    nccl = communicators * COMMUNICATOR_GIB + math.min(peers, MAX_PEERS) * PEER_GIB,
  }
  ---@return number gib by which the memory outside the workspace has grown since the last call
  local function growth()
    local before = facts.held_bytes - facts.workspace_bytes
    facts = handle:describe()
    return (facts.held_bytes - facts.workspace_bytes - before) / GIB
  end
  local policy =
    base:lora { rank = s.rank, targets = s.targets, shared_outer = s.shared_outer, moments = s.moments }
  ---@param count integer
  local function backward(count)
    local tokens = rehearsal.token_source(base)(count)
    policy:backward({ { tokens = tokens } }, function(t) return -t.logp:mean() end, { recompute = true })
  end
  result.adapter = growth()
  backward(2)
  result.gradient = growth()
  policy:step { lr = 0 }
  result.optimizer = growth()
  backward(s.tokens)
  facts = handle:describe()
  result.activations = facts.workspace_bytes / GIB
  policy:step { lr = 0 }
  if target.gpu_gib then
    assert(internals.adapter_handle(policy)):lend()
    result.cached_tokens = job.ranks / facts.tp * cache_capacity(handle, s.tokens)
  end
  if target.work then
    local costs = Costs.new(handle, declared.description, quantized, job.ranks, s)
    result.rehearsal = rehearsal.run(policy, handle, costs, target.work)
    -- The host's free memory changes with every other process, so there the allocator's count must do.
    result.rehearsal.measured_gib = (facts.device == "cpu" and facts.held_bytes or facts.taken_bytes) / GIB
  end
  policy:close()
  base:close()
  return result
end

local PARTS = { "base", "adapter", "gradient", "optimizer", "activations", "kv_cache", "nccl" }

---@param r table<string, any> of `measure`
---@return number
local function total_gib(r)
  local lasting = r.base + r.adapter + r.gradient + r.optimizer + r.nccl + RESERVE_GIB
  return lasting + math.max(r.activations, r.kv_cache)
end

---@param job qhost.Planned
---@param parallel? table<string, integer> nil for the layout that leaves the least on a rank
---@param gpu_gib number
---@return table<string, any>
local function estimate(job, parallel, gpu_gib)
  local r = measure(job, parallel, { device = "dry-run" })
  -- Within the GPU's memory a step may make do with less, in smaller chunks. It fails if it can't.
  local ran, limited =
    pcall(measure, job, parallel, { device = "dry-run", gpu_gib = math.max(gpu_gib - r.nccl, 1 / GIB) })
  if ran and total_gib(limited) <= gpu_gib then r = limited end
  local out = {
    folder = job.folder,
    ranks = job.ranks,
    parallel = r.parallel,
    widened_fp8_modules = r.widened,
    gpu_memory_gib = gpu_gib,
    total_gib_per_rank = total_gib(r),
    fits = total_gib(r) <= gpu_gib,
    cached_tokens = r.cached_tokens,
    sliding_window = r.window > 0 and r.window or nil,
    state_gib_per_sequence = r.state > 0 and r.state or nil,
  }
  for _, part in ipairs(PARTS) do
    out[part .. "_gib_per_rank"] = r[part]
  end
  return out
end

---@param sizes table<string, integer>
---@return string
local function layout_text(sizes) return ("tp=%d,ep=%d,etp=%d"):format(sizes.tp, sizes.ep, sizes.etp) end

---@param out table<string, any>
---@param settings qhost.PlanSettings
local function print_plan(out, settings)
  local notes = {
    base = out.widened_fp8_modules > 0
        and "FP8 matrices are widened to bf16, and take twice their size in the files"
      or nil,
    adapter = ("rank %d on %s"):format(settings.rank, settings.targets),
    activations = ("one sequence of %d tokens, recomputed"):format(settings.tokens),
    kv_cache = "the least, one such sequence; it takes turns with the activations",
    nccl = "its buffers, estimated",
  }
  print(
    ("%d rank%s as %s, in GiB for each:"):format(
      out.ranks,
      out.ranks == 1 and "" or "s",
      layout_text(out.parallel)
    )
  )
  for _, part in ipairs(PARTS) do
    print(
      (
        ("  %-12s %7.2f  %s")
          :format(part:gsub("_", " "), out[part .. "_gib_per_rank"], notes[part] or "")
          :gsub(" +$", "")
      )
    )
  end
  print(("  %-12s %7.2f  the CUDA context and libraries"):format("reserve", RESERVE_GIB))
  print(
    ("  %-12s %7.2f  %s in %g"):format(
      "total",
      out.total_gib_per_rank,
      out.fits and "fits" or "doesn't fit",
      out.gpu_memory_gib
    )
  )
  if out.cached_tokens then
    print(
      ("sampling can cache %d tokens%s"):format(
        out.cached_tokens,
        out.ranks > 1 and ", on all the ranks together" or ""
      )
    )
  end
  if out.state_gib_per_sequence then
    local text = "each running sequence has a %s of %.3g MiB, and where there is room a snapshot of it"
    print(
      text:format(
        out.sliding_window and "sliding window" or "recurrent state",
        out.state_gib_per_sequence * 1024
      )
    )
  end
  if out.fitting_parallel then
    print("--parallel " .. layout_text(out.fitting_parallel) .. " fits")
  elseif not out.fits then
    print "no layout fits: add ranks, or try shared_outer=true, moments=bf16, or a lower rank= or tokens="
  end
  if out.rehearsal then rehearsal.print(out.rehearsal, settings) end
end

---@param folder string
---@param family? string
---@return integer
local function default_tokens(folder, family)
  local handle, declared = declare(folder, { family = family })
  handle:close()
  return math.min(DEFAULT_TOKENS, declared.description.max_position_embeddings or math.huge)
end

---@param name string
---@param parsed { ranks?: integer, parallel?: table<string, integer>, gpu_memory?: number, family?: string, json?: boolean, rehearse?: boolean }
---@param settings qhost.PlanSettings
function plan.show(name, parsed, settings)
  local folder, has_weights = model.locate(name, "config")
  local family = parsed.family or common_settings.get "family"
  settings.tokens = settings.tokens or default_tokens(folder, family)
  local work = rehearsal.workloads(settings, parsed.rehearse)
  local job = {
    folder = folder,
    family = family,
    quantize_on_load = settings.quantize == "nvfp4" or not has_weights,
    ranks = parsed.ranks or 1,
    settings = settings,
  }
  local gpu_gib = parsed.gpu_memory or DEFAULT_GPU_GIB
  local out = estimate(job, parsed.parallel, gpu_gib)
  if not out.fits and parsed.parallel then
    local best = estimate(job, nil, gpu_gib)
    out.fitting_parallel = best.fits and best.parallel or nil
  end
  if parsed.rehearse then
    out.rehearsal = measure(job, parsed.parallel, { device = launch.device, work = work }).rehearsal
  end
  if parsed.json then return print(json.encode(out)) end
  print_plan(out, settings)
end

return plan
