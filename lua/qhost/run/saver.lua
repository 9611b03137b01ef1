-- When a run saves: on schedule, on a signal and after an error. What it saves is always a step's boundary.
local attempt = require "qhost.attempt"
local checkpoint = require "qhost.run.checkpoint"
local clock = require("qhost.native.system").clock
local common_settings = require "qhost.common_settings"
local disk = require "qhost.disk"
local fail = require "qhost.fail"
local folder = require "qhost.run.folder"
local internals = require "qhost.model.internals"
local interrupt = require "qhost.native.interrupt"
local moment = require "qhost.run.moment"
local options = require "qhost.options"
local phases = require "qhost.phases"
local plain = require "qhost.run.plain"
local progress = require "qhost.progress"
local ranking = require "qhost.run.ranking"
local rescue = require "qhost.run.rescue"

local saver = {}

local MAX_WAIT = 64 -- steps that a save waits for an accumulating gradient to be used
local HANG_FACTOR = 3 -- a stop gives up on work that takes this many times as long as it ever has

local OPTIONS = {
  save_every = { type = "integer", min = 0, default = 0 },
  keep_checkpoints = common_settings.DECLARED.keep_checkpoints,
  best_by = common_settings.DECLARED.best_by,
}

---The state as packed at the end of a step. It can be saved for as long as the policy's weights haven't changed.
---@class qhost.Boundary
---@field packed table
---@field weights? integer their version

---@class qhost.Saver
---@field on_error? function is called once an error has cut off the loop
---@field wind_up function is called before a signal ends the process
---@field ranking qhost.Ranking
---@field package folder string
---@field package lock qhost.FileLock
---@field package checkpoints qhost.Checkpoints
---@field package policy table
---@field package config table<string, any> the recipe's own table
---@field package baseline table<string, string>
---@field package state qhost.Checkpoint
---@field package awaited qhost.Moment? to restore when the recipe reaches the place where it was saved
---@field package saved_step integer?
---@field package boundary qhost.Boundary? the latest, if no checkpoint has it
---@field package finished { metrics?: table }? a step whose work is done, and its metrics until they are written
---@field package longest table<string, number> seconds, by the kind of work
---@field package work { kind: string, began: number }? what is under way
---@field package due boolean? a scheduled save is waiting
---@field package accumulated integer the steps in a row that left a gradient behind
---@field package step_weights integer? their version when the latest step began
---@field package has_failed boolean? an error has come since then
---@field package is_protecting boolean?
local Saver = {}
Saver.__index = Saver

---The settings that govern saving. They are read afresh each time, so a run may change them.
---@param config table<string, any>
---@return { save_every: integer, keep_checkpoints: integer, best_by?: string }
function saver.options(config)
  local given = {}
  for name in pairs(OPTIONS) do
    given[name] = rawget(config, name) or common_settings.DECLARED[name] and common_settings.get(name) or nil
  end
  return options.check("q.run", given, OPTIONS)
end

---@param parts { folder: string, lock: qhost.FileLock, checkpoints: qhost.Checkpoints, policy: table, config: table<string, any> }
---@return qhost.Saver
function saver.new(parts)
  return setmetatable(parts, Saver) --[[@as qhost.Saver]]
end

---@param self qhost.Saver
local function check_folder(self)
  if folder.is_held(self.folder, self.lock) then return end
  checkpoint.abandon()
  fail("%s was deleted or moved while this job was using it, so the job stops", self.folder)
end

---@param self? qhost.Saver
---@return boolean
local function make_room(self)
  if not (self and folder.is_held(self.folder, self.lock)) then return false end
  checkpoint.settle()
  if self.checkpoints:prune(1) == 0 then return false end
  progress.say "the disk is full, so only the last checkpoint and the best are kept"
  return true
end

---@type { saver?: qhost.Saver }
local latest = setmetatable({}, { __mode = "v" })
disk.make_room = function() return make_room(latest.saver) end

---@param saved qhost.Checkpoint?
---@param stored table<string, any> the config of this start
---@param inputs qhost.Inputs
---@return qhost.Checkpoint state which the run keeps up to date
function Saver:start(saved, stored, inputs)
  self.baseline, self.accumulated, self.longest = moment.baseline(self.config), 0, {}
  latest.saver = self
  self.awaited, self.saved_step = saved and moment.to_resume(saved, stored), saved and saved.step
  local state = saved or { step = 0, once = {}, kept = {} }
  state.config, state.inputs, state.recent = plain.unpack(plain.pack(stored)), inputs, state.recent or {}
  self.state, self.ranking = state, ranking.new(state, self.folder)
  return state
end

