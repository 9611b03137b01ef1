-- Numbers that change with the step. A schedule is any function from a step, counted from 1, to a number.
local fail = require "qhost.fail"
local options = require "qhost.options"

local schedule = {}

---run:value also gives it the last step's metrics, and the setting's last value.
---@alias qhost.Schedule fun(step: integer, latest?: table<string, any>, previous?: number): number

local WARMUP = { type = "integer", min = 0, default = 0 }
local CONSTANT = { value = { type = "number", required = true }, warmup = WARMUP }
local RAMP = {
  from = { type = "number", required = true },
  to = { type = "number", default = 0 },
  steps = { type = "integer", min = 0, required = true },
  warmup = WARMUP,
}

---@param opts { value: number, warmup?: integer }
---@return qhost.Schedule
function schedule.constant(opts)
  local o = options.check("q.schedule.constant", opts, CONSTANT)
  return function(step) return step < o.warmup and o.value * step / o.warmup or o.value end
end

---A schedule that is `from` when the warm-up ends, and `to` from step `steps` on.
---@param name string
---@param ease fun(elapsed: number): number maps [0, 1] onto itself
---@return fun(opts: { from: number, to?: number, steps: integer, warmup?: integer }): qhost.Schedule
local function ramp(name, ease)
  return function(opts)
    local o = options.check("q.schedule." .. name, opts, RAMP)
    local start, warm = math.max(o.warmup, 1), schedule.constant { value = o.from, warmup = o.warmup }
    return function(step)
      if step <= start then return warm(step) end
      if step >= o.steps then return o.to end
      return o.from + (o.to - o.from) * ease((step - start) / (o.steps - start))
    end
  end
end

schedule.linear = ramp("linear", function(elapsed) return elapsed end)
schedule.cosine = ramp("cosine", function(elapsed) return (1 - math.cos(math.pi * elapsed)) / 2 end)

---A schedule through the points `{ [step] = value }`, which is level before the first and after the last.
---@param name string
---@param ease fun(elapsed: number): number from one point to the next
---@return fun(points: table<integer, number>): qhost.Schedule
local function through_points(name, ease)
  return function(points)
    local steps, values = {}, {}
    for step, value in pairs(type(points) == "table" and points or {}) do
      if type(step) ~= "number" or type(value) ~= "number" or step ~= step or value ~= value then
        fail("q.schedule.%s: each point is step=number, not %s=%s", name, step, value)
      end
      steps[#steps + 1], values[step] = step, value
    end
    if #steps == 0 then fail("q.schedule.%s: expected points, as in { [1] = 0.1, [50] = 0 }", name) end
    table.sort(steps)
    return function(step)
      if step <= steps[1] then return values[steps[1]] end
      for i = 2, #steps do
        local first, last = steps[i - 1], steps[i]
        if step < last then
          return values[first] + (values[last] - values[first]) * ease((step - first) / (last - first))
        end
      end
      return values[steps[#steps]]
    end
  end
end

---Straight lines between the points `{ [step] = value }`.
schedule.piecewise = through_points("piecewise", function(elapsed) return elapsed end)
---Each of the points `{ [step] = value }` holds until the next.
schedule.stairs = through_points("stairs", function() return 0 end)

---A schedule that starts at `from`, and then adjusts its last value by the last step's `metric`.
---@param name string
---@param metric string
---@param defaults { from: number, rate: number }
---@param adjust fun(value: number, measured: number, o: table<string, number>): number
---@return fun(opts: { target: number, from?: number, rate?: number, min?: number, max?: number }): qhost.Schedule
local function controller(name, metric, defaults, adjust)
  local caller = "q.schedule." .. name
  local schema = {
    target = { type = "number", min = 0, required = true },
    from = { type = "number", default = defaults.from },
    rate = { type = "number", min = 0, default = defaults.rate },
    min = { type = "number", default = 0 },
    max = { type = "number", default = math.huge },
  }
  return function(opts)
    local o = options.check(caller, opts, schema)
    if o.min > o.max then error(caller .. ": 'min' is above 'max'", 0) end
    return function(_, latest, previous)
      if not latest then error(caller .. " follows the metrics, so read it with run:value", 0) end
      local value, measured = previous or o.from, latest[metric]
      if previous and measured then
        value = adjust(previous, measured, o)
      elseif previous and latest.sequences ~= 0 then
        fail("%s follows the metric '%s', which the last step didn't log", caller, metric)
      end
      return math.max(o.min, math.min(value, o.max))
    end
  end
end

-- stylua: ignore start
---An entropy bonus that grows while the entropy is below `target`, and shrinks while it is above.
schedule.target_entropy = controller("target_entropy", "entropy", { from = 0, rate = 0.01 },
  function(value, entropy, o) return value + o.rate * (o.target - entropy) end)
---A KL coefficient that grows while the metric `kl` is above `target`, and shrinks while it is below.
schedule.adaptive_kl = controller("adaptive_kl", "kl", { from = 0.01, rate = 0.5 },
  function(value, kl, o) return value * (1 + o.rate * math.max(-0.2, math.min(0.2, kl / o.target - 1))) end)
-- stylua: ignore end

---@type table<string, fun(opts: table): qhost.Schedule>
local KINDS = {}
for name, make in pairs(schedule) do
  KINDS[name] = make
end
local RAMPS = { linear = true, cosine = true }

---Makes a schedule of a setting: a number, a function, or text such as "cosine:from=1e-3,warmup=10".
---@param setting number|string|qhost.Schedule
---@param steps? integer stands in where the text gives none
---@return qhost.Schedule
function schedule.parse(setting, steps)
  if type(setting) == "function" then return setting end
  if tonumber(setting) then return schedule.constant { value = tonumber(setting) or 0 } end
  local function refuse(reason)
    fail("'%s' is not a number or a schedule such as linear:from=0.01,to=0,steps=20%s", setting, reason)
  end
  local kind, arguments = tostring(setting):match("^%s*([%a_]+)%s*:(.*)$")
  if not KINDS[kind] then refuse(kind and options.suggest(kind, KINDS) or "") end
  local opts = { steps = RAMPS[kind] and steps or nil }
  for argument in arguments:gmatch("[^,]+") do
    local key, value = argument:match("^%s*([%w_]+)%s*=(.*)$")
    if not tonumber(value) then refuse((": '%s' should be name=number"):format(argument)) end
    opts[tonumber(key) or key] = tonumber(value)
  end
  return KINDS[kind](opts)
end

---Refuses a faulty schedule among the named settings now, rather than once the model has loaded.
---@param config table<string, any>
---@param ... string
function schedule.check(config, ...)
  for _, name in ipairs { ... } do
    schedule.parse(config[name] or 0, rawget(config, "steps"))
  end
end

return schedule
