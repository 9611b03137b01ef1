-- What a report shows of one run, read from its folder. A file that is missing or damaged costs only its own part.
local attempt = require "qhost.attempt"
local files = require "qhost.files"
local history = require "qhost.report.history"
local json = require "qhost.json"
local log = require "qhost.log"

local record = {}

---`trained` is between the last step and the summary.
---@alias qhost.report.Status "running"|"trained"|"finished"|"stopped"|"failed"

---@class qhost.report.Record
---@field folder string
---@field status qhost.report.Status
---@field history qhost.report.History
---@field recipe? string its file's name
---@field config table<string, any>
---@field summary? table<string, any>
---@field best? table<string, any> what best_checkpoint.json says
---@field changes qhost.JournalEntry[]
---@field problems string[] what couldn't be read
local Record = {}
Record.__index = Record

---@param folder string
---@return qhost.report.Record
function record.new(folder)
  return setmetatable({ folder = folder, history = history.new(folder .. "/metrics.jsonl") }, Record)
end

---@param name string
---@param count integer
function Record:note_damage(name, count)
  if count == 0 then return end
  local lines = count == 1 and "a damaged line, which is" or count .. " damaged lines, which are"
  table.insert(self.problems, ("%s has %s left out"):format(name, lines))
end

---@param name string of a file in the folder
---@return table<string, any>?
function Record:object(name)
  local path = self.folder .. "/" .. name
  if not files.exists(path) then return nil end
  local ok, value = attempt(json.read, path)
  if ok and json.is_object(value) then return value end
  table.insert(self.problems, name .. " can't be read as a JSON object, and is left out")
end

---@param name string of a log in the folder
---@param step_field string
---@param list_field string
---@return table[] entries those that have both
function Record:entries(name, step_field, list_field)
  local entries = {}
  local _, damaged = log.read(self.folder .. "/" .. name, function(entry)
    if not (log.is_step(entry[step_field]) and type(entry[list_field]) == "table") then return false end
    entries[#entries + 1] = entry
  end)
  self:note_damage(name, damaged)
  return entries
end

---@param folder string
---@return boolean
local function has_job(folder)
  local path = folder .. "/run.lock"
  if not files.exists(path) then return false end
  local ok, lock = pcall(files.try_lock, path) -- it fails in someone else's folder
  if ok and lock then lock:close() end
  return ok and not lock
end

---Reads what has changed.
---@param status? qhost.report.Status what the job says; a summary of the latest step overrules `trained`
---@return qhost.report.Record self
function Record:refresh(status)
  self.problems = {}
  if self.history.step == 0 then self.history:start_with(self:object "first_evaluation.json") end
  self.history:catch_up()
  self:note_damage("metrics.jsonl", self.history.damaged)
  if self.history.offset == 0 and (files.size(self.history.path) or 0) > 0 then
    table.insert(self.problems, "metrics.jsonl has no whole line")
  end
  if self.history.has_more_metrics then
    table.insert(self.problems, ("only the first %d metrics are kept"):format(self.history.curve_count))
  end
  local recipe = (self:object "run.json" or {}).recipe
  self.recipe = type(recipe) == "string" and recipe ~= "" and recipe or nil
  self.config, self.summary = self:object "config.json" or {}, self:object "summary.json"
  self.best = self:object "best_checkpoint.json"
  self.changes = self:entries("attach.jsonl", "after_step", "changed")
  if self.summary and self.summary.steps == self.history.step and (status or "trained") == "trained" then
    status = "finished"
  end
  self.status = status or has_job(self.folder) and "running" or "stopped"
  return self
end

return record
