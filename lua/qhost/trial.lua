-- q.trial: one recipe runs another, so that an experiment is a loop over settings.
local common_settings = require "qhost.common_settings"
local data = require "qhost.data"
local fail = require "qhost.fail"
local files = require "qhost.files"
local json = require "qhost.json"
local launch = require "qhost.launch"
local progress = require "qhost.progress"

---@class qhost.Trial
---@field summary table<string, any>
---@field metrics table<string, any>[] one for each step

---@param settings table<string, any>
---@return table<string, string>
local function as_arguments(settings)
  local arguments = {}
  for key, value in pairs(settings) do
    local kind = type(value)
    if kind ~= "string" and kind ~= "number" and kind ~= "boolean" then
      fail("q.trial: %s is a %s, which a command line couldn't give", key, kind)
    end
    arguments[key] = tostring(value)
  end
  return arguments
end

---@param path string
---@param arguments table<string, string>
local function run_recipe(path, arguments)
  local chunk, problem = loadfile(path, "t")
  if not chunk then error("q.trial: " .. tostring(problem), 0) end
  local recipe, overrides, consumed = launch.recipe, launch.overrides, launch.consumed
  launch.recipe, launch.overrides, launch.consumed = path, arguments, {}
  local common = common_settings.given
  common_settings.given = setmetatable({}, { __index = common }) -- so the trial's own end with it
  local ok, failure = pcall(chunk)
  common_settings.given = common
  launch.recipe, launch.overrides, launch.consumed = recipe, overrides, consumed
  if not ok then error(failure, 0) end
  collectgarbage() -- frees its model
end

---Whether an older release finished this trial. Its experiments were in recipes/ itself, so trial.json has another
---path for the recipe, and it lacks settings that were then left to their defaults.
---@param out string
---@param recipe string
---@param arguments table<string, string>
---@return boolean
local function finished_by_older_release(out, recipe, arguments)
  local ok, receipt = pcall(json.read, out .. "/trial.json")
  if not (ok and json.is_object(receipt) and recipe == ("../%s"):format(receipt.recipe)) then return false end
  local config = json.read(out .. "/config.json")
  for key, text in pairs(arguments) do
    local had = receipt.settings[key] or config[key]
    if had ~= nil and tostring(had) ~= text then return false end
  end
  for key in pairs(receipt.settings) do
    if not arguments[key] then return false end
  end
  return true
end

---Runs a recipe with these settings, unless it has already finished with them.
---@param recipe string a path, which starts from the running recipe's folder
---@param settings table<string, any> text, numbers and booleans, with `out` among them
---@return qhost.Trial
return function(recipe, settings)
  if type(recipe) ~= "string" or type(settings) ~= "table" or type(settings.out) ~= "string" then
    fail 'q.trial: expected a recipe and its settings, as in ("sft.lua", { out = "runs/a" })'
  end
  local arguments, out = as_arguments(settings), settings.out
  local receipt_path, receipt = out .. "/trial.json", json.encode { recipe = recipe, settings = arguments }
  local is_finished = files.exists(receipt_path) and files.read(receipt_path) == receipt
  if not (is_finished or finished_by_older_release(out, recipe, arguments)) then
    local beside = not recipe:find "^/" and (launch.recipe or ""):match "^.*/" or ""
    progress.sayf("trial %s", out)
    files.remove(receipt_path)
    run_recipe(beside .. recipe, arguments)
    if not files.exists(out .. "/summary.json") then
      fail("q.trial: %s left no summary in %s; it must end with run:finish", recipe, out)
    end
    files.write(receipt_path, receipt)
  end
  local metrics = out .. "/metrics.jsonl"
  return {
    summary = json.read(out .. "/summary.json"),
    metrics = files.size(metrics) > 0 and data.read(metrics) or {},
  }
end
