---@meta qhost.native.system
local system = {}

---Seconds since an arbitrary moment. It never steps back.
---@return number
function system.clock() end

return system
