-- A report's charts, of one run or of several overlaid.
local html = require "qhost.report.html"
local palette = require "qhost.palette"
local plot = require "qhost.plot"
local tables = require "qhost.tables"
local words = require "qhost.report.words"

local charts = {}

local h = html.tags
local WIDTH, HEIGHT, MAX_SERIES, MAX_OTHERS = 400, 200, 16, 48

---@class qhost.report.Chart
---@field metric string one that ends in a slash stands for all that are nested in it
---@field title string
---@field y_min? number
---@field y_max? number
---@field with? string another metric that a single run's chart shows too
---@field except? string a nested one that it leaves to another chart
---@field labels? table<string, string> for the legend
---@field wide? boolean
---@field overlay_only? boolean a single run shows it in another chart

local LOSS = { metric = "loss", title = "Loss", with = "terms/" }

---@type table<string, qhost.report.Chart[]>
local CHARTS = {
  learning = {
    { metric = "reward_mean", title = "Reward", wide = true },
    { metric = "eval/", title = "Held-out", except = "eval/completion_tokens" },
    {
      metric = "completion_tokens",
      title = "Tokens a completion",
      with = "eval/completion_tokens",
      y_min = 0,
      labels = { completion_tokens = "training", ["eval/completion_tokens"] = "held-out, greedy" },
    },
    { metric = "entropy", title = "Entropy", y_min = 0 },
    { metric = "zero_variance_groups", title = "Groups with equal rewards", y_min = 0, y_max = 1 },
    { metric = "distinct_completions", title = "Distinct completions a group", y_min = 0 },
    { metric = "gradient_shares/", title = "Gradient shares", y_min = 0, y_max = 1 },
    { metric = "reward_std", title = "Spread of the reward", y_min = 0, overlay_only = true },
    { metric = "reward_terms/", title = "Reward terms" },
    LOSS,
    { metric = "grad_norm", title = "Gradient norm", y_min = 0 },
    { metric = "lr", title = "Learning rate", y_min = 0 },
  },
  costs = {
    { metric = "tokens_per_s", title = "Tokens a second", y_min = 0 },
    { metric = "phase_seconds/", title = "Seconds by phase", y_min = 0 },
    { metric = "memory_gib/", title = "Memory, GiB", y_min = 0 },
  },
}

---@param records qhost.report.Record[]
---@return string[] sorted
local function metric_names(records)
  local names = {}
  for _, record in ipairs(records) do
    names = tables.merge(names, record.history.curves)
  end
  return tables.sorted_keys(names)
end

