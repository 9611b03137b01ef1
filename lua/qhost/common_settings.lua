-- The settings that every recipe takes without declaring them. They say how a run is carried out, not what it
-- is, so they stay out of the recipe's config, and may change between its starts.
local launch = require "qhost.launch"
local progress = require "qhost.progress"
local setting = require "qhost.setting"
local tables = require "qhost.tables"

local common_settings = {}

---@type table<string, qhost.Setting>
local DECLARED = {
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
  report_to = { type = "string", help = "also log to wandb, mlflow or both, through Python" },
  offload = {
    type = "boolean",
    default = false,
    help = "lora's option: lend the KV cache the memory of AdamW's moments",
  },
  speculate = {
    type = "string",
    choices = { "auto", "siblings", "mtp", "false" },
    default = "auto",
    help = "sample's option: where drafted tokens come from",
  },
  max_memory_gib = {
    type = "number",
    min = 0,
    max = 2 ^ 20,
    default = 0,
    help = "q.load's option: leaves the rest of a GPU to others",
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

common_settings.DECLARED = DECLARED

---Those that the command line or the recipe gave.
---@type table<string, any>
common_settings.given = {}

---The value that `get` last returned for each, to warn of a setting that came too late or was never read.
---@type table<string, { value: any }>
local used = {}

---@param key string
---@param text string from the command line
function common_settings.set(key, text)
  local value = setting.parse(DECLARED[key], key, text)
  if value or DECLARED[key].type == "boolean" then common_settings.given[key] = value end
end

---@param key string
---@return any value as given, or its default
function common_settings.get(key)
  local early = not launch.consumed[key] and launch.overrides[key] -- q.config hasn't run yet
  if early then common_settings.set(key, early) end
  local value = common_settings.given[key]
  if value == nil then value = DECLARED[key].default end
  used[key] = { value = value }
  return value
end

---A recipe may use these names for something else. Its value has our meaning if it contains one of these strings.
local MARKERS = { family = { ".lua" }, report_to = { "wandb", "mlflow" }, rollout = { "://" } }

---A recipe may declare one of these keys itself. Its value then counts here too, unless it means something else.
---@param values table<string, any> the recipe's
function common_settings.share(values)
  for key, declared in pairs(DECLARED) do
    local value = values[key]
    local is_meant = not MARKERS[key]
    for _, marker in ipairs(MARKERS[key] or {}) do
      is_meant = is_meant or tostring(value):find(marker, 1, true) ~= nil
    end
    if
      (value or launch.overrides[key])
      and value ~= nil
      and is_meant
      and not setting.fault(declared, value)
    then
      if used[key] and used[key].value ~= value and not launch.overrides[key] then
        progress.sayf("warning: %s=%s comes too late for what ran before q.config", key, value)
      end
      common_settings.given[key], used[key] = value, { value = value }
    end
  end
end

---Warns of those that were given, and that nothing has asked for.
function common_settings.name_unused()
  for _, key in ipairs(tables.sorted_keys(common_settings.given)) do
    if not used[key] then progress.sayf("warning: %s=%s has had no effect", key, common_settings.get(key)) end
  end
end

return common_settings
