-- qhost merge: a base and its adapter as one checkpoint, with nothing quantized.
local base_record = require "qhost.model.base_record"
local declare = require "qhost.model.declare"
local files = require "qhost.files"
local json = require "qhost.json"
local model = require "qhost.model"
local model_folder = require "qhost.model.folder"
local peft = require "qhost.model.peft"
local progress = require "qhost.progress"
local quantize = require "qhost.model.quantize"

---@param folder string
---@param family? string
---@return boolean
local function has_nvfp4(folder, family)
  local handle, declared = declare(folder, { family = family })
  handle:close()
  return declared.quantization.has_nvfp4
end

---@param name string the base
---@param adapter string a PEFT folder
---@param target string
---@param dtype "bf16"|"f32" of the matrices that change
---@param family? string a family file
local function merge(name, adapter, target, dtype, family)
  peft.read_config(adapter) -- raises an error for an unsupported adapter
  local source, has_weights = model.locate(
    name,
    nil,
    function(folder) declare(folder, { family = family }):close() end
  )
  if not has_weights then
    error(name .. " has no files to merge into: its weights are drawn on the device", 0)
  end
  local config_path, changes = source .. "/config.json", { quantization_config = json.null }
  if dtype == "f32" then
    changes.dtype, changes.torch_dtype = "float32", "float32"
  end
  local record, rounded = base_record.read(adapter), target .. "/nvfp4-base"
  model_folder.derive(source, target, function()
    local weights = source
    if record and not has_nvfp4(source, family) then
      progress.say "rounding the base to NVFP4 first, as it was for the adapter's training"
      quantize.copy(source, rounded, { family = family, modules = record.modules })
      weights = rounded
    end
    local handle = declare(weights, { family = family })
    handle:merge(weights, adapter .. peft.TENSORS, dtype, target, model_folder.SHARD_BYTES)
    handle:close()
    files.remove(rounded)
    files.write(target .. "/config.json", model_folder.edit_config(config_path, changes))
  end)
end

return merge
