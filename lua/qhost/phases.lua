-- Where the time goes: a stopwatch for each kind of work that the library does.
local clock = require("qhost.native.system").clock
local tables = require "qhost.tables"

local phases = {}

---@type table<string, number>
local totals = {}
local accounted = 0 -- their sum

---Called as each phase starts.
---@type function?
phases.on_start = nil

---Times a phase, less the phases inside it. One that an error cuts off isn't counted.
---@param name string
---@return fun(...: any): ... stop returns its arguments
function phases.start(name)
  if phases.on_start then phases.on_start() end
  local began, accounted_before = clock(), accounted
  return function(...)
    local own = clock() - began - (accounted - accounted_before)
    totals[name], accounted = (totals[name] or 0) + own, accounted + own
    return ...
  end
end

---@return fun(): table<string, number> elapsed gives the seconds that each phase has taken since this call
function phases.watch()
  local before = tables.merge(totals)
  return function()
    local spent = {}
    for name, seconds in pairs(totals) do
      if seconds ~= before[name] then spent[name] = seconds - (before[name] or 0) end
    end
    return spent
  end
end

return phases
