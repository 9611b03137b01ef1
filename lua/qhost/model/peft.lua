-- PEFT's adapter folders. The tensors are read and written natively; this is their adapter_config.json.
local json = require "qhost.json"
local modules = require "qhost.model.modules"
local options = require "qhost.options"

local peft = {}

peft.CONFIG = "/adapter_config.json"
peft.TENSORS = "/adapter_model.safetensors"

---@class qhost.AdapterShape
---@field rank integer
---@field alpha number
---@field use_rslora boolean
---@field modules integer[]

---Settings that change what the factors mean.
local UNSUPPORTED = {
  "alora_invocation_tokens",
  "alpha_pattern",
  "fan_in_fan_out",
  "layer_replication",
  "lora_bias",
  "modules_to_save",
  "rank_pattern",
  "target_parameters",
  "use_dora",
  "use_qalora",
}

---@param value any
---@return boolean
local function is_set(value)
  if value == json.null or not value then return false end
  return type(value) ~= "table" or next(value) ~= nil
end

---@param folder string
---@return { rank: integer, alpha: number, use_rslora: boolean }
function peft.read_config(folder)
  local path = folder .. peft.CONFIG
  local config = json.read(path)
  if not json.is_object(config) or (config.peft_type or "LORA") ~= "LORA" then
    error(path .. ": not the config of a LoRA adapter", 0)
  end
  for _, name in ipairs(UNSUPPORTED) do
    if is_set(config[name]) then error(("%s: %s isn't supported"):format(path, name), 0) end
  end
  local o = options.check(path, { r = config.r, lora_alpha = config.lora_alpha }, {
    r = { type = "integer", min = 1, required = true },
    lora_alpha = { type = "number", min = 0, required = true },
  })
  return { rank = o.r, alpha = o.lora_alpha, use_rslora = is_set(config.use_rslora) }
end

---@param shape qhost.AdapterShape
---@return number
function peft.scale(shape) return shape.alpha / (shape.use_rslora and math.sqrt(shape.rank) or shape.rank) end

---The modules' last names where those select exactly them, and otherwise their full names.
---@param all qhost.Module[]
---@param numbers integer[]
---@return string[]
local function target_names(all, numbers)
  local leaves, seen = {}, {}
  for _, number in ipairs(numbers) do
    local leaf = all[number].leaf
    if not seen[leaf] then leaves[#leaves + 1] = leaf end
    seen[leaf] = true
  end
  table.sort(leaves)
  if #modules.choose("targets", all, leaves) == #numbers then return leaves end
  local names = {}
  for _, number in ipairs(numbers) do
    modules.add_full_names(names, all[number])
  end
  return names
end

---@param folder string
---@param model qhost.Model
---@param shape qhost.AdapterShape
function peft.write_config(folder, model, shape)
  json.write(folder .. peft.CONFIG, {
    peft_type = "LORA",
    task_type = "CAUSAL_LM",
    base_model_name_or_path = model.name,
    r = shape.rank,
    lora_alpha = shape.alpha,
    use_rslora = shape.use_rslora,
    lora_dropout = 0,
    bias = "none",
    target_modules = target_names(model._handle:modules(), shape.modules),
  })
end

return peft
