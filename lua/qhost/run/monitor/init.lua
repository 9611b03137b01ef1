-- The collapse monitor: a callback that measures each RL step, and says when learning has lost its signal.
local checks = require "qhost.run.monitor.checks"
local internals = require "qhost.model.internals"
local options = require "qhost.options"
local progress = require "qhost.progress"
local reward_stats = require("qhost.rl.groups").reward_stats
local samples = require "qhost.run.monitor.samples"

---@alias qhost.Warning { kind: string, message: string }

---@class qhost.MonitorOptions
---@field on_warning? fun(warning: qhost.Warning, metrics: table<string, any>)
---@field warn? boolean
---@field patience? integer
---@field remind_every? integer
---@field zero_variance_groups? number
---@field regularizer_share? number

local OPTIONS = {
  on_warning = { type = "function" },
  warn = { type = "boolean", default = true },
  patience = { type = "integer", min = 1, default = 2 },
  remind_every = { type = "integer", min = 1, default = 25 },
  zero_variance_groups = { type = "number", min = 0, default = 0.9 },
  regularizer_share = { type = "number", min = 0, default = 0.5 },
}

---A recipe may log anything under any name, and the checks want numbers.
---@param metrics table<string, any>
---@return table<string, any>
local function readings(metrics)
  local m = { gradient_shares = metrics.gradient_shares }
  for name, value in pairs(metrics) do
    if type(value) == "number" and value == value then m[name] = value end
  end
  return m
end

---A sign that comes and goes is reported as seldom as one that stays, unless a hook is waiting to act on it.
---@param check qhost.Check
---@param m table<string, any>
---@param o table
---@param state qhost.MonitorState
---@return boolean
local function is_due(check, m, o, state)
  local streak, since = state.streaks[check.kind], m.step - (state.warned[check.kind] or -math.huge)
  if streak < (check.patience and check.patience(m, o) or o.patience) then return false end
  return since >= o.remind_every or (o.on_warning ~= nil and since >= streak)
end

---@param m table<string, any>
---@param o table
---@param state qhost.MonitorState
---@return qhost.Warning[]
local function examine(m, o, state)
  if m.reward_mean and (not state.best or m.reward_mean > state.best.reward) then
    state.best = { reward = m.reward_mean, step = m.step }
  end
  local warnings = {}
  for _, check in ipairs(checks) do
    local steps = check.shows(m, o, state) and (state.streaks[check.kind] or 0) + 1 or nil
    state.streaks[check.kind] = steps
    if steps and o.warn and is_due(check, m, o, state) then
      state.warned[check.kind] = m.step
      warnings[#warnings + 1] = { kind = check.kind, message = check.message(m, steps, state) }
    end
  end
  state.last_reward = m.reward_mean
  return warnings
end

---@param metrics table<string, any>
---@param values table<string, any>
local function fill_in(metrics, values)
  for name, value in pairs(values) do
    if metrics[name] == nil then metrics[name] = value end
  end
end

---@param context qhost.RunContext
---@return qhost.Callback
return function(context)
  local state = context.run:keep("qhost.monitor", { streaks = {}, warned = {} })
  local o, groups, warnings = options.check("run:monitor", {}, OPTIONS), nil, {}
  local monitor = {}

  function monitor.configure_monitor(opts) o = options.check("run:monitor", opts, OPTIONS) end

  function monitor.sampled(list) groups = list end

  function monitor.step_ending(metrics)
    local batch = not groups and metrics.gradient_shares and internals.sampled_batch(context.policy)
    if batch then groups = samples.regroup(batch) end
    if batch and groups then fill_in(metrics, reward_stats(groups)) end
    fill_in(metrics, samples.measure(groups or {}))
    groups, warnings = nil, examine(readings(metrics), o, state)
    if #warnings > 0 then fill_in(metrics, { warnings = warnings }) end
  end

  function monitor.step_recorded(metrics)
    for _, warning in ipairs(warnings) do
      progress.sayf("warning at step %d: %s", metrics.step, warning.message)
    end
    for _, warning in ipairs(o.on_warning and warnings or {}) do
      o.on_warning(warning, metrics)
    end
  end

  return monitor
end
