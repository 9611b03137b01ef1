-- A run that began in checkpoint format 1 or 2 had some records encoded in other ways. Their lengths decide which
-- are over max_length, and so the held-out split. Such a run keeps the common ways, and is warned of the others.
local files = require "qhost.files"
local json = require "qhost.json"
local progress = require "qhost.progress"
local tables = require "qhost.tables"

local older_run = {}

local WARNING = "warning: the qhost that began this run may have encoded %s in another way. If that moves an example"
  .. " across max_length, some that were trained on may now be held out"

local is_resuming = false
local met = {} ---@type table<string, true> what the records have had

---Whether a folder's run is such a one. Its marker had no template_time, and has been given older_records since.
---@param folder string
---@return boolean
function older_run.is_in(folder)
  local ok, marker = pcall(json.read, folder .. "/run.json")
  if not (ok and type(marker) == "table" and files.is_folder(folder .. "/checkpoints")) then return false end
  return marker.older_records == true or not marker.template_time
end

---Records are encoded for the run in `folder` from here on.
---@param folder string
function older_run.prepare(folder)
  is_resuming, met = older_run.is_in(folder), {}
end

---Warns of the records that were encoded before the run's folder was known, by a script without q.config.
---@param folder string
function older_run.review(folder)
  for _, what in ipairs(not is_resuming and older_run.is_in(folder) and tables.sorted_keys(met) or {}) do
    progress.sayf(WARNING, what)
  end
end

---Whether to leave out what such a run did without.
---@param what string
---@return boolean
function older_run.omits(what)
  if is_resuming and not met[what] then progress.sayf("the run began without %s, and goes on so", what) end
  met[what] = true
  return is_resuming
end

---@param what string something that is now encoded in another way
function older_run.differs(what)
  if is_resuming and not met[what] then progress.sayf(WARNING, what) end
  met[what] = true
end

return older_run
