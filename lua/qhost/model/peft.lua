-- PEFT's adapter folders. The tensors are read and written natively; this is their adapter_config.json.
local base_record = require "qhost.model.base_record"
local fail = require "qhost.fail"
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
---@field targets qhost.Target[] a module may have a rank and an alpha of its own

---Settings that change what the factors mean.
local UNSUPPORTED = {
  "alora_invocation_tokens",
  "fan_in_fan_out",
  "layer_replication",
  "lora_bias",
  "modules_to_save",
  "use_dora",
  "use_qalora",
}

-- With these, PEFT changes the base's weights as it loads the adapter, which is wrong without that.
local CHANGES_BASE = { "pissa", "olora", "corda", "astra", "loftq", "lora_ga" }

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
    if is_set(config[name]) then fail("%s: %s isn't supported", path, name) end
  end
  local start = tostring(config.init_lora_weights)
  for _, name in ipairs(CHANGES_BASE) do
    if start:lower():find("^" .. name) then
      local text = "%s: an adapter with init_lora_weights=%s belongs on a changed base; merge it in PEFT, or save it "
        .. "there as a plain LoRA, with path_initial_model_for_weight_conversion"
      fail(text, path, start)
    end
  end
  local o = options.check(path, { r = config.r, lora_alpha = config.lora_alpha }, {
    r = { type = "integer", min = 1, required = true },
    lora_alpha = { type = "number", min = 0, required = true },
  })
  return { rank = o.r, alpha = o.lora_alpha, use_rslora = is_set(config.use_rslora) }
end

---The modules' last names where those select exactly them, and otherwise their full names.
---@param all qhost.Module[]
---@param numbers integer[]
---@param in_full boolean
---@return string[]
local function target_names(all, numbers, in_full)
  local leaves, seen = {}, {}
  for _, number in ipairs(numbers) do
    local leaf = all[number].leaf
    if not seen[leaf] then leaves[#leaves + 1] = leaf end
    seen[leaf] = true
  end
  table.sort(leaves)
  if not in_full and #modules.choose("targets", all, leaves) == #numbers then return leaves end
  local names = {}
  for _, number in ipairs(numbers) do
    modules.add_full_names(names, all[number])
  end
  return names
end

---What PEFT calls each target. A fused gate and up have the sum of their ranks, and the first one's scale.
---@param all qhost.Module[]
---@param shape qhost.AdapterShape
---@param fused boolean
---@return { name: string, rank: integer, alpha: number, module?: integer }[] a fused parameter is no module
local function name_targets(all, shape, fused)
  local named = {}
  for _, target in ipairs(shape.targets) do
    local module, last = all[target.module], named[#named]
    local entry = { rank = target.rank, alpha = target.alpha }
    if fused and module.role == "expert" then
      entry.name = module.parent .. (module.is_output and "down_proj" or "gate_up_proj")
    else
      entry.name = module.parent .. (module.role == "expert" and "\\d+." or "") .. module.leaf
      entry.module = target.module
    end
    if last and last.name == entry.name then
      local growth = (last.rank + entry.rank) / last.rank
      last.rank, last.alpha =
        last.rank + entry.rank, last.alpha * (shape.use_rslora and math.sqrt(growth) or growth)
    else
      named[#named + 1] = entry
    end
  end
  return named
end

---@param folder string
---@param model qhost.Model
---@param shape qhost.AdapterShape
---@param fused boolean
function peft.write_config(folder, model, shape, fused)
  local all, numbers, parameters, ranks, alphas = model._handle:modules(), {}, {}, {}, {}
  for _, target in ipairs(name_targets(all, shape, fused)) do
    table.insert(target.module and numbers or parameters, target.module or target.name)
    ranks[target.name] = target.rank ~= shape.rank and target.rank or nil
    alphas[target.name] = target.alpha ~= shape.alpha and target.alpha or nil
  end
  json.write(folder .. peft.CONFIG, {
    peft_type = "LORA",
    task_type = "CAUSAL_LM",
    base_model_name_or_path = model.name,
    [base_record.FIELD] = model._base_record,
    r = shape.rank,
    lora_alpha = shape.alpha,
    use_rslora = shape.use_rslora,
    lora_dropout = 0,
    bias = "none",
    target_modules = target_names(all, numbers, fused),
    target_parameters = parameters[1] and parameters,
    rank_pattern = next(ranks) and ranks,
    alpha_pattern = next(alphas) and alphas,
  })
end

return peft