---@param self qhost.Saver
local function restore_awaited(self)
  if self.awaited then moment.restore(self.awaited, self.policy, self.config) end
  self.awaited = nil
end

---The recipe is past the run:once of this name.
---@param name string
function Saver:pass(name)
  if self.awaited and self.awaited.once == name then restore_awaited(self) end
end

---@param self qhost.Saver
---@return integer?
local function weights_version(self) return internals.weights_version(self.policy) end

---@param self qhost.Saver
---@param once? string
---@return table
local function pack_state(self, once)
  local state = self.state
  restore_awaited(self)
  state.moment = moment.capture(self.policy, self.config, self.baseline, once)
  local ok, packed = pcall(plain.pack, state)
  if ok then return packed end
  for method, values in pairs { keep = state.kept, once = state.once } do
    for name, value in pairs(values) do
      if not pcall(plain.pack, value) then
        packed = ("run:%s can't save '%s': %s"):format(method, name, packed)
      end
    end
  end
  error(packed, 0)
end

---Sets how long a signal waits for the work that begins now. A save is always waited for.
---@param self qhost.Saver
---@param kind "step"|"between steps"|"once"|"save"
local function begin_work(self, kind)
  local now, last = clock(), self.work
  if last then self.longest[last.kind] = math.max(self.longest[last.kind] or 0, now - last.began) end
  self.work = { kind = kind, began = now }
  interrupt.allow(kind == "save" and math.huge or HANG_FACTOR * (self.longest[kind] or 0))
end

---@param self qhost.Saver
local function tidy(self)
  if not self.ranking.lacks_metric then
    self.checkpoints:prune(saver.options(self.config).keep_checkpoints)
  end
  self.ranking:publish(self.checkpoints:leader())
end

---@param self qhost.Saver
---@param body function
local function as_saving(self, body)
  check_folder(self)
  local kind, stop_timing = self.work and self.work.kind, phases.start "checkpoint"
  begin_work(self, "save")
  body()
  begin_work(self, kind ~= "save" and kind or "between steps")
  stop_timing()
end

---Waits until the latest save is durable.
function Saver:settle() as_saving(self, checkpoint.settle) end

---@param self qhost.Saver
---@param packed table
---@param score? number
local function write(self, packed, score)
  as_saving(self, function()
    self.boundary = { packed = packed, weights = weights_version(self) }
    checkpoint.settle()
    self.boundary = nil -- after a failure from here on, the rescue would only fail again
    folder.sync_logs(self.folder)
    self.checkpoints:begin_save(self.policy, packed, score, function()
      self.saved_step = packed.step
      tidy(self)
    end)
  end)
end

---Saves a checkpoint that may become the best. Those that a signal or an error brings can't, since a run that
---was stopped must roll back to the same place as one that wasn't.
---@param once? string the run:once that has just ended
function Saver:save_ranked(once)
  local score = self.ranking:take_score()
  self.due = nil
  write(self, pack_state(self, once), score)
end

---Saves the loop's last step, which may become the best if it was evaluated.
function Saver:save_last()
  self:settle()
  local is_evaluated = ranking.is_evaluation(self.state.ranked_by) and (self.state.recent or {})[1]
  if is_evaluated and self.saved_step ~= self.state.step then self:save_ranked() end
  self:save_if_new()
end

---A signal in the last step leaves it unevaluated. This lets it compete when the run is resumed.
---@param measure fun(): table
function Saver:rank_last(measure)
  if not ranking.is_evaluation(self.state.ranked_by) or self.checkpoints:is_last_scored() then return end
  if self.ranking:add({ eval = measure() }, saver.options(self.config).best_by) then self:save_ranked() end
end

---Returns once the steps that are done are durable.
function Saver:save_if_new()
  self:settle()
  if self.saved_step == self.state.step then return tidy(self) end -- in case a kill cut off the last pruning
  write(self, pack_state(self))
  self:settle()
end

---A checkpoint has no gradient, so it waits while a recipe adds one up over several steps.
---@param self qhost.Saver
---@return boolean
local function is_safe_point(self) return self.accumulated == 0 or self.accumulated > MAX_WAIT end

function Saver:begin_step()
  check_folder(self)
  folder.drop_summary(self.folder)
  begin_work(self, "step")
  self.step_weights, self.has_failed = weights_version(self), nil
end

---Whether an error cut off the latest step before it had touched the policy, so that the REPL can repeat it.
---@return boolean
function Saver:is_step_void()
  return self.has_failed == true
    and not internals.has_gradient(self.policy)
    and self.step_weights == weights_version(self)
end

---The step's own work is done. From here on it is saved, whatever its callbacks, evaluation or logs run into.
---@param metrics table<string, any>
function Saver:finish_step(metrics)
  check_folder(self)
  self.finished = { metrics = metrics }
  begin_work(self, "between steps")
