-- What attached code may do to a run.
local fail = require "qhost.fail"
local inspect = require "qhost.inspect"
local is_scheduled = require("qhost.run").is_scheduled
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

---The real method behind each replacement, for help(x).
---@type table<function, function>
rules.hidden_by = setmetatable({}, { __mode = "k" })

---The methods that replace those of the policy, the model and the run while attached code runs.
---@param context qhost.RunContext
---@param run_methods table<string, function> further replacements for the run's
---@return table<table, table<string, function>> methods by class
function rules.overlays(context, run_methods)
  local overlays = {}
  for noun, object in pairs { policy = context.policy, model = context.policy.model, run = context.run } do
    local class, replacements = getmetatable(object), noun == "run" and run_methods or {}
    for _, method in ipairs(FORBIDDEN[noun]) do
      local message = "%s:%s is the recipe's to call, since it couldn't be undone or journalled"
      replacements[method] = function() fail(message, noun, method) end
    end
    if class then overlays[class] = replacements end
    for method, replacement in pairs(class and replacements or {}) do
      rules.hidden_by[replacement] = rawget(class, method)
    end
  end
  return overlays
end

function rules.refuse_exit() fail "os.exit would end the run: Ctrl-D detaches, and stop() stops it" end

---Whether `source` assigns to a table's field. An input that assigns no field and no variable is read-only.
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
  if is_setting and new ~= nil and is_scheduled(context.run, change.key) then
    local ok, problem = pcall(context.run.value, context.run, change.key)
    return not ok and "is no schedule: " .. tostring(problem) or nil
  end
  local may_go = new == nil and change.owner and not is_setting and type(old) ~= "function"
  if type(new) == type(old) or may_go or old == nil or (old == false and new ~= nil) then return nil end
  return ("is %s, and can't become %s"):format(describe(old), new == nil and "nil" or inspect.format(new))
end

---Raises an error if one of the changes, which have already been made, is invalid.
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
