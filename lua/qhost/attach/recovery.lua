-- A change that passes every check may still break a step. The recipe then starts again in this process, on the
-- loaded model, and resumes from its last good step without that change.
local attach = require "qhost.attach"
local bases = require "qhost.model.bases"
local failure = require "qhost.script.failure"
local launch = require "qhost.launch"
local rerun = require "qhost.repl.rerun"

local recovery = {}

---As failure.guard_runs.
---@param body function runs a recipe
---@param on_error? function
---@return integer status
function recovery.guard(body, on_error)
  local withdraw
  local function note_error(raised)
    local message = failure.describe(raised)
    withdraw = launch.recipe and not message:find "interrupted$" and attach.blame(message) or nil
    if withdraw then bases.offer() end -- which holds the model once the recipe's frame has gone
    if on_error then on_error() end
  end
  local status = failure.guard_runs(body, note_error)
  while withdraw do
    local take_back = withdraw
    withdraw = nil
    status = failure.guard_runs(function()
      take_back()
      take_back = nil -- it holds the failed run
      rerun.launch(launch.recipe, launch.overrides)
    end, note_error)
  end
  attach.close()
  return status
end

return recovery
