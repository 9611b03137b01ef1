-- What the command line asked for. It is filled in before any user's code runs.

---@class qhost.Launch
---@field device? "cpu"|"cuda" nil leaves the choice to qhost
---@field parallel? { tp?: integer, ep?: integer, etp?: integer } nil leaves the layout to qhost
---@field recipe? string the recipe's path
---@field overrides table<string, string> the key=value arguments
---@field consumed table<string, true> the keys of those that q.config has applied
---@field help? boolean whether q.config should list the recipe's settings and exit
local launch = { overrides = {}, consumed = {} }

return launch
