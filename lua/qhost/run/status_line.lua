-- A callback that shows a run's progress: the time left, the trend of its reward, and where its time goes.
local is_finite = require "qhost.is_finite"
local phases = require "qhost.phases"
local progress = require "qhost.progress"

local TREND_WIDTH = 8
local BLOCKS = { "▁", "▂", "▃", "▄", "▅", "▆", "▇", "█" }
local ASCII_BLOCKS = { "_", ".", "-", "=", "*", "#" }
local DECAY = 0.99 -- for each step, so that the estimate follows completions as they grow
local MIN_SHARE = 0.05 -- of a phase that is shown

---@return string[]
local function blocks_of_locale()
  for _, name in ipairs { "LC_ALL", "LC_CTYPE", "LANG" } do
    local locale = os.getenv(name) or ""
    if locale ~= "" then return locale:lower():find "utf%-?8" and BLOCKS or ASCII_BLOCKS end
  end
  return ASCII_BLOCKS
end

---A metric's whole course, as sums over stretches of `stride` steps. The last stretch may be shorter.
---@alias qhost.Trend { name?: string, sums: number[], stride: integer, count: integer }

---@param trend qhost.Trend
---@param value number
local function extend(trend, value)
  local sums = trend.sums
  if trend.count == 8 * TREND_WIDTH * trend.stride then
    trend.sums, trend.stride = {}, 2 * trend.stride
    for i = 1, #sums / 2 do
      trend.sums[i] = sums[2 * i - 1] + sums[2 * i]
    end
  end
  local at = math.floor(trend.count / trend.stride) + 1
  trend.sums[at], trend.count = (trend.sums[at] or 0) + value, trend.count + 1
end

---@param trend qhost.Trend
---@param blocks string[]
---@return string
local function sparkline(trend, blocks)
  local means, width = {}, math.min(TREND_WIDTH, #trend.sums)
  if width < 2 then return "" end
  for cell = 1, width do
    local first, last = math.floor((cell - 1) * #trend.sums / width), math.floor(cell * #trend.sums / width)
    local sum = 0
    for i = first + 1, last do
      sum = sum + trend.sums[i]
    end
    means[cell] = sum / (math.min(last * trend.stride, trend.count) - first * trend.stride)
  end
  local low, high = math.min(unpack(means)), math.max(unpack(means))
  local is_flat = high - low <= 1e-9 * math.abs(high)
  for cell, mean in ipairs(means) do
    local share = is_flat and 0.4 or (mean - low) / (high - low)
    means[cell] = blocks[math.floor(share * (#blocks - 1) + 1.5)] or blocks[1]
  end
  return " " .. table.concat(means)
end

---The recent steps' seconds, each weighted by its age. Pauses between the steps aren't among them.
---@alias qhost.Pace { steps: number, seconds: number, phases: table<string, number> }

---@param pace qhost.Pace
---@param metrics table<string, any>
local function keep_pace(pace, metrics)
  local spent = type(metrics.phase_seconds) == "table" and metrics.phase_seconds or {}
  pace.steps = DECAY * pace.steps + 1
  pace.seconds = DECAY * pace.seconds + metrics.seconds + (tonumber(spent.checkpoint) or 0)
  for name, seconds in pairs(pace.phases) do
    pace.phases[name] = DECAY * seconds
  end
  for name, seconds in pairs(spent) do
    pace.phases[tostring(name)] = (pace.phases[tostring(name)] or 0) + (tonumber(seconds) or 0)
  end
end

---@param pace qhost.Pace
---@return string[] such as "sampling 61%", the largest first
local function describe_phases(pace)
  local shown = {}
  for name, seconds in pairs(pace.phases) do
    if seconds > MIN_SHARE * pace.seconds then shown[#shown + 1] = name end
  end
  table.sort(shown, function(a, b) return pace.phases[a] > pace.phases[b] end)
  for i, name in ipairs(shown) do
    shown[i] = ("%s %.0f%%"):format(name, 100 * pace.phases[name] / pace.seconds)
  end
  return shown
end

---The most important parts come first, since a narrow terminal drops the last.
---@param metrics table<string, any>
---@param trend qhost.Trend
---@param pace qhost.Pace
---@param blocks? string[] without them, there is no sparkline
---@return string
local function describe(metrics, trend, pace, blocks)
  local parts, shares = {}, describe_phases(pace)
  local function add_metric(name, suffix)
    if type(metrics[name]) ~= "number" then return end
    parts[#parts + 1] = ("%s %.4g%s"):format(name:gsub("_mean$", ""), metrics[name], suffix or "")
  end
  add_metric(trend.name, blocks and sparkline(trend, blocks))
  table.move(shares, 1, 2, #parts + 1, parts)
  add_metric "entropy"
  if trend.name ~= "loss" then add_metric "loss" end
  table.move(shares, 3, #shares, #parts + 1, parts)
  parts[#parts + 1] = ("step %d"):format(metrics.step)
  return table.concat(parts, "  ")
end

---@param context qhost.RunContext
---@return qhost.Callback
return function(context)
  local trend = context.run:keep("qhost.trend", { sums = {}, stride = 1, count = 0 })
  local pace, blocks = { steps = 0, seconds = 0, phases = {} }, progress.is_live() and blocks_of_locale()
  local bar, done, last, note

  local function draw()
    if bar then
      bar:update(done, note, pace.steps > 0 and (last - done) * pace.seconds / pace.steps or nil)
    end
  end

  local line = {}

  function line.between_steps(steps_done, last_step)
    if last_step ~= last then bar = nil end
    bar, done, last = bar or progress.new("training", last_step), steps_done, last_step
    phases.on_start = blocks and draw or nil -- in a long step, sampling's bar and prints take the line away
  end

  function line.step_recorded(metrics)
    local name = (trend.name == "reward_mean" or metrics.reward_mean) and "reward_mean" or "loss"
    if name ~= trend.name then
      trend.name, trend.sums, trend.stride, trend.count = name, {}, 1, 0
    end
    if is_finite(metrics[name]) then extend(trend, metrics[name]) end
    keep_pace(pace, metrics)
    done, note = metrics.step, describe(metrics, trend, pace, blocks or nil)
    draw()
  end

  function line.failed()
    bar, phases.on_start = nil, nil
  end

  function line.finished()
    if bar then bar:finish() end
    line.failed()
  end

  return line
end
