-- What metrics.jsonl tells, in bounded memory. It reads only the lines that are new since the last time.
local log = require "qhost.log"

local history = {}

local MAX_POINTS, MAX_CURVES, MAX_STRETCHES, MAX_KINDS = 400, 300, 100, 20
local DEAD_SHARE = 0.9 -- of groups with equal rewards, as for the collapse monitor

---Neighbouring values of a metric. `steps` and `sum` add up their steps and the values.
---@alias qhost.report.Point { count: integer, steps: number, sum: number, low: number, high: number }

---@class qhost.report.Curve
---@field points qhost.report.Point[]
---@field stride integer the values in each point but the last
---@field sum number
---@field first number
---@field last number
---@field last_step integer
---@field high number
---@field high_step integer

---The warnings of one kind.
---@alias qhost.report.Warnings { kind: string, count: integer, first: table, latest: table }

---@class qhost.report.History
---@field path string
---@field offset integer
---@field damaged integer lines
---@field step integer the latest
---@field curves table<string, qhost.report.Curve> by names such as terms/policy
---@field curve_count integer
---@field has_more_metrics boolean? than it keeps
---@field warnings qhost.report.Warnings[]
---@field dead { from: integer, to: integer }[] the latest stretches of steps whose groups taught nothing
---@field dead_since integer?
local History = {}
History.__index = History

---@param path string
---@return qhost.report.History
function history.new(path)
  local self = { path = path, offset = 0, damaged = 0, step = 0, curve_count = 0 }
  self.curves, self.warnings, self.dead = {}, {}, {}
  return setmetatable(self, History)
end

---@param curve qhost.report.Curve
local function halve(curve)
  local merged = {}
  for i = 1, #curve.points / 2 do
    local a, b = curve.points[2 * i - 1], curve.points[2 * i]
    a.count, a.steps, a.sum = a.count + b.count, a.steps + b.steps, a.sum + b.sum
    a.low, a.high, merged[i] = math.min(a.low, b.low), math.max(a.high, b.high), a
  end
  curve.points, curve.stride = merged, 2 * curve.stride
end

---@param curve qhost.report.Curve
---@param step integer
---@param value number
local function extend(curve, step, value)
  local point = curve.points[#curve.points]
  if not point or point.count == curve.stride then
    if #curve.points == MAX_POINTS then halve(curve) end
    point = { count = 0, steps = 0, sum = 0, low = value, high = value }
    curve.points[#curve.points + 1] = point
  end
  point.count, point.steps, point.sum = point.count + 1, point.steps + step, point.sum + value
  point.low, point.high = math.min(point.low, value), math.max(point.high, value)
  curve.sum, curve.last, curve.last_step = curve.sum + value, value, step
  if value > curve.high then
    curve.high, curve.high_step = value, step
  end
end

---@param self qhost.report.History
---@param name string
---@param value number
local function add_number(self, name, value)
  if not self.curves[name] and self.curve_count < MAX_CURVES then
    self.curves[name] = {
      points = {},
      stride = 1,
      sum = 0,
      first = value,
      last = 0,
      last_step = 0,
      high = -math.huge,
      high_step = 0,
    }
    self.curve_count = self.curve_count + 1
  end
  if self.curves[name] then return extend(self.curves[name], self.step, value) end
  self.has_more_metrics = true
end

---@param self qhost.report.History
---@param warning any
local function add_warning(self, warning)
  if type(warning) ~= "table" or type(warning.kind) ~= "string" then return end
  local seen = { step = self.step, message = warning.message }
  for _, known in ipairs(self.warnings) do
    if known.kind == warning.kind then
      known.count, known.latest = known.count + 1, seen
      return
    end
  end
  if #self.warnings == MAX_KINDS then return end
  table.insert(self.warnings, { kind = warning.kind, count = 1, first = seen, latest = seen })
end

---Tracks the stretches in which nearly all groups had equal rewards. A single such step is chance, and is ignored.
---@param self qhost.report.History
---@param share any
local function track_dead_steps(self, share)
  local is_dead = type(share) == "number" and share >= DEAD_SHARE
  self.dead_since = is_dead and (self.dead_since or self.step) or nil
  if not is_dead or self.dead_since == self.step then return end
  local latest = self.dead[#self.dead]
  if latest and latest.from == self.dead_since then
    latest.to = self.step
  else
    table.insert(self.dead, { from = self.dead_since, to = self.step })
    if #self.dead > MAX_STRETCHES then table.remove(self.dead, 1) end
  end
end

---Starts the curves of eval/ at step 0.
---@param evaluation? table<string, any>
function History:start_with(evaluation)
  if self.curve_count > 0 then return end
  log.each_number({ eval = evaluation }, function(name, value) add_number(self, name, value) end)
end

function History:catch_up()
  local function take_number(name, value) add_number(self, name, value) end
  local offset, damaged = log.read(self.path, function(metrics)
    if not log.is_step(metrics.step) then return false end
    if metrics.step <= self.step then return end -- read already, by a call that was interrupted
    self.step = metrics.step
    log.each_number(metrics, take_number)
    for _, warning in ipairs(type(metrics.warnings) == "table" and metrics.warnings or {}) do
      add_warning(self, warning)
    end
    track_dead_steps(self, metrics.zero_variance_groups)
  end, self.offset)
  self.offset, self.damaged = offset, self.damaged + damaged
end

---@param name string
---@param field "last"|"high"|"sum"
---@return number?
function History:value(name, field) return self.curves[name] and self.curves[name][field] end

return history
