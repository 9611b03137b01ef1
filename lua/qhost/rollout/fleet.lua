-- Spreads requests over servers. A request is retried after a failure, and moved when its server goes down.
-- All are handed to the HTTP client at once, so they go on while the trainer computes.
local apis = require "qhost.rollout.apis"
local http = require "qhost.http"
local server = require "qhost.rollout.server"
local tables = require "qhost.tables"

local fleet = {}

local STRIKES = 3 -- failures in a row that set a server aside
local FIRST_RETRIES = 3 -- at most, before any server has been seen: the address is probably wrong
local CLOSING_SECONDS = 5

---@class qhost.rollout.Task: qhost.rollout.Request
---@field batch qhost.rollout.Batch
---@field failures integer
---@field delay? number before its next attempt
---@field server qhost.rollout.Server that completed it
---@field completion qhost.Completion
---@field needs_score? boolean its log-probs aren't the policy's

---@class qhost.rollout.Batch
---@field left integer
---@field is_over? boolean
---@field failure? string

---A server's tasks.
---@class qhost.rollout.Line
---@field held qhost.rollout.Task[] until their adapter is loaded
---@field sent table<qhost.rollout.Task, integer> with the ids of their calls
---@field parked qhost.rollout.Task[] refused with 429 or 503, until others end and make room
---@field strikes integer

---@class qhost.rollout.FleetOptions
---@field urls string[]
---@field kind? string
---@field token? string
---@field admin_token? string
---@field timeout number
---@field retries integer
---@field max_in_flight integer
---@field id string starts every request's id
---@field vocab_size integer
---@field refusal fun(api: qhost.rollout.Api): string? why that kind of server can't take the adapter
---@field reply_bytes_per_token integer
---@field read fun(body: table, task: qhost.rollout.Task, api: qhost.rollout.Api): qhost.Completion
---@field on_completed fun(task: qhost.rollout.Task)

---@class qhost.rollout.Fleet
---@field servers qhost.rollout.Server[]
---@field failures integer of requests, so far
---@field package o qhost.rollout.FleetOptions
---@field package link qhost.rollout.Link
---@field package lines table<qhost.rollout.Server, qhost.rollout.Line>
---@field package stranded qhost.rollout.Task[] while no server is up
---@field package turn integer
local Fleet = {}
Fleet.__index = Fleet

---@return qhost.rollout.Line
local function new_line() return { held = {}, sent = {}, parked = {}, strikes = 0 } end

