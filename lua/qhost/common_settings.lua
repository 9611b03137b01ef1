-- The settings that every recipe takes without declaring them. They say how a run is carried out, not what it
-- is, so they stay out of the recipe's config, and may change between its starts.
local options = require "qhost.options"
local usage = require "qhost.usage"

local common_settings = {}

---@class qhost.CommonSetting: qhost.Option
---@field help string

---@type table<string, qhost.CommonSetting>
local SETTINGS = {
  best_by = { type = "string", help = "the metric that picks the best checkpoint; -NAME if lower is better" },
  exact = {
    type = "boolean",
    help = "q.load's option: the sampler's log-probs are the trainer's, bit for bit",
  },
  family = { type = "string", help = "q.load's option: a Lua file that describes the model" },
  keep_checkpoints = { type = "integer", min = 1, default = 3, help = "the latest ones, besides the best" },
  activations = {
    type = "string",
    choices = { "nvfp4" },
    help = "q.load's option: nvfp4 trains against W4A4",
  },
  input_scale = {
    type = "string",
    choices = { "checkpoint", "dynamic" },
    help = "q.load's option, for those activations",
  },
  rollout = { type = "string", help = "sample from servers: http://host:port[,...]" },
  rollout_api = {
    type = "string",
    choices = { "qhost", "sglang", "vllm" },
    help = "qhost, sglang or vllm; by default each server is asked",
  },
  rollout_async = { type = "boolean", default = false, help = "sample the next batch while this one trains" },
  rollout_folder = { type = "string", help = "where adapters are written for SGLang and vLLM to read" },
  rollout_max_gap = {
    type = "number",
    min = 0,
    default = 0.1,
    help = "stop if a server's log-probs are further from the trainer's, on average",
  },
  rollout_requests = {
    type = "integer",
    min = 1,
    max = 2 ^ 16,
    default = 128,
    help = "in flight on each server",
  },
  rollout_retries = {
    type = "integer",
    min = 0,
    default = 6,
    help = "after a failure, with pauses that double",
  },
  rollout_routes = {
    type = "boolean",
    default = false,
    help = "train with the experts that the server chose",
  },
  rollout_timeout = {
    type = "number",
    min = 0.001,
    max = 1e6,
    default = 600,
    help = "seconds for one request",
  },
}

---Those that the command line gave.
---@type table<string, any>
common_settings.given = {}

---@param key string
---@return any value as given, or its default
function common_settings.get(key)
  local value = common_settings.given[key]
  if value == nil then return SETTINGS[key].default end
  return value
end

---@param key string
---@return boolean
function common_settings.has(key) return SETTINGS[key] ~= nil end

---@param own table<string, any> a recipe's settings
---@return table<string, true> names of those and of the common ones
function common_settings.names_with(own)
  local names = {}
  for _, settings in ipairs { SETTINGS, own } do
    for key in pairs(settings) do
      names[key] = true
    end
  end
  return names
end

---@param key string
---@param text string from the command line. "false" unsets a setting that takes text.
function common_settings.set(key, text)
  local setting = SETTINGS[key]
  ---@type any
  local value = text
  if setting.type == "string" then
    if text == "" or text == "false" then return end
  elseif setting.type == "boolean" then
    if text:lower() ~= "true" and text:lower() ~= "false" then
      usage.fail("%s must be true or false, got '%s'", key, text)
    end
    value = text:lower() == "true"
  else
    value = tonumber(text) or usage.fail("%s must be a number, got '%s'", key, text)
  end
  local ok, fault = pcall(options.check, "", { [key] = value }, { [key] = setting })
  if not ok then usage.fail("%s %s", key, tostring(fault):match "must be.*") end
  common_settings.given[key] = value
end

---Prints those that the recipe's own settings don't hide.
---@param own table<string, any>
function common_settings.list(own)
  local lines = {}
  for key, setting in pairs(SETTINGS) do
    local default = setting.default == nil and "" or tostring(setting.default)
    if own[key] == nil then lines[#lines + 1] = ("  %-22s %s"):format(key .. "=" .. default, setting.help) end
  end
  table.sort(lines)
  print("\nEvery recipe also takes:\n" .. table.concat(lines, "\n"))
end

return common_settings
