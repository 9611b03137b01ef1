-- GLM-4.7-Flash: DeepSeek-V3 with other defaults.
local deepseek_v3 = require "qhost.families.deepseek_v3"

---@param config qhost.ModelConfig
---@return qhost.Description
return function(config)
  config:default { rms_norm_eps = 1e-5, routed_scaling_factor = 1.8, first_k_dense_replace = 1 }
  return deepseek_v3(config)
end
