-- What attached code may do to a run.
local fail = require "qhost.fail"
local inspect = require "qhost.inspect"
local saver = require "qhost.run.saver"
local setting = require "qhost.setting"

local rules = {}

local ONLY_AT_START = { out = true, steps = true, exact = true }

---Methods whose effects can be neither put back nor journalled.
local FORBIDDEN = {
  policy = { "backward", "step", "load_state", "close" },
  model = { "close" },
  run = { "steps", "once", "keep", "log", "finish", "roll_back" },
}

---The method that each stand-in hides, for help(x).
---@type table<function, function>
rules.hidden_by = setmetatable({}, { __mode = "k" })

---Methods to lay over those of the classes of the run's objects while attached code runs.
---@param context qhost.RunContext
---@param run_methods table<string, function> further stand-ins
---@return table<table, table<string, function>>
function rules.overlays(context, run_methods)
  local overlays = {}
  for noun, object in pairs { policy = context.policy, model = context.policy.model, run = context.run } do
    local class, stand_ins = getmetatable(object), noun == "run" and run_methods or {}
    for _, method in ipairs(FORBIDDEN[noun]) do
      local message = "%s:%s is the recipe's to call, since it couldn't be undone or journalled"
      stand_ins[method] = function() fail(message, noun, method) end
    end
    if class then overlays[class] = stand_ins end
    for method, stand_in in pairs(class and stand_ins or {}) do
      rules.hidden_by[stand_in] = rawget(class, method)
    end
  end
  return overlays
end

function rules.refuse_exit() fail "os.exit would end the run: Ctrl-D detaches, and stop() stops it" end

---Whether `source` assigns to a table's field. One that doesn't, and assigns no variable of the run's, only looks.
---@param source string
---@param is_expression boolean
---@return boolean
function rules.assigns_field(source, is_expression)
  local code = source:gsub("\\.", ""):gsub('%b""', "''"):gsub("%b''", "''"):gsub("%-%-[^\n]*", "")
  for _, name in ipairs { "insert", "remove", "sort" } do
    if code:find("%f[%w_]table%." .. name) then return true end
  end
  code = code:gsub("%b{}", "{}"):gsub("[~<>=]=", "<"):gsub("%f[%w_]%d+%.", ""):gsub("%.%.", "+")
  local target = code:find "[.%]]%s*[%w_]*%s*=" or code:find "[.%]][%w_]*%s*,[%w_ ,]*="
  return not is_expression and (target or code:find "function%s+[%w_]+[.:]") ~= nil
end

---@param value any
---@return string
local function describe(value) return value == nil and "nil" or "a " .. type(value) end

---Whether a setting may be a number, a schedule's text or a function. Before the first step, any that parses may.
---@param name string
---@param context qhost.RunContext
---@return boolean
local function is_scheduled(name, context)
  local run = context.run --[[@as any]]
  return run.scheduled.past.values[name] ~= nil or (run.state.step == 0 and pcall(run.value, run, name))
end

---@param change qhost.Change
---@param context qhost.RunContext
---@return string? fault
local function fault_of(change, context)
  local old, new, is_setting = change.old, change.new, change.owner == context.config
  if
    is_setting and (setting.find(context.config, change.key).resume == "fixed" or ONLY_AT_START[change.key])
  then
    return "is read only when the run starts"
  end
  if new ~= new then return "can't be NaN" end
  if
    old ~= nil
    and (old == context.policy or old == context.policy.model or old == context.run or old == context.config)
  then
    return "can't be replaced"
  end
  if is_setting and new ~= nil and is_scheduled(change.key, context) then
    local ok, problem = pcall(context.run.value, context.run, change.key)
    return not ok and "is no schedule: " .. tostring(problem) or nil
  end
  local may_go = new == nil and change.owner and not is_setting and type(old) ~= "function"
  if type(new) == type(old) or may_go or old == nil or (old == false and new ~= nil) then return nil end
  return ("is %s, and can't become %s"):format(describe(old), new == nil and "nil" or inspect.format(new))
end

---Raises an error unless the changes, which are in place, look sound.
---@param changes qhost.Change[]
---@param context qhost.RunContext
function rules.check(changes, context)
  for _, change in ipairs(changes) do
    local fault = fault_of(change, context)
    if fault then error(change.path .. " " .. fault, 0) end
  end
  saver.options(context.config)
end

return rules
