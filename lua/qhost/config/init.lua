-- q.config: a recipe's settings, with the command line's key=value arguments applied.
local common_settings = require "qhost.common_settings"
local fail = require "qhost.fail"
local files = require "qhost.files"
local help = require "qhost.config.help"
local json = require "qhost.json"
local launch = require "qhost.launch"
local older_run = require "qhost.older_run"
local options = require "qhost.options"
local progress = require "qhost.progress"
local setting = require "qhost.setting"
local tables = require "qhost.tables"
local today = require "qhost.today"
local usage = require "qhost.usage"

---TRL's and PEFT's names for the stock recipes' settings, for "did you mean".
local TRL_NAMES = {
  beta = "kl_coef",
  chat_template_kwargs = "template_variables",
  dataset_name = "data",
  epsilon = "clip_low",
  epsilon_high = "clip_high",
  eval_steps = "eval_every",
  learning_rate = "lr",
  lora_alpha = "alpha",
  lora_r = "rank",
  lr_scheduler_type = "lr_scale",
  max_completion_length = "max_tokens",
  max_new_tokens = "max_tokens",
  max_prompt_length = "max_length",
  max_steps = "steps",
  metric_for_best_model = "best_by",
  model_name_or_path = "model",
  num_generations = "group_size",
  num_train_epochs = "epochs",
  output_dir = "out",
  per_device_train_batch_size = "batch_size",
  reward_funcs = "reward",
  save_steps = "save_every",
  save_total_limit = "keep_checkpoints",
  steps_per_generation = "minibatches",
  target_modules = "targets",
  warmup_steps = "lr_scale",
}

---@param values table<string, any>
---@param key any
local function reject_key(values, key)
  error(("unknown config key '%s'%s"):format(tostring(key), options.suggest(key, values)), 2)
end

local Config = { __index = reject_key, __newindex = reject_key }

---@param key string
---@param declared table<string, qhost.Setting>
local function reject_override(key, declared)
  local names = tables.merge(common_settings.DECLARED, declared)
  local hint = options.suggest(names[TRL_NAMES[key]] and TRL_NAMES[key] or key, names)
  usage.fail("unknown config key '%s'%s", key, hint ~= "" and hint or "; --help lists the settings")
end

---@param defaults table<string, any>
---@return table<string, qhost.Setting> declared
---@return table<string, any> values the defaults, with those of q.based_on in their place
local function declare(defaults)
  if type(defaults) ~= "table" then
    error("q.config: expected a table of defaults, got " .. type(defaults), 0)
  end
  local declared, values = {}, {}
  for key, entry in pairs(defaults) do
    if type(key) ~= "string" then fail "q.config: each default needs a name, as in { steps = 10 }" end
    declared[key] = setting.of(key, entry)
    values[key] = declared[key].default
  end
  for key, value in pairs(launch.preset or {}) do
    declared[key] = declared[key] or common_settings.DECLARED[key] and setting.of(key, value)
    if not declared[key] then
      fail("q.based_on: the recipe has no setting '%s'%s", key, options.suggest(key, declared))
    end
    if setting.of(key, value) == value then
      declared[key], value = value, value.default
    end
    local fault = setting.fault(declared[key], value)
    if fault then fail("q.based_on: %s%s", key, fault) end
    values[key], declared[key].default = value, declared[key].default and value
  end
  launch.preset = nil
  return declared, values
end

---A run that began under an earlier version of its recipe goes on with that version's defaults. The run's
---config.json then records them, so every later start finds the same.
---@param declared table<string, qhost.Setting>
---@param values table<string, any>
local function keep_earlier_defaults(declared, values)
  local ok, started = pcall(json.read, values.out .. "/config.json")
  if not (ok and json.is_object(started) and files.is_folder(values.out .. "/checkpoints")) then return end
  local kept = {}
  for _, key in ipairs(tables.sorted_keys(declared)) do
    local was = declared[key].was
    if was ~= nil and not launch.overrides[key] and (started[key] == nil or started[key] == was) then
      values[key], kept[#kept + 1] = was, ("%s=%s"):format(key, was)
    end
  end
  if kept[1] then progress.say("the run keeps its recipe's earlier defaults: " .. table.concat(kept, " ")) end
end

---Returns the defaults with the overrides applied. Using a key that they lack is an error.
---@generic T: table
---@param defaults T each a plain value, or from q.setting or q.fixed
---@return T
local function config(defaults)
  local declared, values = declare(defaults)
  if launch.help then
    help.show(declared, values)
    os.exit(0, true)
  end
  for _, key in ipairs(tables.sorted_keys(launch.overrides)) do
    if declared[key] then
      values[key] = setting.parse(declared[key], key, launch.overrides[key])
    elseif not launch.consumed[key] then
      if not common_settings.DECLARED[key] then reject_override(key, declared) end
      common_settings.set(key, launch.overrides[key])
    end
    launch.consumed[key] = true
  end
  if type(values.out) == "string" then
    keep_earlier_defaults(declared, values)
    older_run.prepare(values.out)
    today.freeze(values.out)
  end
  common_settings.share(values)
  setting.declared[values] = declared
  return setmetatable(values, Config)
end

return config
