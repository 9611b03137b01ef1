-- The page that overlays several runs, and shows how their configs differ.
local charts = require "qhost.report.charts"
local document = require "qhost.report.document"
local files = require "qhost.files"
local html = require "qhost.report.html"
local json = require "qhost.json"
local parts = require "qhost.report.parts"
local tables = require "qhost.tables"
local words = require "qhost.report.words"

local h = html.tags

---@param record qhost.report.Record
---@param index integer
---@return qhost.Markup
local function name_of(record, index) return h.b { charts.swatch(index), record.folder } end

---@param records qhost.report.Record[]
---@return qhost.Markup?
local function overview(records)
  local rows, metric = {}, "loss"
  for _, record in ipairs(records) do
    if record.history.curves.reward_mean then metric = "reward_mean" end
  end
  for i, record in ipairs(records) do
    local history, verdict = record.history, parts.verdict(record)
    local held_out, change = words.held_out(record.summary)
    rows[i] = {
      name_of(record, i),
      html.join {
        parts.status(record),
        verdict and h.span { class = "pill " .. verdict.class, verdict.label },
      },
      words.count(history.step),
      words.number(history:value(metric, "last")),
      words.number(history:value("entropy", "last")),
      held_out and ("%s %s"):format(held_out, change) or words.MISSING,
      words.duration(history:value("seconds", "sum")),
    }
  end
  local last = metric == "loss" and "Last loss" or "Last reward"
  return parts.table("runs", { "Run", "", "Steps", last, "Last entropy", "Held-out", "Time in steps" }, rows)
end

---Each run's settings and, since it may have been edited, which recipe it had.
---@param records qhost.report.Record[]
---@return table<string, any>[]
local function settings_of(records)
  local all, versions, counts = {}, {}, {}
  for i, record in ipairs(records) do
    local name, path = record.recipe, record.folder .. "/recipe.lua"
    all[i] = words.flatten(record.config)
    all[i].out = nil
    if name and files.exists(path) then
      local content = name .. files.digest(path, "sha256")
      if not versions[content] then
        counts[name] = (counts[name] or 0) + 1
        versions[content] = counts[name] == 1 and name or ("%s, version %d"):format(name, counts[name])
      end
      name = versions[content]
    end
    all[i]["(recipe)"] = name
  end
  return all
end

---@param records qhost.report.Record[]
---@return qhost.Markup? differences, qhost.Markup? shared
local function compare_configs(records)
  local all, names, differing, shared = settings_of(records), {}, {}, {}
  local heading = { "Setting" } ---@type any[]
  for i, settings in ipairs(all) do
    heading[i + 1] = name_of(records[i], i)
    for name in pairs(settings) do
      names[name] = true
    end
  end
  for _, name in ipairs(tables.sorted_keys(names)) do
    local row, differs = { name }, false
    for i, settings in ipairs(all) do
      row[i + 1] = words.setting(name, settings[name])
      differs = differs or json.encode(settings[name]) ~= json.encode(all[1][name])
    end
    table.insert(differs and differing or shared, differs and row or { name, row[2] })
  end
  return parts.table("differences", heading, differing), parts.table("shared", nil, shared)
end

---@param records qhost.report.Record[]
---@return string
return function(records)
  local drawn, title = charts.draw(records), ("%d runs compared"):format(#records)
  local differences, shared = compare_configs(records)
  return document.wrap(
    title,
    html.join {
      h.header { h.h1 { title } },
      html.each(records, parts.problems),
      overview(records),
      parts.section(
        "How their configs differ",
        differences or h.p { "They have the same recipe and settings." }
      ),
      parts.section("Learning", drawn.learning),
      parts.events(records),
      parts.section("Speed and memory", drawn.costs),
      drawn.others,
      shared and h.details { id = "shared-settings", h.summary { "Settings that they share" }, shared },
    }
  )
end
