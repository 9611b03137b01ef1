-- A run's folder: its lock, and its files other than the checkpoints.
local disk = require "qhost.disk"
local fail = require "qhost.fail"
local files = require "qhost.files"
local json = require "qhost.json"
local launch = require "qhost.launch"
local log = require "qhost.log"
local older_run = require "qhost.older_run"
local progress = require "qhost.progress"
local system = require "qhost.native.system"
local today = require "qhost.today"

local folder = {}

local MARKER, LOCK, RECIPE_COPY, METRICS = "run.json", "run.lock", "recipe.lua", "metrics.jsonl"
local ADAPTER, ADAPTER_DRAFT = "adapter", "adapter.partial"
local OUTPUTS = {
  ADAPTER,
  ADAPTER_DRAFT,
  "checkpoints",
  "config.json",
  METRICS,
  "summary.json",
  RECIPE_COPY,
  "best_checkpoint.json",
  "first_evaluation.json",
  "best_episode.json",
  "best_episode.gif",
  "best_episodes",
  "report.html",
  "samples.jsonl",
}
local OWN_EXTENSIONS = { gif = true, html = true, json = true, jsonl = true, lua = true, svg = true }

---@param message string
---@param ... any
function folder.refuse(message, ...) error(message:format(...) .. "; give another out=", 0) end

---Makes `path` a run of this recipe, unless that would overwrite something else.
---@param path string
local function mark(path)
  local marker, recipe = path .. "/" .. MARKER, (launch.recipe or ""):match("[^/]*$")
  if files.exists(marker) then
    local ok, found = pcall(json.read, marker)
    if not ok or type(found) ~= "table" or found.format ~= "qhost.run" then
      folder.refuse("%s is not qhost's", marker)
    end
    if found.recipe ~= recipe and recipe ~= RECIPE_COPY then
      folder.refuse("%s holds a run of '%s'", path, found.recipe)
    end
    local is_older = older_run.is_in(path) or nil -- a run that starts over no longer is
    if found.template_time and found.older_records == is_older then return end
    found.template_time, found.older_records = today.frozen, is_older
    return json.write(marker, found)
  end
  for _, name in ipairs(OUTPUTS) do
    if files.exists(path .. "/" .. name) then
      folder.refuse("%s is not a run's folder, and has its own %s", path, name)
    end
  end
  files.make_folder(path)
  json.write(marker, { format = "qhost.run", recipe = recipe, template_time = today.frozen })
end

---This process's locks, by what it wrote in their files. The runs that use one keep it alive.
---@type table<string, qhost.FileLock>
local locks = setmetatable({}, { __mode = "v" })
local locks_taken = 0

---@param path string
---@return qhost.FileLock
local function lock(path)
  local file = path .. "/" .. LOCK
  local own = files.exists(file) and locks[files.read(file)]
  local taken = files.try_lock(file)
  if own and not taken then return own end
  if not taken then -- the holder may be an uncollected run of this process, or a job that is just ending
    collectgarbage()
    system.sleep(1)
    taken = files.try_lock(file)
  end
  if not taken then
    local holder = files.read(file):match "^[^\n]+" or "which hasn't named itself"
    fail("%s is in use by another job, %s; stop it, or give another out=", path, holder)
  end
  locks_taken = locks_taken + 1
  local holder = ("%s, since %s\n%d"):format(system.process_name(), os.date "%F %T", locks_taken)
  log.write(file, "wb", holder .. "\n") -- in place, since the lock is on this very file
  locks[holder .. "\n"] = taken
  return taken
end

---Takes the folder for this job, until the lock is collected or the process ends.
---@param path string
---@return qhost.FileLock
function folder.claim(path)
  today.freeze(path)
  mark(path)
  older_run.review(path)
  return lock(path)
end

---Whether the folder is still the one that was claimed. Once it is deleted, another job may take its name.
---@param path string
---@param claim qhost.FileLock
---@return boolean
function folder.is_held(path, claim)
  local is_there, holder = pcall(files.read, path .. "/" .. LOCK)
  return is_there and locks[holder] == claim
end

---Removes what a killed job was in the middle of writing.
---@param path string
function folder.clear_drafts(path)
  files.remove(path .. "/" .. ADAPTER_DRAFT)
  for _, place in ipairs { path, path .. "/best_episodes" } do
    for _, name in ipairs(files.is_folder(place) and files.list(place) or {}) do
      if OWN_EXTENSIONS[name:match "%.(%l+)%.%d+%.part$"] then files.remove(place .. "/" .. name) end
    end
  end
end

---Records the recipe and its settings.
---@param path string
---@param config table<string, any>
function folder.describe(path, config)
  json.write(path .. "/config.json", config)
  if launch.recipe then files.write(path .. "/" .. RECIPE_COPY, files.read(launch.recipe)) end
end

---Keeps the logs of a start whose checkpoints are gone, or that made none, under another name.
---@param path string
function folder.set_logs_aside(path)
  if (files.size(path .. "/" .. METRICS) or 0) == 0 then return end
  local number = 1
  while files.exists(("%s/%s.%d"):format(path, METRICS, number)) do
    number = number + 1
  end
  for _, name in ipairs { "samples.jsonl", METRICS } do
    local file = path .. "/" .. name
    if files.exists(file) then files.rename(file, file .. "." .. number) end
  end
  local message = "warning: %s has no checkpoint, so the run starts over; its earlier metrics are now %s.%d"
  progress.sayf(message, path, METRICS, number)
end

---A run that takes another step is no longer the one that its summary describes.
---@param path string
function folder.drop_summary(path) files.remove(path .. "/summary.json") end

---Drops the lines of steps that came after the checkpoint, since they will run again.
---@param path string
---@param last_step integer
function folder.rewind_metrics(path, last_step)
  local file, lines = path .. "/" .. METRICS, {}
  for line in (files.exists(file) and files.read(file) or ""):gmatch("[^\n]*\n?") do
    local ok, metrics = pcall(json.decode, line)
    local step = ok and line:sub(-1) == "\n" and type(metrics) == "table" and metrics.step
    if type(step) == "number" and step <= last_step then lines[#lines + 1] = line end
  end
  files.write(file, table.concat(lines))
end

---@param path string
---@param metrics table<string, any>
function folder.append_metrics(path, metrics)
  log.write(path .. "/" .. METRICS, "ab", json.encode(metrics) .. "\n")
end

---Brings the metrics, and the callbacks' logs, to the disk before the checkpoint that covers them.
---@param path string
function folder.sync_logs(path)
  for _, name in ipairs(files.list(path)) do
    if name:find "%.jsonl$" and (files.size(path .. "/" .. name) or 0) > 0 then
      files.sync(path .. "/" .. name)
    end
  end
  files.sync(path)
end

---@param path string
---@return boolean
function folder.has_adapter(path) return files.exists(path .. "/" .. ADAPTER) end

---Writes adapter/. An earlier one is replaced file by file, so that there is always a whole one.
---@param path string
---@param policy table
function folder.export_adapter(path, policy)
  local draft, final = path .. "/" .. ADAPTER_DRAFT, path .. "/" .. ADAPTER
  files.remove(draft)
  local saved, problem = pcall(disk.with_room, policy.save, policy, draft)
  if saved and files.is_folder(final) then
    for _, name in ipairs(files.list(draft)) do
      files.rename(draft .. "/" .. name, final .. "/" .. name)
    end
  elseif saved then
    files.rename(draft, final)
  end
  files.remove(draft)
  if not saved then error(problem, 0) end
  files.sync(final)
  files.sync(path)
end

return folder
