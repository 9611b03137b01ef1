---@meta qhost.native.system
local system = {}

---qhost's version.
---@type string
system.version = ""

---Seconds since an arbitrary moment. It never steps back.
---@return number
function system.clock() end

---@param seconds integer
function system.sleep(seconds) end

return system
