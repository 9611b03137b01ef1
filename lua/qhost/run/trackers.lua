-- A callback that mirrors the run in W&B and MLflow, as report_to= asks. No step waits for it, or fails with it.
local common_settings = require "qhost.common_settings"
local fail = require "qhost.fail"
local interrupt = require "qhost.native.interrupt"
local json = require "qhost.json"
local progress = require "qhost.progress"
local python = require "qhost.python"

local SERVICES = { wandb = "W&B", mlflow = "MLflow" }
local CALL_SECONDS, ENDING_SECONDS = 300, 60

---@param service string
---@param context qhost.RunContext
---@return fun(status?: string, waits?: boolean) send
local function sender(service, context)
  local sync, config = python.func("qhost.trackers:sync", { timeout = CALL_SECONDS }), json.object()
  for key, value in pairs(context.config) do
    if pcall(json.encode, value) and json.encode(value) ~= "null" then config[tostring(key)] = value end
  end
  local call, warned = sync:start(service, context.folder, config), nil
  local function warn(cause)
    if cause ~= warned then
      progress.sayf("warning: the run goes on, but %s may be out of date: %s", SERVICES[service], cause)
    end
    warned = cause
  end
  local function check()
    local ok, failure = call:outcome()
    if not ok then
      warn(
        failure:match "^run `[^\n]*" or failure:match "^its? [^\n]*" or failure:match "\n(%S.*)$" or failure
      )
    end
  end
  return function(status, waits)
    if call:done() then
      check()
    elseif not waits then
      return -- the next call sends this step too
    end
    call = sync:start(service, context.folder, config, status)
    if not waits then return end
    if python.wait_any({ call }, ENDING_SECONDS) then return check() end
    warn(("it gave no answer in %d s"):format(ENDING_SECONDS))
    sync:close()
  end
end

---@param context qhost.RunContext
---@return qhost.Callback
return function(context)
  local senders, has_ended_loop = {}, false
  for service in (common_settings.get "report_to" or ""):gmatch "[^,]+" do
    if SERVICES[service] then
      senders[#senders + 1] = sender(service, context)
    elseif service ~= "none" and service ~= "tensorboard" then
      fail("report_to: '%s' is neither wandb nor mlflow", service)
    end
  end
  local function send(status, waits)
    for _, each in ipairs(senders) do
      each(status, waits)
    end
  end
  return {
    step_recorded = function() send() end,
    failed = function() send("FAILED", true) end,
    finished = function() -- at the loop's end, and again with the summary
      send(interrupt.pending_stop() and "KILLED" or has_ended_loop and "FINISHED" or nil, true)
      has_ended_loop = true
    end,
  }
end
