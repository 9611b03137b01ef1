-- GLM-4.5 to 4.7: grouped-query attention that rotates part of each head, and DeepSeek-V3's mixture of experts.
local family = require "qhost.family"

---@param config qhost.ModelConfig
---@return qhost.Description
return function(config)
  config:default {
    rms_norm_eps = 1e-5,
    partial_rotary_factor = 0.5,
    num_key_value_heads = 8,
    routed_scaling_factor = 1,
    first_k_dense_replace = 1,
  }
  local attention = family.gqa(config)
  attention.o_proj.bias = false
  if config:flag("use_qk_norm", false) then
    attention.q_norm, attention.k_norm = "self_attn.q_norm", "self_attn.k_norm"
  end
  local rope = family.rope(config, attention.head_dim, true)
  return family.decoder(config, rope, function(layer) return attention, family.moe_or_mlp(config, layer) end)
end
