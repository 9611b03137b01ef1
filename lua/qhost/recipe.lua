-- Finds and loads a recipe's file, and the files beside it.
local common_settings = require "qhost.common_settings"
local fail = require "qhost.fail"
local files = require "qhost.files"
local hints = require "qhost.hints"
local launch = require "qhost.launch"
local program = require "qhost.native.program"
local tables = require "qhost.tables"
local usage = require "qhost.usage"

local recipe = {}

local INSTALLED = "/share/qhost/recipes/" -- under the prefix, as in cmake/package.cmake
local COPIED_MODULES = "recipe_modules/" -- in a run's folder, by lua/qhost/run/sources.lua

---Also looks in recipes/experiments/, for commands written when the experiments were in recipes/ itself.
---@param path string
---@return string? found
local function file_at(path)
  for _, candidate in ipairs { path, (path:gsub("recipes/([^/]+)$", "recipes/experiments/%1")) } do
    if files.exists(candidate) and not files.is_folder(candidate) then return candidate end
  end
  return nil
end

---`path` or, when no such file is there, the installed recipe NAME for NAME, NAME.lua or recipes/NAME.lua.
---@param path string
---@return string
function recipe.find(path)
  local name = path:gsub("^recipes/", ""):gsub("%.lua$", ""):match "^[%w_/-]+$"
  local prefix = (program.path() or ""):match "^(.*)/[^/]+/[^/]+$"
  local installed = name and prefix and prefix .. INSTALLED .. name .. ".lua"
  return file_at(path) or installed and file_at(installed) or path
end

---@param path string
---@return function chunk
---@return string source
local function compile(path)
  local source = files.read(path)
  if source:find "^\27" or source:find "%z" then error(path .. " is not Lua source in UTF-8", 0) end
  return hints.compile(source, "@" .. path), source
end

---@alias qhost.Recompile fun(source: string, chunk_name: string): function? the REPL's way, which keeps locals

---@type qhost.Recompile?
local recompile_latest

---@type string[]
local folders = {} -- in which the recipe's modules are

---Finds name.lua beside the recipe. Not through package.path, in which a folder's name can't have a "?" or a ";".
---@param name string
---@return function|string
local function search_beside(name)
  local stem = name:gsub("%.", "/")
  for _, folder in ipairs(folders) do
    for _, file in ipairs { stem .. ".lua", stem .. "/init.lua" } do
      if files.exists(folder .. file) then
        local chunk, source = compile(folder .. file)
        launch.modules[name] = { file = file, source = source }
        return chunk
      end
    end
  end
  return ("\n\tno file '%s%s.lua'"):format(folders[1], stem)
end

---False when nothing in `source` can lead to q.config, which is otherwise known only by running it.
---@param source string
---@return boolean
local function may_have_settings(source)
  local rest = source:gsub("require%s*%(?%s*[\"']qhost", "")
  for _, word in ipairs { "config", "based_on", "require", "dofile", "loadfile" } do
    if rest:find(word, 1, true) then return true end
  end
  return false
end

---Compiles a recipe. The previous recipe's modules are unloaded, so that `require` reads them afresh.
---@param path string
---@param recompile? qhost.Recompile
---@return function chunk
---@return boolean may_have_settings
function recipe.load(path, recompile)
  local chunk, source = compile(path)
  if #folders == 0 then table.insert(package.loaders, 2, search_beside) end -- after qhost's own modules
  local folder = path:match "^.*/" or "./"
  folders = { folder, files.exists(folder .. "run.json") and folder .. COPIED_MODULES or nil }
  recompile_latest = recompile
  for name in pairs(launch.modules) do
    package.loaded[name], launch.modules[name] = nil, nil
  end
  return recompile and recompile(source, "@" .. path) or chunk, may_have_settings(source)
end

---Runs another recipe as this one, with other defaults. The command line still overrides them.
---@param file string beside this recipe, or one of those that are installed
---@param defaults table<string, any> each a plain value, or a new declaration
function recipe.based_on(file, defaults)
  if type(file) ~= "string" or type(defaults) ~= "table" then
    error('q.based_on: expected a recipe and its defaults, as in ("sft.lua", { steps = 9 })', 2)
  end
  local folder, name = (launch.recipe or ""):match "^.*/" or "./", file:match "[^/]*$"
  local copy, beside = folder .. COPIED_MODULES .. name, (file:find "^/" and "" or folder) .. file
  local path = files.exists(beside) and beside or files.exists(copy) and copy or recipe.find(file)
  local chunk, source = compile(path)
  launch.modules[name], launch.preset = { file = name, source = source }, defaults
  chunk = recompile_latest and recompile_latest(source, "@" .. path) or chunk
  chunk()
  if launch.preset then fail("q.based_on: %s doesn't call q.config", file) end
end

function recipe.reject_unused_overrides()
  for _, key in ipairs(tables.sorted_keys(launch.overrides)) do
    if not launch.consumed[key] then
      usage.fail(
        "%s=%s has no effect: %s doesn't call q.config",
        key,
        launch.overrides[key],
        launch.recipe or "the code"
      )
    end
  end
  common_settings.name_unused()
end

return recipe
