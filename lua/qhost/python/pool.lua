-- The workers of one function: which call goes where, and what becomes of the calls when a worker hangs or dies.
local Worker = require "qhost.python.worker"
local clock = require("qhost.native.system").clock
local native = require "qhost.native.python"
local progress = require "qhost.progress"

local IMPORT_SECONDS = 600 -- a time-out counts from when the function starts, and this limits the time before

---@class qhost.python.Pool
---@field limits { workers: integer, threads: integer, timeout: number, retries: integer }
---@field package workers qhost.python.Worker[]
---@field package queue qhost.PythonCall[]
---@field package first integer of the queue
local Pool = {}
Pool.__index = Pool

---@param limits table
---@return qhost.python.Pool
function Pool.new(limits) return setmetatable({ limits = limits, workers = {}, queue = {}, first = 1 }, Pool) end

---A worker with room for a call. A single worker queues them all, so that they go on while Lua is busy.
---@package
---@return qhost.python.Worker?
function Pool:find_room()
  local limits, best, count = self.limits, nil, 0
  for _, worker in ipairs(self.workers) do
    if not worker.is_retired then
      best, count = best and best.load <= worker.load and best or worker, count + 1
    end
  end
  if count < limits.workers and not (best and best.load == 0) then
    table.insert(self.workers, Worker.start())
    return self.workers[#self.workers]
  end
  return best and (best.load < limits.threads or limits.workers * limits.threads == 1) and best or nil
end

---@package
function Pool:dispatch()
  while self.queue[self.first] do
    local ok, worker = pcall(self.find_room, self)
    if not worker then return end
    local call = self.queue[self.first]
    self.first = self.first + 1
    if ok then
      worker:give(call)
    else
      call.failure = tostring(worker)
    end
  end
  if self.first > 1 then
    self.queue, self.first = {}, 1
  end
end

---@param call qhost.PythonCall
function Pool:add(call)
  self.queue[#self.queue + 1] = call
  self:advance()
end

---Ends a call that its worker can't answer, or tries it again.
---@package
---@param worker qhost.python.Worker
---@param call qhost.PythonCall
---@param cause string
function Pool:retry_or_fail(worker, call, cause)
  worker:take_back(call)
  call.losses = call.losses + 1
  if call.losses > self.limits.retries then
    call.failure = cause
  else
    progress.sayf("trying %s again, since %s", call.name, cause:match "[^\n]*")
    self.queue[#self.queue + 1] = call
  end
end

---@param worker qhost.python.Worker
---@return qhost.PythonCall[] calls in the order in which they were made
local function calls_of(worker)
  local calls = {}
  for _, call in pairs(worker.calls) do
    calls[#calls + 1] = call
  end
  table.sort(calls, function(a, b) return a.id < b.id end)
  return calls
end

---Kills a worker. The calls that it was running, or else the one that it was importing, are retried or fail with
---`cause`. The others move to another worker, unless this one never replied at all.
---@package
---@param worker qhost.python.Worker
---@param cause string
function Pool:kill(worker, cause)
  local was_importing = not (next(worker.running) or worker.is_retired)
  for index, call in ipairs(calls_of(worker)) do
    if worker.running[call] or (was_importing and index == 1) or not worker.has_answered then
      self:retry_or_fail(worker, call, cause)
    else
      self.queue[#self.queue + 1] = call
    end
  end
  worker.process:kill()
  worker.process:close()
end

---@package
---@param worker qhost.python.Worker
---@return boolean stays
function Pool:check_times(worker)
  for call in pairs(worker.running) do
    if clock() - call.started_at > self.limits.timeout then
      worker.is_retired, call.has_timed_out = true, true
      self:retry_or_fail(
        worker,
        call,
        ("it gave no answer in %g s%s"):format(self.limits.timeout, worker:tracebacks())
      )
    end
  end
  local is_stuck = worker.load > 0 and clock() - worker.heard_at > IMPORT_SECONDS
  if next(worker.running) or not (worker.is_retired or is_stuck) then return true end
  self:kill(
    worker,
    is_stuck and ("it wasn't imported in %d s%s"):format(IMPORT_SECONDS, worker:tracebacks()) or ""
  )
  return false
end

---@package
---@param worker qhost.python.Worker
---@return boolean stays
function Pool:poll(worker)
  local ending = worker.process:ending() -- checked first, so that its last replies are still read
  worker:receive(function(call, kind, payload)
    if kind == "started" then
      worker.running[call], call.started_at = true, clock()
    else
      worker:take_back(call)
      call.kind, call.payload = kind, payload
    end
  end)
  if ending then
    self:kill(worker, ("its Python process ended %s%s"):format(ending, worker:tracebacks()))
    return false
  end
  worker:flush()
  return (worker:is_replying() and clock() - worker.heard_at < 1) or self:check_times(worker)
end

---Reads the replies that have come, and hands out the calls that there is room for.
function Pool:advance()
  for index = #self.workers, 1, -1 do
    if not self:poll(self.workers[index]) then table.remove(self.workers, index) end
  end
  self:dispatch()
end

---Waits up to `seconds` for news from any of the pools, and advances them.
---@param pools qhost.python.Pool[]
---@param seconds number
function Pool.wait(pools, seconds)
  local readers, writers = {}, {}
  for _, pool in ipairs(pools) do
    for _, worker in ipairs(pool.workers) do
      readers[#readers + 1], writers[#writers + 1] =
        worker.process, worker:has_unsent() and worker.process or nil
    end
  end
  native.wait(readers, writers, seconds)
  for _, pool in ipairs(pools) do
    pool:advance()
  end
end

---Ends the workers, and fails the calls that are left. A later call starts new ones.
function Pool:close()
  for _, worker in ipairs(self.workers) do
    if worker.load > 0 then worker.process:kill() end
    worker.process:close()
    table.move(calls_of(worker), 1, worker.load, #self.queue + 1, self.queue)
  end
  for index = self.first, #self.queue do
    self.queue[index].failure = "the function was closed"
  end
  self.workers, self.queue, self.first = {}, {}, 1
end

return Pool
