-- Writing a checkpoint with NVFP4 weights, in ModelOpt's layout.
local declare = require "qhost.model.declare"
local files = require "qhost.files"
local json = require "qhost.json"
local model_folder = require "qhost.model.folder"
local modules = require "qhost.model.modules"
local system = require "qhost.native.system"
local tables = require "qhost.tables"

local quantize = {}

local MAX_DRAFT_LAYERS = 1024
local PRODUCER = { name = "qhost", version = system.version }

---The modules that stay as they are, as ModelOpt lists them.
---@param declared qhost.Declared
---@param all qhost.Module[]
---@param quantized integer[]
---@return string[]
local function excluded_names(declared, all, quantized)
  local config, description = declared.config, declared.description
  local is_quantized, names = tables.set(quantized), { description.head or "lm_head" }
  for number, module in ipairs(all) do
    if not is_quantized[number] and module.role ~= "head" then modules.add_full_names(names, module) end
  end
  for draft = 1, math.min(tonumber(config.num_nextn_predict_layers) or 0, MAX_DRAFT_LAYERS) do
    names[#names + 1] = ("%s.%d.*"):format(description.layers, config:integer "num_hidden_layers" + draft - 1)
  end
  return tables.extend(names, description.ignored or {})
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

---@class qhost.QuantizeOptions: qhost.DeclareOptions
---@field modules? string|string[] what to quantize

---@param from string a model's folder
---@param opts qhost.QuantizeOptions
---@return qhost.ModelHandle
---@return qhost.Declared
---@return integer[] quantized module numbers
function quantize.check(from, opts)
  local handle, declared = declare(from, opts)
  if declared.quantization.has_nvfp4 then error(from .. ": this model is quantized already", 0) end
  return handle, declared, modules.to_quantize("--modules", handle:modules(), opts.modules)
end

---Writes the tensors and both configs into `folder`.
---@param from string the folder with the config
---@param source string|integer the folder with the tensors, or a seed to draw them from
---@param folder string
---@param opts qhost.QuantizeOptions
function quantize.write(from, source, folder, opts)
  local handle, declared, quantized = quantize.check(from, opts)
  local all, config_path = handle:modules(), opts.config or from .. "/config.json"
  handle:export(source, quantized, folder, model_folder.SHARD_BYTES)
  handle:close()
  local excluded = excluded_names(declared, all, quantized)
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
---@param opts qhost.QuantizeOptions
function quantize.copy(source, folder, opts)
  model_folder.derive(source, folder, function() quantize.write(source, source, folder, opts) end)
end

return quantize
