-- Qwen3.5 and 3.6: gated DeltaNet in most layers, gated attention in the rest, and norms that scale by 1 + weight.
local family = require "qhost.family"

---@param name string
---@return qhost.NormName
local function norm(name) return { name = name, offset = 1 } end

---@param config qhost.ModelConfig
---@param mlp? qhost.Block in place of the dense one
---@return qhost.Description
return function(config, mlp)
  config:default { head_dim = 256, num_key_value_heads = 4, partial_rotary_factor = 0.25 }
  config:expect("attn_output_gate", true)
  config:expect("output_gate_type", "swish")
  local attention, delta_net = family.gqa(config), family.delta_net(config)
  attention.q_norm, attention.k_norm = norm "self_attn.q_norm", norm "self_attn.k_norm"
  attention.output_gate = true
  mlp = mlp or family.mlp(config)
  attention.norm, delta_net.norm = norm "input_layernorm", norm "input_layernorm"
  mlp.norm = norm "post_attention_layernorm"

  -- Text has one position on all three of M-RoPE's axes, which makes it plain RoPE.
  local rope, every =
    family.rope(config, attention.head_dim, true), config:integer("full_attention_interval", 4)
  local model = family.decoder(config, rope, function(layer)
    local is_full = (layer + 1) % every == 0
    if config.layer_types then
      is_full = config:layer_is("layer_types", layer, "full_attention", "linear_attention")
    end
    return is_full and attention or delta_net, mlp
  end)
  model.norm = norm "model.norm"
  model.ignored = { "mtp.*" }
  model.renamed = { { from = "model.language_model.", to = "model." } } -- saved without its wrapper
  return model
end
