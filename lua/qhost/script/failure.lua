-- Runs code protected, and reports its error in the user's terms.
local hints = require "qhost.hints"
local inspect = require "qhost.inspect"
local progress = require "qhost.progress"
local rescue = require "qhost.run.rescue"
local usage = require "qhost.usage"

local failure = {}

local SEARCHED_LEVELS, SHOWN_FRAMES = 200, 12

---"file:line" for each running function of the user's, innermost first. Recursion is listed once.
---@return string[]
local function user_frames()
  local frames, seen = {}, {}
  for level = 2, SEARCHED_LEVELS do
    local frame = debug.getinfo(level, "Sln")
    if not frame or #frames == SHOWN_FRAMES then break end
    local path = frame.source:match "^@(.*)"
    if path and frame.currentline > 0 and not path:find "^lua/qhost/" then
      local place = ("%s:%d"):format(path, frame.currentline)
      if frame.name and frame.what ~= "main" then place = ("%s, in %s"):format(place, frame.name) end
      if not seen[place] then
        frames[#frames + 1], seen[place] = place, true
      end
    end
  end
  return frames
end

---@param raised any
---@return string
function failure.describe(raised)
  if type(raised) == "string" then return raised end
  if raised == nil then return "an error was raised without a message" end
  local ok, text = pcall(inspect.format, raised)
  return ok and type(text) == "string" and text or "an error was raised with a " .. type(raised)
end

---Calls `body`. If it raises an error, prints one message and the user's part of the traceback.
---@param body function
---@param on_error? function called while the failed code is still on the stack
---@return integer status for the process: 0, 1, or 2 for usage
function failure.guard(body, on_error)
  local frames, hint = {}, ""
  local ok, raised = xpcall(body, function(raised)
    frames, hint = user_frames(), type(raised) == "string" and hints.for_error(raised) or ""
    if on_error then on_error(raised) end
    return raised
  end)
  if ok then return 0 end

  local lines, is_usage = { "qhost: " .. failure.describe(raised) .. hint }, usage.is_error(raised)
  local is_located = #frames == 1 and lines[1]:find(frames[1] .. ":", 1, true)
  if not (is_usage or is_located) then
    for _, frame in ipairs(frames) do
      lines[#lines + 1] = "  at " .. frame
    end
  end
  progress.clear()
  progress.say(table.concat(lines, "\n"))
  return is_usage and 2 or 1
end

---As `guard`, and any run that the error cuts off saves its last good step.
---@param body function
---@param on_error? function
---@return integer status
function failure.guard_runs(body, on_error)
  local save
  local status = failure.guard(body, function(raised)
    save = rescue.prepare()
    if on_error then on_error(raised) end
  end)
  if status ~= 0 then failure.guard(save or rescue.prepare()) end
  return status
end

return failure
