---@meta qhost.native.program
local program = {}

---The source of each file of the library, by its chunk name, such as "@lua/qhost/init.lua".
---@return table<string, string>
function program.sources() end

---@return string? path of the binary, with no link in it
function program.path() end

return program
