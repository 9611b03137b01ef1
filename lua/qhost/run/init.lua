-- A run: the loop over its steps, and when it saves, resumes and stops.
local callbacks = require "qhost.run.callbacks"
local checkpoint = require "qhost.run.checkpoint"
local clock = require("qhost.native.system").clock
local common_settings = require "qhost.common_settings"
local epochs = require "qhost.run.epochs"
local fail = require "qhost.fail"
local folder = require "qhost.run.folder"
local groups = require "qhost.rl.groups"
local inspect = require "qhost.inspect"
local interrupt = require "qhost.native.interrupt"
local json = require "qhost.json"
local options = require "qhost.options"
local plain = require "qhost.run.plain"
local progress = require "qhost.progress"
local ranking = require "qhost.run.ranking"
local ranks = require "qhost.ranks"
local saver = require "qhost.run.saver"
local scheduled = require "qhost.run.scheduled"
local settings = require "qhost.run.settings"
local stream = require "qhost.data.stream"

local run = {}

---@class qhost.Run
---@field package policy table
---@field package folder string
---@field package lock qhost.FileLock
---@field package state qhost.Checkpoint
---@field package saver qhost.Saver
---@field package callbacks qhost.Callbacks
---@field package scheduled qhost.Scheduled
---@field package config table<string, any> the recipe's own table
---@field package epochs qhost.Epochs?
---@field package evaluation { measure: (fun(): table), before: table, latest?: table }?
---@field package stopping boolean?
---@field package exported_step integer?
---@field package current { metrics: table<string, any>, started: number }? the step under way
local Run = {}
Run.__index = Run

---Takes the policy back to the latest checkpoint, if there is one. A refusal leaves the folder as it is.
---@param out string
---@param checkpoints qhost.Checkpoints
---@param policy table
---@param config table<string, any>
---@param inputs qhost.Inputs
---@return qhost.Checkpoint?
local function resume(out, checkpoints, policy, config, inputs)
  local saved, path = checkpoints:latest()
  if saved then
    settings.compare(out, saved, config, inputs)
    policy:load_state(path)
    checkpoints:set_damaged_aside()
    progress.sayf("resuming %s after step %d", out, saved.step)
  elseif folder.has_adapter(out) then
    folder.refuse("%s holds a trained adapter, and no checkpoint to go on from", out)
  else
    folder.set_logs_aside(out)
  end
  checkpoints:clear_draft()
  folder.clear_drafts(out)
  folder.rewind_metrics(out, saved and saved.step or 0)
  return saved
end

---@class qhost.RunOptions
---@field examples? any[] for run:batch. With them, the setting `epochs` decides `steps`
---@field batch_size? integer the examples that a step takes

local OPTIONS =
  { examples = { type = "table|userdata" }, batch_size = { type = "integer", min = 1, default = 1 } }

