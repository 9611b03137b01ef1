-- What the page of one run and that of several have in common.
local html = require "qhost.report.html"
local words = require "qhost.report.words"

local parts = {}

local h = html.tags
local FALL = 0.05 -- of the best reward, below which a run has collapsed and not merely solved its task

---@param title string
---@param content any without it, there is no section
---@return qhost.Markup?
function parts.section(title, content) return content and h.section { h.h2 { title }, content } end

---@param id string
---@param heading? any[]
---@param rows any[][]
---@return qhost.Markup?
function parts.table(id, heading, rows)
  local function line(cell, values)
    return h.tr { html.each(values, function(value) return cell { value } end) }
  end
  if not rows[1] then return nil end
  local body = html.each(rows, function(row) return line(h.td, row) end)
  return h.div { class = "card", h.table { id = id, heading and line(h.th, heading), body } }
end

---@param record qhost.report.Record
---@return qhost.Markup
function parts.status(record) return h.span { class = "pill " .. record.status, record.status } end

---What is wrong with the run's learning now, if anything is.
---@param record qhost.report.Record
---@return { class: "alarm"|"caution", label: string, title: string, text: any }?
function parts.verdict(record)
  local history = record.history
  local dead, reward = history.dead[#history.dead], history.curves.reward_mean
  if dead and dead.to == history.step and reward then
    local has_fallen = reward.high - reward.last > FALL * math.abs(reward.high)
    local title = has_fallen and "Collapsed at step %s." or "No learning signal since step %s."
    local text = "The attempts in a group earn the same. The mean reward is %s; its best was %s, at step %s."
    return {
      class = has_fallen and "alarm" or "caution",
      label = has_fallen and "collapsed" or "no signal",
      title = title:format(words.count(dead.from)),
      text = text:format(words.number(reward.last), words.number(reward.high), words.count(reward.high_step)),
    }
  end
  local latest
  for _, warnings in ipairs(history.warnings) do
    if not latest or warnings.latest.step > latest.step then latest = warnings.latest end
  end
  local title = latest and ("The monitor last warned at step %s:"):format(words.count(latest.step))
  return latest and { class = "caution", label = "warned", title = title, text = latest.message }
end

---@param records qhost.report.Record[]
---@param id string
---@param heading string[]
---@param rows_of fun(record: qhost.report.Record): any[][]
---@return qhost.Markup? table with a column for the run, if there are several
local function table_of_runs(records, id, heading, rows_of)
  local rows = {}
  if #records > 1 then table.insert(heading, 1, "Run") end
  for _, record in ipairs(records) do
    for _, row in ipairs(rows_of(record)) do
      if #records > 1 then table.insert(row, 1, record.folder) end
      rows[#rows + 1] = row
    end
  end
  return parts.table(id, heading, rows)
end

---@param record qhost.report.Record
---@return any[][]
local function warning_rows(record)
  local rows = {}
  for i, warnings in ipairs(record.history.warnings) do
    local first, latest = warnings.first, warnings.latest
    rows[i] = {
      warnings.kind,
      words.count(warnings.count),
      html.each(
        { first, latest ~= first and latest or nil },
        function(warning) return h.div { h.b { "Step ", words.count(warning.step), ": " }, warning.message } end
      ),
    }
  end
  return rows
end

---@param record qhost.report.Record
---@return any[][]
local function change_rows(record)
  local rows = {}
  for i, change in ipairs(record.changes) do
    rows[i] = {
      words.count(change.after_step),
      change.time or words.MISSING,
      html.each(change.changed, function(text)
        local name = type(text) == "string" and text:match "^%S+"
        local is_secret = name and words.is_secret(name)
        return h.div { is_secret and name .. " (hidden)" or words.without_credentials(text) }
      end),
    }
  end
  return rows
end

---The monitor's warnings, and the changes made with qhost attach.
---@param records qhost.report.Record[]
---@return qhost.Markup
function parts.events(records)
  return html.join {
    parts.section(
      "Warnings",
      table_of_runs(records, "warnings", { "Kind", "Times", "First and latest" }, warning_rows)
    ),
    parts.section(
      "Changes from attach",
      table_of_runs(records, "changes", { "After step", "Time", "Change" }, change_rows)
    ),
  }
end

---@param record qhost.report.Record
---@return qhost.Markup
function parts.problems(record)
  return html.each(
    record.problems,
    function(problem) return h.p { class = "banner caution problem", record.folder, ": ", problem, "." } end
  )
end

return parts
