-- Whether a checkpoint belongs to the run that is starting: its settings, its base model and its data.
local data_set = require "qhost.data.set"
local files = require "qhost.files"
local folder = require "qhost.run.folder"
local internals = require "qhost.model.internals"
local json = require "qhost.json"
local launch = require "qhost.launch"
local peft = require "qhost.model.peft"
local progress = require "qhost.progress"
local setting = require "qhost.setting"

local settings = {}

---Fields of a model's config.json that tell where it came from, and not what it computes.
local PROVENANCE =
  { _name_or_path = true, name_or_path = true, transformers_version = true, use_cache = true }

---The settings as they can be stored: a function, say, is only named.
---@param config table<string, any>
---@return table<string, any>
function settings.storable(config)
  local copy = json.object()
  for key, value in pairs(config) do
    copy[key] = pcall(json.encode, value) and value or value and ("a " .. type(value))
  end
  return copy
end

---@class qhost.Base
---@field weights string a fingerprint
---@field quantized? integer the modules that were quantized as it loaded
---@field config table<string, string> each field as JSON

---What a run reads, by content, so that its files may move.
---@class qhost.Inputs
---@field model? qhost.Base
---@field family? string the checksum of the user's own family file
---@field data? string a checksum
---@field eval_data? string
---@field from? string the checksum of the adapter that the run started from
---@field input_scale? string set in W4A4

---@param model qhost.Model
---@return qhost.Base?
local function describe_base(model)
  -- A built-in model never changes, and may have no weights on disk.
  if model.name:find "^builtin:" then
    return { weights = model.name, quantized = internals.numerics(model).quantized_modules, config = {} }
  end
  if not files.is_folder(model.folder) then return nil end
  local base = {
    weights = files.fingerprint_model(model.folder),
    quantized = internals.numerics(model).quantized_modules,
    config = {},
  }
  for key, value in pairs(json.read(model.folder .. "/config.json")) do
    if not PROVENANCE[key] then base.config[key] = json.encode(value) end
  end
  return base
end

---@param path any
---@return string? checksum nil unless it is a plain file
local function digest(path)
  local is_file = type(path) == "string" and (files.size(path) or 0) > 0 and not files.is_folder(path)
  return is_file and files.digest(path, "sha256") or nil
end

---@param policy table
---@param config table<string, any>
---@return qhost.Inputs
function settings.inputs(policy, config)
  local model = policy.model
  return {
    model = type(model) == "table" and model.folder and describe_base(model) or nil,
    family = type(model) == "table" and digest(model.family) or nil,
    data = data_set.digest(config.data),
    eval_data = data_set.digest(config.eval_data),
    from = type(config.from) == "string" and digest(config.from .. peft.TENSORS) or nil,
    input_scale = type(model) == "table" and internals.numerics(model).input_scale or nil,
  }
end

---@param before qhost.Base
---@param now qhost.Base
---@return string?
local function base_difference(before, now)
  for _, key in ipairs(json.keys(now.config)) do
    if before.config[key] and before.config[key] ~= now.config[key] then
      return ("whose config.json has %s=%s, not %s"):format(key, before.config[key], now.config[key])
    end
  end
  if before.weights ~= now.weights then
    return ("whose weights are %s, not %s"):format(before.weights, now.weights)
  end
  if before.quantized == now.quantized then return nil end
  return ("loaded with %s modules to quantize, not %s"):format(before.quantized, now.quantized)
end

---@param inputs qhost.Inputs
---@return string
local function activations(inputs)
  return inputs.input_scale and ("NVFP4 with input_scale=%s"):format(inputs.input_scale) or "unquantized"
end

