-- Line charts as SVG. A figure has no ids, styles or scripts, so any number of them can stand inline in a page.
local fail = require "qhost.fail"
local files = require "qhost.files"
local is_finite = require "qhost.is_finite"
local options = require "qhost.options"
local palette = require "qhost.palette"
local repair_utf8 = require("qhost.native.tokenizer").repair

local plot = {}

---A value that isn't a finite number is a gap.
---@class qhost.Series
---@field y any[]
---@field x? any[] by default 1, 2, ...
---@field low? any[] with `high`, the edges of a band
---@field high? any[]
---@field name? string series of one name share a colour and an entry of the legend
---@field dashed? boolean

---A vertical line, or a shaded stretch, behind the series.
---@class qhost.Mark
---@field x number
---@field to? number
---@field alarm? boolean red, and not grey

---@class qhost.Panel
---@field series qhost.Series[]
---@field marks? qhost.Mark[]
---@field title? string
---@field x_label? string
---@field y_label? string
---@field y_min? number
---@field y_max? number

---@class qhost.Figure
---@field panels qhost.Panel[]
---@field title? string
---@field columns? integer
---@field width? integer of a panel, in pixels
---@field height? integer

local TEXT, LIST, NUMBER = { type = "string" }, { type = "table" }, { type = "number" }
local REQUIRED_LIST = { type = "table", required = true }
local SERIES =
  { y = REQUIRED_LIST, x = LIST, low = LIST, high = LIST, name = TEXT, dashed = { type = "boolean" } }
local MARK = { x = { type = "number", required = true }, to = NUMBER, alarm = { type = "boolean" } }
local PANEL = {
  series = REQUIRED_LIST,
  marks = LIST,
  title = TEXT,
  x_label = TEXT,
  y_label = TEXT,
  y_min = NUMBER,
  y_max = NUMBER,
}
local FIGURE = {
  panels = REQUIRED_LIST,
  title = TEXT,
  columns = { type = "integer", min = 1, default = 2 },
  width = { type = "integer", min = 200, default = 440 },
  height = { type = "integer", min = 150, default = 280 },
}

local INK, FAINT_INK, GRID = "#1f2328", "#59636e", "#e4e7eb"
local LETTER_WIDTH = 0.6 -- of the font's size, roughly
local LARGEST = 1e300 -- larger values are drawn at this one, so that an axis's span stays finite
local ENTITIES = { ["&"] = "&amp;", ["<"] = "&lt;", [">"] = "&gt;", ['"'] = "&quot;", ["'"] = "&#39;" }

