-- qhost merge: a base and its adapter as one checkpoint, with nothing quantized.
local declare = require "qhost.model.declare"
local files = require "qhost.files"
local json = require "qhost.json"
local model = require "qhost.model"
local model_folder = require "qhost.model.folder"
local peft = require "qhost.model.peft"

---@param name string the base
---@param adapter string a PEFT folder
---@param target string
---@param dtype "bf16"|"f32" of the matrices that change
---@param family? string a family file
local function merge(name, adapter, target, dtype, family)
  peft.read_config(adapter) -- for what it refuses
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
  local handle = declare(source, { family = family })
  model_folder.derive(source, target, function()
    handle:merge(source, adapter .. peft.TENSORS, dtype, target, model_folder.SHARD_BYTES)
    files.write(target .. "/config.json", model_folder.edit_config(config_path, changes))
  end)
  handle:close()
end

return merge
