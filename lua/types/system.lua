---@meta qhost.native.system
local system = {}

---qhost's version.
---@type string
system.version = ""

---Seconds since an arbitrary moment. It never steps back.
---@return number
function system.clock() end

---@param seconds number
function system.sleep(seconds) end

---Sets an environment variable of this process, and of those that it starts.
---@param name string
---@param value string
function system.setenv(name, value) end

---Such as "process 4711 on node1".
---@return string
function system.process_name() end

---The state of math.random.
---@return string bytes
function system.random_state() end

---It ignores the state of a LuaJIT with another generator.
---@param bytes string
function system.set_random_state(bytes) end

---@return string path an absolute one
function system.working_folder() end

return system