---@param but? qhost.rollout.Server
---@return qhost.rollout.Server[]
function Fleet:servers_up(but)
  local up = {}
  for _, one in ipairs(self.servers) do
    if one.is_up and one ~= but then up[#up + 1] = one end
  end
  return up
end

---Why no server can be used, once each has refused or used up its retries.
---@param self qhost.rollout.Fleet
---@param retries integer
---@return string?
local function why_all_down(self, retries)
  local faults = {}
  for i, one in ipairs(self.servers) do
    if one.is_up or not (one.outages > retries or (one.outages > 0 and one.has_refused)) then return nil end
    faults[i] = ("\n  %s: %s"):format(one.url, one.fault)
  end
  return "no server can be used" .. table.concat(faults)
end

---Gives each server a contiguous slice of the tasks, so that a prompt's completions mostly share one server's cache.
---@package
---@param tasks qhost.rollout.Task[]
---@param avoided? qhost.rollout.Server
function Fleet:spread(tasks, avoided)
  local up = self:servers_up(avoided)
  if #up == 0 then up = self:servers_up() end
  self.turn = self.turn + 1
  for i, task in ipairs(tasks) do
    local chosen = #up > 0 and up[(math.floor((i - 1) * #up / #tasks) + self.turn) % #up + 1]
    table.insert(chosen and self.lines[chosen].held or self.stranded, task)
  end
  for _, one in ipairs(up) do
    self:send_held(one)
  end
end

---@package
---@param one qhost.rollout.Server
function Fleet:send_held(one)
  local line = self.lines[one]
  local held = line.held
  line.held = {}
  for _, task in ipairs(held) do
    if not task.batch.is_over then
      if one:is_ready(task.version) then
        self:send(one, task)
      else
        table.insert(line.held, task)
      end
    end
  end
end

---@package
---@param one qhost.rollout.Server
---@param task qhost.rollout.Task
function Fleet:send(one, task)
  local call = one.api.generate(task, self.link.next_id())
  call.max_reply_bytes = 2 ^ 20 + (#task.prompt + task.max_tokens) * self.o.reply_bytes_per_token
  call.delay, task.delay = task.delay, nil
  self.lines[one].sent[task] = one:call(call, function(response)
    self.lines[one].sent[task] = nil
    self:receive(one, task, response)
    self:unpark(one, response.failure and 0 or 2) -- two for each success, to probe the server's limit
  end)
end

---@package
---@param one qhost.rollout.Server
---@param count integer how many to resend; all, if no request is in flight
function Fleet:unpark(one, count)
  local line = self.lines[one]
  if next(line.sent) then
    for _ = 1, count do
      line.held[#line.held + 1] = table.remove(line.parked)
    end
    if count > 0 then self:send_held(one) end
  elseif #line.parked > 0 then
    local parked = line.parked
    line.parked = {}
    self:spread(parked, count == 0 and one or nil)
  end
end

---@package
---@param one qhost.rollout.Server
---@param task qhost.rollout.Task
---@param fault string
---@param response qhost.http.Response
function Fleet:retry(one, task, fault, response)
  local line = self.lines[one]
  task.failures, line.strikes, self.failures = task.failures + 1, line.strikes + 1, self.failures + 1
  if task.failures > self.o.retries then
    self:cancel(task.batch, ("a request failed %d times; the last: %s"):format(task.failures, fault))
  end
  task.delay = #self:servers_up(one) == 0 and http.pause(task.failures, response) or nil
  if line.strikes >= STRIKES then one:set_aside(fault, response) end
  self:spread({ task }, one)
end

---@package
---@param one qhost.rollout.Server
---@param task qhost.rollout.Task
---@param response qhost.http.Response
function Fleet:receive(one, task, response)
  local line, status = self.lines[one], response.status
  if (status == 429 or status == 503) and next(line.sent) then
    task.delay = response.retry_after > 0 and http.pause(1, response) or nil
    return table.insert(line.parked, task)
  elseif one:has_lost(task.version, response) and task.failures < self.o.retries then
    task.failures = task.failures + 1
    table.insert(line.held, task)
    return self:send_held(one)
  elseif response.is_transient then
    return self:retry(one, task, response.failure, response)
  elseif response.failure then
    return self:cancel(task.batch, response.failure)
  end
  local ok, completion = pcall(self.o.read, apis.decode(response.body), task, one.api)
  if not ok then
    if completion == "interrupted" then error(completion, 0) end
    response.is_transient = true -- as an abort is
    return self:retry(
      one,
      task,
      ("%s: %s"):format(one.url, http.excerpt(tostring(completion), self.o.token)),
      response
    )
  end
  one:mark_healthy()
  line.strikes, task.server, task.completion = 0, one, completion
  task.batch.left = task.batch.left - 1
  task.batch.is_over = task.batch.left == 0
  self.o.on_completed(task)
end

---Called when a server came up, went down, or loaded an adapter.
---@param self qhost.rollout.Fleet
---@param one qhost.rollout.Server
local function on_change(self, one)
  local line, moved = self.lines[one], self.stranded
  self.stranded = {}
  if one.is_up then
    self:send_held(one)
  else
    self.lines[one] = new_line()
    for task in pairs(line.sent) do
      moved[#moved + 1] = task
    end
    tables.extend(moved, line.held)
    tables.extend(moved, line.parked)
  end
  local failure = why_all_down(self, self.o.retries)
  if not failure then return self:spread(moved) end
  for _, task in ipairs(moved) do
    self:cancel(task.batch, failure)
  end
end

---Returns once every server has been tried and one is up.
---@param o qhost.rollout.FleetOptions
---@return qhost.rollout.Fleet
function fleet.connect(o)
  local self = setmetatable({ o = o, servers = {}, lines = {}, stranded = {}, turn = 0, failures = 0 }, Fleet)
  local sent = 0
  self.link = {
    client = http.client { max_in_flight = o.max_in_flight },
    token = o.token,
    admin_token = o.admin_token,
    timeout = o.timeout,
    kind = o.kind,
    vocab_size = o.vocab_size,
    refusal = o.refusal,
    next_id = function() -- of one width, since SGLang matches ids by prefix
      sent = sent + 1
      return ("%s-%012d"):format(o.id, sent)
    end,
    others_are_up = function(one) return #self:servers_up(one) > 0 end,
    on_change = function(one) on_change(self, one) end,
  }
  for i, url in ipairs(o.urls) do
    self.servers[i] = server.new(url, self.link)
    self.lines[self.servers[i]] = new_line()
    self.servers[i]:probe(0)
  end
  local retries = math.min(o.retries, FIRST_RETRIES)
  self:wait_for(function(one) return one.is_up or one.outages > 0 end)
  self.link.client:wait(function() return #self:servers_up() > 0 or why_all_down(self, retries) end)
  if #self:servers_up() > 0 then return self end
  self.link.client:close()
  error("rollout: " .. why_all_down(self, retries), 0)
end

---Handles the replies that have come.
function Fleet:poll() self.link.client:poll() end

---@param is_done fun(one: qhost.rollout.Server, line: qhost.rollout.Line): any it must hold for every server
function Fleet:wait_for(is_done)
  self.link.client:wait(function()
    for _, one in ipairs(self.servers) do
      if not is_done(one, self.lines[one]) then return false end
    end
    return true
  end)
end

---@param requests qhost.rollout.Request[] they become its tasks
---@return qhost.rollout.Batch
function Fleet:submit(requests)
  ---@cast requests qhost.rollout.Task[]
  self:poll() -- a server may be back
  local batch = { left = #requests, is_over = #requests == 0 }
  for _, task in ipairs(requests) do
    task.batch, task.failures = batch, 0
  end
  self:spread(requests)
  return batch
end

---Drops a batch's requests. A server takes a closed connection for an abort.
---@param batch qhost.rollout.Batch
---@param failure string
function Fleet:cancel(batch, failure)
  if batch.is_over then return end
  batch.is_over, batch.failure = true, failure
  for one, line in pairs(self.lines) do
    for task, id in pairs(line.sent) do
      if task.batch == batch then
        line.sent[task] = nil
        one:cancel(id)
      end
    end
    self:unpark(one, 0)
  end
end

---Waits until the batch is over. If Ctrl-C ends the wait, it is dropped.
---@param batch qhost.rollout.Batch
function Fleet:wait(batch)
  local client = self.link.client
  local ok, raised = pcall(client.wait, client, function() return batch.is_over end)
  self:cancel(batch, "its requests were lost in an interruption")
  if not ok then error(raised, 0) end
end

---@param name string an adapter that no request will name again
function Fleet:retire(name)
  for _, one in ipairs(self.servers) do
    one:retire(name, not name:find(self.o.id, 1, true))
  end
end

---Gives the unloads a moment to end.
function Fleet:close()
  self.link.client:wait(function()
    for _, one in ipairs(self.servers) do
      if one:is_unloading() then return false end
    end
    return true
  end, CLOSING_SECONDS)
  self.link.client:close()
end

return fleet
