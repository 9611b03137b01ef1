-- Answers the attached clients of one run, between its steps.
local changes = require "qhost.attach.changes"
local commands = require "qhost.attach.commands"
local completion = require "qhost.repl.completion"
local failure = require "qhost.script.failure"
local journal = require "qhost.attach.journal"
local progress = require "qhost.progress"
local save_if_new = require("qhost.run").save_if_new
local server = require "qhost.attach.server"
local session = require "qhost.attach.session"

local job = {}

---@class qhost.Job
---@field context qhost.RunContext
---@field session qhost.Session
---@field changes qhost.Changes
---@field done integer steps
---@field deferred? string[] commands such as "pause" that the running input has called, to run if it succeeds
---@field has_locals? boolean whether the recipe's locals have been found since the last step
local Job = {}
Job.__index = Job

---@param context qhost.RunContext
---@return qhost.Job
function job.new(context)
  local self = setmetatable({ context = context, done = context.resumed_after }, Job)
  local function defer(name)
    table.insert(
      self.deferred or error(name .. "() works only when it is typed; use run:stop() or run:save()", 0),
      name
    )
  end
  local record = journal.open(context.folder)
  self.session = session.new(context, commands.offer(context, record.entries, defer))
  self.changes = changes.new(self.session, record)
  return self
end

---Called on demand, so that a run that nobody attaches to pays nothing.
function Job:find_locals()
  if not self.has_locals then self.session.scope:find_locals() end
  self.has_locals = true
end

---@param name string
---@param host qhost.Server
---@param client qhost.Channel
function Job:run_command(name, host, client)
  local remarks = { checkpoint = "saved", pause = "paused", continue = "going on", stop = "stopping" }
  if name == "checkpoint" then
    save_if_new(self.context.run)
  else
    host.pause = name == "pause" and { by = client } or nil
  end
  if name == "stop" then self.context.run:stop() end
  local remark = ("%s after step %d"):format(remarks[name], self.done)
  progress.say("attach: " .. remark)
  server.write(client, remark .. "\n")
end

---@param source string
---@param host qhost.Server
---@param client qhost.Channel
function Job:evaluate(source, host, client)
  local id, deferred = self.changes.journal:next_id(), {}
  self.deferred = deferred
  self.session:evaluate {
    source = source,
    id = id,
    write = function(text) server.write(client, text) end,
    call = function(body) return client.socket:call(body) end,
    commit = function(entry, made)
      entry.id, entry.after_step = id, self.done
      self.changes:add(entry, made)
      server.write(client, changes.describe(entry) .. "\n")
    end,
  }
  for _, name in ipairs(deferred) do
    self:run_command(name, host, client)
  end
end

---@param host qhost.Server
---@param client qhost.Channel
---@param kind string
---@param text string
function Job:answer(host, client, kind, text)
  self:find_locals()
  if kind == "names" then
    local ok, names = pcall(completion.names_after, self.session.scope:all(), text)
    client:send("names", text .. "\n" .. table.concat(ok and names or {}, "\n"))
  elseif kind == "input" then
    local ok, raised = pcall(self.evaluate, self, text, host, client)
    self.deferred = nil
    if not ok then client:send("error", failure.describe(raised)) end
    client:send("done", host.pause and "paused" or "running")
  end
end

---@param done integer
---@param host? qhost.Server
function Job:between_steps(done, host)
  self.done, self.has_locals = done, false
  if self.changes:are_waiting() then
    self:find_locals()
    self.deferred = {} -- and dropped afterwards: a pause isn't replayed
    self.changes:apply_due(done)
    self.deferred = nil
  end
  if host then host:serve(function(...) self:answer(host, ...) end) end
end

return job
