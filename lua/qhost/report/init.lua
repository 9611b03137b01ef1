-- Reports: self-contained pages about runs. docs/runs.md describes them.
local document = require "qhost.report.document"
local fail = require "qhost.fail"
local files = require "qhost.files"
local overlay = require "qhost.report.overlay"
local page = require "qhost.report.page"
local progress = require "qhost.progress"
local record = require "qhost.report.record"

local report = {}

local OWN_PAGE, COMPARISON = "/report.html", "comparison.html"

---Replaces the file at once, unless it is something other than a report.
---@param path string
---@param text string
local function write(path, text)
  if files.is_folder(path) then fail("%s is a folder, and a report is one file", path) end
  if files.exists(path) then
    local file = files.size(path) ~= 0 and io.open(path, "rb")
    local start = file and file:read(#document.SIGNATURE)
    if file then file:close() end
    if files.size(path) ~= 0 and start ~= document.SIGNATURE then
      fail("%s isn't a report of qhost's, so it is left alone", path)
    end
  end
  files.write(path, text)
end

---Writes the page in the run's own folder.
---@param run qhost.report.Record
---@return string path
function report.refresh(run)
  write(run.folder .. OWN_PAGE, page(run, true))
  return run.folder .. OWN_PAGE
end

---@param folder string
---@return qhost.report.Record
local function open(folder)
  folder = folder:gsub("(.)/+$", "%1")
  if not files.exists(folder) then fail("there is no folder '%s'", folder) end
  if not (files.exists(folder .. "/metrics.jsonl") or files.exists(folder .. "/run.json")) then
    fail("%s is not a run's folder: it has no metrics.jsonl", folder)
  end
  return record.new(folder):refresh()
end

---Writes the page of one run, or overlays several.
---@param folders string[]
---@param out? string by default the run's report.html, or comparison.html for several
---@return string path
function report.make(folders, out)
  local runs = {}
  for i, folder in ipairs(folders) do
    runs[i] = open(folder)
  end
  if #runs == 1 and not out then
    out = report.refresh(runs[1])
  else
    out = out or COMPARISON
    files.make_folder(out:match "^(.+)/" or ".")
    write(out, #runs == 1 and page(runs[1], false) or overlay(runs))
  end
  for _, run in ipairs(runs) do
    for _, problem in ipairs(run.problems) do
      progress.sayf("warning: %s: %s", run.folder, problem)
    end
  end
  return out
end

return report
