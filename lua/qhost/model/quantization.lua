-- What a checkpoint's configs say of its quantization.
local quantization = {}

---@param _ string the folder
---@param config qhost.ModelConfig
function quantization.read(_, config)
  local given = config:section "quantization_config"
  local method = given:text("quant_method", "modelopt")
  if method == "compressed-tensors" then
    given:expect("format", "nvfp4-pack-quantized")
  elseif method ~= "modelopt" then
    error(
      ("quant_method '%s' isn't supported, only NVFP4 from 'modelopt' or 'compressed-tensors'"):format(method),
      0
    )
  elseif not given:text("quant_algo", "NVFP4"):find "NVFP4" then
    given:expect("quant_algo", "NVFP4")
  end
end

return quantization
