-- A run's folder: metrics, checkpoints, the final adapter, and resuming.
local checkpoint = require "qhost.run.checkpoint"
local clock = require("qhost.native.system").clock
local companions = require "qhost.run.companions"
local files = require "qhost.files"
local json = require "qhost.json"
local launch = require "qhost.launch"
local options = require "qhost.options"
local progress = require "qhost.progress"
local scheduled = require "qhost.run.scheduled"

local run = {}

local MARKER = "run.json"
local RECIPE_COPY = "recipe.lua"
local OUTPUTS =
  { "adapter", "adapter.partial", "checkpoints", "config.json", "metrics.jsonl", "summary.json", RECIPE_COPY }

---Settings that may always change between the starts of a run, and those that never may.
local FREE = { out = true, steps = true, save_every = true }
local FIXED = {
  model = true,
  quantize = true,
  shared_outer = true,
  rank = true,
  alpha = true,
  targets = true,
  seed = true,
  data = true,
  chat = true,
  max_length = true,
  held_out = true,
}

local SHOWN_LIVE = { "reward_mean", "loss", "entropy" }

---@class qhost.Run
---@field package policy table
---@field package folder string
---@field package save_every integer
---@field package state qhost.Checkpoint
---@field package tell fun(hook: string, ...: any) the companions
---@field package scheduled qhost.Scheduled
---@field package stopping boolean?
---@field package saved_step integer?
---@field package exported_step integer?
---@field package current { metrics: table<string, any>, started: number, bar: qhost.Progress }? the step under way
local Run = {}
Run.__index = Run

---@param message string
---@param ... any
local function refuse(message, ...) error(message:format(...) .. "; give another out=", 0) end

---Makes `folder` a run of this recipe, unless that would overwrite something else.
---@param folder string
local function claim(folder)
  local marker, recipe = folder .. "/" .. MARKER, (launch.recipe or ""):match("[^/]*$")
  if files.exists(marker) then
    local ok, found = pcall(json.read, marker)
    if not ok or type(found) ~= "table" or found.format ~= "qhost.run" then
      refuse("%s is not qhost's", marker)
    end
    if found.recipe ~= recipe and recipe ~= RECIPE_COPY then
      refuse("%s holds a run of '%s'", folder, found.recipe)
    end
    return
  end
  for _, name in ipairs(OUTPUTS) do
    if files.exists(folder .. "/" .. name) then
      refuse("%s is not a run's folder, and has its own %s", folder, name)
    end
  end
  files.make_folder(folder)
  json.write(marker, { format = "qhost.run", recipe = recipe })
end

---The settings as they can be stored: a function, say, is only named.
---@param config table<string, any>
---@return table<string, any>
local function storable(config)
  local copy = json.object()
  for key, value in pairs(config) do
    copy[key] = pcall(json.encode, value) and value or value and ("a " .. type(value))
  end
  return copy
end

---Refuses to resume under settings that describe another run, and remarks on other changes.
---@param folder string
---@param saved qhost.Checkpoint
---@param config table<string, any>
local function compare_settings(folder, saved, config)
  local nothing_left = type(config.steps) == "number" and saved.step >= config.steps
  for _, key in ipairs(json.keys(config)) do
    local before, now = json.encode(saved.config[key]), json.encode(config[key])
    if before ~= now and not FREE[key] then
      if FIXED[key] or (nothing_left and saved.config[key] ~= nil) then
        refuse("%s holds a run with %s=%s, not %s", folder, key, before, now)
      end
      progress.say(("%s was %s, and is %s from here on"):format(key, before, now))
    end
  end
end

