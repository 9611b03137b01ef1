-- A checkpoint, resumed: run.json, policy.json, adapter_config.json, the adapter's header and data, tensors.sfv and
-- SHA256SUMS. The true checksums go before the last two, so that an input gets past them.
local checkpoint = require "qhost.run.checkpoint"
local files = require "qhost.files"
local model = require "qhost.model"
local moment = require "qhost.run.moment"
local plain = require "qhost.run.plain"
local policies = require "qhost.model.policy"
local saver = require "qhost.run.saver"
local settings = require "qhost.run.settings"
local t = require "tests.lua.testing"
local tiny = require "tests.fuzz.tiny"

local NAMES = { "run.json", "policy.json", "adapter_config.json" }
local ADAPTER = "adapter_model.safetensors"

local function config() return { model = "tiny", steps = 9, lr = 0.1, rank = 1 } end

return function(scratch)
  local base = model.load(tiny.write_model(scratch .. "/model"))
  local policy = base:lora { rank = 1, targets = "q_proj" }
  policy:backward({ { tokens = { 1, 2 } } }, function(v) return -v.logp:sum() end)
  policy:step { lr = 0.1 }

  local folder, inputs = scratch .. "/checkpoints", settings.inputs(policy, {})
  local path, lock = folder .. "/000001/", require("qhost.run.folder").claim(scratch)
  local state =
    { step = 1, config = config(), inputs = inputs, recent = { 1 }, once = { a = { result = 1 } } }
  state.kept = { mine = { bytes = "\255", big = math.huge, [2] = { true } } }
  state.moment = moment.capture(policy, config(), {})
  checkpoint.open(folder):begin_save(policy, plain.pack(state), -math.huge)
  checkpoint.settle()

  local seed = { t.read(path .. NAMES[1]), t.read(path .. NAMES[2]), t.read(path .. NAMES[3]) }
  seed[4], seed[5] = tiny.split_tensors(path .. ADAPTER)
  seed[6] = t.read(path .. policies.CHECKSUMS):gsub(ADAPTER .. " %x+\n", "")
  t.write(path .. "empty", "")
  seed[7] = files.digest(path .. "empty", "sha256") .. "  empty\n"

  local function run(...)
    local parts, sums = { ... }, {}
    os.rename(folder .. "/000001.damaged", path)
    t.write(path .. ADAPTER, tiny.join_tensors(parts[4], parts[5]))
    local crc = ("%s %08X\n"):format(ADAPTER, policies.checksum(path .. ADAPTER))
    t.write(path .. policies.CHECKSUMS, crc .. (parts[6] or ""))
    for i, name in ipairs(NAMES) do
      t.write(path .. name, parts[i] or "")
      sums[i] = ("%s  %s\n"):format(files.digest(path .. name, "sha256"), name)
    end
    t.write(path .. "SHA256SUMS", table.concat(sums) .. (parts[7] or ""))

    local checkpoints = checkpoint.open(folder)
    local saved = checkpoints:latest()
    settings.compare(folder, saved, config(), inputs)
    local resumed = saver.new {
      folder = scratch,
      lock = lock,
      checkpoints = checkpoints,
      policy = policy,
      config = config(),
    }
    local kept = resumed:start(saved, config(), inputs).kept
    plain.restore({ [2] = setmetatable({}, {}) }, kept.mine or {})
    resumed:pass(saved.moment and saved.moment.once)
    resumed:roll_back()
    plain.pack(saved)
    if #parts[3] ~= #seed[3] then base:lora({ from = path }):close() end
  end

  local words =
    [[$number $bytes $pairs inf nan version score state step config once kept recent inputs moment model data
    weights quantized edits math_random sample_calls policy adam_steps seed shared_outer r lora_alpha use_rslora
    use_dora peft_type rank_pattern alpha_pattern q_proj .*_proj (.*)*x target_parameters F32 F16 BF16 run.json ../ model/config.json]]
  return { run = run, seeds = { seed }, words = words }
end