end

---Adds the finished step to metrics.jsonl, unless it is there.
function Saver:record_step()
  local metrics = self.finished and self.finished.metrics
  if not metrics then return end
  check_folder(self)
  self.finished.metrics = nil
  folder.append_metrics(self.folder, metrics)
end

---@param metrics table<string, any>
function Saver:end_step(metrics)
  local o = saver.options(self.config)
  local evaluated = self.ranking:add(metrics, o.best_by)
  if evaluated and o.save_every > 0 then -- a new best is saved whatever the schedule says
    local leader = self.checkpoints:leader()
    self.due = self.due
      or not (leader and leader.ranked_by == self.state.ranked_by and leader.score >= evaluated)
  end
  self.accumulated = internals.has_gradient(self.policy) and self.accumulated + 1 or 0
  self.due = self.due or (o.save_every > 0 and self.state.step % o.save_every == 0)
  self.finished = nil
  if not is_safe_point(self) then return end
  if self.due then return self:save_ranked() end
  local ok, packed = attempt(pack_state, self) -- kept state need only be plain when it is saved
  self.boundary = ok and { packed = packed, weights = weights_version(self) } or nil
  checkpoint.poll()
end

---@return integer? step
function Saver:roll_back()
  local best, sampler = self.checkpoints:best(), internals.sampler(self.policy) or {}
  if not best then return nil end
  local calls = sampler.calls -- or the samples that led away from it would be drawn again
  self.policy:load_state(best.path)
  sampler.calls, self.saved_step, self.state.recent = calls, nil, {}
  progress.sayf("rolled back to the checkpoint of step %d", best.step)
  return best.step
end

---If a signal has come, saves, calls `wind_up`, and ends the process.
---@param wind_up? function
function Saver:stop_if_asked(wind_up)
  local signal = interrupt.pending_stop()
  if not signal or not is_safe_point(self) then return end
  self:save_if_new()
  if wind_up then wind_up() end
  local message = "qhost: %s: stopped after step %d, which is saved; the same command goes on from there"
  progress.sayf(message, signal, self.state.step)
  interrupt.defer_stops(false)
end

---@param self qhost.Saver
local function save_last_good_step(self)
  local settled, problem = pcall(self.settle, self)
  if not settled then progress.say("qhost: " .. tostring(problem)) end
  if self.finished and not internals.has_gradient(self.policy) then
    pcall(self.record_step, self)
    self.boundary = { packed = pack_state(self), weights = weights_version(self) }
  end
  self.finished = nil
  local boundary = self.boundary
  if boundary and boundary.weights and boundary.weights == weights_version(self) then
    write(self, boundary.packed)
    self:settle()
    progress.sayf("step %d is saved; the same command goes on from there", self.saved_step)
  elseif self.saved_step then
    progress.sayf("the same command goes on from the checkpoint of step %d", self.saved_step)
  end
end

---@param self qhost.Saver
---@return boolean is_held false if the folder is no longer this job's to write to
local function rescue_steps(self)
  if not pcall(check_folder, self) then return false end
  local ok, problem = pcall(save_last_good_step, self)
  if not ok then progress.say("qhost: " .. tostring(problem)) end
  return true
end

---@param self qhost.Saver
local function stop_protecting(self)
  self.is_protecting = nil
  rescue.watch(self, nil)
  interrupt.defer_stops(false)
end

---@param self qhost.Saver
local function after_error(self)
  self.has_failed = true
  local is_held = rescue_steps(self)
  stop_protecting(self)
  if is_held and self.on_error then self.on_error() end
end

---Runs from a hook when a signal has waited too long for a safe point. The process then ends.
local function give_up()
  local self = latest.saver
  progress.sayf("qhost: %s: giving up on the work under way", interrupt.pending_stop())
  if self and rescue_steps(self) then self.wind_up() end
end

---From here on, signals wait for a safe point, and an error saves the last good step.
---@param last integer the loop's last step. If the checkpoint is later, it belongs to a later loop
function Saver:enter_loop(last)
  if last >= self.state.step then restore_awaited(self) end
  self.is_protecting, latest.saver = true, self
  rescue.watch(self, after_error)
  interrupt.defer_stops(true, give_up)
end

function Saver:leave_loop()
  self:settle()
  self.work = nil
  stop_protecting(self)
end

---Does work that ends in a checkpoint, and only then acts on a signal.
---@param work function
function Saver:protect(work)
  local was_protecting = self.is_protecting
  self:enter_loop(math.huge)
  begin_work(self, "once")
  work()
  if was_protecting then return end
  self:stop_if_asked()
  self:leave_loop()
end

return saver
