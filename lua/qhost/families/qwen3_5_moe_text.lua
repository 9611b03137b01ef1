-- Qwen3.5's and 3.6's mixtures: a softmax router, and a shared expert with a gate.
local dense = require "qhost.families.qwen3_5_text"
local family = require "qhost.family"

---@param config qhost.ModelConfig
---@return qhost.Description
return function(config)
  config:default { num_key_value_heads = 2 }
  local experts = family.swiglu("mlp.experts", config:integer "moe_intermediate_size")
  experts.stacked = { gate_up_proj = "mlp.experts.gate_up_proj", down_proj = "mlp.experts.down_proj" }
  return dense(config, {
    kind = "moe",
    norm = "post_attention_layernorm",
    scoring_func = "softmax",
    n_routed_experts = config:integer "num_experts",
    num_experts_per_tok = config:integer "num_experts_per_tok",
    norm_topk_prob = true,
    router = "mlp.gate",
    experts = experts,
    shared_experts = family.swiglu("mlp.shared_expert", config:integer "shared_expert_intermediate_size"),
    shared_expert_gate = "mlp.shared_expert_gate",
  })
end
