-- Models that are made from a seed, and need no download. All have GLM-5.2's architecture.
local declare = require "qhost.model.declare"
local fail = require "qhost.fail"
local files = require "qhost.files"
local json = require "qhost.json"
local model_folder = require "qhost.model.folder"
local options = require "qhost.options"
local quantize = require "qhost.model.quantize"
local tables = require "qhost.tables"
local tokenizer = require "qhost.tokenizer"

local builtin = {}

builtin.SEED = 1 -- an adapter fits only the base it was trained on, so this never changes

local FAMILY = {
  architectures = { "GlmMoeDsaForCausalLM" },
  model_type = "glm_moe_dsa",
  dtype = "bfloat16",
  num_hidden_layers = 5,
  n_shared_experts = 1,
  routed_scaling_factor = 2.5,
  indexer_types = { "full", "full", "full", "shared", "shared" },
  rope_parameters = { rope_type = "default", rope_theta = 8000000 },
  rms_norm_eps = 1e-5,
  max_position_embeddings = 1048576,
  tie_word_embeddings = false,
}

local SHAPES = {
  ["glm-mini"] = {
    vocab_size = 272,
    hidden_size = 64,
    intermediate_size = 128,
    first_k_dense_replace = 3,
    moe_intermediate_size = 32,
    n_routed_experts = 8,
    num_experts_per_tok = 2,
    num_attention_heads = 4,
    num_key_value_heads = 4,
    q_lora_rank = 32,
    kv_lora_rank = 32,
    qk_nope_head_dim = 16,
    qk_rope_head_dim = 16,
    v_head_dim = 16,
    index_n_heads = 8,
    index_head_dim = 32,
    index_topk = 64,
  },
  ["glm-5.2-5layer"] = {
    vocab_size = 154880,
    hidden_size = 6144,
    intermediate_size = 12288,
    first_k_dense_replace = 3,
    moe_intermediate_size = 2048,
    n_routed_experts = 256,
    num_experts_per_tok = 8,
    num_attention_heads = 64,
    num_key_value_heads = 64,
    q_lora_rank = 2048,
    kv_lora_rank = 512,
    qk_nope_head_dim = 192,
    qk_rope_head_dim = 64,
    v_head_dim = 256,
    index_n_heads = 32,
    index_head_dim = 128,
    index_topk = 2048,
  },
}

SHAPES["glm-mini-bf16"] = SHAPES["glm-mini"]

---glm-5.2-5layer isn't, since it is 16 GiB: its weights are drawn on the device.
local WRITTEN_TO_DISK = { ["glm-mini"] = "nvfp4", ["glm-mini-bf16"] = "bf16" }

---A folder in the user's cache, or a temporary one where that can't be written.
---@param name string
---@return string
local function folder_for(name)
  local cache = os.getenv "XDG_CACHE_HOME" or ""
  if cache == "" then cache = (os.getenv "HOME" or "/nonexistent") .. "/.cache" end
  local folder = cache .. "/qhost/builtin/" .. name
  if pcall(files.make_folder, folder) and pcall(files.write, folder .. "/.writable", "") then
    return folder
  end
  folder = os.tmpname()
  files.remove(folder)
  files.make_folder(folder)
  return folder
end

---Writes the model's folder afresh. Each file is replaced whole and with the same bytes, so jobs can share it.
---@param name string
---@return string folder
---@return boolean has_weights false if they are to be drawn from builtin.SEED
function builtin.make(name)
  if not SHAPES[name] then fail("there is no model builtin:%s%s", name, options.suggest(name, SHAPES)) end
  local folder = folder_for(name)
  local config =
    tables.merge(FAMILY, SHAPES[name], { eos_token_id = tokenizer.write_byte_level(folder).stop_ids })
  if not WRITTEN_TO_DISK[name] then
    json.write(folder .. "/config.json", config)
    return folder, false
  end
  if WRITTEN_TO_DISK[name] == "bf16" then
    json.write(folder .. "/config.json", config)
    local handle = declare(folder)
    handle:export(builtin.SEED, {}, folder, model_folder.SHARD_BYTES)
    handle:close()
    return folder, true
  end
  json.write(folder .. "/unquantized_config.json", config)
  quantize.write(folder, builtin.SEED, folder, { config = folder .. "/unquantized_config.json" })
  return folder, true
end

return builtin
