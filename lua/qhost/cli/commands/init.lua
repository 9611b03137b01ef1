-- The commands, such as `qhost plan`. Each other file in this folder is one.

---@class qhost.Command
---@field usage string what follows the command's name
---@field summary string
---@field operands integer how many words follow the name
---@field more_operands? boolean whether that is only the least
---@field settings? table<string, any> as for q.config. Without them, key=value is an operand
---@field flags? table<string, true|fun(text: string): any> its own switches, and parsers of its flags' values
---@field run fun(operands: string[], parsed: qhost.Arguments, settings: any): integer? gives the status, or nil for 0

---@type table<string, qhost.Command>
local commands = {}

for module in pairs(package.preload) do
  local name = module:match "^qhost%.cli%.commands%.(.+)$"
  if name then commands[name] = require(module) end
end

return commands
