-- Whether a checkpoint belongs to the run that is starting: its settings, its base model and its data.
local files = require "qhost.files"
local folder = require "qhost.run.folder"
local json = require "qhost.json"
local progress = require "qhost.progress"

local settings = {}

---Settings that may always change between the starts of a run, and those that never may.
local FREE = { out = true, steps = true, save_every = true, keep_checkpoints = true }
local FIXED = {
  model = true,
  quantize = true,
  shared_outer = true,
  rank = true,
  alpha = true,
  targets = true,
  seed = true,
  data = true,
  rom = true,
  columns = true,
  chat = true,
  max_length = true,
  held_out = true,
}
settings.FIXED = FIXED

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
---@field data? string a checksum
---@field input_scale? string set in W4A4

---@param model qhost.Model
---@return qhost.Base?
local function describe_base(model)
  -- A built-in model never changes, and may have no weights on disk.
  if model.name:find "^builtin:" then
    return { weights = model.name, quantized = model._quantized, config = {} }
  end
  if not files.is_folder(model.folder) then return nil end
  local base = { weights = files.fingerprint_model(model.folder), quantized = model._quantized, config = {} }
  for key, value in pairs(json.read(model.folder .. "/config.json")) do
    if not PROVENANCE[key] then base.config[key] = json.encode(value) end
  end
  return base
end

---@param policy table
---@param config table<string, any>
---@return qhost.Inputs
function settings.inputs(policy, config)
  local model, data = policy.model, config.data
  local is_file = type(data) == "string" and (files.size(data) or 0) > 0 and not files.is_folder(data)
  return {
    model = type(model) == "table" and model.folder and describe_base(model) or nil,
    data = is_file and files.digest(data, "sha256") or nil,
    input_scale = type(model) == "table" and model._input_scale or nil,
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
---Returns the settings whose content is as it was.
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
  if before.input_scale ~= now.input_scale then
    progress.say(
      ("activations were %s, and are %s from here on"):format(activations(before), activations(now))
    )
  end
  if before.data and now.data and before.data ~= now.data and saved.config.data == config.data then
    local message = "warning: %s has changed since the checkpoint, so the order of the examples may differ,"
      .. " and some that were trained on may now be held out"
    progress.say(message:format(config.data))
  end
  return { model = before.model and now.model and true, data = now.data and before.data == now.data }
end

---Refuses to resume under settings that describe another run, and remarks on other changes.
---@param out string
---@param saved qhost.Checkpoint
---@param config table<string, any>
---@param inputs qhost.Inputs
function settings.compare(out, saved, config, inputs)
  local only_moved = compare_inputs(out, saved, config, inputs)
  local nothing_left = type(config.steps) == "number" and saved.step >= config.steps
  for _, key in ipairs(json.keys(config)) do
    local before, now = json.encode(saved.config[key]), json.encode(config[key])
    if before ~= now and not FREE[key] and not only_moved[key] then
      local was_known = saved.config[key] ~= nil
      local is_new_and_unset = not was_known and config[key] == false
      if (FIXED[key] and not is_new_and_unset) or (nothing_left and was_known) then
        folder.refuse("%s holds a run with %s=%s, not %s", out, key, before, now)
      end
      if was_known then progress.say(("%s was %s, and is %s from here on"):format(key, before, now)) end
    end
  end
end

return settings
