-- `require "qhost.family"` gives the parts of most model families, under Hugging Face's tensor names.
-- A family file returns a function from a ModelConfig to a Description. The parts are plain tables, so a
-- family can change any field of them, and `print` shows their fields.
local fail = require "qhost.fail"
local tables = require "qhost.tables"

local family = {}

local MAX_LAYERS = 1024

---A norm scales by NAME.weight, plus the offset if it has one.
---@alias qhost.NormName string|{ name: string, offset?: number }

---What a family file's function returns.
---@class qhost.Description
---@field vocab_size integer
---@field hidden_size integer
---@field max_position_embeddings? integer
---@field rms_norm_eps number
---@field rope table `dim`, the rotated width of a head, and transformers' rope_parameters
---@field embedding string
---@field layers string layer N's tensors start with this, a dot and N
---@field blocks qhost.Block[] each adds f(norm(h)) to the hidden state h, in this order
---@field norm qhost.NormName the final one
---@field head? string
---@field tie_word_embeddings? boolean
---@field embedding_multiplier? number
---@field residual_multiplier? number of each block's output
---@field logits_scaling? number divides the logits
---@field mtp? table a layer that drafts tokens; see `family.add_mtp`
---@field ignored? string[] globs for tensors that the model doesn't use; any other is an error
---@field renamed? { from: string, to: string }[] a checkpoint's names that start with `from` count as starting with `to`
---@field fp8_block? { rows: integer, cols: integer } by default as the config says, or 128 x 128

---Each kind's other fields are those that its function in `family` gives or names. A matrix is "NAME", for the
---tensor NAME.weight, or `{ name = NAME, bias = true }`. Names are relative to the block's layer.
---@class qhost.Block
---@field kind "gqa"|"mla"|"delta_net"|"mlp"|"moe"
---@field layer? integer from 0; `family.decoder` sets it
---@field norm qhost.NormName
---@field ignored? string[]
---@field [string] any

-- stylua: ignore
local ROPE_FIELDS = {
  linear = { "factor" },
  llama3 = { "factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings" },
  yarn = {
    "factor", "original_max_position_embeddings", "beta_fast", "beta_slow", "truncate", "mscale",
    "mscale_all_dim", "attention_factor",
  },
}

---@param config qhost.ModelConfig
---@return qhost.ModelConfig
local function rope_parameters(config)
  local rope = config:section(config.rope_scaling and "rope_scaling" or "rope_parameters")
  rope:default { rope_theta = config.rope_theta, partial_rotary_factor = config.partial_rotary_factor }
  return rope
end

---Rotary positions on `dim` columns of a head, or with `partial`, on the config's partial_rotary_factor of them.
---@param config qhost.ModelConfig
---@param dim integer
---@param partial? boolean
---@return table
function family.rope(config, dim, partial)
  local given = rope_parameters(config)
  if not partial then given:expect("partial_rotary_factor", 1) end
  local rope = {
    dim = math.floor(dim * given:positive("partial_rotary_factor", 1)),
    rope_type = given:text("rope_type", given:text("type", "default")),
    rope_theta = given:positive("rope_theta", 10000),
  }
  for _, key in ipairs(ROPE_FIELDS[rope.rope_type] or {}) do
    rope[key] = given[key]
  end
  return rope
end

---A copy of a block in that layer, since layers may give the same table.
---@param block qhost.Block
---@param layer integer
---@return qhost.Block
local function placed(block, layer) return tables.merge(block, { layer = layer }) end

