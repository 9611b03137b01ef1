-- run:value: settings that follow a schedule, and that may be changed while the run goes on.
local fail = require "qhost.fail"
local options = require "qhost.options"
local schedule = require "qhost.schedule"

local scheduled = {}

---A schedule is a pure function of what `past` holds, so checkpoints need nothing from the schedule itself.
---@class qhost.Scheduled
---@field package config table<string, any> the recipe's own table
---@field package past { metrics: table<string, any>, values: table<string, number> }
---@field package used table<string, number> in the step under way
local Scheduled = {}
Scheduled.__index = Scheduled

---@param run qhost.Run
---@param config table<string, any>
---@return qhost.Scheduled
function scheduled.new(run, config)
  local past = run:keep("qhost.scheduled", { metrics = {}, values = {} })
  return setmetatable({ config = config, past = past, used = {} }, Scheduled)
end

---@param name string
---@param step integer
---@param in_step boolean
---@return number
function Scheduled:value(name, step, in_step)
  local setting = rawget(self.config, name)
  if setting == nil then
    fail("run:value: there is no setting '%s'%s", name, options.suggest(name, self.config))
  end
  local at = schedule.parse(setting or 0, rawget(self.config, "steps"))
  local value = at(step, self.past.metrics, self.past.values[name])
  if type(value) ~= "number" or value ~= value then
    fail("run:value: '%s' is %s at step %d, not a number", name, tostring(value), step)
  end
  if in_step then self.used[name] = value end
  return value
end

---@param name string
---@return boolean
function Scheduled:was_read(name) return self.past.values[name] ~= nil end

---Logs the values that the step used, unless the recipe logged the same name, as policy:step does with `lr`.
---@param metrics table<string, any>
function Scheduled:end_step(metrics)
  for name, value in pairs(self.used) do
    self.past.values[name] = value
    if metrics[name] == nil then metrics[name] = value end
  end
  self.past.metrics, self.used = metrics, {}
end

return scheduled