---Refuses another base, and remarks on other numerics or on data that was edited.
---Returns the settings whose files have the same content as before, so that their paths may differ.
---@param out string
---@param saved qhost.Checkpoint
---@param config table<string, any>
---@param now qhost.Inputs
---@return table<string, boolean>
local function compare_inputs(out, saved, config, now)
  local before = saved.inputs or {}
  local difference = before.model and now.model and base_difference(before.model, now.model)
  if difference then
    local name = type(saved.config.model) == "string" and (", %s"):format(saved.config.model) or ""
    folder.refuse("%s holds a run on another base model%s, %s", out, name, difference)
  end
  if before.family ~= now.family then
    progress.say "warning: the family file has changed since the checkpoint, so the model may be another"
  end
  if before.input_scale ~= now.input_scale then
    progress.sayf("activations were %s, and are %s from here on", activations(before), activations(now))
  end
  if before.data and now.data and before.data ~= now.data and saved.config.data == config.data then
    local message = "warning: %s has changed since the checkpoint, so the order of the examples may differ,"
      .. " and some that were trained on may now be held out"
    progress.sayf(message, config.data)
  end
  if
    before.eval_data
    and before.eval_data ~= now.eval_data
    and saved.config.eval_data == config.eval_data
  then
    progress.sayf("warning: %s has changed, so earlier evaluations don't compare", config.eval_data)
  end
  if before.from and now.from and before.from ~= now.from and saved.config.from == config.from then
    local message = "warning: the adapter in %s has changed since the checkpoint, and so has any reference"
      .. " that the recipe makes of it"
    progress.sayf(message, config.from)
  end
  return {
    model = before.model and now.model and true,
    data = now.data and before.data == now.data,
    eval_data = now.eval_data and before.eval_data == now.eval_data,
    from = now.from and before.from == now.from,
  }
end

---The settings that from= takes the place of.
local SHAPE = { "rank", "alpha", "targets", "shared_outer" }

---Warns of the settings that from= overrides, and puts that adapter's rank and quantization in the config.
---@param policy table
---@param config table<string, any>
function settings.take_adapter_shape(policy, config)
  local from = rawget(config, "from")
  if not (type(from) == "string" and files.exists(from .. peft.CONFIG) and policy.rank) then return end
  for _, key in ipairs(SHAPE) do
    local given = launch.overrides[key]
    if given and (key ~= "rank" or tonumber(given) ~= policy.rank) then
      local message = "warning: %s=%s has no effect: from=%s brings its own shape, of rank %d"
      progress.sayf(message, key, given, config.from, policy.rank)
    end
  end
  if rawget(config, "rank") then config.rank = policy.rank end
  if rawget(config, "quantize") == false and internals.numerics(policy.model).quantize then
    config.quantize = "nvfp4"
  end
end

---Refuses to resume under settings that describe another run, and remarks on other changes.
---@param out string
---@param saved qhost.Checkpoint
---@param config table<string, any> the recipe's own table
---@param inputs qhost.Inputs
function settings.compare(out, saved, config, inputs)
  local stored, added = settings.storable(config), {}
  local exempt = compare_inputs(out, saved, stored, inputs)
  for _, key in ipairs(inputs.from and SHAPE or {}) do
    exempt[key] = true
  end
  local nothing_left, recipe_grew = type(stored.steps) == "number" and saved.step >= stored.steps, false
  for key in pairs(stored) do
    recipe_grew = recipe_grew or saved.config[key] == nil
  end
  for _, key in ipairs(json.keys(stored)) do
    local declared = setting.find(config, key)
    local before, now = json.encode(saved.config[key]), json.encode(stored[key])
    if before ~= now and declared.resume ~= "free" and not exempt[key] then
      local is_new = saved.config[key] == nil
      -- A setting that the recipe has gained is taken to have had its default all along.
      local is_default = not stored[key] or (declared.default and not launch.overrides[key])
      -- A change to a finished run would do nothing, but a newer recipe's defaults aren't the user's doing.
      local is_idle = nothing_left and not is_new and (launch.overrides[key] or not recipe_grew)
      if declared.resume == "fixed" and not (is_new and is_default) or is_idle then
        folder.refuse("%s holds a run with %s=%s, not %s", out, key, before, now)
      end
      if not is_new then progress.sayf("%s was %s, and is %s from here on", key, before, now) end
      added[#added + 1] = is_new and stored[key] and ("%s=%s"):format(key, now) or nil
    end
  end
  if added[1] then
    progress.say("settings that are new since the checkpoint: " .. table.concat(added, " "))
  end
end

return settings
