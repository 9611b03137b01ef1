-- Granite 3's mixtures: four multipliers, and all of a layer's experts in two tensors.
local family = require "qhost.family"

---@param config qhost.ModelConfig
---@return qhost.Description
return function(config)
  local attention = family.gqa(config)
  attention.attention_multiplier = config:positive("attention_multiplier", 1)
  local experts = family.swiglu("block_sparse_moe.experts", config:integer "intermediate_size")
  experts.stacked = {
    gate_up_proj = "block_sparse_moe.input_linear.weight",
    down_proj = "block_sparse_moe.output_linear.weight",
  }
  local moe = {
    kind = "moe",
    norm = "post_attention_layernorm",
    scoring_func = "softmax",
    n_routed_experts = config:integer("num_local_experts", 8),
    num_experts_per_tok = config:integer("num_experts_per_tok", 2),
    norm_topk_prob = true, -- a softmax over the picks alone
    router = "block_sparse_moe.router.layer",
    experts = experts,
  }
  local model = family.decoder(
    config,
    family.rope(config, attention.head_dim),
    function() return attention, moe end
  )
  model.embedding_multiplier = config:positive("embedding_multiplier", 1)
  model.residual_multiplier = config:positive("residual_multiplier", 1)
  model.logits_scaling = config:positive("logits_scaling", 1)
  return model
end