---Drops the lines of steps that came after the checkpoint, since they will run again.
---@param path string
---@param last_step integer
local function rewind_metrics(path, last_step)
  local text, lines = files.exists(path) and files.read(path) or "", {}
  for line in text:gmatch("[^\n]*\n") do
    local ok, metrics = pcall(json.decode, line)
    local step = ok and type(metrics) == "table" and metrics.step
    if type(step) == "number" and step <= last_step then lines[#lines + 1] = line end
  end
  files.write(path, table.concat(lines))
end

---Opens the folder `config.out`. If it has a checkpoint, the policy goes back to it.
---@param policy table
---@param config table<string, any> `out`, `save_every`, and whatever else describes the run
---@return qhost.Run
function run.open(policy, config)
  if type(policy) ~= "table" or type(config) ~= "table" then
    error("q.run: expected a policy and a config", 2)
  end
  local live_config = config
  config = storable(config)
  local o = options.check("q.run", { out = config.out, save_every = config.save_every or nil }, {
    out = { type = "string", required = true },
    save_every = { type = "integer", min = 0, default = 0 },
  })
  if o.out == "" then error("q.run: out= is empty", 0) end
  claim(o.out)
  local saved, path = checkpoint.latest(o.out .. "/checkpoints")
  if saved then
    compare_settings(o.out, saved, config)
    policy:load_state(path)
    progress.say(("resuming %s after step %d"):format(o.out, saved.step))
  elseif files.exists(o.out .. "/adapter") then
    refuse("%s holds a trained adapter, and no checkpoint to go on from", o.out)
  end
  local state = saved or { step = 0, once = {}, kept = {} }
  state.config = config
  rewind_metrics(o.out .. "/metrics.jsonl", state.step)
  json.write(o.out .. "/config.json", config)
  if launch.recipe then files.write(o.out .. "/" .. RECIPE_COPY, files.read(launch.recipe)) end
  local self = { policy = policy, folder = o.out, save_every = o.save_every, state = state }
  self.saved_step = saved and saved.step
  setmetatable(self, Run)
  self.scheduled = scheduled.new(self, live_config)
  self.tell = companions.start {
    run = self,
    policy = policy,
    folder = o.out,
    config = live_config,
    resumed_after = state.step,
  }
  return self
end

---@param self qhost.Run
local function save(self)
  checkpoint.save(self.folder .. "/checkpoints", self.policy, self.state)
  self.saved_step = self.state.step
end

---Ends the loop over the steps before the next one.
function Run:stop() self.stopping = true end

---Saves a checkpoint of the steps that are done.
function Run:save()
  if self.current then error("save: call it between steps", 2) end
  save(self)
end

---Has the checkpoints hold the plain data in `object`, which is restored now if the run is resuming.
---@generic T: table
---@param name string
---@param object T
---@return T object
function Run:keep(name, object)
  if type(name) ~= "string" or type(object) ~= "table" then error("keep: expected a name and a table", 2) end
  local saved = self.state.kept[name]
  if saved and saved ~= object then
    for key in pairs(object) do
      object[key] = nil
    end
    for key, value in pairs(saved) do
      object[key] = value
    end
  end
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
    self.state.once[name] = { result = work() }
    save(self)
  end
  return self.state.once[name].result
end

---The setting `name` at this step or, between steps, at the next.
---@param name string
---@return number
function Run:value(name) return self.scheduled:value(name, self.state.step + 1, self.current ~= nil) end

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
    self.tell("logged", values)
  end
end

---@param path string
---@param line string
local function append(path, line)
  local file, problem = io.open(path, "ab")
  if not file then error("can't write " .. tostring(problem), 0) end
  local written, write_problem = file:write(line, "\n")
  local closed, close_problem = file:close()
  if not (written and closed) then
    error(("can't write %s: %s"):format(path, write_problem or close_problem), 0)
  end
end

---Records the step under way, if there is one.
---@param self qhost.Run
local function end_step(self)
  local current = self.current
  if not current then return end
  local metrics, shown = current.metrics, {}
  self.current, self.state.step = nil, self.state.step + 1
  metrics.step, metrics.seconds = self.state.step, clock() - current.started
  metrics.tokens_per_s = metrics.tokens_per_s or (metrics.tokens or 0) / metrics.seconds
  self.scheduled:end_step(metrics)
  self.tell("step_ending", metrics)
  append(self.folder .. "/metrics.jsonl", json.encode(metrics))
  for _, name in ipairs(SHOWN_LIVE) do
    if type(metrics[name]) == "number" then shown[#shown + 1] = ("%s %.4g"):format(name, metrics[name]) end
  end
  current.bar:update(self.state.step, table.concat(shown, "  "))
  self.tell("step_recorded", metrics)
  if self.save_every > 0 and self.state.step % self.save_every == 0 then save(self) end
end

---Saves the last step as a checkpoint, and as adapter/, which is never left half written.
---@param self qhost.Run
local function export(self)
  if self.saved_step ~= self.state.step then save(self) end
  if self.exported_step == self.state.step then return end
  local draft, final = self.folder .. "/adapter.partial", self.folder .. "/adapter"
  files.remove(draft)
  self.policy:save(draft)
  files.remove(final)
  files.rename(draft, final)
  self.exported_step = self.state.step
end

---Iterates over the steps up to `last` that aren't done yet.
---@param last integer
---@return fun(): integer?
function Run:steps(last)
  options.check("run:steps", { steps = last }, { steps = { type = "integer", min = 0, required = true } })
  local bar = progress.new("training", last)
  return function()
    end_step(self)
    self.tell("between_steps", self.state.step, last)
    if self.state.step < last and not self.stopping then
      self.current = { metrics = {}, started = clock(), bar = bar }
      return self.state.step + 1
    end
    bar:finish()
    export(self)
    self.tell "finished"
    return nil
  end
end

---Ends the run, also after a `break`: writes summary.json, and prints `before` beside `after`.
---@param summary { before?: table<string, any>, after?: table<string, any>, [string]: any }
function Run:finish(summary)
  if type(summary) ~= "table" then
    error("finish: expected a table, such as { before = ..., after = ... }", 2)
  end
  local bar = self.current and self.current.bar
  end_step(self)
  if bar then bar:finish() end
  export(self)
  summary = storable(summary)
  summary.steps = self.state.step
  json.write(self.folder .. "/summary.json", summary)
  self.tell "finished"
  if type(summary.before) == "table" and type(summary.after) == "table" then
    print(("%-14s %10s %10s"):format("held-out", "before", "after"))
    for _, name in ipairs(json.keys(summary.after)) do
      local before, after = summary.before[name], summary.after[name]
      if type(before) == "number" and type(after) == "number" then
        print(("%-14s %10.4f %10.4f"):format(name, before, after))
      end
    end
  end
  progress.say(("the adapter is in %s/adapter"):format(self.folder))
end

return run
