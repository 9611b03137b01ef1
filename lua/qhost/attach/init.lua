-- Lets `qhost attach` into every run, and saves a run from a change that breaks it.
local changes = require "qhost.attach.changes"
local job = require "qhost.attach.job"
local progress = require "qhost.progress"
local server = require "qhost.attach.server"

local attach = {}

---The job of the run that stepped last. The reference is weak, so that it doesn't keep that run alive.
---@type { job?: qhost.Job }
local latest = setmetatable({}, { __mode = "v" })

---By folder. A recipe that starts again in this process finds its clients still there.
---@type table<string, qhost.Server|false>
local servers = {}

---@param folder string
local function close_server(folder)
  if not servers[folder] then return end
  servers[folder]:close()
  servers[folder] = nil
end

---@param context qhost.RunContext
---@return qhost.Callback
function attach.follow(context)
  local this, folder = job.new(context), context.folder
  local function open()
    if servers[folder] == nil then servers[folder] = server.open(folder) or false end
    return servers[folder] or nil
  end
  open() -- now, so that a client can wait out a warm start
  return {
    between_steps = function(done)
      latest.job = this
      this:between_steps(done, open())
    end,
    finished = function() close_server(folder) end,
  }
end

---Once the recipe has ended, well or not.
function attach.close()
  latest.job = nil
  for folder in pairs(servers) do
    close_server(folder)
  end
end

---Call it while a failed recipe is still on the stack.
---@param message string
---@return function? withdraw takes back the changes that are to blame, if there are any
function attach.blame(message)
  local failed = latest.job
  local suspects = failed and failed.changes:suspects(failed.done, message) or {}
  latest.job = nil
  if not (failed and suspects[1]) then return nil end
  return function()
    for _, entry in ipairs(suspects) do
      failed.changes:withdraw(entry, failed.done)
      local remark = ("the run failed, and starts again without the change %s"):format(
        changes.describe(entry)
      )
      progress.say("attach: " .. remark)
      local host = servers[failed.context.folder]
      if host then host:announce(remark .. "\n") end
    end
  end
end

return attach
