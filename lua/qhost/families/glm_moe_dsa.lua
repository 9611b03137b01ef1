-- GLM-5 to 5.3: DeepSeek-V3 with sparse attention, where most layers share an earlier indexer's choice of keys.
local fail = require "qhost.fail"
local family = require "qhost.family"

---A config may say so in any of four ways, of which the first that it has counts.
---@param config qhost.ModelConfig
---@param layer integer
---@return boolean
local function has_indexer(config, layer)
  local pattern = config.index_topk_pattern
  if config.indexer_types then return config:layer_is("indexer_types", layer, "full", "shared") end
  if type(pattern) == "string" then
    local letter = pattern:sub(layer + 1, layer + 1)
    if letter ~= "F" and letter ~= "S" then fail "index_topk_pattern needs F or S for each layer" end
    return letter == "F"
  end
  if pattern then return config:layer_is("index_topk_pattern", layer, "full", "shared") end
  local offset = config:integer("index_skip_topk_offset", 2, 0)
  return math.max(layer - offset + 1, 0) % config:integer("index_topk_freq", 1) == 0
end

---@param config qhost.ModelConfig
---@return qhost.Description
return function(config)
  config:default { rms_norm_eps = 1e-5 }
  local rope = family.rope(config, config:integer "qk_rope_head_dim") -- its head_dim isn't that
  local indexer = family.indexer(config, config:flag("indexer_rope_interleave", true))
  local model = family.decoder(config, rope, function(layer)
    local attention = family.mla(config, has_indexer(config, layer) and indexer or "shared")
    return attention, family.moe_or_mlp(config, layer)
  end)
  return family.add_mtp(model, config, family.mla(config, indexer))
end
