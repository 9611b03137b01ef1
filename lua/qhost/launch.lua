-- What the command line asked for. It is filled in before any user's code runs.

---@class qhost.Launch
---@field device? "cpu"|"cuda" nil leaves the choice to qhost
---@field recipe? string the recipe's path
---@field overrides table<string, string> the key=value arguments
local launch = { overrides = {} }

return launch
