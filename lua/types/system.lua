---@meta qhost.native.system
local system = {}

---qhost's version.
---@type string
system.version = ""

---Seconds since an arbitrary moment. It never steps back.
---@return number
function system.clock() end

return system
