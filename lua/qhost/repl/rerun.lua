-- rerun(): runs a recipe again from the REPL, on the model that is loaded.
local bases = require "qhost.model.bases"
local common_settings = require "qhost.common_settings"
local fail = require "qhost.fail"
local globals = require "qhost.script.globals"
local launch = require "qhost.launch"
local recipe = require "qhost.recipe"
local tables = require "qhost.tables"

local rerun = {}

---@type { recipe?: string, overrides: table<string, string> }
local last

---@param settings table<string, any>
---@param earlier table<string, string>
---@return table<string, string> overrides as the command line would give them
local function merge(settings, earlier)
  local overrides = tables.merge(earlier)
  for key, value in pairs(settings) do
    if type(key) ~= "string" or type(value) == "table" or type(value) == "function" then
      fail "rerun: settings are named numbers, strings or booleans, as in { lr = 1e-4 }"
    end
    overrides[key] = type(value) == "number" and ("%.17g"):format(value) or tostring(value)
  end
  return overrides
end

---@param path string
---@param overrides table<string, string>
function rerun.launch(path, overrides)
  local chunk = recipe.load(path, globals.compile_keeping_locals)
  launch.recipe, launch.overrides, launch.consumed = path, overrides, {}
  common_settings.given = {}
  launch.at_prompt = false -- a recipe has a bar of its own
  local this = { recipe = path, overrides = overrides } -- not remembered if q.config refuses it
  bases.offer(function()
    last = this
    globals.drop_recipe_locals()
    jit.flush() -- compiled code holds on to the functions that it calls
    collectgarbage() -- which frees the last run's policy, and the lock on its folder
  end)
  chunk()
  recipe.reject_unused_overrides()
  last = this
end

---Runs a recipe as it now is on disk. Its settings stay for the next time.
---@param path? string by default the last recipe
---@param settings? table<string, any> in addition to those that it was last given
function rerun.run(path, settings)
  if type(path) == "table" and settings == nil then
    path, settings = nil, path
  end
  path = path or last.recipe or fail 'rerun: name a recipe, as in rerun "recipes/sft.lua"'
  if type(path) ~= "string" or type(settings or {}) ~= "table" then
    fail "rerun: expected a recipe's path, a table of settings, or both"
  end
  path = recipe.find(path)
  local overrides = merge(settings or {}, path == last.recipe and last.overrides or {})
  rerun.launch(path, overrides)
end

---Call it while a failed recipe is on the stack. If it failed before q.load, the previous recipe's locals stay.
function rerun.keep_locals()
  if launch.overrides == last.overrides then globals.keep_locals("@" .. tostring(launch.recipe)) end
end

---Called after each input, so that typed code gets neither the recipe's settings nor its model.
function rerun.leave()
  launch.overrides, launch.consumed = {}, {}
  launch.at_prompt = true
  bases.withdraw()
end

---Remembers the command line's recipe and settings, for the first rerun().
function rerun.start()
  last = { recipe = launch.recipe, overrides = launch.overrides }
  rerun.leave()
end

return rerun
