-- qhost doctor: what this machine has, and whether qhost computes correctly on it.
local files = require "qhost.files"
local native = require "qhost.native.doctor"
local ranks = require "qhost.ranks"
local system = require "qhost.native.system"

---Every operation, as parts of the names of its quicker cases in host/doctor/cases/.
local OPERATIONS = {
  { "making weights", "weights/", "nvfp4/decoding" },
  {
    "matmuls",
    "/plain1/37x40x48",
    "/plain1/300x1536x576",
    "/plain1/77x328",
    "/by-head5/",
    "/shared3/50x",
    "/grouped8/3000x",
    "/grouped256/128x264",
    "chain/",
  },
  { "W4A4", "w4a4/" },
  {
    "adapter gradients",
    "weight_gradient/plain1/333x",
    "weight_gradient/shared5/",
    "weight_gradient/grouped256/",
  },
  { "rows, norms, rotary positions, SwiGLU", "rows/" },
  { "routing", "route 1024 ", "route 77 ", "route 70 ", "route 130 ", "route NaN" },
  { "attention", "selected, trie", "selected, large sequence" },
  { "the indexer", "100 selected, trie", "select_keys 64 heads" },
  { "log-softmax and sampling", "2000 x 259", "16 x 154880" },
  { "the optimizer", "sum_squares/5000", "update/5000" },
}

local SMALL_BYTES = 2 ^ 16 -- as in a decoding step

---@param label string
---@param text string
local function say(label, text)
  print(("%-11s%s"):format(label, text))
  io.stdout:flush()
end

---@param version integer
---@return string
local function cuda_version(version) return ("%d.%d"):format(version / 1000, version % 1000 / 10) end

---@param survey qhost.Survey
local function describe_machine(survey)
  local build = survey.toolkit > 0 and ("CUDA %s for %s"):format(cuda_version(survey.toolkit), survey.targets)
  say("qhost", ("%s, built %s"):format(system.version, build and "with " .. build or "without CUDA"))
  for i, gpu in ipairs(survey.gpus) do
    say(
      "GPU " .. i - 1,
      ("%s, compute capability %.1f, %.1f GiB"):format(gpu.name, gpu.capability / 10, gpu.bytes / 2 ^ 30)
    )
  end
  if #survey.gpus == 0 then say("GPUs", "none") end
  if survey.driver == 0 then return end
  local known, text = pcall(files.read, "/proc/driver/nvidia/version")
  local release = known and text:match "%s(%d+%.%d[%d.]*)%s"
  say("driver", ("%sup to CUDA %s"):format(release and release .. ", " or "", cuda_version(survey.driver)))
end

---@param survey qhost.Survey
---@param facts qhost.DeviceFacts
local function describe_software(survey, facts)
  local found = {
    jit.version .. (jit.status() and "" or " (compiler off)"),
    "libcurl " .. survey.curl,
    "cJSON " .. survey.cjson,
  }
  local cublas = facts.cublas
  if cublas then
    found[#found + 1] = ("cuBLASLt %d.%d.%d"):format(cublas / 10000, cublas % 10000 / 100, cublas % 100)
  end
  found[#found + 1] = survey.nccl or "no NCCL"
  found[#found + 1] = survey.mpi or "no OpenMPI"
  say("libraries", table.concat(found, ", "))
  say("kernels", ("%s; W4A4 is %s"):format(facts.kernels or facts.description, facts.w4a4))
end

---@param name string
---@param failure? string
---@return boolean passed
local function verdict(name, failure)
  say(failure and "FAILED" or "ok", failure and name .. ": " .. failure or name)
  return not failure
end

---@param device qhost.DeviceHandle
---@param on_gpu boolean
---@return boolean passed
local function check_operations(device, on_gpu)
  local passed, total = true, 0
  for _, operation in ipairs(OPERATIONS) do
    local cases, failure = 0, nil
    for i = 2, #operation do
      local count, found = device:check_operations(operation[i])
      assert(count > 0, "no case is named like " .. operation[i])
      cases, failure = cases + count, failure or found
    end
    total = total + cases
    if on_gpu then passed = verdict(("%s, %d cases"):format(operation[1], cases), failure) and passed end
  end
  if not on_gpu then say("skipped", ("%d cases that hold a GPU against the CPU"):format(total)) end
  return passed
end

---Times the collectives. A rate counts the bytes that leave one rank, as `qhost plan` does.
---@param device qhost.DeviceHandle
---@param on_gpu boolean
local function time_collectives(device, on_gpu)
  local assumed, large = require "qhost.plan.traffic", on_gpu and 2 ^ 27 or 2 ^ 18
  local sent = large * (ranks.size - 1) / ranks.size
  local function row(name, seconds, gb_s)
    say("", ("%-16s%9.1f us%9.2f GB/s"):format(name, seconds * 1e6, gb_s))
  end
  say("links", ranks.describe())
  say("", ("%-16s%8d KiB%10g MiB"):format("", SMALL_BYTES / 2 ^ 10, large / 2 ^ 20))
  local slowest = math.huge
  for _, kind in ipairs { "all-gather", "reduce-scatter", "all-to-all", "all-reduce" } do
    local gb_s = (kind == "all-reduce" and 2 or 1) * sent / device:time_collective(kind, large) / 1e9
    row(kind, device:time_collective(kind, SMALL_BYTES), gb_s)
    slowest = math.min(slowest, gb_s)
  end
  row("plan assumes", assumed.COLLECTIVE_SECONDS, assumed.LINK_GB_S)
  if on_gpu and slowest < 0.8 * assumed.LINK_GB_S then
    say("", ("for this machine, give qhost plan link_gb_s=%.3g"):format(slowest))
  end
end

---@param device_name? "cpu"|"cuda"
---@param rank_count? integer by default one for each GPU, and at least two where there is a library for them
---@return boolean passed
local function doctor(device_name, rank_count)
  local survey = native.survey()
  describe_machine(survey)
  -- A GPU that is there but unusable is a failure, so it isn't left to fall back to the CPU.
  local on_gpu = device_name == "cuda" or (not device_name and #survey.gpus > 0)
  device_name = on_gpu and "cuda" or "cpu"
  local can_join = (on_gpu and (survey.nccl or #survey.gpus > 1)) or (not on_gpu and survey.mpi)
  if ranks.size == 1 then
    ranks.launch(rank_count or can_join and math.max(on_gpu and #survey.gpus or 0, 2) or 1, device_name)
  end

  ---@type qhost.DeviceHandle
  local device = ranks.mirror("qhost.native.doctor").open(device_name)
  local facts = device:describe()
  describe_software(survey, facts)
  local passed = not facts.w4a4_fault or verdict("native FP4", facts.w4a4_fault)
  passed = check_operations(device, on_gpu) and passed
  if ranks.size > 1 then
    local are_right = verdict(("collectives among %d ranks"):format(ranks.size), device:check_collectives())
    if are_right then time_collectives(device, on_gpu) end
    passed = passed and are_right
  else
    say("skipped", "the collectives, which need two ranks and " .. (on_gpu and "NCCL" or "OpenMPI"))
  end
  device:close()
  return passed
end

return doctor
