-- DeepSeek-V3.2: V3 with an indexer in every layer, whose rotary pairs are half a width apart.
local family = require "qhost.family"

---@param config qhost.ModelConfig
---@return qhost.Description
return function(config)
  config:default { n_group = 8, topk_group = 4 }
  local rope = family.rope(config, config:integer "qk_rope_head_dim")
  local attention = family.mla(config, family.indexer(config, false))
  local model = family.decoder(
    config,
    rope,
    function(layer) return attention, family.moe_or_mlp(config, layer) end
  )
  return family.add_mtp(model, config, attention)
end
