-- Llama 2 and 3, and the many models that take their shape.
local family = require "qhost.family"

---@param config qhost.ModelConfig
---@return qhost.Description
return function(config)
  local attention, mlp = family.gqa(config), family.mlp(config, config:flag("mlp_bias", false))
  return family.decoder(config, family.rope(config, attention.head_dim), function() return attention, mlp end)
end
