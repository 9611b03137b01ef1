-- An adapter in the form that SGLang and vLLM both read rightly. SGLang ignores use_rslora and the rank and
-- alpha patterns, and both want the modules that they fuse to be adapted together or not at all.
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

return portable
