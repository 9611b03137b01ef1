-- gpt-oss: attention with sinks and, in every other layer, a sliding window; experts with biases and a clamp.
local family = require "qhost.family"

---@param config qhost.ModelConfig
---@return qhost.Block
local function mixture(config)
  local experts = family.swiglu("mlp.experts", config:integer "intermediate_size")
  experts.swiglu_limit = config:positive("swiglu_limit", 7)
  experts.swiglu_alpha = config:positive("swiglu_alpha", 1.702)
  experts.stacked = {
    gate_up_proj = "mlp.experts.gate_up_proj",
    gate_up_proj_bias = "mlp.experts.gate_up_proj_bias",
    down_proj = "mlp.experts.down_proj",
    down_proj_bias = "mlp.experts.down_proj_bias",
    interleaved = true,
    transposed = true,
  }
  return {
    kind = "moe",
    norm = "post_attention_layernorm",
    scoring_func = "softmax",
    n_routed_experts = config:integer("num_local_experts", config.num_experts),
    num_experts_per_tok = config:integer("num_experts_per_tok", 4),
    norm_topk_prob = true, -- a softmax over the picks alone
    router = { name = "mlp.router", bias = true },
    experts = experts,
  }
end

---@param config qhost.ModelConfig
---@return qhost.Description
return function(config)
  -- These are transformers' defaults for the family.
  config:default {
    attention_bias = true,
    head_dim = 64,
    num_key_value_heads = 8,
    rms_norm_eps = 1e-5,
    rope_theta = 150000,
    rope_parameters = {
      rope_type = "yarn",
      factor = 32,
      truncate = false,
      original_max_position_embeddings = 4096,
    },
  }
  local full, sliding, moe = family.gqa(config), family.gqa(config), mixture(config)
  full.sinks, sliding.sinks = "self_attn.sinks", "self_attn.sinks"
  sliding.sliding_window = config:integer("sliding_window", 128)
  return family.decoder(config, family.rope(config, full.head_dim), function(layer)
    local slides = layer % 2 == 0
    if config.layer_types then
      slides = config:layer_is("layer_types", layer, "sliding_attention", "full_attention")
    end
    return slides and sliding or full, moe
  end)
end
