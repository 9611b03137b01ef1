-- The page of one run.
local charts = require "qhost.report.charts"
local document = require "qhost.report.document"
local episodes = require "qhost.report.episodes"
local html = require "qhost.report.html"
local parts = require "qhost.report.parts"
local tables = require "qhost.tables"
local words = require "qhost.report.words"

local h = html.tags

---@param label string
---@param value string?
---@param remark any
---@return qhost.Markup?
local function tile(label, value, remark)
  return value and h.div { class = "card tile", h.span { label }, h.b { value }, h.span { remark } }
end

---The latest held-out result beside the first.
---@param record qhost.report.Record
---@return qhost.Markup?
local function held_out_tile(record)
  local name, change = words.held_out(record.summary)
  if name and record.summary.steps == record.history.step then
    return tile("Held-out " .. name, change, "after step " .. words.number(record.summary.steps))
  end
  for _, headline in ipairs(words.HEADLINES) do
    local curve = record.history.curves["eval/" .. headline]
    if curve then
      local first = curve.last_step > 0 and words.number(curve.first) .. " → " or ""
      return tile(
        "Held-out " .. headline,
        first .. words.number(curve.last),
        "after step " .. words.count(curve.last_step)
      )
    end
  end
  return name and tile("Held-out " .. name, change, "after step " .. words.number(record.summary.steps))
end

---@param best? table<string, any>
---@return qhost.Markup?
local function best_checkpoint(best)
  return best
    and h.p {
      class = "note",
      id = "best",
      "The best checkpoint is ",
      h.b { best.checkpoint },
      (", of step %s, with "):format(words.number(best.step)),
      best.metric,
      " " .. words.number(best.value) .. ".",
    }
end

---@param record qhost.report.Record
---@return qhost.Markup
local function tiles(record)
  local history, planned = record.history, record.config.steps
  local function metric(label, name, remark)
    local curve = history.curves[name]
    return curve
      and tile(
        label,
        words.number(curve.last),
        remark:format(words.number(curve.high), words.count(curve.high_step))
      )
  end
  local function gib(name)
    local high = history:value("memory_gib/" .. name, "high")
    return high and (high < 1 and ("%.0f MiB"):format(1024 * high) or ("%.1f GiB"):format(high))
  end
  local seconds, tokens = history:value("seconds", "sum"), history:value("tokens", "sum")
  local speed = seconds and tokens and seconds > 0 and words.number(tokens / seconds) .. " tokens a second"
  return h.div {
    class = "tiles",
    tile("Step", words.count(history.step), type(planned) == "number" and "of " .. words.count(planned)),
    metric("Reward", "reward_mean", "best %s, at step %s")
      or metric("Loss", "loss", "at most %s, at step %s"),
    metric("Entropy", "entropy", "at most %s, at step %s"),
    held_out_tile(record),
    seconds and tile("Time in steps", words.duration(seconds), speed),
    tile("Peak device memory", gib "device_peak", gib "host" and gib "host" .. " on the host"),
  }
end

---@param id string
---@param object table<string, any>?
---@param format_value fun(name: string, value: any): string
---@return qhost.Markup?
local function listing(id, object, format_value)
  local flat, rows = words.flatten(object or {}), {}
  for i, name in ipairs(tables.sorted_keys(flat)) do
    rows[i] = { name, format_value(name, flat[name]) }
  end
  return parts.table(id, nil, rows)
end

---@param name string
---@param value any
---@return string
local function format_result(name, value)
  return type(value) == "number" and words.number(value) or words.setting(name, value)
end

---@param record qhost.report.Record
---@return qhost.Markup?
local function key_to_marks(record)
  local history = record.history
  return (history.dead[1] or history.warnings[1] or record.changes[1])
    and h.p {
      class = "note",
      history.dead[1] and "Shaded: steps whose groups had equal rewards. ",
      history.warnings[1] and "Red lines: the first warning of each kind. ",
      record.changes[1] and "Grey lines: changes from attach.",
    }
end

---@param record qhost.report.Record
---@param may_reload boolean
---@return string
return function(record, may_reload)
  local drawn, verdict, model = charts.draw { record }, parts.verdict(record), record.config.model
  local samples, replay = episodes.samples(record), episodes.replay(record)
  local body = html.join {
    h.header {
      h.h1 { record.folder, " ", parts.status(record) },
      h.p {
        record.recipe or "A run",
        model and " on " .. words.setting("model", model),
        h.span { id = "age" },
      },
    },
    parts.problems(record),
    verdict
      and h.div { class = "banner " .. verdict.class, id = "verdict", h.b { verdict.title }, " ", verdict.text },
    tiles(record),
    parts.section(
      "Learning",
      drawn.learning and html.join { drawn.learning, key_to_marks(record), best_checkpoint(record.best) }
    ),
    parts.events { record },
    h.div { class = "pair", parts.section("Samples", samples), parts.section("Best episode", replay) },
    parts.section("Speed and memory", drawn.costs and html.join { charts.phase_bar(record), drawn.costs }),
    drawn.others,
    h.div {
      class = "pair",
      parts.section("Summary", listing("summary", record.summary, format_result)),
      parts.section("Config", listing("config", record.config, words.setting)),
    },
  }
  local is_live = may_reload and (record.status == "running" or record.status == "trained")
  return document.wrap(
    ("%s: %s"):format(record.folder, verdict and verdict.label or record.status),
    body,
    is_live and record.status or nil
  )
end
