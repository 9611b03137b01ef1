-- q.config: a recipe's settings, with the command line's key=value arguments applied.
local common_settings = require "qhost.common_settings"
local inspect = require "qhost.inspect"
local launch = require "qhost.launch"
local options = require "qhost.options"
local schedule = require "qhost.schedule"
local usage = require "qhost.usage"

local BOOLEANS = { ["true"] = true, ["false"] = false }
local NEAR_BOOLEANS = { yes = true, no = true, on = true, off = true } -- as text, "no" would count as true
local PATH_KEYS = { model = true, out = true, data = true } -- out=2024 is a folder, not a number

---@param key string
---@param text string
---@param default any false means unset, and takes a value of any type
---@return any
local function convert(key, text, default)
  local kind, number, boolean = type(default), tonumber(text), BOOLEANS[text:lower()]
  if number ~= number then number = nil end
  if text == "" and PATH_KEYS[key] then usage.fail("%s= needs a value", key) end
  if kind == "string" or (default == false and PATH_KEYS[key]) then return text end
  if kind == "number" and not number and text:find "^[%a_]+:" then
    local ok, fault = pcall(schedule.parse, text, 1)
    return ok and text or usage.fail("%s: %s", key, fault)
  end
  if kind == "number" then return number or usage.fail("%s must be a number, got '%s'", key, text) end
  if kind ~= "boolean" then usage.fail("%s is a %s, so it can only be changed in the recipe", key, kind) end
  if boolean ~= nil then return boolean end
  if default == true or NEAR_BOOLEANS[text:lower()] then
    usage.fail("%s must be true or false, got '%s'", key, text)
  end
  return number or text
end

---@param settings table<string, any>
---@param key any
local function reject_key(settings, key)
  error(("unknown config key '%s'%s"):format(tostring(key), options.suggest(key, settings)), 2)
end

local Config = { __index = reject_key, __newindex = reject_key }

---Returns a copy of `defaults` with the overrides applied. Using a key that it lacks is an error.
---@generic T: table
---@param defaults T
---@return T
local function config(defaults)
  if type(defaults) ~= "table" then
    error("q.config: expected a table of defaults, got " .. type(defaults), 0)
  end
  local settings = {}
  for key, default in pairs(defaults) do
    if type(key) ~= "string" then error("q.config: each default needs a name, as in { steps = 10 }", 0) end
    settings[key] = default
  end
  if launch.help then
    require("qhost.config.help").list(settings)
    common_settings.list(settings)
    os.exit(0, true)
  end
  for _, key in ipairs(inspect.sorted_keys(launch.overrides)) do
    if settings[key] ~= nil then
      settings[key] = convert(key, launch.overrides[key], settings[key])
      launch.consumed[key] = true
    elseif not launch.consumed[key] then
      if not common_settings.has(key) then
        usage.fail(
          "unknown config key '%s'%s",
          key,
          options.suggest(key, common_settings.names_with(settings))
        )
      end
      common_settings.set(key, launch.overrides[key])
      launch.consumed[key] = true
    end
  end
  return setmetatable(settings, Config)
end

return config
