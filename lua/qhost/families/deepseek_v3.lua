-- DeepSeek-V3, V3.1 and R1.
local family = require "qhost.family"

---@param config qhost.ModelConfig
---@return qhost.Description
return function(config)
  local rope, attention = family.rope(config, config:integer "qk_rope_head_dim"), family.mla(config)
  local model = family.decoder(
    config,
    rope,
    function(layer) return attention, family.moe_or_mlp(config, layer) end
  )
  return family.add_mtp(model, config, attention)
end
