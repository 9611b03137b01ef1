-- A run's callbacks: the library's, and then those that the recipe adds.
local options = require "qhost.options"

---@class qhost.RunContext
---@field run qhost.Run
---@field policy qhost.Policy
---@field folder string
---@field config table<string, any> the recipe's own table, so a change to it reaches the recipe
---@field resumed_after integer the steps that were done when the folder was opened

---Every hook is optional.
---@class qhost.Callback
---@field between_steps? fun(done: integer, last: integer) before each step, and after the last
---@field sampled? fun(groups: qhost.Group[]) those whose reward_stats the step has just logged
---@field step_ending? fun(metrics: table<string, any>) it may add to them
---@field step_recorded? fun(metrics: table<string, any>) they are in metrics.jsonl; no checkpoint holds the step yet
---@field finished? fun() the loop has ended or the summary is written, so it may come twice
---@field failed? fun() an error has cut off the loop
---@field package step_beginning? fun() its time counts from here
---@field package configure_monitor? fun(opts: qhost.MonitorOptions) with what run:monitor is given

local HOOK = { type = "function" }
local HOOKS = {
  between_steps = HOOK,
  step_beginning = HOOK,
  sampled = HOOK,
  step_ending = HOOK,
  step_recorded = HOOK,
  finished = HOOK,
  failed = HOOK,
}

local callbacks = {}

---The constructors of every run's callbacks, in the order of calling. cli/init.lua appends attach's.
---@type (fun(context: qhost.RunContext): qhost.Callback)[]
callbacks.standard = {
  (require "qhost.run.sources"),
  (require "qhost.rollout.callback"),
  (require "qhost.run.costs"),
  (require "qhost.run.status_line"),
  (require "qhost.run.tensorboard"),
  (require "qhost.run.trackers"),
  require("qhost.reward.python").follow_run,
  (require "qhost.run.samples"),
  (require "qhost.run.monitor"),
  (require "qhost.run.best_episode"),
  (require "qhost.run.report"),
}

---@class qhost.Callbacks
---@field package list qhost.Callback[]
local Callbacks = {}
Callbacks.__index = Callbacks

---@param context qhost.RunContext
---@return qhost.Callbacks
function callbacks.start(context)
  local list = {}
  for i, start in ipairs(callbacks.standard) do
    list[i] = start(context)
  end
  return setmetatable({ list = list }, Callbacks)
end

---@param callback qhost.Callback the recipe's own
function Callbacks:add(callback) table.insert(self.list, options.check("run:add_callback", callback, HOOKS)) end

---@param hook string
---@param ... any
function Callbacks:call(hook, ...)
  for _, callback in ipairs(self.list) do
    if callback[hook] then callback[hook](...) end
  end
end

return callbacks
