-- What the command line asked for. It is filled in before any user's code runs.

---@class qhost.Launch
---@field device? "cpu"|"cuda" nil leaves the choice to qhost
---@field parallel? { tp?: integer, ep?: integer, etp?: integer, kv?: integer } nil leaves the layout to qhost
---@field recipe? string the recipe's path
---@field overrides table<string, string> the key=value arguments
---@field consumed table<string, true> the keys of those that q.config has applied
---@field preset? table<string, any> from q.based_on, for the next q.config
---@field help? boolean whether q.config should list the recipe's settings and exit
---@field interactive? boolean whether there is or will be a REPL
---@field at_prompt? boolean whether the running code was typed in the REPL, where long calls show their progress
---@field modules table<string, { file: string, source: string }> what the recipe has required from beside it
local launch = { overrides = {}, consumed = {}, modules = {} }

return launch
