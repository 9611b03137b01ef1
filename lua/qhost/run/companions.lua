-- What follows every run without the recipe's asking.

---@class qhost.RunContext
---@field run qhost.Run
---@field policy qhost.Policy
---@field folder string
---@field config table<string, any> the recipe's own table, so a change to it reaches the recipe
---@field resumed_after integer the steps that were done when the folder was opened

---Every hook is optional.
---@class qhost.Companion
---@field between_steps? fun(done: integer, last: integer) before each step, and after the last
---@field step_beginning? fun() its time counts from here
---@field logged? fun(values: table<string, any>) with each table given to run:log
---@field step_ending? fun(metrics: table<string, any>) it may add to them
---@field step_recorded? fun(metrics: table<string, any>) they are in metrics.jsonl; no checkpoint holds the step yet
---@field configure_monitor? fun(opts: qhost.MonitorOptions) with what run:monitor is given
---@field finished? fun() the loop has ended or the summary is written, so it may come twice
---@field failed? fun() an error has cut off the loop

local companions = {}

---Modules that return `fun(context: qhost.RunContext): qhost.Companion`, in the order of their turns.
---@type string[]
local MODULES = {
  "qhost.run.sources",
  "qhost.rollout.companion",
  "qhost.run.costs",
  "qhost.run.status_line",
  "qhost.run.tensorboard",
  "qhost.run.samples",
  "qhost.run.monitor",
  "qhost.run.best_episode",
  "qhost.run.report",
  "qhost.attach.companion",
}

---@param context qhost.RunContext
---@return fun(hook: string, ...: any) tell calls that hook of each companion
function companions.start(context)
  local started = {}
  for i, module in ipairs(MODULES) do
    started[i] = require(module)(context)
  end
  return function(hook, ...)
    for _, companion in ipairs(started) do
      if companion[hook] then companion[hook](...) end
    end
  end
end

return companions
