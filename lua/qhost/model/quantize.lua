-- Writing a checkpoint with NVFP4 weights, in ModelOpt's layout.
local declare = require "qhost.model.declare"
local files = require "qhost.files"
local json = require "qhost.json"
local model_folder = require "qhost.model.folder"
local modules = require "qhost.model.modules"
local system = require "qhost.native.system"

local quantize = {}

quantize.SHARD_BYTES = model_folder.SHARD_BYTES

local MAX_DRAFT_LAYERS = 1024
local PRODUCER = { name = "qhost", version = system.version }

---The modules that stay as they are, as ModelOpt lists them.
---@param config table
---@param all qhost.Module[]
---@param quantized integer[]
---@return string[]
local function excluded_names(config, all, quantized)
  local is_quantized, names = {}, { "lm_head" }
  for _, number in ipairs(quantized) do
    is_quantized[number] = true
  end
  for number, module in ipairs(all) do
    if not is_quantized[number] and module.role ~= "head" then modules.add_full_names(names, module) end
  end
  for draft = 1, math.min(tonumber(config.num_nextn_predict_layers) or 0, MAX_DRAFT_LAYERS) do
    names[#names + 1] = ("model.layers.%d.*"):format(config.num_hidden_layers + draft - 1)
  end
  return names
end

---@param excluded string[]
---@return table
local function quantization_config(excluded)
  local fp4 = { dynamic = false, num_bits = 4, type = "float", group_size = 16 }
  return {
    quant_method = "modelopt",
    quant_algo = "NVFP4",
    config_groups = { group_0 = { targets = { "Linear" }, weights = fp4, input_activations = fp4 } },
    ignore = excluded,
    producer = PRODUCER,
  }
end

---Writes the tensors and both configs into `folder`.
---@param config_path string
---@param source string|integer the folder with the tensors, or a seed to draw them from
---@param folder string
---@param names? string|string[] the modules to quantize
function quantize.write(config_path, source, folder, names)
  local handle, config = declare(config_path:match "(.*)/", { config = config_path }), json.read(config_path)
  if (config.quantization_config or json.null) ~= json.null then
    error(config_path .. ": this model is quantized already", 0)
  end
  local all = handle:modules()
  local quantized = modules.to_quantize("--modules", all, names)
  handle:export(source, quantized, folder, quantize.SHARD_BYTES)
  handle:close()
  local excluded = excluded_names(config, all, quantized)
  json.write(folder .. "/hf_quant_config.json", {
    producer = PRODUCER,
    quantization = {
      quant_algo = "NVFP4",
      kv_cache_quant_algo = json.null,
      group_size = 16,
      exclude_modules = excluded,
    },
  })
  files.write(
    folder .. "/config.json",
    model_folder.edit_config(config_path, { quantization_config = quantization_config(excluded) })
  )
end

---Quantizes the model in `source` into a new or empty folder, and leaves nothing behind if that fails.
---@param source string
---@param folder string
---@param names? string|string[] the modules to quantize
function quantize.copy(source, folder, names)
  model_folder.derive(
    source,
    folder,
    function() quantize.write(source .. "/config.json", source, folder, names) end
  )
end

return quantize
