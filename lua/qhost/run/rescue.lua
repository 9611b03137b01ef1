-- Lets the runs that an error cuts off save their last good step.
local tables = require "qhost.tables"

local rescue = {}

---@type table<table, fun(run: table)>
local watched = setmetatable({}, { __mode = "k" })

---@generic T: table
---@param run T
---@param save? fun(run: T) nil once there is nothing to lose
function rescue.watch(run, save) watched[run] = save end

---Call this while the failed code is on the stack and keeps its runs alive, and the result afterwards.
---@return fun()
function rescue.prepare()
  local cut_off = tables.merge(watched)
  return function()
    for run, save in pairs(cut_off) do
      watched[run] = nil
      save(run)
    end
  end
end

return rescue