---Opens the folder `config.out`. If it has a checkpoint, the policy goes back to it.
---@param policy table
---@param config table<string, any> `out`, `save_every`, and whatever else describes the run
---@param opts? qhost.RunOptions
---@return qhost.Run
function run.open(policy, config, opts)
  if type(policy) ~= "table" or type(config) ~= "table" then
    error("q.run: expected a policy and a config", 2)
  end
  local o = options.check("q.run", opts, OPTIONS)
  if o.examples then epochs.fit_steps(config, #o.examples / o.batch_size) end
  settings.take_adapter_shape(policy, config)
  local stored = settings.storable(config)
  local out = options.check("q.run", { out = stored.out }, { out = { type = "string", required = true } }).out
  if out == "" then fail "q.run: out= is empty" end
  saver.options(config)

  local self = setmetatable({ policy = policy, config = config, folder = out, lock = folder.claim(out) }, Run)
  local checkpoints, inputs = checkpoint.open(out .. "/checkpoints"), settings.inputs(policy, stored)
  local saved = resume(out, checkpoints, policy, config, inputs)
  if saved and not saved.inputs and stream.of(o.examples) then
    progress.say(
      "warning: this run, of format 1, read its data whole. If any example is over max_length, streaming"
        .. " changes the order and the held-out split; stream_mib=inf keeps them"
    )
  end
  folder.describe(out, stored)
  self.saver =
    saver.new { folder = out, lock = self.lock, checkpoints = checkpoints, policy = policy, config = config }
  self.state = self.saver:start(saved, stored, inputs)
  self.scheduled = scheduled.new(self, config)
  self.epochs = o.examples and epochs.new(self, config, o.examples, o.batch_size, self.state.step)
  self.callbacks = callbacks.start {
    run = self,
    policy = policy,
    folder = out,
    config = config,
    resumed_after = self.state.step,
  }
  self.saver.on_error = function() self.callbacks:call "failed" end
  self.saver.wind_up = function() self.callbacks:call "finished" end
  if ranks.size > 1 then progress.say(ranks.describe()) end
  return self
end

-- These three are for `qhost attach`. They aren't methods, so that they stay out of the recipes' API.

---@param self qhost.Run
---@return table<table, true> objects that run:keep was given
function run.kept_objects(self)
  local kept = {}
  for _, object in pairs(self.state.kept) do
    kept[object] = true
  end
  return kept
end

---Whether the recipe reads a setting through run:value. Before the first step, any that parses as a schedule counts.
---@param self qhost.Run
---@param name string
---@return boolean
function run.is_scheduled(self, name)
  return self.scheduled:was_read(name) or (self.state.step == 0 and pcall(self.value, self, name))
end

---@param self qhost.Run
function run.save_if_new(self) self.saver:save_if_new() end

---Ends the loop over the steps before the next one.
function Run:stop() self.stopping = true end

---Saves a checkpoint of the steps that are done.
function Run:save()
  if self.current then error("save: call it between steps", 2) end
  self.saver:save_ranked()
  self.saver:settle()
end

---Takes the policy and its optimizer back to the best checkpoint. The steps, the data and the samples go on.
---@return integer? step that of the checkpoint, or nil if there is none
function Run:roll_back()
  self.exported_step = nil
  if self.evaluation then self.evaluation.latest = nil end
  return self.saver:roll_back()
end

---Has the checkpoints hold the plain data in `object`, which is restored now if the run is resuming.
---@generic T: table
---@param name string
---@param object T
---@return T object
function Run:keep(name, object)
  if type(name) ~= "string" or type(object) ~= "table" then error("keep: expected a name and a table", 2) end
  local saved = self.state.kept[name]
  if saved and saved ~= object then plain.restore(object, saved) end
  self.state.kept[name] = object
  return object
end

---Calls `work` and saves a checkpoint, unless an earlier start of this run did. Returns its result either way.
---@generic T
---@param name string
---@param work fun(): T
---@return T
function Run:once(name, work)
  if self.current then error("once: call it outside the loop over the steps", 2) end
  if not self.state.once[name] then
    progress.say(name)
    self.saver:protect(function()
      self.state.once[name] = { result = work() }
      self.saver:save_ranked(name)
    end)
  end
  self.saver:pass(name)
  return self.state.once[name].result
end

---@param self qhost.Run
---@return integer
local function eval_every(self)
  local given = { eval_every = rawget(self.config, "eval_every") or nil }
  return options.check("q.run", given, { eval_every = { type = "integer", min = 0, default = 0 } }).eval_every
end

---The next examples of endless epochs, each in a new order. Once `epochs` are used up, the run ends.
---@param count? integer by default q.run's batch_size
---@return any[]
function Run:batch(count)
  if not self.epochs then
    error("batch: give q.run the examples, as in { examples = train, batch_size = 8 }", 2)
  end
  return self.epochs:take(count)
end

---@param self qhost.Run
---@param first table the first evaluation
local function choose_ranking(self, first)
  self.saver.ranking.prefers_evaluation = eval_every(self) > 0 and ranking.has_headline(first)
end

---Calls `measure` now, every `eval_every` steps and in run:finish. Its results are the metrics eval/NAME.
---@param measure fun(): table<string, number> `greedy`, `reward_mean` or `loss` picks the best checkpoint
function Run:evaluate(measure)
  if type(measure) ~= "function" then error("evaluate: expected a function", 2) end
  local before = self:once("first evaluation", function()
    local result = measure()
    choose_ranking(self, result)
    self.saver.ranking:add_first(result, saver.options(self.config).best_by)
    return result
  end)
  choose_ranking(self, before) -- on a resume too
  json.write(self.folder .. "/first_evaluation.json", before)
  self.evaluation = { measure = measure, before = before, latest = self.state.step == 0 and before or nil }
end

---The setting `name` at this step or, between steps, at the next.
---@param name string
---@return number
function Run:value(name) return self.scheduled:value(name, self.state.step + 1, self.current ~= nil) end

---Has `callback` follow the run, after the report, TensorBoard and the monitor.
---@param callback qhost.Callback
function Run:add_callback(callback) self.callbacks:add(callback) end

---Sets the collapse monitor's hook and limits.
---@param opts qhost.MonitorOptions
function Run:monitor(opts) self.callbacks:call("configure_monitor", opts) end

---Adds the fields of each table to this step's line of metrics.jsonl.
---@param ... table<string, any>
function Run:log(...)
  if not self.current then error("log: call it inside `for step in run:steps(n)`", 2) end
  for index = 1, select("#", ...) do
    local values = select(index, ...)
    if type(values) ~= "table" then error(("log: argument %d is not a table of metrics"):format(index), 2) end
    for name, value in pairs(values) do
      self.current.metrics[name] = value
    end
    local sampled = groups.described_by(values)
    if sampled then self.callbacks:call("sampled", sampled) end
  end
end

---Evaluates, if this step is due to. That time isn't among the step's `seconds`.
---@param self qhost.Run
---@param metrics table<string, any>
local function evaluate_if_due(self, metrics)
  local evaluation, began = self.evaluation, clock()
  if not evaluation then return end
  evaluation.latest = nil
  choose_ranking(self, evaluation.before)
  if eval_every(self) == 0 or metrics.step % eval_every(self) ~= 0 then return end
  evaluation.latest = evaluation.measure()
  metrics.eval = evaluation.latest
  if type(metrics.phase_seconds) == "table" then metrics.phase_seconds.evaluation = clock() - began end
end

---@param self qhost.Run
---@param last integer
---@return boolean
local function has_more(self, last)
  return self.state.step < last and not self.stopping and not (self.epochs and self.epochs:is_over())
end

---The metrics that rank the step's checkpoint. If evaluations rank, the last step gets one even when none is due.
---That extra evaluation isn't logged, so a run that is continued has the same metrics as an unbroken one.
---@param self qhost.Run
---@param metrics table<string, any>
---@param last? integer the loop's last step
---@return table<string, any>
local function for_ranking(self, metrics, last)
  local evaluation = self.evaluation
  local competes = evaluation and ranking.is_evaluation(self.state.ranked_by) and not interrupt.pending_stop()
  if not (evaluation and competes) or evaluation.latest or (last and has_more(self, last)) then
    return metrics
  end
  evaluation.latest = evaluation.measure()
  local ranked = json.copy(metrics)
  ranked.eval = evaluation.latest
  return ranked
end

---Records the step under way, if there is one.
---@param self qhost.Run
---@param last? integer the loop's last step; nil once the loop is over
local function end_step(self, last)
  if self.current and self.saver:is_step_void() then self.current = nil end
  local current = self.current
  if not current then return end
  local metrics = current.metrics
  self.current, self.state.step = nil, self.state.step + 1
  metrics.step, metrics.seconds = self.state.step, clock() - current.started
  metrics.tokens_per_s = metrics.tokens_per_s or (metrics.tokens or 0) / metrics.seconds
  self.saver:finish_step(metrics)
  self.scheduled:end_step(metrics)
  metrics.epoch = metrics.epoch or self.epochs and self.epochs:done()
  self.callbacks:call("step_ending", metrics)
  evaluate_if_due(self, metrics)
  self.saver:record_step()
  self.callbacks:call("step_recorded", metrics)
  groups.forget_described()
  self.saver:end_step(for_ranking(self, metrics, last))
  common_settings.name_unused()
end

---Saves the last step as a checkpoint, and as adapter/.
---@param self qhost.Run
local function export(self)
  self.saver:save_last()
  if self.exported_step ~= self.state.step then folder.export_adapter(self.folder, self.policy) end
  self.exported_step = self.state.step
end

---Iterates over the steps up to `last` that aren't done yet.
---@param last integer
---@return fun(): integer?
function Run:steps(last)
  options.check("run:steps", { steps = last }, { steps = { type = "integer", min = 0, required = true } })
  local wind_up = self.saver.wind_up
  return function()
    self.saver:enter_loop(last)
    end_step(self, last)
    self.saver:stop_if_asked(wind_up)
    self.callbacks:call("between_steps", self.state.step, last)
    self.saver:stop_if_asked(wind_up)
    if has_more(self, last) then
      self.saver:begin_step()
      self.callbacks:call "step_beginning"
      self.current = { metrics = {}, started = clock() }
      return self.state.step + 1
    end
    export(self)
    wind_up()
    self.saver:leave_loop()
    return nil
  end
end

---Ends the run, also after a `break`: writes summary.json, and prints `before` beside `after`.
---After run:evaluate, those two are filled in.
---@param summary? { before?: table<string, any>, after?: table<string, any>, [string]: any }
function Run:finish(summary)
  local evaluation = self.evaluation
  summary = summary or evaluation and {}
  if type(summary) ~= "table" then
    error("finish: expected a table, such as { before = ..., after = ... }", 2)
  end
  end_step(self)
  export(self)
  summary = settings.storable(summary)
  if evaluation then
    local function latest()
      evaluation.latest = evaluation.latest or evaluation.measure()
      return evaluation.latest
    end
    if not evaluation.latest then self.saver:rank_last(latest) end
    summary.before = summary.before or evaluation.before
    summary.after = summary.after or latest()
  end
  summary.steps = self.state.step
  self.saver:settle()
  json.write(self.folder .. "/summary.json", summary)
  folder.sync_logs(self.folder)
  self.callbacks:call "finished"
  if type(summary.before) == "table" and type(summary.after) == "table" then
    print(("%-18s %10s %10s"):format("held-out", "before", "after"))
    for _, name in ipairs(json.keys(summary.after)) do
      local before, after = summary.before[name], summary.after[name]
      if type(before) == "number" and type(after) == "number" then
        print(("%-18s %10.4f %10.4f"):format(inspect.plain(name), before, after))
      end
    end
  end
  self.saver.ranking:announce()
  progress.sayf("the adapter is in %s/adapter", self.folder)
  self.saver:leave_loop()
end

return run
