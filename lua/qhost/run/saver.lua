-- When a run saves: on schedule, on a signal and after an error. What it saves is always a step's boundary.
local attempt = require "qhost.attempt"
local common_settings = require "qhost.common_settings"
local folder = require "qhost.run.folder"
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

local OPTIONS = {
  save_every = { type = "integer", min = 0, default = 0 },
  keep_checkpoints = common_settings.DECLARED.keep_checkpoints,
  best_by = common_settings.DECLARED.best_by,
}

---A packed state, which stays good for as long as the policy's weights are the same.
---@class qhost.Boundary
---@field packed table
---@field weights? integer their version

---@class qhost.Saver
---@field on_error? function is called once an error has cut off the loop
---@field ranking qhost.Ranking
---@field package folder string
---@field package checkpoints qhost.Checkpoints
---@field package policy table
---@field package config table<string, any> the recipe's own table
---@field package baseline table<string, string>
---@field package state qhost.Checkpoint
---@field package awaited qhost.Moment? from the checkpoint, until the recipe comes to it
---@field package saved_step integer?
---@field package boundary qhost.Boundary? the latest, if no checkpoint has it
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

---@param parts { folder: string, checkpoints: qhost.Checkpoints, policy: table, config: table<string, any> }
---@return qhost.Saver
function saver.new(parts)
  return setmetatable(parts, Saver) --[[@as qhost.Saver]]
end

---@param saved qhost.Checkpoint?
---@param stored table<string, any> the config of this start
---@param inputs qhost.Inputs
---@return qhost.Checkpoint state which the run keeps up to date
function Saver:start(saved, stored, inputs)
  self.baseline, self.accumulated = moment.baseline(self.config), 0
  self.awaited, self.saved_step = saved and moment.to_resume(saved, stored), saved and saved.step
  local state = saved or { step = 0, once = {}, kept = {} }
  state.config, state.inputs, state.recent = plain.unpack(plain.pack(stored)), inputs, state.recent or {}
  self.state, self.ranking = state, ranking.new(state, self.folder)
  return state
end

---@param self qhost.Saver
local function catch_up(self)
  if self.awaited then moment.restore(self.awaited, self.policy, self.config) end
  self.awaited = nil
end

---The recipe is past the run:once of this name.
---@param name string
function Saver:pass(name)
  if self.awaited and self.awaited.once == name then catch_up(self) end
end

---@param self qhost.Saver
---@return integer?
local function weights_version(self) return self.policy._handle and self.policy._handle:version() end

---@param self qhost.Saver
---@param once? string
---@return table
local function pack_state(self, once)
  local state = self.state
  catch_up(self)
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

---@param self qhost.Saver
---@param packed table
---@param score? number
local function write(self, packed, score)
  self.boundary = nil -- after a failure here, the rescue would only fail again
  local stop_timing = phases.start "checkpoint"
  folder.sync_logs(self.folder)
  self.checkpoints:save(self.policy, packed, score)
  self.saved_step = packed.step
  if not self.ranking.is_blind then self.checkpoints:prune(saver.options(self.config).keep_checkpoints) end
  self.ranking:publish(self.checkpoints:leader())
  stop_timing()
end

---Saves a checkpoint that may become the best. Those that a signal or an error brings can't, since a run that
---was stopped must roll back to the same place as one that wasn't.
---@param once? string the run:once that has just ended
function Saver:save_ranked(once)
  local score = self.ranking:take_score()
  self.due = nil
  write(self, pack_state(self, once), score)
end

function Saver:save_if_new()
  if self.saved_step ~= self.state.step then write(self, pack_state(self)) end
end

---A checkpoint has no gradient, so it waits while a recipe adds one up over several steps.
---@param self qhost.Saver
---@return boolean
local function is_safe_point(self) return self.accumulated == 0 or self.accumulated > MAX_WAIT end

function Saver:begin_step()
  self.step_weights, self.has_failed = weights_version(self), nil
end

---Whether an error cut off the latest step before it had touched the policy, so that the REPL can repeat it.
---@return boolean
function Saver:is_step_void()
  return self.has_failed == true
    and not self.policy._has_gradient
    and self.step_weights == weights_version(self)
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
  self.accumulated = self.policy._has_gradient and self.accumulated + 1 or 0
  self.due = self.due or (o.save_every > 0 and self.state.step % o.save_every == 0)
  if not is_safe_point(self) then return end
  if self.due then return self:save_ranked() end
  local ok, packed = attempt(pack_state, self) -- kept state need only be plain when it is saved
  self.boundary = ok and { packed = packed, weights = weights_version(self) } or nil
end

---@return integer? step
function Saver:roll_back()
  local best, sampler = self.checkpoints:best(), self.policy._sampler or {}
  if not best then return nil end
  local calls = sampler.calls -- or the samples that led away from it would be drawn again
  self.policy:load_state(best.path)
  sampler.calls, self.saved_step, self.state.recent = calls, nil, {}
  progress.say(("rolled back to the checkpoint of step %d"):format(best.step))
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
  progress.say(message:format(signal, self.state.step))
  interrupt.defer_stops(false)
end

---@param self qhost.Saver
local function save_last_good_step(self)
  local boundary = self.boundary
  if boundary and boundary.weights and boundary.weights == weights_version(self) then
    write(self, boundary.packed)
    progress.say(("step %d is saved; the same command goes on from there"):format(self.saved_step))
  elseif self.saved_step then
    progress.say(("the same command goes on from the checkpoint of step %d"):format(self.saved_step))
  end
end

---@param self qhost.Saver
local function after_error(self)
  self.has_failed = true
  local ok, problem = pcall(save_last_good_step, self)
  if not ok then progress.say("qhost: " .. tostring(problem)) end
  self:leave_loop()
  if self.on_error then self.on_error() end
end

---From here on, signals wait for a safe point, and an error saves the last good step.
---@param last integer the loop's last step: one that ends before the checkpoint didn't make it
function Saver:enter_loop(last)
  if last >= self.state.step then catch_up(self) end
  self.is_protecting = true
  rescue.watch(self, after_error)
  interrupt.defer_stops(true)
end

function Saver:leave_loop()
  self.is_protecting = nil
  rescue.watch(self, nil)
  interrupt.defer_stops(false)
end

---Does work that ends in a checkpoint, and only then acts on a signal.
---@param work function
function Saver:protect(work)
  local was_protecting = self.is_protecting
  self:enter_loop(math.huge)
  work()
  if was_protecting then return end
  self:stop_if_asked()
  self:leave_loop()
end

return saver
