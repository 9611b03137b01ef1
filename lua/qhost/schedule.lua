-- Numbers that change with the step. A schedule is any function from a step, counted from 1, to a number.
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

local KINDS = { constant = schedule.constant, linear = schedule.linear, cosine = schedule.cosine }

---Makes a schedule of a setting: a number, a function, or text such as "cosine:from=1e-3,warmup=10".
---@param setting number|string|qhost.Schedule
---@param steps? integer stands in where the text gives none
---@return qhost.Schedule
function schedule.parse(setting, steps)
  if type(setting) == "function" then return setting end
  if tonumber(setting) then return schedule.constant { value = tonumber(setting) or 0 } end
  local function refuse(reason)
    error(
      ("'%s' is not a number or a schedule such as linear:from=0.01,to=0,steps=20%s"):format(setting, reason),
      0
    )
  end
  local kind, arguments = tostring(setting):match("^%s*(%a+)%s*:(.*)$")
  if not KINDS[kind] then refuse(kind and options.suggest(kind, KINDS) or "") end
  local opts = { steps = kind ~= "constant" and steps or nil }
  for argument in arguments:gmatch("[^,]+") do
    local key, value = argument:match("^%s*([%w_]+)%s*=(.*)$")
    if not tonumber(value) then refuse((": '%s' should be name=number"):format(argument)) end
    opts[key] = tonumber(value)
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