---Any bytes as XML text of at most `limit` characters.
---@param text string
---@param limit number
---@return string escaped, integer characters
local function escape(text, limit)
  local characters = {}
  text = repair_utf8(text):gsub("%c", " "):gsub("\239\191[\190\191]", " ") -- XML forbids U+FFFE and U+FFFF too
  for character in text:gmatch "[^\128-\191][\128-\191]*" do
    characters[#characters + 1] = ENTITIES[character] or character
    if #characters > limit then break end
  end
  if #characters > limit then
    characters[#characters] = nil
    characters[#characters] = "…"
  end
  return table.concat(characters), #characters
end

---@param value any
---@return number?
local function finite(value)
  if not is_finite(value) then return nil end
  return math.max(-LARGEST, math.min(LARGEST, value))
end

---@class qhost.plot.Axis
---@field ticks { value: number, label: string }[]
---@field share fun(value: number): number how far along the axis a value lies, from 0 to 1

---@param low number math.huge if there is nothing to show
---@param high number
---@param opts { ticks: number, whole?: boolean, round_low?: boolean, round_high?: boolean }
---@return qhost.plot.Axis
local function make_axis(low, high, opts)
  if low > high then
    low, high = 0, 1
  end
  local size = math.max(math.abs(low), math.abs(high))
  if high - low <= math.max(1e-12 * size, 1 / LARGEST) then
    local margin = (size < 1 / LARGEST or opts.whole and size < 1e6) and 1 or size / 10
    low, high = low - margin, high + margin
  end
  local rough = math.max((high - low) / opts.ticks, opts.whole and 1 or 0)
  local unit = 10 ^ math.floor(math.log10(rough))
  local step = unit * (rough > 7 * unit and 10 or rough > 3 * unit and 5 or rough > 1.4 * unit and 2 or 1)
  if opts.round_low then low = math.floor(low / step + 1e-9) * step end
  if opts.round_high then high = math.ceil(high / step - 1e-9) * step end

  local last_digit = math.floor(math.log10(step) + 1e-9)
  local first_digit = math.floor(math.log10(math.max(math.abs(low), math.abs(high))))
  local format = (first_digit >= 6 or first_digit < -3) and ("%%.%dg"):format(first_digit - last_digit + 1)
    or ("%%.%df"):format(math.max(0, -last_digit))
  local ticks = {}
  for i = math.ceil(low / step - 1e-6), math.floor(high / step + 1e-6) do
    ticks[#ticks + 1] =
      { value = i * step, label = i == 0 and "0" or format:format(i * step):gsub("e%+?(%-?)0*", "e%1") }
  end
  return { ticks = ticks, share = function(v) return math.max(0, math.min(1, (v - low) / (high - low))) end }
end

---@param series qhost.Series
---@param i integer
---@return number?
local function x_of(series, i) return finite(not series.x and i or series.x[i]) end

---@param panel qhost.Panel
---@param width number
---@param height number
---@return qhost.plot.Axis x, qhost.plot.Axis y, boolean empty
local function make_axes(panel, width, height)
  local left, right, bottom, top, whole = math.huge, -math.huge, math.huge, -math.huge, true
  for _, series in ipairs(panel.series) do
    for _, values in ipairs { series.y, series.low or {}, series.high or {} } do
      for i = 1, table.maxn(values) do
        local x, y = x_of(series, i), finite(values[i])
        if x and y then
          left, right, whole = math.min(left, x), math.max(right, x), whole and x % 1 == 0
          bottom, top = math.min(bottom, y), math.max(top, y)
        end
      end
    end
  end
  local y_min, y_max = finite(panel.y_min), finite(panel.y_max)
  bottom = y_min or math.min(bottom, y_max or bottom)
  top = y_max or math.max(top, y_min or top)
  return make_axis(left, right, { ticks = width / 80, whole = whole }),
    make_axis(bottom, top, { ticks = height / 55, round_low = not y_min, round_high = not y_max }),
    left > right
end

---The unbroken stretches between `low` and `high`. Neighbours in one column of pixels become one entry that
---keeps their extremes, and a gap too narrow to see is closed. So a long series stays small, with every spike.
---@param series qhost.Series
---@param low any[]
---@param high any[]
---@param to_x fun(value: number): number
---@return { x: number, low: number, high: number }[][]
local function stretches(series, low, high, to_x)
  local all, last, gap = {}, nil, true
  for i = 1, table.maxn(low) do
    local x, a, b = x_of(series, i), finite(low[i]), finite(high[i])
    if not (x and a and b) then
      gap = true
    elseif last and math.floor(to_x(x)) == math.floor(last.x) then
      last.low, last.high, gap = math.min(last.low, a), math.max(last.high, b), false
    else
      if not last or gap and math.abs(to_x(x) - last.x) >= 2 then all[#all + 1] = {} end
      last, gap = { x = to_x(x), low = a, high = b }, false
      table.insert(all[#all], last)
    end
  end
  return all
end

---@class qhost.plot.Canvas
---@field [integer] string
local Canvas = {}
Canvas.__index = Canvas

---@param format string
---@param ... any
function Canvas:add(format, ...) self[#self + 1] = format:format(...) end

---@param text string?
---@param x number
---@param y number
---@param room number the pixels that it may take
---@param size? number
---@param attributes? string
function Canvas:text(text, x, y, room, size, attributes)
  if not text then return end
  size = size or 12
  local shown = escape(text, math.floor(room / (size * LETTER_WIDTH) * 1.1))
  self:add('<text x="%.1f" y="%.1f" font-size="%d" %s>%s</text>', x, y, size, attributes or "", shown)
end

---@param colour string
---@param dashed boolean?
---@return string attributes
local function stroke(colour, dashed)
  return ('fill="none" stroke="%s" stroke-width="1.6"%s'):format(
    colour,
    dashed and ' stroke-dasharray="5 4"' or ""
  )
end

---@param series qhost.Series
---@param colour string
---@param to_x fun(value: number): number
---@param to_y fun(value: number): number
function Canvas:band(series, colour, to_x, to_y)
  for _, stretch in ipairs(stretches(series, series.low or {}, series.high or {}, to_x)) do
    local outline = {}
    for i, at in ipairs(stretch) do
      outline[i] = ("%.1f,%.1f"):format(at.x, to_y(at.high))
      outline[2 * #stretch + 1 - i] = ("%.1f,%.1f"):format(at.x, to_y(at.low))
    end
    local paint = #stretch > 1 and 'fill="%s"' or 'stroke="%s" stroke-width="8"'
    self:add('<polygon points="%s" opacity="0.17" %s/>', table.concat(outline, " "), paint:format(colour))
  end
end

---@param series qhost.Series
---@param colour string
---@param to_x fun(value: number): number
---@param to_y fun(value: number): number
function Canvas:line(series, colour, to_x, to_y)
  for _, stretch in ipairs(stretches(series, series.y, series.y, to_x)) do
    local points = {}
    for _, at in ipairs(stretch) do
      points[#points + 1] = ("%.1f,%.1f"):format(at.x, to_y(at.low))
      if at.high ~= at.low then points[#points + 1] = ("%.1f,%.1f"):format(at.x, to_y(at.high)) end
    end
    if #points == 1 then
      self:add('<circle cx="%.1f" cy="%.1f" r="2.5" fill="%s"/>', stretch[1].x, to_y(stretch[1].low), colour)
    else
      self:add('<polyline points="%s" %s/>', table.concat(points, " "), stroke(colour, series.dashed))
    end
  end
end

---@param mark qhost.Mark
---@param to_x fun(value: number): number
---@param top number
---@param bottom number
function Canvas:mark(mark, to_x, top, bottom)
  local x, colour = to_x(mark.x), mark.alarm and palette.ALARM or FAINT_INK
  if mark.to then
    self:add(
      '<path d="M%.1f %dH%.1fV%dH%.1fz" fill="%s" opacity="0.1"/>',
      x,
      top,
      to_x(mark.to),
      bottom,
      x,
      colour
    )
  else
    self:add('<path d="M%.1f %dV%d" stroke="%s" stroke-dasharray="3 3"/>', x, top, bottom, colour)
  end
end

---@param panel qhost.Panel
---@param colours table<string|qhost.Series, string>
---@param width number
---@param height number
function Canvas:panel(panel, colours, width, height)
  local x_axis, y_axis, empty = make_axes(panel, width, height)
  local longest = 4
  for _, tick in ipairs(y_axis.ticks) do
    longest = math.max(longest, #tick.label)
  end
  local left, right = (panel.y_label and 32 or 16) + longest * 11 * LETTER_WIDTH, width - 20
  local top, bottom = panel.title and 34 or 14, height - (panel.x_label and 44 or 28)
  local function to_x(value) return left + x_axis.share(value) * (right - left) end
  local function to_y(value) return bottom - y_axis.share(value) * (bottom - top) end

  local faint = ('fill="%s" text-anchor='):format(FAINT_INK)
  local centred, middle = faint .. '"middle"', (left + right) / 2
  self:text(panel.title, left, 20, width - left, 13, 'font-weight="600"')
  self:text(panel.x_label, middle, height - 10, right - left, 12, centred)
  self:text(panel.y_label, -(top + bottom) / 2, 18, height - 30, 12, centred .. ' transform="rotate(-90)"')
  self:add('<path d="M%.1f %.1fH%.1f" stroke="%s"/>', left, bottom, right, FAINT_INK)
  if empty then return self:text("no data", middle, (top + bottom) / 2, width, 12, centred) end
  for _, tick in ipairs(y_axis.ticks) do
    local y = to_y(tick.value)
    if y < bottom - 1 then self:add('<path d="M%.1f %.1fH%.1f" stroke="%s"/>', left, y, right, GRID) end
    self:text(tick.label, left - 6, y + 4, width, 11, faint .. '"end"')
  end
  for _, tick in ipairs(x_axis.ticks) do
    self:add('<path d="M%.1f %.1fv4" stroke="%s"/>', to_x(tick.value), bottom, FAINT_INK)
    self:text(tick.label, to_x(tick.value), bottom + 17, width, 11, centred)
  end
  for _, mark in ipairs(panel.marks or {}) do
    self:mark(options.check("q.plot: a mark", mark, MARK), to_x, top, bottom)
  end
  for _, draw in ipairs { self.band, self.line } do
    for _, series in ipairs(panel.series) do
      draw(self, series, colours[series.name or series], to_x, to_y)
    end
  end
end

---@param named qhost.Series[]
---@param colours table<string|qhost.Series, string>
---@param top number
---@param width number
---@return number bottom
function Canvas:legend(named, colours, top, width)
  local x, room = math.huge, width - 60
  for _, series in ipairs(named) do
    local _, letters = escape(series.name, room)
    local needed = 40 + letters * 12 * LETTER_WIDTH
    if x + needed > width then
      x, top = 16, top + 20
    end
    self:add('<path d="M%.1f %.1fh20" %s/>', x, top - 6, stroke(colours[series.name], series.dashed))
    self:text(series.name, x + 26, top - 2, room)
    x = x + needed
  end
  return top
end

---@param figure any
---@return qhost.Figure
local function checked(figure)
  if type(figure) == "table" and not figure.panels then
    figure = { panels = { figure }, width = 640, height = 360 }
  end
  local copy, panels = options.check("q.plot", figure, FIGURE), {}
  for i, given in ipairs(copy.panels) do
    panels[i] = options.check("q.plot", given, PANEL)
    panels[i].series = {}
    for j, series in ipairs(given.series) do
      panels[i].series[j] = options.check("q.plot: series " .. j, series, SERIES)
    end
  end
  copy.panels = panels
  return copy
end

---The figure as text, which works as a file and inline in HTML.
---@param figure qhost.Figure|qhost.Panel
---@return string svg
function plot.svg(figure)
  local f = checked(figure)
  local colours, named, count = {}, {}, 0
  for _, panel in ipairs(f.panels) do
    for i, series in ipairs(panel.series) do
      if not series.name then
        colours[series] = palette.colour(i)
      elseif not colours[series.name] then
        colours[series.name], named[count + 1], count = palette.colour(count + 1), series, count + 1
      end
    end
  end
  local canvas, columns = setmetatable({}, Canvas), math.max(1, math.min(f.columns, #f.panels))
  local width = columns * f.width
  canvas:text(f.title, 16, 24, width - 32, 15, 'font-weight="600"')
  local top = canvas:legend(named, colours, f.title and 32 or 4, width)
  for i, panel in ipairs(f.panels) do
    local row, column = math.floor((i - 1) / columns), (i - 1) % columns
    canvas:add('<g transform="translate(%d %d)">', column * f.width, top + row * f.height)
    canvas:panel(panel, colours, f.width, f.height)
    canvas:add "</g>"
  end
  local height = top + math.ceil(#f.panels / columns) * f.height
  return table.concat({
    ('<svg xmlns="http://www.w3.org/2000/svg" width="%d" height="%d" viewBox="0 0 %d %d"'):format(
      width,
      height,
      width,
      height
    ),
    ('  role="img" font-family="system-ui, sans-serif" fill="%s" stroke-linejoin="round">'):format(INK),
    ("<title>%s</title>"):format((escape(f.title or f.panels[1] and f.panels[1].title or "Chart", 200))),
    '<rect width="100%" height="100%" fill="#fff"/>',
    table.concat(canvas, "\n"),
    "</svg>\n",
  }, "\n")
end

---Writes the figure, and makes its folder if need be.
---@param path string
---@param figure qhost.Figure|qhost.Panel
function plot.save(path, figure)
  if type(path) ~= "string" then fail "q.plot.save: expected a path, then a figure" end
  local svg, folder = plot.svg(figure), path:match "^(.+)/"
  if folder then files.make_folder(folder) end
  files.write(path, svg)
end

---The mean of several curves, such as one for each seed, in a band from the least of them to the greatest.
---@param name string?
---@param curves any[][]
---@return qhost.Series
function plot.spread(name, curves)
  local series, counts = { name = name, y = {}, low = {}, high = {} }, {}
  for _, curve in ipairs(curves) do
    for i = 1, table.maxn(curve) do
      local value, mean = finite(curve[i]), series.y[i] or 0
      if value then
        counts[i] = (counts[i] or 0) + 1
        series.y[i] = mean + (value - mean) / counts[i]
        series.low[i], series.high[i] =
          math.min(series.low[i] or value, value), math.max(series.high[i] or value, value)
      end
    end
  end
  return series
end

return plot