---A whole model.
---@param config qhost.ModelConfig
---@param rope table from `family.rope`
---@param blocks_of fun(layer: integer): qhost.Block, qhost.Block? a layer's blocks; layers count from 0
---@return qhost.Description
function family.decoder(config, rope, blocks_of)
  config:expect("hidden_act", "silu")
  local blocks = {}
  for layer = 0, config:integer("num_hidden_layers", nil, 1, MAX_LAYERS) - 1 do
    local given = { blocks_of(layer) }
    for index = 1, math.max(table.maxn(given), 1) do
      local block = given[index]
      if type(block) ~= "table" then error("a layer's blocks must be tables, got " .. type(block), 0) end
      blocks[#blocks + 1] = placed(block, layer)
    end
  end
  return {
    vocab_size = config:integer "vocab_size",
    hidden_size = config:integer "hidden_size",
    max_position_embeddings = config.max_position_embeddings,
    rms_norm_eps = config:positive("rms_norm_eps", 1e-6),
    rope = rope,
    embedding = "model.embed_tokens",
    layers = "model.layers",
    blocks = blocks,
    norm = "model.norm",
    head = "lm_head",
    tie_word_embeddings = config:flag("tie_word_embeddings", false),
  }
end

---Adds DeepSeek-V3's multi-token prediction layer, if the config has one. It follows the last layer, and has
---this attention and that layer's MLP.
---@param description qhost.Description
---@param config qhost.ModelConfig
---@param attention qhost.Block
---@return qhost.Description
function family.add_mtp(description, config, attention)
  local last = description.blocks[#description.blocks]
  local layer = last.layer + 1
  if (tonumber(config.num_nextn_predict_layers) or 0) < 1 or layer == MAX_LAYERS then return description end
  description.mtp = {
    enorm = "enorm",
    hnorm = "hnorm",
    eh_proj = "eh_proj",
    blocks = { placed(attention, layer), placed(last, layer) },
    norm = "shared_head.norm",
    index_share_for_mtp_iteration = config.index_share_for_mtp_iteration == true,
  }
  return description
end

---Grouped-query attention, with the matrices `q_proj`, `k_proj`, `v_proj` and `o_proj`. It may also have `q_norm`
---and `k_norm` (of each head), `rope_interleave`, `output_gate` (q_proj gives each head's query and then its gate),
---`attention_multiplier` (in place of 1 / sqrt(head_dim)), `sliding_window` (the positions that a row sees, its own
---included) and `sinks` (a tensor with a score for each head, which joins its softmax).
---@param config qhost.ModelConfig
---@return qhost.Block
function family.gqa(config)
  config:expect("use_sliding_window", false)
  local heads, bias = config:integer "num_attention_heads", config:flag("attention_bias", false)
  return {
    kind = "gqa",
    norm = "input_layernorm",
    num_attention_heads = heads,
    num_key_value_heads = config:integer("num_key_value_heads", heads),
    head_dim = config:integer("head_dim", math.floor(config:integer "hidden_size" / heads)),
    q_proj = { name = "self_attn.q_proj", bias = bias },
    k_proj = { name = "self_attn.k_proj", bias = bias },
    v_proj = { name = "self_attn.v_proj", bias = bias },
    o_proj = { name = "self_attn.o_proj", bias = bias },
  }
end

---Gated DeltaNet.
---@param config qhost.ModelConfig
---@return qhost.Block
function family.delta_net(config)
  return {
    kind = "delta_net",
    norm = "input_layernorm",
    linear_num_key_heads = config:integer "linear_num_key_heads",
    linear_num_value_heads = config:integer "linear_num_value_heads",
    linear_key_head_dim = config:integer "linear_key_head_dim",
    linear_value_head_dim = config:integer "linear_value_head_dim",
    linear_conv_kernel_dim = config:integer("linear_conv_kernel_dim", 4),
    in_proj_qkv = "linear_attn.in_proj_qkv",
    in_proj_z = "linear_attn.in_proj_z",
    in_proj_b = "linear_attn.in_proj_b",
    in_proj_a = "linear_attn.in_proj_a",
    out_proj = "linear_attn.out_proj",
    conv1d = "linear_attn.conv1d",
    A_log = "linear_attn.A_log",
    dt_bias = "linear_attn.dt_bias",
    out_norm = "linear_attn.norm",
  }
end

---Multi-head latent attention. Its `indexer` is one from `family.indexer`, or "shared" to attend to the keys
---that the latest one chose, or nil to attend to all.
---@param config qhost.ModelConfig
---@param indexer? table|"shared"
---@return qhost.Block
function family.mla(config, indexer)
  if not config.q_lora_rank then fail "q_lora_rank is missing or null; MLA without it isn't supported" end
  local bias = config:flag("attention_bias", false)
  return {
    kind = "mla",
    norm = "input_layernorm",
    num_attention_heads = config:integer "num_attention_heads",
    q_lora_rank = config:integer "q_lora_rank",
    kv_lora_rank = config:integer "kv_lora_rank",
    qk_nope_head_dim = config:integer "qk_nope_head_dim",
    v_head_dim = config:integer "v_head_dim",
    rope_interleave = config:flag("rope_interleave", true),
    q_a_proj = { name = "self_attn.q_a_proj", bias = bias },
    q_a_norm = "self_attn.q_a_layernorm",
    q_b_proj = "self_attn.q_b_proj",
    kv_a_proj = { name = "self_attn.kv_a_proj_with_mqa", bias = bias },
    kv_a_norm = "self_attn.kv_a_layernorm",
    kv_b_proj = "self_attn.kv_b_proj",
    o_proj = { name = "self_attn.o_proj", bias = bias },
    indexer = indexer,
    ignored = type(indexer) ~= "table" and { "self_attn.indexer.*" } or nil,
  }
end

---Chooses the `index_topk` keys that a row attends to.
---@param config qhost.ModelConfig
---@param rope_interleave boolean
---@return table
function family.indexer(config, rope_interleave)
  return {
    index_n_heads = config:integer "index_n_heads",
    index_head_dim = config:integer "index_head_dim",
    index_topk = config:integer("index_topk", nil, 1, 2 ^ 31 - 1),
    rope_interleave = rope_interleave,
    wq_b = "self_attn.indexer.wq_b",
    wk = "self_attn.indexer.wk",
    weights_proj = "self_attn.indexer.weights_proj",
    k_norm = "self_attn.indexer.k_norm",
    k_norm_bias = "self_attn.indexer.k_norm.bias",
  }
end

---The three matrices of a SwiGLU MLP under `path`, or of each expert's under `path`.N. Experts may also have
---`stacked = { gate_up_proj = TENSOR, down_proj = TENSOR }`, for a checkpoint that holds them all in two tensors.
---Those are [experts, outputs, inputs], with gate before up, unless `stacked` says `transposed` or `interleaved`.
---It may name `gate_up_proj_bias` and `down_proj_bias` too. With `swiglu_limit` and `swiglu_alpha`, the activation is
---gpt-oss's.
---@param path string
---@param intermediate_size integer
---@param bias? boolean
---@return table
function family.swiglu(path, intermediate_size, bias)
  return {
    intermediate_size = intermediate_size,
    gate_proj = { name = path .. ".gate_proj", bias = bias },
    up_proj = { name = path .. ".up_proj", bias = bias },
    down_proj = { name = path .. ".down_proj", bias = bias },
  }
end

---A dense MLP.
---@param config qhost.ModelConfig
---@param bias? boolean
---@return qhost.Block
function family.mlp(config, bias)
  local block = family.swiglu("mlp", config:integer "intermediate_size", bias)
  block.kind, block.norm = "mlp", "post_attention_layernorm"
  return block
end

---DeepSeek-V3's mixture of experts: a sigmoid router with a bias and groups, and shared experts.
---`scoring_func` may also be "softmax", and `router_bias` and `shared_experts` nil. `shared_expert_gate` names a
---matrix whose sigmoid scales the shared experts' output.
---@param config qhost.ModelConfig
---@return qhost.Block
function family.moe(config)
  config:expect("scoring_func", "sigmoid")
  local width = config:integer "moe_intermediate_size"
  return {
    kind = "moe",
    norm = "post_attention_layernorm",
    scoring_func = "sigmoid",
    n_routed_experts = config:integer "n_routed_experts",
    num_experts_per_tok = config:integer "num_experts_per_tok",
    n_group = config:integer("n_group", 1),
    topk_group = config:integer("topk_group", 1),
    norm_topk_prob = config:flag("norm_topk_prob", true),
    routed_scaling_factor = config:positive("routed_scaling_factor", 2.5),
    router = "mlp.gate",
    router_bias = "mlp.gate.e_score_correction_bias",
    experts = family.swiglu("mlp.experts", width),
    shared_experts = family.swiglu(
      "mlp.shared_experts",
      width * config:integer("n_shared_experts", 1, 1, 64)
    ),
  }
end

---`family.moe` or `family.mlp`, by the config's mlp_layer_types or else its first_k_dense_replace.
---@param config qhost.ModelConfig
---@param layer integer
---@return qhost.Block
function family.moe_or_mlp(config, layer)
  local is_sparse
  if config.mlp_layer_types then
    is_sparse = config:layer_is("mlp_layer_types", layer, "sparse", "dense")
  else
    is_sparse = layer >= config:integer("first_k_dense_replace", 3, 0, 2 ^ 31)
  end
  return is_sparse and family.moe(config) or family.mlp(config)
end

return family
