-- q.rl.prefetch: draws the next batch while this one trains. The recipe's own drawing code runs in a coroutine,
-- which yields whenever it would wait for a server.
local common_settings = require "qhost.common_settings"
local internals = require "qhost.model.internals"

---One batch. All its turns sample one adapter with seeds of their own, so timing never changes the result.
---@class qhost.rollout.Job
---@field version qhost.rollout.Version
---@field seeds { seed: integer, calls: integer }
---@field package rollouts qhost.Rollouts
---@field package thread thread
---@field package awaited? qhost.rollout.Batch
---@field package results? { n: integer }
local Job = {}
Job.__index = Job

local CALLS_PER_JOB = 2 ^ 20 -- each job's streams of seeds lie apart from all others

---Called inside the job. In a coroutine of the recipe's own it can't yield, and returns at once.
---@param batch qhost.rollout.Batch
function Job:yield(batch)
  self.awaited = batch
  ---@diagnostic disable-next-line: deprecated (LuaJIT 2.1 has it)
  if coroutine.running() == self.thread and coroutine.isyieldable() then coroutine.yield() end
end

function Job:cancel()
  local rollouts = self.rollouts
  if not rollouts.jobs[self] then return end
  rollouts.jobs[self] = nil
  if self.awaited then rollouts.fleet:cancel(self.awaited, "its batch was dropped") end
  rollouts.versions:release(self.version)
end

---@param self qhost.rollout.Job
---@param ok boolean
local function after_resume(self, ok, ...)
  self.rollouts.running = nil
  if not ok then
    self:cancel()
    error(..., 0)
  end
  if coroutine.status(self.thread) == "dead" then self.results = { n = select("#", ...), ... } end
end

---Runs the job for as long as it has what it waits for.
function Job:advance()
  while not self.results and (not self.awaited or self.awaited.is_over) do
    self.rollouts.running, self.awaited = self, nil
    after_resume(self, coroutine.resume(self.thread))
  end
end

---Returns once the first requests are on their way, since only Lua can send them after the adapter has loaded.
---@param rollouts qhost.Rollouts
---@param draw function
---@return qhost.rollout.Job
local function start(rollouts, draw)
  local sampler = internals.sampler(rollouts.policy)
  sampler.calls = sampler.calls + 1
  local job = setmetatable({
    rollouts = rollouts,
    version = rollouts.versions:acquire(),
    seeds = { seed = sampler.seed, calls = -sampler.calls * CALLS_PER_JOB },
    thread = coroutine.create(draw),
  }, Job)
  rollouts.jobs[job] = true
  job:advance()
  rollouts.fleet:wait_for(function(_, line) return #line.held == 0 end)
  return job
end

---Returns a function that gives `draw`'s results. With rollout_async=true, each call also starts the next.
---@generic F: function
---@param policy qhost.Policy the one that `draw` samples
---@param draw F the next batch gets the same arguments as this one
---@return F
local function prefetch(policy, draw)
  if type(policy) ~= "table" or type(draw) ~= "function" then
    error("q.rl.prefetch: expected a policy and a function", 2)
  end
  local rollouts = internals.rollouts(policy)
  if not (rollouts and common_settings.get "rollout_async") then return draw end
  local ahead
  return function(...)
    local arguments, count = { ... }, select("#", ...)
    local function draw_batch() return draw(unpack(arguments, 1, count)) end
    if rollouts.running then error("q.rl.prefetch: one batch can't be drawn inside another", 2) end
    local job = rollouts.jobs[ahead] and ahead or start(rollouts, draw_batch)
    while not job.results do
      rollouts.fleet:wait(job.awaited)
      job:advance()
    end
    rollouts.staleness = rollouts.versions:age(job.version)
    job:cancel()
    ahead = not rollouts.is_pausing and start(rollouts, draw_batch) or nil
    return unpack(job.results, 1, job.results.n)
  end
end

return prefetch
