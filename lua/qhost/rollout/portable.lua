-- An adapter in the form that SGLang and vLLM both read rightly. SGLang ignores use_rslora and the rank and
-- alpha patterns, and both want the modules that they fuse to be adapted together or not at all.
local portable = {}

local FUSED_ATTENTION = {
  q_proj = "qkv",
  k_proj = "qkv",
  v_proj = "qkv",
  q_a_proj = "latents",
  kv_a_proj_with_mqa = "latents",
}

---@param module qhost.Module
---@return string name which the modules that a server fuses have in common
local function fusion_of(module)
  if module.role == "expert" then return module.parent end
  if module.role == "attention" then return module.parent .. (FUSED_ATTENTION[module.leaf] or module.leaf) end
  return module.parent .. (module.is_output and module.leaf or "gate_up")
end

---One rank and one scale for all modules, of which there may be more. What it adds is written as zeros.
---@param all qhost.Module[]
---@param shape qhost.AdapterShape
---@return qhost.AdapterShape
function portable.shape(all, shape)
  local rank, scale, is_adapted, targets = 0, 0, {}, {}
  for _, target in ipairs(shape.targets) do
    rank, scale = math.max(rank, target.rank), math.max(scale, target.scale)
    is_adapted[fusion_of(all[target.module])] = true
  end
  for number, module in ipairs(all) do
    if is_adapted[fusion_of(module)] then
      targets[#targets + 1] = { module = number, rank = rank, alpha = scale * rank, scale = scale }
    end
  end
  return { rank = rank, alpha = scale * rank, use_rslora = false, targets = targets }
end

return portable
