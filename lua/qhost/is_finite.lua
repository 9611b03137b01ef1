---Whether `value` is a number other than NaN and the infinities.
---@param value any
---@return boolean
return function(value) return type(value) == "number" and value - value == 0 end