---@param metric string?
---@param name string
---@return boolean
local function covers(metric, name)
  return name == metric or metric ~= nil and metric:sub(-1) == "/" and name:sub(1, #metric) == metric
end

---A point that stands for several steps is their mean, in a band from their least to their greatest.
---@param curve? qhost.report.Curve
---@param with_band boolean
---@return qhost.Series
local function series_of(curve, with_band)
  local series = { x = {}, y = {}, low = {}, high = {} }
  for i, point in ipairs(curve and curve.points or {}) do
    series.x[i], series.y[i] = point.steps / point.count, point.sum / point.count
    if with_band and curve and curve.stride > 1 then
      series.low[i], series.high[i] = point.low, point.high
    end
  end
  return series
end

---@param curves table<string, qhost.report.Curve>
---@return qhost.Series
local function reward_with_spread(curves)
  local series, spread = series_of(curves.reward_mean, false), series_of(curves.reward_std, false)
  for i, std in ipairs(spread.y) do
    if spread.x[i] == series.x[i] then
      series.low[i], series.high[i] = series.y[i] - std, series.y[i] + std
    end
  end
  return series
end

---@param record qhost.report.Record
---@return qhost.Mark[]
local function marks_of(record)
  local marks = {}
  for _, stretch in ipairs(record.history.dead) do
    marks[#marks + 1] = { x = stretch.from, to = stretch.to, alarm = true }
  end
  for _, warnings in ipairs(record.history.warnings) do
    marks[#marks + 1] = { x = warnings.first.step, alarm = true }
  end
  for _, change in ipairs(record.changes) do
    if change.after_step <= record.history.step then marks[#marks + 1] = { x = change.after_step } end
  end
  return marks
end

---A legend's sample of a series' line.
---@param index integer of its series
---@return qhost.Markup
function charts.swatch(index)
  local style = index > palette.SIZE and "dotted" or "solid"
  return h.i { class = "swatch", style = ("border-top:3px %s %s"):format(style, palette.colour(index)) }
end

---@param chart qhost.report.Chart
---@param series qhost.Series[]
---@param legend any
---@param marks? qhost.Mark[]
---@return qhost.Markup
local function figure(chart, series, legend, marks)
  for i, each in ipairs(series) do
    each.dashed = i > palette.SIZE
  end
  local panel = { series = series, marks = marks, y_min = chart.y_min, y_max = chart.y_max }
  local svg = plot.svg { panels = { panel }, width = chart.wide and 2 * WIDTH + 14 or WIDTH, height = HEIGHT }
  return h.figure {
    class = chart.wide and "card wide" or "card",
    ["data-metric"] = chart.metric,
    h.figcaption { h.b { chart.title }, legend },
    html.trusted((svg:gsub("<title>.-</title>", "", 1))),
  }
end

---@param chart qhost.report.Chart
---@param record qhost.report.Record
---@param names string[] of its metrics
---@return qhost.Markup
local function single(chart, record, names)
  local curves, series, legend = record.history.curves, {}, {}
  if chart.with == LOSS.with and names[1] == chart.metric then
    table.remove(names, 1)
    if #names == 1 then names = {} end -- a lone term is the loss itself
    table.insert(names, chart.metric) -- last, so that the terms have the colours of their shares
  end
  for i = 1, math.min(#names, MAX_SERIES) do
    series[i] = series_of(curves[names[i]], #names == 1)
    if #names > 1 or names[i] ~= chart.metric then
      legend[i] =
        h.span { charts.swatch(i), chart.labels and chart.labels[names[i]] or (names[i]:gsub("^.-/", "")) }
    end
  end
  if #names > MAX_SERIES then table.insert(legend, h.span { ("and %d more"):format(#names - MAX_SERIES) }) end
  if chart.metric == "reward_mean" and curves.reward_std then
    series[1], legend[1] = reward_with_spread(curves), h.span { "mean ± one standard deviation" }
  end
  return figure(chart, series, html.join(legend), marks_of(record))
end

---@param chart qhost.report.Chart
---@param records qhost.report.Record[]
---@param name string
---@return qhost.Markup
local function overlaid(chart, records, name)
  local series, own = {}, tables.merge(chart, { metric = name })
  for i, record in ipairs(records) do
    series[i] = series_of(record.history.curves[name], false)
  end
  if name ~= chart.metric then own.title = ("%s: %s"):format(chart.title, (name:gsub("^.-/", ""))) end
  return figure(
    own,
    series,
    chart.wide
      and html.each(records, function(record, i) return h.span { charts.swatch(i), record.folder } end)
  )
end

---@param list qhost.report.Chart[]
---@param records qhost.report.Record[]
---@param names string[]
---@param shown table<string, true> gains the metrics that these charts show
---@return qhost.Markup?
local function grid(list, records, names, shown)
  local figures = {}
  for _, chart in ipairs(list) do
    local own = {}
    for _, name in ipairs(names) do
      if name ~= chart.except and (covers(chart.metric, name) or covers(chart.with, name)) then
        own[#own + 1], shown[name] = name, true
      end
    end
    if #records == 1 and own[1] and not chart.overlay_only then
      table.insert(figures, single(chart, records[1], own))
    end
    for i = 1, #records > 1 and math.min(#own, MAX_SERIES) or 0 do
      table.insert(figures, overlaid(chart, records, own[i]))
    end
  end
  return figures[1] and h.div { class = "grid", html.join(figures) }
end

---In a run without rewards, the loss comes first.
---@param names string[]
---@return qhost.report.Chart[]
local function learning_charts(names)
  for _, name in ipairs(names) do
    if name == "reward_mean" then return CHARTS.learning end
  end
  local list = { tables.merge(LOSS, { wide = true }) }
  for _, chart in ipairs(CHARTS.learning) do
    if chart ~= LOSS then list[#list + 1] = chart end
  end
  return list
end

---@param records qhost.report.Record[]
---@return { learning?: qhost.Markup, costs?: qhost.Markup, others?: qhost.Markup }
function charts.draw(records)
  local names, shown, others = metric_names(records), {}, {}
  local drawn = {
    learning = grid(learning_charts(names), records, names, shown),
    costs = grid(CHARTS.costs, records, names, shown),
  }
  for _, name in ipairs(names) do
    if not shown[name] then others[#others + 1] = { metric = name, title = name } end
  end
  drawn.others = others[1]
    and h.details {
      id = "other-metrics",
      h.summary {
        ("Other metrics (%s%d)"):format(#others > MAX_OTHERS and MAX_OTHERS .. " of " or "", #others),
      },
      grid({ unpack(others, 1, MAX_OTHERS) }, records, names, shown),
    }
  return drawn
end

---One bar of the whole run's time, in the colours of the chart of phases.
---@param record qhost.report.Record
---@return qhost.Markup?
function charts.phase_bar(record)
  local phases, total = {}, 0
  for _, name in ipairs(metric_names { record }) do
    if covers("phase_seconds/", name) then
      local seconds = math.max(record.history.curves[name].sum, 0)
      phases[#phases + 1], total = { name = name:match "/(.*)", seconds = seconds }, total + seconds
    end
  end
  if not (total > 0 and total < math.huge) then return nil end
  return h.div {
    class = "card phases",
    h.div {
      class = "bar",
      html.each(
        phases,
        function(phase, i)
          return h.i {
            style = ("flex:%.1f;background:%s"):format(1000 * phase.seconds / total, palette.colour(i)),
          }
        end
      ),
    },
    html.each(phases, function(phase, i)
      local share = (" %.0f%% "):format(100 * phase.seconds / total)
      return h.span { charts.swatch(i), phase.name, h.b { share }, words.duration(phase.seconds) }
    end),
  }
end

return charts
