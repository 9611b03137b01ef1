-- What `qhost RECIPE.lua --help` prints.
local inspect = require "qhost.inspect"
local launch = require "qhost.launch"

local settings = {}

---@param defaults table<string, any>
function settings.list(defaults)
  print(("usage: qhost [FLAG ...] %s [key=value ...]\n\nSettings and their defaults:"):format(launch.recipe))
  for _, key in ipairs(inspect.sorted_keys(defaults)) do
    local default = defaults[key]
    print(("  %s=%s"):format(key, type(default) == "string" and default or inspect.format(default)))
  end
end

return settings
