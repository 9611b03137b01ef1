-- An adapter in the form that SGLang and vLLM both read rightly. SGLang ignores use_rslora and the rank and
-- alpha patterns, and both want the modules that they fuse to be adapted together or not at all.
local modules = require "qhost.model.modules"
local tables = require "qhost.tables"

local portable = {}

---@param all qhost.Module[]
---@param number integer
---@return string|integer key which the modules that a server fuses have in common
local function fusion_of(all, number)
  local module = all[number]
  return module.role == "expert" and module.parent or number - module.fused_index
end

---One rank and one scale for all modules, of which there may be more. What it adds is written as zeros.
---@param all qhost.Module[]
---@param shape qhost.AdapterShape
---@return qhost.AdapterShape
function portable.shape(all, shape)
  local rank, scale, is_adapted, targets = 0, 0, {}, {}
  for _, target in ipairs(shape.targets) do
    rank, scale = math.max(rank, target.rank), math.max(scale, target.scale)
    is_adapted[fusion_of(all, target.module)] = true
  end
  for number = 1, #all do
    if is_adapted[fusion_of(all, number)] then
      targets[#targets + 1] = { module = number, rank = rank, alpha = scale * rank, scale = scale }
    end
  end
  return { rank = rank, alpha = scale * rank, use_rslora = false, targets = targets }
end

---Why a server can't be given the adapter in any form, if that is so.
---@param all qhost.Module[]
---@param shape qhost.AdapterShape
---@param misread string[] the last names of the modules whose LoRA the server gets wrong
---@return string?
function portable.refusal(all, shape, misread)
  local is_misread, is_adapted, is_listed, refused, sound = tables.set(misread), {}, {}, {}, {}
  for _, target in ipairs(shape.targets) do
    is_adapted[all[target.module].leaf] = true
  end
  for _, module in ipairs(all) do
    local leaf = module.leaf
    if modules.takes_adapter(module) and not is_listed[leaf] then
      is_listed[leaf] = true
      if not is_misread[leaf] then sound[#sound + 1] = leaf end
      if is_misread[leaf] and is_adapted[leaf] then refused[#refused + 1] = leaf end
    end
  end
  local text =
    "it would misread this model's LoRA on %s; use targets=%s, or some of those, or sample from qhost serve"
  return refused[1] and text:format(table.concat(refused, ", "), table.concat(sound, ","))
end

return portable
