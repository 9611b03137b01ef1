-- Qwen3: Llama with a norm on each query and key head.
local family = require "qhost.family"

---@param config qhost.ModelConfig
---@return qhost.Description
return function(config)
  config:default { head_dim = 128 }
  local attention, mlp = family.gqa(config), family.mlp(config)
  attention.q_norm, attention.k_norm = "self_attn.q_norm", "self_attn.k_norm"
  return family.decoder(config, family.rope(config, attention.head_dim), function() return attention, mlp end)
end
