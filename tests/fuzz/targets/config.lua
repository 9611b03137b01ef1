-- config.json and generation_config.json. `qhost plan` takes the model through a dry run of a training step.
local json = require "qhost.json"
local model = require "qhost.model"
local plan = require "qhost.plan"
local tiny = require "tests.fuzz.tiny"

local SETTINGS = require("qhost").config(plan.SETTINGS)
SETTINGS.rank, SETTINGS.targets, SETTINGS.tokens = 2, "all", 2

-- stylua: ignore
local VARIANTS = {
  { head_dim = 8, eos_token_id = { 1, 2 }, rope_scaling = {
    rope_type = "llama3", factor = 8, low_freq_factor = 1, high_freq_factor = 4, original_max_position_embeddings = 64,
  } },
  { model_type = "qwen3", head_dim = 16, quantization_config = {
    quant_method = "compressed-tensors", format = "nvfp4-pack-quantized", ignore = { "re:.*q_proj$", "model.*.mlp*" },
  } },
  { model_type = "qwen3_moe", num_experts = 4, head_dim = 8, mlp_only_layers = { 1 } },
  { model_type = "deepseek_v3", first_k_dense_replace = 1, n_group = 2, rope_parameters = {
    type = "yarn", factor = 4, original_max_position_embeddings = 64, mscale = 1, mscale_all_dim = 1,
  } },
  { model_type = "glm_moe_dsa", indexer_types = { "full", "shared" }, mlp_layer_types = { "dense", "sparse" },
    index_n_heads = 2, index_head_dim = 16, index_topk = 1 },
  { model_type = "granitemoe", num_local_experts = 4, head_dim = 8, logits_scaling = 2, quantization_config = {
    quant_method = "fp8", weight_block_size = { 16, 8 },
  } },
  { model_type = "glm4_moe", n_group = 2, num_key_value_heads = 1, head_dim = 16, quantization_config = {
    quant_algo = "MIXED_PRECISION", quantized_layers = { lm_head = { quant_algo = "NVFP4" } },
  } },
}
-- stylua: ignore
local COMMON = {
  vocab_size = 32, num_hidden_layers = 2, num_attention_heads = 2, intermediate_size = 32, moe_intermediate_size = 32,
  n_routed_experts = 4, num_experts_per_tok = 2, q_lora_rank = 16, kv_lora_rank = 16, qk_nope_head_dim = 8,
  qk_rope_head_dim = 8, v_head_dim = 16,
}

return function(scratch)
  _G.print = function() end -- luacheck: ignore 122
  local seeds = {}
  for i, variant in ipairs(VARIANTS) do
    local config = json.copy(tiny.CONFIG)
    for _, fields in ipairs { COMMON, variant } do
      for key, value in pairs(fields) do
        config[key] = value
      end
    end
    seeds[i] = { config, i == 1 and { eos_token_id = 3 } or nil }
  end

  local function run(config, generation)
    tiny.place(scratch .. "/config.json", config)
    tiny.place(scratch .. "/generation_config.json", generation)
    model.load_tokenizer(scratch)
    plan.show(scratch, { ranks = 1 + #config % 2, json = true }, SETTINGS)
  end

  local words =
    [[llama qwen3 qwen3_moe deepseek_v3 glm_moe_dsa max_position_embeddings rms_norm_eps attention_bias mlp_bias
    hidden_act num_key_value_heads head_dim rope_theta rope_scaling rope_type linear yarn llama3 default beta_fast
    beta_slow truncate attention_factor partial_rotary_factor use_sliding_window num_local_experts norm_topk_prob
    decoder_sparse_step rope_interleave index_topk_pattern FS index_topk_freq index_skip_topk_offset scoring_func n_group
    topk_group routed_scaling_factor n_shared_experts first_k_dense_replace quantization_config quant_algo modelopt NVFP4
    ignore re: .* (a|b) eos_token_id qwen2 glm4_moe_lite deepseek_v32 text_config use_qk_norm FP8 config_groups targets
    weights num_bits block_structure mixed-precision]]
  return { run = run, seeds = seeds, words = words }
end
