-- Qwen3's mixtures: a softmax router, and no shared expert.
local family = require "qhost.family"

---@param config qhost.ModelConfig
---@return qhost.Description
return function(config)
  local attention = family.gqa(config)
  attention.q_norm, attention.k_norm = "self_attn.q_norm", "self_attn.k_norm"
  local moe = {
    kind = "moe",
    norm = "post_attention_layernorm",
    scoring_func = "softmax",
    n_routed_experts = config:integer(config.num_local_experts and "num_local_experts" or "num_experts"),
    num_experts_per_tok = config:integer "num_experts_per_tok",
    norm_topk_prob = config:flag("norm_topk_prob", false),
    router = "mlp.gate",
    experts = family.swiglu("mlp.experts", config:integer "moe_intermediate_size"),
  }
  local every, is_dense = config:integer("decoder_sparse_step", 1), {}
  for _, layer in ipairs(config:list "mlp_only_layers") do
    is_dense[layer] = true
  end
  return family.decoder(config, family.rope(config, attention.head_dim), function(layer)
    local is_sparse = (layer + 1) % every == 0 and not is_dense[layer]
    return attention, is_sparse and moe or family.mlp(config)
  end)
end
