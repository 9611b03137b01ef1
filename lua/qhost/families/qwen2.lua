-- Qwen2 and 2.5: Llama with biases on the queries, keys and values.
local family = require "qhost.family"

---@param config qhost.ModelConfig
---@return qhost.Description
return function(config)
  local attention, mlp = family.gqa(config), family.mlp(config)
  attention.q_proj.bias, attention.k_proj.bias, attention.v_proj.bias, attention.o_proj.bias =
    true, true, true, false
  return family.decoder(config, family.rope(config, attention.head_dim), function() return attention, mlp end)
end
